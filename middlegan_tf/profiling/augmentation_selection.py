"""Selecting the augmentations that preserve an image's class, by recall on held-out source images."""

import dataclasses

import numpy as np
import tensorflow as tf

from middlegan_tf.data import augmentation
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import StatelessRng
from middlegan_tf.models.feature_cache import View
from middlegan_tf.models.ridge import fit_ridge_probe
from middlegan_tf.profiling.cnn_probe import CnnProbe
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor
from middlegan_tf.profiling.source_sample import compute_initial_limit
from middlegan_tf.training.trainer import Trainer

# How far mean recall, and any one class's recall, may fall. Two classes that become alike lose about half.
MEAN_RECALL_TOLERANCE, CLASS_RECALL_TOLERANCE = 0.1, 0.25
MAX_VALIDATION_IMAGE_COUNT = 3000
# Conversion to grey must keep this fraction of the variance, in all target images but this quantile of them.
MIN_GREY_VARIANCE_RATIO, GREY_VARIANCE_QUANTILE = 0.75, 0.05


def select_cnn_augmentations(
    source: LabelledDomain, target: Domain, image_size: int, steps: int, trainer: Trainer
) -> tuple[AugmentationConfig, float]:
    """The admissible augmentations for the small CNN, and its validation accuracy with them after `steps` steps."""
    train, validation = split_stratified(source, trainer.seed)
    if not len(validation):
        return AugmentationConfig(), 0.0

    def evaluate(config: AugmentationConfig) -> tuple[CnnProbe, np.ndarray]:
        """A probe trained under `config`, and a mask of the validation images that it classifies correctly."""
        probe = CnnProbe(image_size, config, len(source.class_names), trainer.seed)
        probe.fit("probe_" + ("_".join(config.list_enabled()) or "plain"), train, _augment, steps, trainer)
        return probe, probe(validation).argmax(1) == validation.labels

    # A grey source has no colour to lose.
    selected = AugmentationConfig(grey=source.is_grey(image_size))
    _, baseline_correct = result = evaluate(selected)
    all_enabled = AugmentationConfig(grey=True, lighting=True, inversion=True)
    if preserves_recall(baseline_correct, (trial := evaluate(all_enabled))[1], validation.labels):
        selected, result = all_enabled, trial
    else:
        for name in ("grey", "lighting", "inversion"):
            candidate = dataclasses.replace(selected, **{name: True})
            if candidate not in (selected, all_enabled) and preserves_recall(
                baseline_correct, (trial := evaluate(candidate))[1], validation.labels
            ):
                selected, result = candidate, trial
    # A probe could learn mirrored digits too, so flips are admissible only if they need no training.
    probe, correct = result
    flipped_correct = probe.predict_flipped(validation).argmax(1) == validation.labels
    flips = preserves_recall(correct, flipped_correct, validation.labels)
    if selected.grey and not preserves_contrast_in_grey(target, image_size):
        selected = dataclasses.replace(selected, grey=False, colour=True)
    return dataclasses.replace(selected, flips=flips), float(correct.mean())


def select_backbone_augmentations(
    source: LabelledDomain, extractor: BackboneFeatureExtractor, seed: int, test_flips: bool
) -> tuple[AugmentationConfig, float]:
    """Whether flips are admissible, which needs `test_flips`, and the validation accuracy of a linear probe."""
    class_count = len(source.class_names)
    sample = source.subsample_per_class(compute_initial_limit(class_count))
    train, validation = split_stratified(sample, seed)
    if not len(validation):
        return AugmentationConfig(), 0.0
    probe = fit_ridge_probe(extractor.extract_features(train), train.labels, class_count)

    def score_view(view: View) -> np.ndarray:
        return probe(extractor.extract_features(validation, view)).argmax(1) == validation.labels

    correct = score_view(View())
    flips = test_flips and preserves_recall(correct, score_view(View(flipped=True)), validation.labels)
    return AugmentationConfig(flips=flips), float(correct.mean())


def split_stratified(source: LabelledDomain, seed: int) -> tuple[LabelledDomain, LabelledDomain]:
    """Training images, and about a quarter of each class for validation."""
    validation_mask = np.zeros(len(source), bool)
    for label in np.flatnonzero(source.class_counts):
        members = np.flatnonzero(source.labels == label)
        fraction = min(0.25, max(30, MAX_VALIDATION_IMAGE_COUNT / len(source.class_names)) / len(members))
        validation_mask[members] = source.subset(members).create_holdout_mask(fraction, seed)
    return source.subset(~validation_mask), source.subset(validation_mask)


def preserves_contrast_in_grey(domain: Domain, image_size: int) -> bool:
    """Whether nearly every image keeps most of its spatial variance when its channels are averaged."""
    images = domain.sample(1000).images(image_size)
    grey_variances, variances = images.mean(3).var((1, 2)), images.var((1, 2)).mean(1)
    # The offset of one intensity level gives a constant image the ratio 1.
    return bool(np.quantile((grey_variances + 1) / (variances + 1), GREY_VARIANCE_QUANTILE) >= MIN_GREY_VARIANCE_RATIO)


def preserves_recall(correct_before: np.ndarray, correct_after: np.ndarray, labels: np.ndarray) -> bool:
    """Whether no class's recall, nor their mean, falls by more than the tolerance and sampling noise explain."""
    counts = np.bincount(labels)
    changes = (correct_before & ~correct_after, correct_after & ~correct_before)
    lost, gained = (np.bincount(labels, change, len(counts)) for change in changes)
    drop, present = lost - gained, counts > 0
    class_fails = (drop > CLASS_RECALL_TOLERANCE * counts) & (drop > 2 * np.sqrt(lost + gained))
    return not class_fails.any() and bool(np.mean(drop[present] / counts[present]) <= MEAN_RECALL_TOLERANCE)


def _augment(images: tf.Tensor, rng: StatelessRng, config: AugmentationConfig) -> tf.Tensor:
    # Strong augmentation would slow a short training and add noise to the comparison.
    return augmentation.apply_random_flips(augmentation.augment_weakly(images, rng, config), rng, config)
