"""Searching for settings without target labels."""

import contextlib
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np
from tensorboard.plugins.hparams import api as hparams
from tensorflow import summary

from middlegan_tf.classifier.config import build_classifier, needs_gradient_steps, resolve_classifier_config
from middlegan_tf.classifier.inference import ClassifierPredictor, create_predictor
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.errors import DivergedError, InputError
from middlegan_tf.labelling.registry import create_labeller
from middlegan_tf.pipeline import fake_stages, stages
from middlegan_tf.pipeline.identity import compute_run_identity
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.settings_checks import check_settings, describe_ineffective_settings
from middlegan_tf.pipeline.training_data import prepare_data
from middlegan_tf.settings import ClassifierSettings, Settings, SettingsSource, merge_settings, resolve_settings
from middlegan_tf.utils import progress, runtime
from middlegan_tf.utils.files import write_text

VALIDATION_FRACTION, MIN_VALIDATION_IMAGE_COUNT = 0.2, 10
FAKE_FRACTIONS = (0.0, 0.0625, 0.125, 0.25, 0.5)
# Few values, so that trials often share a GAN.
GAN_FACTORS = (0.5, 1.0, 2.0)
SEARCHED_GAN_SETTINGS = ("generator_learning_rate", "discriminator_learning_rate", "instance_noise")


class AdaptationHyperModel(keras_tuner.HyperModel):
    """The fraction of fakes, the learning rates and the GAN's noise, for any keras-tuner tuner to search.

    Maximize `"score"`: on target images that no GAN or classifier trains on, the mean probability that the labeller
    gives to the classifier's prediction. The constructor pseudo-labels the target. Trials share those labels and the
    GANs in `directory`, and resume from it. Override `propose` to search other settings of the GAN or the classifier.
    """

    def __init__(self, source: Any, target: Any, directory: str | Path, settings: SettingsSource = None) -> None:
        super().__init__()
        self.overrides, self.directory = merge_settings(settings), RunDirectory(directory)
        self.settings = resolved = resolve_settings(self.overrides)
        check_settings(resolved)
        if resolved.architecture == "labeller":
            raise InputError(
                "Tuning searches the GAN's and the classifier's settings, so `architecture` can't be 'labeller'."
            )
        inputs = Inputs.read(source, target, aspect=resolved.aspect)
        self.data = prepare_data(inputs, resolved.seed, VALIDATION_FRACTION)
        if self.data.validation_mask.sum() < MIN_VALIDATION_IMAGE_COUNT:
            min_count = MIN_VALIDATION_IMAGE_COUNT / VALIDATION_FRACTION
            raise InputError(f"Tuning needs at least {min_count:.0f} different target images.")
        self.identity = compute_run_identity("tune", resolved, inputs)
        with self.directory.acquire_lock(self.identity):
            self.profile = stages.profile_data(self.data, resolved, self.directory)
            labeller, config = create_labeller(resolved, self.profile), self._resolve_config(resolved)
            image_kind = self.profile.image_kind
            for warning in describe_ineffective_settings(self.overrides, resolved, config, labeller.name, image_kind):
                progress.log_message(warning)
            self.data = stages.detect_unknown(self.data, self.profile, resolved, self.directory)
            self.pseudo_labels = stages.label_target(labeller, self.data, self.profile, resolved.seed, self.directory)

    def propose(self, hp: keras_tuner.HyperParameters) -> dict[str, Any]:
        """A trial's settings, with dotted keys. Rates are searched as multiples of the ones that `adapt` would use."""
        settings, config = self.settings, self._resolve_config(self.settings)
        name = "learning_rate" if needs_gradient_steps(config) else "ridge"
        factor = hp.Float(f"{name}_factor", 0.25, 4, sampling="log", default=1.0)
        proposed: dict[str, Any] = {f"classifier.{name}": factor * getattr(config, name)}
        default = fake_stages.create_fake_assessor(self.pseudo_labels, self.profile, settings).fake_fraction
        fractions = [0.0] if settings.fakes == 0 else sorted({*FAKE_FRACTIONS, default})
        fraction = hp.Choice("fake_share", fractions, default=0.0 if settings.fakes == 0 else default)
        if not fraction:
            return proposed | {"fakes": 0}
        with hp.conditional_scope("fake_share", fractions[1:]):
            for name in SEARCHED_GAN_SETTINGS:
                factor = hp.Choice(f"{name}_factor", GAN_FACTORS, default=1.0)
                proposed[f"gan.{name}"] = factor * getattr(settings.gan, name)
        return proposed | {"classifier.fake_share": fraction}

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        settings, _ = self.resolve_trial(hp)
        return build_classifier(len(self.data.source.class_names), self._resolve_config(settings), settings.seed)

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *_: Any, **__: Any) -> dict[str, float]:
        (settings, directory), mask = self.resolve_trial(hp), self.data.validation_mask
        with self.directory.acquire_lock(self.identity):
            try:
                self._train(model, settings, directory)
            except DivergedError as error:
                progress.log_message(str(error))
                score = 0.0
            else:
                predicted = self.create_predictor(model, settings)(self.data.target.subset(mask)).argmax(1)
                score = float(self.pseudo_labels.probabilities[np.flatnonzero(mask), predicted].mean())
            with summary.create_file_writer(str(directory.tensorboard)).as_default():
                hparams.hparams(self.propose(hp), directory.path.name)
                summary.scalar("score", score, 0)
            directory.update_history("score", score)
        return {"score": score}

    def score_trial(self, hp: keras_tuner.HyperParameters) -> float:
        """The trial's stored score. A trial that has none is trained first."""
        history = self.resolve_trial(hp)[1].read_history()
        return history["score"] if "score" in history else self.fit(hp, self.build(hp))["score"]

    def resolve_trial(self, hp: keras_tuner.HyperParameters) -> tuple[Settings, RunDirectory]:
        """A trial's settings and its directory. Trials with equal GAN settings share the GAN's directory."""
        settings = resolve_settings(self.overrides, self.propose(hp))
        check_settings(settings)
        name, gan_name = (hashlib.sha256(repr(each).encode()).hexdigest()[:8] for each in (settings, settings.gan))
        directory = RunDirectory(self.directory.path / "trials" / name)
        directory.tensorboard = self.directory.tensorboard / "trials" / name
        directory.gans = self.directory.gans / gan_name
        return settings, directory

    def create_predictor(self, model: keras.Model, settings: Settings) -> ClassifierPredictor:
        return create_predictor(model, self._resolve_config(settings), settings.seed, runtime.get_precision())

    def _resolve_config(self, settings: Settings) -> ClassifierSettings:
        return resolve_classifier_config(settings.classifier, self.profile.image_kind, self.data.target.median_side)

    def _train(self, model: keras.Model, settings: Settings, directory: RunDirectory) -> None:
        source, pseudo_labels, config = self.data.source, self.pseudo_labels, self._resolve_config(settings)
        augmentation_config, selected_fakes = self.profile.augmentation_config, None
        if settings.fakes != 0:
            assessor = fake_stages.create_fake_assessor(pseudo_labels, self.profile, settings)
            fakes = fake_stages.generate_fakes(source, assessor, self.profile, settings, directory)
            selected_fakes = fake_stages.filter_fakes(fakes, assessor, self.profile, settings, directory)
        mixture, class_count = pseudo_labels.build_mixture(selected_fakes, config.fake_share), len(source.class_names)
        stages.train_classifier(mixture, class_count, config, augmentation_config, settings.seed, directory, model)


