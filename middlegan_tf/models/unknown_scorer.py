"""Scoring how unlike every class an image is, from the input of a classifier's linear head.

As in ViM (Wang et al., 2022), the score adds a term from class scores, which finds classes near the known ones, to the
residual from the known images' principal subspace, which finds unrelated images.
"""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
from sklearn.utils.extmath import randomized_svd

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.labels import encode_one_hot
from middlegan_tf.data.readers import read_unlabelled
from middlegan_tf.models.inference import Predictor
from middlegan_tf.models.ridge import PROBE_PENALTY, RidgeRegression
from middlegan_tf.models.synthetic_frames import create_blank_frames
from middlegan_tf.utils.files import write_atomically

# Among the images that the detector left unmasked. Those that it masked in error add to it.
FALSE_POSITIVE_RATE = 0.015
# With too few target images for that quantile, the threshold is above the highest score by this many standard errors.
SMALL_TARGET_MARGIN = 5.0
MAX_KNOWN_IMAGE_COUNT, MAX_UNKNOWN_IMAGE_COUNT = 1500, 500
# Within the profile's first sample, whose features are cached.
SOURCE_IMAGE_COUNT, MAX_SOURCE_IMAGES_PER_CLASS = 400, 48
# The subspace has this many dimensions, and one more per class.
BASE_COMPONENT_COUNT, FOLD_COUNT = 64, 4
# In standard deviations, against 1 for the term from class scores.
RESIDUAL_WEIGHT = 0.5
# Soft labels reach this many of the detector's standard deviations below its threshold, from this masked fraction on.
SOFT_LABEL_RANGE, SOFT_LABEL_FRACTION = 2.0, 0.1
# An image is blank from this fraction of the way between the known images' cosine with a synthetic frame and 1.
BLANK_MARGIN = 1 / 3
# From that cosine to the score's unit.
BLANK_SCALE = 30.0
# No backbone's input size depends on a side above this.
MAX_FRAME_SIDE = 224
EPSILON, MIN_DEVIATION = 1e-6, 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class UnknownScorer:
    """Called on head features, it returns a score per image. A score above `threshold` means an unknown image.

    Attributes:
        centre: The known images' mean features.
        scales: A factor per feature, which standardizes it.
        kernel: A regression with an output per class, then one for unknown images.
        bias: That regression's bias.
        components: An orthonormal basis of the known images' principal subspace.
        blank_embeddings: The standardized, unit-length features of synthetic blank frames.
        term_offsets: The values of the margin, the residual and the cosine with a blank frame that give the score 0.
        term_scales: The factors from those three terms to the score.
        threshold: In the score's unit, which is about a standard deviation of the known images.
    """

    centre: np.ndarray
    scales: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    components: np.ndarray
    blank_embeddings: np.ndarray
    term_offsets: np.ndarray
    term_scales: np.ndarray
    threshold: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.compute_scores(tf.constant(features, tf.float32)).numpy()

    def compute_scores(self, features: tf.Tensor) -> tf.Tensor:
        """The scores as float32 TensorFlow operations, for use in a graph."""
        embeddings = _embed_features(features, self.centre, self.scales)
        outputs, residuals = embeddings @ self.kernel + self.bias, _compute_residuals(embeddings, self.components)
        terms = _compute_terms(outputs, residuals, embeddings @ self.blank_embeddings.T)
        margin, residual, blank = tf.unstack((terms - self.term_offsets) * self.term_scales, 3, 1)
        return tf.maximum(margin + residual, blank)

    def save(self, path: Path) -> None:
        """Write an .npz file atomically."""
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **dataclasses.asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**{**arrays, "threshold": float(arrays["threshold"])})


def _embed_features(features: tf.Tensor, centre: np.ndarray, scales: np.ndarray) -> tf.Tensor:
    return tf.math.l2_normalize((features - centre) * scales, 1)


def _compute_residuals(embeddings: tf.Tensor, components: np.ndarray) -> tf.Tensor:
    return 1 - tf.reduce_sum(tf.matmul(embeddings, components) ** 2, 1)


