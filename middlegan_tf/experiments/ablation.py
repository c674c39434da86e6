"""Whether fakes help: the same training with and without them, and with cheaper substitutes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from middlegan_tf.classifier.config import resolve_classifier_config
from middlegan_tf.classifier.fake_augmentation import (
    MAX_REFERENCE_COUNT,
    render_strong_views,
    transfer_colour_statistics,
    transform_images,
)
from middlegan_tf.classifier.inference import create_predictor
from middlegan_tf.classifier.mixture import MixtureComponent, build_mixture_batch_function
from middlegan_tf.data import pixels
from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.experiments.scenarios import Splits
from middlegan_tf.experiments.splits import load_splits
from middlegan_tf.experiments.tables import format_markdown, format_percent
from middlegan_tf.experiments.tasks import Task
from middlegan_tf.labelling.registry import create_labeller
from middlegan_tf.models.inference import Predictor, build_predictor
from middlegan_tf.models.small_cnn import build_small_cnn
from middlegan_tf.pipeline import stages
from middlegan_tf.pipeline.fake_stages import FakeAssessor, create_fake_assessor, filter_fakes, generate_fakes
from middlegan_tf.pipeline.identity import compute_run_identity
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.training_data import PseudoLabels, prepare_data
from middlegan_tf.profiling.cnn_probe import BATCH_SIZE, create_cnn_optimizer
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.settings import ClassifierSettings, Settings, resolve_settings
from middlegan_tf.utils import progress, runtime

MIDDLEGAN, LABELLER = "MiddleGAN", "labeller"
BOOTSTRAP_SAMPLE_COUNT = 2000


@dataclasses.dataclass(frozen=True)
class ArmInputs:
    """What every arm shares, and the arm's own `directory`."""

    pseudo_labels: PseudoLabels
    profile: DataProfile
    settings: Settings
    config: ClassifierSettings
    assessor: FakeAssessor
    directory: RunDirectory

    @property
    def source(self) -> LabelledDomain:
        return self.pseudo_labels.data.source


@dataclasses.dataclass(frozen=True)
class Ablation:
    """`per_class` subsamples both domains. `small` trains the small CNN in place of the classifier."""

    per_class: int | None = None
    small: bool = False

    def run(
        self,
        tasks: Sequence[Task],
        output_directory: Path,
        data_directory: Path | None,
        seeds: Sequence[int],
        overrides: Mapping[str, Any],
    ) -> str:
        """Train every arm on every task and seed, and return a Markdown table."""
        rows = []
        for task in tasks:
            directory = (
                output_directory
                / f"{task.name.replace(':', '-')}-ablation-{self.per_class or 'all'}{'-small' * self.small}"
            )
            runs = [
                self._run_arms(
                    load_splits(task, data_directory, held_out=True, seed=seed),
                    directory / f"seed-{seed}",
                    {**overrides, "seed": seed},
                )
                for seed in seeds
            ]
            correct = {arm: np.array([run[arm] for run in runs]) for arm in runs[0]}
            accuracies = [format_percent(masks.mean(1)) for masks in correct.values()]
            rows.append([task.name, *accuracies, format_error_reduction(correct)])
        legend = (
            "Held-out accuracy; ± is the standard deviation over seeds. The relative error reduction is MiddleGAN's, "
            "against the best arm without a GAN, with a paired 95% interval over seeds and test images. "
            "The labeller is no arm: it is another network, and gives every arm its pseudo-labels."
        )
        return f"{format_markdown(['task', *ARMS, LABELLER, 'error reduction'], rows)}\n\n{legend}"

    def _run_arms(self, splits: Splits, path: Path, overrides: Mapping[str, Any]) -> dict[str, list[bool]]:
        """For each arm and for the labeller, a mask of the test images that it classifies correctly."""
        source, target, test = splits.source, splits.target, splits.test
        settings, directory = resolve_settings(overrides), RunDirectory(path)
        source, target = (self._subsample_stratified(domain, settings.seed) for domain in (source, target))
        inputs = Inputs.read(source, target, aspect=settings.aspect)
        test = test.align_classes(source.class_names).with_decoding(inputs.target.store.decoding)
        data = prepare_data(inputs, settings.seed)
        arm_directories = {name: RunDirectory(path / name) for name in ARMS}
        identity = compute_run_identity("ablation", settings, inputs) | {"test": test.compute_fingerprint()}
        with directory.acquire_lock(identity):
            if pending := [name for name in ARMS if "correct" not in arm_directories[name].read_history()]:
                profile = stages.profile_data(data, settings, directory)
                labeller = create_labeller(settings, profile)
                # `label_target` keeps no predictor. It resumes from this training's checkpoint.
                with directory.record_stage("Pseudo-labelling", settings.seed) as trainer:
                    predictor = labeller.fit(inputs.source, inputs.target, trainer)
                directory.update_history("correct", (predictor(test).argmax(1) == test.labels).tolist())
                pseudo_labels = stages.label_target(labeller, data, profile, settings.seed, directory)
                assessor = create_fake_assessor(pseudo_labels, profile, settings)
                config = resolve_classifier_config(settings.classifier, profile.image_kind, data.target.median_side)
                for name in pending:
                    progress.log_message(f"== {path}: {name}")
                    arm = ArmInputs(pseudo_labels, profile, settings, config, assessor, arm_directories[name])
                    predictor = self._train(arm, pseudo_labels.build_mixture(ARMS[name](arm), assessor.fake_fraction))
                    arm.directory.update_history("correct", (predictor(test).argmax(1) == test.labels).tolist())
        return {
            name: each.read_history()["correct"] for name, each in (arm_directories | {LABELLER: directory}).items()
        }

    def _subsample_stratified(self, domain: LabelledDomain, seed: int) -> LabelledDomain:
        order = np.random.default_rng(seed).permutation(len(domain))
        indices = [order[domain.labels[order] == label][: self.per_class] for label in range(len(domain.class_names))]
        return domain.subset(np.concatenate(indices))

    def _train(self, arm: ArmInputs, mixture: Sequence[MixtureComponent]) -> Predictor:
        seed, config, augmentation_config = arm.settings.seed, arm.config, arm.profile.augmentation_config
        class_count = len(arm.source.class_names)
        if not self.small:
            classifier = stages.train_classifier(mixture, class_count, config, augmentation_config, seed, arm.directory)
            return create_predictor(classifier, config, seed, runtime.get_precision())
        image_size = arm.settings.labeller.image_size
        network = build_small_cnn(image_size, 3, class_count, seed)
        loss = keras.losses.CategoricalCrossentropy(from_logits=True, dtype="float32")
        network.compile(create_cnn_optimizer(config.steps), loss)
        make_batch = build_mixture_batch_function(mixture, image_size, class_count, BATCH_SIZE, augmentation_config)
        with arm.directory.record_stage("Training the small CNN", seed) as trainer:
            trainer.train("classifier", network, make_batch, config.steps)
        return build_predictor(network, image_size)


