"""Determining the kind of image from the data, without target labels."""

import dataclasses
import functools

from middlegan_tf.data.augmentation import AugmentationConfig, augment_strongly
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inference import Predictor
from middlegan_tf.models.registry import get_labelling_specs
from middlegan_tf.profiling.augmentation_selection import select_backbone_augmentations, select_cnn_augmentations
from middlegan_tf.profiling.cnn_probe import CnnProbe
from middlegan_tf.profiling.feature_extractors import (
    BackboneFeatureExtractor,
    CnnFeatureExtractor,
    FeatureExtractor,
    create_mark_extractor,
)
from middlegan_tf.profiling.image_kind import ImageKind, compute_reverse_accuracy, select_image_kind
from middlegan_tf.profiling.source_sample import select_class_limits
from middlegan_tf.settings import ClassifierSettings, LabellerSettings
from middlegan_tf.training.trainer import Trainer

# Reverse validation of a linear probe needs few images, and a backbone that is not selected computes no others.
REVERSE_IMAGES_PER_CLASS = 100


@dataclasses.dataclass(frozen=True)
class DataProfile:
    """What later stages assume of the data.

    Attributes:
        image_kind: Decides the default labeller and the classifier's defaults.
        reason: Why that kind was selected.
        augmentation_config: The augmentations that preserve the source's classes.
        feature_extractor: Features that suit the kind.
        source_only: A classifier of that kind, trained without the target.
        source_accuracy: A short probe's accuracy on held-out source images.
    """

    image_kind: ImageKind
    reason: str
    augmentation_config: AugmentationConfig
    feature_extractor: FeatureExtractor
    source_only: Predictor
    source_accuracy: float


def create_profile(
    source: LabelledDomain,
    target: Domain,
    settings: LabellerSettings,
    trainer: Trainer,
    backbone: Backbone | None = None,
    test_flips: bool = True,
) -> DataProfile:
    """Select the image kind and the augmentations, and train the source-only classifier.

    `backbone` replaces the one that `settings` names. Without `test_flips`, photographs are never flipped, which saves
    a pass over mirrored images.
    """
    specs = get_labelling_specs(settings.backbone, target.median_side)
    # With the default classifier's layers, so that the two share cached features.
    backbones = [Backbone(spec, ClassifierSettings().head_blocks) for spec in specs]
    photograph_extractor = BackboneFeatureExtractor([backbone] if backbone else backbones)
    extractors = {"photographs": photograph_extractor, "marks": create_mark_extractor()}
    configs = dict[ImageKind, AugmentationConfig]()

    @functools.cache
    def validate_on_source(kind: ImageKind) -> float:
        configs[kind], accuracy = (
            select_cnn_augmentations(source, target, settings.image_size, settings.probe_steps, trainer)
            if kind == "small"
            else select_backbone_augmentations(source, extractors[kind], trainer.seed, test_flips)
        )
        return accuracy

    def validate_on_target(kind: ImageKind) -> float:
        if kind != "small":
            sample = source.subsample_per_class(REVERSE_IMAGES_PER_CLASS)
            return compute_reverse_accuracy(kind, extractors[kind], sample, target.sample(len(sample)), trainer)
        probe = CnnProbe(settings.image_size, configs[kind], len(source.class_names), trainer.seed)
        return compute_reverse_accuracy(kind, CnnFeatureExtractor(probe, settings.probe_steps), source, target, trainer)

    kind, reason = select_image_kind(source, target, settings, validate_on_source, validate_on_target)
    source_accuracy = validate_on_source(kind)

    extractor: FeatureExtractor
    source_only: Predictor
    if kind == "small":
        steps = settings.steps // 3 + 1
        source_only = probe = CnnProbe(settings.image_size, configs[kind], len(source.class_names), trainer.seed)
        extractor = CnnFeatureExtractor(probe.fit("source_only", source, augment_strongly, steps, trainer), steps)
    else:
        extractor = extractors[kind]
        extractor.class_limits = select_class_limits(extractor, source, target)
        source_only = extractor.fit_probe("source_only", source, trainer)
    return DataProfile(kind, reason, configs[kind], extractor, source_only, source_accuracy)