class _ResumableSearch(keras_tuner.RandomSearch):
    def run_trial(self, trial: Any, *_: Any, **__: Any) -> dict[str, float]:
        try:
            return {"score": self.hypermodel.score_trial(trial.hyperparameters)}
        except Exception as error:
            # Otherwise keras-tuner would print it, mark the trial as permanently failed, and continue.
            raise keras_tuner.errors.FatalError from error


def tune(
    source: Any, target: Any, out: str | Path = "tuning", *, trials: int = 10, settings: SettingsSource = None
) -> Path:
    """Try `trials` settings, the first being those given, and write the best as a file for `adapt`'s `settings`."""
    if trials < 2:
        raise InputError(f"`trials` should be at least 2. Received {trials}.")
    return search_settings(AdaptationHyperModel(source, target, out, settings), trials)


def search_settings(model: AdaptationHyperModel, trial_count: int) -> Path:
    directory, initial = model.directory.path, keras_tuner.HyperParameters()
    initial_score = model.score_trial(initial)
    with contextlib.redirect_stdout(sys.stderr):
        objective, seed = keras_tuner.Objective("score", "max"), model.settings.seed + 1
        search = _ResumableSearch(model, objective, trial_count - 1, seed, directory=directory, project_name="search")
        try:
            search.search(verbose=0)
        except keras_tuner.errors.FatalError as error:
            raise (error.__cause__ or error) from None
    best = max([initial, *search.get_best_hyperparameters(1)], key=model.score_trial)
    progress.log_message(f"The best score is {model.score_trial(best):.4f}, and the first was {initial_score:.4f}.")
    best_settings = model.overrides | model.propose(best)
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in best_settings.items()]
    write_text(directory / "best.toml", "".join(lines))
    return directory / "best.toml"