def format_error_reduction(correct: Mapping[str, np.ndarray]) -> str:
    """From each arm's mask of seeds by test images. A paired bootstrap resamples both axes."""
    baseline = max((arm for arm in correct if arm not in (MIDDLEGAN, LABELLER)), key=lambda arm: correct[arm].mean())
    errors, rng = 1.0 - np.array([correct[MIDDLEGAN], correct[baseline]]), np.random.default_rng(0)

    def compute_reduction(seed_weights: np.ndarray, image_weights: np.ndarray) -> float:
        error, baseline_error = image_weights @ (seed_weights @ errors).T
        return 1 - (error + 1e-9) / (baseline_error + 1e-9)

    weights = (rng.multinomial(count, np.ones(count) / count, BOOTSTRAP_SAMPLE_COUNT) for count in errors.shape[1:])
    low, high = np.quantile([compute_reduction(*pair) for pair in zip(*weights, strict=True)], (0.025, 0.975))
    return f"{compute_reduction(*map(np.ones, errors.shape[1:])):.0%} ({low:.0%} to {high:.0%})"


def _generate_fakes(arm: ArmInputs) -> LabelledDomain | None:
    """The fakes as `adapt` trains on them."""
    fakes = generate_fakes(arm.source, arm.assessor, arm.profile, arm.settings, arm.directory)
    return filter_fakes(fakes, arm.assessor, arm.profile, arm.settings, arm.directory)


def _transfer_colours(arm: ArmInputs) -> LabelledDomain:
    size = arm.assessor.translation_config.image_size
    references = pixels.scale(arm.assessor.target.sample(MAX_REFERENCE_COUNT).images(size))
    source = arm.source.sample(2 * arm.assessor.count)
    return transform_images(
        source, size, lambda images, rng: transfer_colour_statistics(images, references, rng), arm.settings.seed
    )


def _augment_source(arm: ArmInputs) -> LabelledDomain:
    """As many strong views as the MiddleGAN arm of small images has views and fakes."""
    assessor, config = arm.assessor, arm.profile.augmentation_config
    size = assessor.translation_config.image_size
    return render_strong_views(arm.source, 2 * assessor.count, size, assessor.target, config, arm.settings.seed)


# The labelled images that each arm adds to the source and the pseudo-labelled target.
ARMS: dict[str, Callable[[ArmInputs], LabelledDomain | None]] = {
    "source + target": lambda _: None,
    "colour transfer": _transfer_colours,
    "strong augmentation": _augment_source,
    MIDDLEGAN: _generate_fakes,
}
