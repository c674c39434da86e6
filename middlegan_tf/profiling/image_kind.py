"""Selecting the kind of image, and with it the default labeller, without target labels."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import compute_balancing_weights
from middlegan_tf.profiling.feature_extractors import FeatureExtractor
from middlegan_tf.settings import LabellerSettings
from middlegan_tf.training.trainer import Trainer

ImageKind = Literal["small", "photographs", "marks"]
# From a kind to the accuracy of its model.
Validator = Callable[[ImageKind], float]
# The default labeller of each image kind. Asking for one of these labellers also fixes the kind.
LABELLER_NAMES: dict[ImageKind, str] = {"small": "small", "photographs": "features", "marks": "marks"}
# Above this side the small CNN would see too little of the image.
MAX_SMALL_SIDE = 128
# Below this side the small CNN sees most of the pixels.
MIN_DETAILED_SIDE = 48
# Maxima change much with the camera, so they must be clearly more accurate.
MARKS_MARGIN = 0.1
# In chance-corrected accuracy. The small CNN's trial is short, so its threshold is lower.
ACCURACY_THRESHOLDS: dict[ImageKind, float] = {"small": 0.65, "photographs": 0.8, "marks": 0.8}
MAX_REVERSE_IMAGE_COUNT = 3000


def select_image_kind(
    source: LabelledDomain,
    target: Domain,
    settings: LabellerSettings,
    validate_on_source: Validator,
    validate_on_target: Validator,
) -> tuple[ImageKind, str]:
    """The kind and the reason for it. Kinds are tried in turn until one is accurate, and an earlier one wins a tie.

    A CNN that trains from scratch on downscaled images can fit the source by a cue that the target lacks, such as a
    stain's colour. So for detailed images, kinds are compared by `validate_on_target`.
    """
    for kind, name in LABELLER_NAMES.items():
        if name == settings.name:
            return kind, "it was requested"
    side, chance = min(source.median_side, target.median_side), 1 / len(source.class_names)
    is_simple = side <= MAX_SMALL_SIDE and any(domain.is_grey(settings.image_size) for domain in (source, target))
    is_detailed = side >= MIN_DETAILED_SIDE
    candidates: list[ImageKind] = ["small", "photographs"] if is_simple else ["photographs", "small"]
    if is_detailed:
        candidates.append("marks")

    def is_accurate(kind: ImageKind, accuracy: float) -> bool:
        return (accuracy - chance) / (1 - chance) >= ACCURACY_THRESHOLDS[kind]

    scores = dict[ImageKind, float]()

    def select_best_kind() -> ImageKind:
        return max(scores, key=lambda tried: scores[tried] - MARKS_MARGIN * (tried == "marks"))

    for candidate in candidates:
        scores[candidate] = validate_on_source(candidate)
        # Pretrained features that separate the classes transfer best, and the other trials take minutes.
        if candidate == candidates[0] == "photographs" and is_accurate(candidate, scores[candidate]):
            return candidate, _describe_scores("on held-out source images", scores)
        if is_detailed and select_best_kind() != candidate:
            # Reverse validation adds the target's errors to those on the source, so this kind can't win.
            del scores[candidate]
        elif is_detailed:
            scores[candidate] = validate_on_target(candidate)
        kind = select_best_kind()
        if is_accurate(kind, scores[kind]):
            break
    return kind, _describe_scores("in reverse validation" if is_detailed else "on held-out source images", scores)


def compute_reverse_accuracy(
    name: str, extractor: FeatureExtractor, source: LabelledDomain, target: Domain, trainer: Trainer
) -> float:
    """Reverse validation (Zhong et al., 2010): mean recall on `source` of a probe that learned `target`'s labels
    from a probe of `source`."""
    target, test = target.sample(MAX_REVERSE_IMAGE_COUNT), source.sample(MAX_REVERSE_IMAGE_COUNT)
    pseudo_labels = extractor.fit_probe(f"forward_{name}", source, trainer)(target).argmax(1)
    reverse_probe = extractor.fit_probe(
        f"reverse_{name}", target.with_labels(pseudo_labels, source.class_names), trainer
    )
    return float(
        np.average(reverse_probe(test).argmax(1) == test.labels, weights=compute_balancing_weights(test.labels))
    )


def _describe_scores(method: str, scores: dict[ImageKind, float]) -> str:
    return f"{method} " + " and ".join(f"`{LABELLER_NAMES[kind]}` scores {score:.0%}" for kind, score in scores.items())
