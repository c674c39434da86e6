"""The stages that train MiddleGAN and select the fakes that the classifier trains on."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from sklearn.preprocessing import normalize

from middlegan_tf.classifier.config import create_backbone, resolve_classifier_config
from middlegan_tf.classifier.fake_augmentation import augment_fakes
from middlegan_tf.classifier.mixture import compute_fake_fraction
from middlegan_tf.data.domain import Domain, LabelledDomain, collect_batches
from middlegan_tf.evaluation.fake_metrics import MAX_SAMPLE_SIZE, FakeMetrics, assess_fakes
from middlegan_tf.gan.model import MiddleGAN
from middlegan_tf.gan.storage import SavedGans, TranslationConfig, generate_chunks
from middlegan_tf.gan.training import train_gans
from middlegan_tf.models.feature_cache import CachedFeatures
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.training_data import PseudoLabels
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.settings import Settings
from middlegan_tf.utils import progress

# How many fakes are assessed, and generated unless the setting `fakes` is set, but at least one per class.
# Each photograph costs a backbone's pass.
SMALL_FAKE_COUNT, PHOTOGRAPH_FAKE_COUNT = 10_000, 128
# Beyond it a pretrained backbone no longer recognizes a photograph that is translated towards a distant target.
PHOTOGRAPH_INTERPOLATION_RANGE = (0.3, 0.6)
# The test halfway through the GAN's training reads this fraction of those.
EARLY_TEST_FRACTION = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class FakeAssessor:
    """Assesses `count` fakes against the real domains."""

    source: LabelledDomain
    target: LabelledDomain
    extract_features: Callable[[Domain], np.ndarray]
    translation_config: TranslationConfig
    count: int
    fake_fraction: float

    def assess(self, fakes: LabelledDomain) -> tuple[FakeMetrics, LabelledDomain]:
        """The metrics, and the class-consistent ones among the assessed fakes."""
        sample = fakes.sample(self.count)
        return assess_fakes(sample, self.source, self.target, self.extract_features, self.fake_fraction)


def create_fake_assessor(pseudo_labels: PseudoLabels, profile: DataProfile, settings: Settings) -> FakeAssessor:
    """Photographs are assessed by the last layer of the classifier's backbone, whose features the head reuses."""
    extractor, target, kind = profile.feature_extractor, pseudo_labels.train_target, profile.image_kind
    config = resolve_classifier_config(settings.classifier, kind, target.median_side)
    image_size, extract_features = config.image_size, extractor.extract_features
    assert image_size
    translation_config, count = TranslationConfig(image_size, PHOTOGRAPH_INTERPOLATION_RANGE), PHOTOGRAPH_FAKE_COUNT
    if kind == "small":
        translation_config, count = TranslationConfig(settings.gan.image_size), SMALL_FAKE_COUNT
    if kind == "photographs":
        features = CachedFeatures(create_backbone(config, settings.seed))

        def extract_features(domain: Domain) -> np.ndarray:
            return normalize(features.backbone.split_features(features(domain, image_size))[-1])

    count = max(count, len(target.class_names))
    fraction = config.fake_share or compute_fake_fraction(settings.fakes or count, len(target))
    source = extractor.subsample_source(pseudo_labels.data.source)
    return FakeAssessor(source, target, extract_features, translation_config, count, fraction)


def extract_real_features(assessor: FakeAssessor, directory: RunDirectory) -> None:
    """Fill the feature cache, which the classifier's head reads too, so that the GAN's recorded time is its own."""
    with directory.record_stage("Extracting features"):
        for domain in (assessor.source, assessor.target):
            assessor.extract_features(domain.sample(MAX_SAMPLE_SIZE))


def generate_fakes(
    source: LabelledDomain, assessor: FakeAssessor, profile: DataProfile, settings: Settings, directory: RunDirectory
) -> LabelledDomain:
    """Train MiddleGAN, unless `directory` holds it already, and sample fakes from it."""

    def should_stop(gan: MiddleGAN) -> bool:
        classes = np.random.default_rng(settings.seed).permutation(np.unique(source.labels))
        labels = np.resize(classes, int(EARLY_TEST_FRACTION * assessor.count))
        chunks = generate_chunks(gan, labels, [settings.seed], source, assessor.translation_config)
        fakes = collect_batches(chunks, source.class_names)
        if reason := assessor.assess(fakes)[0].get_failure_reason(len(source.class_names)):
            progress.log_message(f"The GAN's training stops early, since {reason}.")
        return bool(reason)

    # Fakes that were requested are used whatever their metrics, and one class's GAN has no class fidelity.
    test = None if settings.fakes or settings.gan.per_class else should_stop
    with directory.record_stage("MiddleGAN", settings.seed) as trainer:
        gans, config = SavedGans(directory.gans), assessor.translation_config
        if settings.gan.generator == "translation":
            gans.write_source_sample(source, config)
        train_gans(source, assessor.target, settings.gan, trainer, gans, profile.augmentation_config, test)
        return gans.generate_domain(settings.fakes or assessor.count, source, config, settings.seed)


def filter_fakes(
    fakes: LabelledDomain, assessor: FakeAssessor, profile: DataProfile, settings: Settings, directory: RunDirectory
) -> LabelledDomain | None:
    """The fakes that the classifier trains on. An explicit `settings.fakes` overrides every test but mode collapse."""
    with directory.record_stage("Filtering the fakes", settings.seed) as trainer:
        metrics, consistent_fakes = assessor.assess(fakes)
        with trainer.create_writer("fakes").as_default():
            for name, value in dataclasses.asdict(metrics).items():
                if value is not None:
                    tf.summary.scalar(name, value, settings.gan.steps)
        selected: LabelledDomain | None
        if settings.fakes and not metrics.is_collapsed:
            selected, reason = fakes, "that many were requested"
        elif rejection_reason := metrics.get_rejection_reason(len(fakes.class_names)):
            selected, reason = None, rejection_reason
        else:
            selected = consistent_fakes
            reason = "they are class-consistent and do not lower agreement with the labeller"
        count = len(selected or ())
        if selected and profile.image_kind == "small" and settings.classifier.augment:
            selected = augment_fakes(
                selected, assessor.source, assessor.target, profile.augmentation_config, settings.seed
            )
    result = {"used": count, "reason": reason, "images": min(len(fakes), assessor.count)}
    directory.update_history("fakes", result | {"quality": dataclasses.asdict(metrics)})
    progress.log_message(f"The classifier trains on {count} fakes, since {reason}.")
    return selected