def _compute_terms(outputs: tf.Tensor, residuals: tf.Tensor, blank_cosines: tf.Tensor) -> tf.Tensor:
    """Columns: the margin of the unknown output over the best class's, the residual, and the highest cosine."""
    margins = outputs[:, -1] - tf.reduce_max(outputs[:, :-1], 1)
    return tf.stack([margins, residuals, tf.reduce_max(blank_cosines, 1)], 1)


class TrainingFeatures(NamedTuple):
    """Head features of distinct images. `labels` and `soft_labels` have the rows of `source`, then of `known_target`.

    `soft_labels` is the degree, from 0 to 1, to which an image counts as unknown.
    """

    source: np.ndarray
    known_target: np.ndarray
    unknown_target: np.ndarray
    blank_frames: np.ndarray
    labels: np.ndarray
    soft_labels: np.ndarray


def fit_unknown_scorer(
    extract_features: Predictor,
    source: LabelledDomain,
    known_target: LabelledDomain,
    unknown_target: Domain | None,
    detection_scores: np.ndarray | None = None,
) -> UnknownScorer:
    """Fit a scorer to samples of the domains, and to synthetic blank frames.

    Args:
        extract_features: Gives the input of the classifier's linear head.
        source: The source.
        known_target: The unmasked target images, with their pseudo-labels.
        unknown_target: The masked target images, and those that the user marked as unknown.
        detection_scores: `UnknownDetection.scores` for `known_target`, with -inf where the user gave a class.
    """
    soft_labels, target_indices = np.zeros(len(known_target)), _sample_distinct(known_target, MAX_KNOWN_IMAGE_COUNT)
    if unknown_target and detection_scores is not None:
        unknown_count, known_count = (len(np.unique(each.digests)) for each in (unknown_target, known_target))
        soft_labels = compute_soft_labels(detection_scores, unknown_count / (unknown_count + known_count))
    target = known_target.subset(target_indices)
    source = source.subsample_per_class(
        int(np.clip(SOURCE_IMAGE_COUNT // len(source.class_names), 4, MAX_SOURCE_IMAGES_PER_CLASS))
    )
    # A copy of a target image would defeat its cross-fitting.
    source = source.subset(~np.isin(source.digests, target.digests))
    unknown = unknown_target and unknown_target.subset(_sample_distinct(unknown_target, MAX_UNKNOWN_IMAGE_COUNT))
    # An extractor may select its input size from the sizes of the images in the store.
    frames = read_unlabelled(create_blank_frames(min(int(np.median(target.store.sizes.max(1))), MAX_FRAME_SIDE)))
    target_features = extract_features(target)
    source_features, unknown_features = (
        extract_features(domain) if domain else target_features[:0] for domain in (source, unknown)
    )
    labels, soft_labels = np.r_[source.labels, target.labels], np.r_[np.zeros(len(source)), soft_labels[target_indices]]
    return fit_to_features(
        TrainingFeatures(
            source_features, target_features, unknown_features, extract_features(frames), labels, soft_labels
        )
    )


def _sample_distinct(domain: Domain, count: int) -> np.ndarray:
    """The indices of at most `count` distinct images, in the order of their digests."""
    return np.unique(domain.digests, return_index=True)[1][:count]


def compute_soft_labels(detection_scores: np.ndarray, masked_fraction: float) -> np.ndarray:
    """Where the detector masks many images, those just below its threshold are mostly unknown too."""
    score_range = SOFT_LABEL_RANGE * min(1.0, masked_fraction / SOFT_LABEL_FRACTION) + EPSILON
    return np.clip(1 + detection_scores / score_range, 0, 1)


def fit_to_features(data: TrainingFeatures) -> UnknownScorer:
    """Fit a scorer, and set its threshold from scores of known images that were left out of the fit."""
    known = np.concatenate([data.source, data.known_target])
    centre, variances = known.mean(0), known.var(0)
    scales = (variances + 0.01 * variances.mean() + EPSILON**2) ** -0.5
    embeddings = _embed_features(tf.concat([known, data.unknown_target, data.blank_frames], 0), centre, scales).numpy()
    known_embeddings, blank_embeddings = embeddings[: len(known)], embeddings[-len(data.blank_frames) :].copy()
    blank_cosines = known_embeddings @ blank_embeddings.T
    targets = _build_targets(data.labels, data.soft_labels, len(embeddings))
    components, residuals = _fit_subspace(known_embeddings, data.soft_labels < 0.5, targets.shape[1] - 1)
    # Last, since it overwrites `embeddings`.
    ridge = RidgeRegression(embeddings, targets, np.ones(len(targets)), PROBE_PENALTY)
    outputs = np.concatenate(ridge.predict_leave_group_out(list(np.arange(len(known))[:, None])))
    terms = _compute_terms(tf.constant(outputs, tf.float32), residuals, blank_cosines).numpy()
    kernel, bias = ridge.kernel.astype(np.float32), ridge.bias.astype(np.float32)
    calibration = _calibrate_terms(terms, len(data.known_target))
    return UnknownScorer(centre, scales, kernel, bias, components, blank_embeddings, *calibration)


def _build_targets(labels: np.ndarray, soft_labels: np.ndarray, row_count: int) -> np.ndarray:
    """A column per class that occurs, and a last one for unknown images. The rows after `labels` are all unknown."""
    classes, indices = np.unique(labels, return_inverse=True)
    targets = np.zeros((row_count, len(classes) + 1), np.float32)
    targets[: len(labels), :-1] = encode_one_hot(indices, len(classes)) * (1 - soft_labels[:, None])
    targets[:, -1] = 1 - targets.sum(1)
    return targets


def _fit_subspace(embeddings: np.ndarray, fit_mask: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The principal components of the rows in `fit_mask`, and every row's cross-fitted residual."""
    # Far fewer components than images, so that the subspace contains no single image's features.
    count = min(BASE_COMPONENT_COUNT + class_count, fit_mask.sum() // 4, embeddings.shape[1] // 2)
    if not count:
        return np.zeros((embeddings.shape[1], 1), np.float32), np.ones(len(embeddings), np.float32)

    def fit_components(mask: np.ndarray) -> np.ndarray:
        return randomized_svd(embeddings[mask], count, n_iter=2, random_state=0)[2].T

    folds, residuals = np.cumsum(fit_mask) % FOLD_COUNT, np.empty(len(embeddings), np.float32)
    for fold in range(FOLD_COUNT):
        components = fit_components(fit_mask & (folds != fold))
        residuals[folds == fold] = _compute_residuals(embeddings[folds == fold], components)
    return fit_components(fit_mask), residuals


def _calibrate_terms(terms: np.ndarray, target_count: int) -> tuple[np.ndarray, np.ndarray, float]:
    """`term_offsets`, `term_scales` and `threshold`, from cross-fitted `terms` whose last rows are the target's."""
    # A new known image exceeds the rank-th highest of n scores with the probability rank / (n + 1).
    rank = int(FALSE_POSITIVE_RATE * (target_count + 1))
    rows = terms[-target_count:] if rank else terms
    offsets = np.median(rows[:, :2], 0)
    scales = np.array([1, RESIDUAL_WEIGHT]) / (rows[:, :2].std(0) + MIN_DEVIATION)
    scores = np.sort((rows[:, :2] - offsets) @ scales)
    margin = 0 if rank else SMALL_TARGET_MARGIN * (scores.std() + MIN_DEVIATION) / target_count**0.5
    threshold = float(scores[-max(rank, 1)] + margin)
    known_cosine = np.sort(rows[:, 2])[-max(rank, 1)]
    blank_offset = known_cosine + max(BLANK_MARGIN * (1 - known_cosine), MIN_DEVIATION) - threshold / BLANK_SCALE
    return np.r_[offsets, blank_offset].astype(np.float32), np.r_[scales, BLANK_SCALE].astype(np.float32), threshold
