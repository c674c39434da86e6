"""Progressive sampling (Provost et al., 1999): features for only as many source images as a probe needs."""

import numpy as np

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.models.ridge import fit_ridge_probe
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor

INITIAL_IMAGE_COUNT, MIN_IMAGES_PER_CLASS = 400, 12
# A class has converged if halving the sample changes at most this fraction of its predictions.
MAX_CHANGED_FRACTION = 0.05
MAX_TARGET_IMAGE_COUNT = 5000


def compute_initial_limit(class_count: int) -> int:
    """The number of images per class in the first sample."""
    return max(MIN_IMAGES_PER_CLASS, INITIAL_IMAGE_COUNT // class_count)


def select_class_limits(extractor: BackboneFeatureExtractor, source: LabelledDomain, target: Domain) -> np.ndarray:
    """An image count per class, doubled until a source probe's predictions of that class in `target` converge."""
    class_count, source = len(source.class_names), extractor.subsample_source(source)
    limits, target = np.full(class_count, compute_initial_limit(class_count)), target.sample(MAX_TARGET_IMAGE_COUNT)
    if (limits >= source.class_counts).all():
        return limits
    target_features = extractor.extract_features(target)

    def predict_labels(limits: np.ndarray) -> np.ndarray:
        training_set = extractor.extract_training_set(source.subsample_per_class(limits))
        return fit_ridge_probe(*training_set, class_count)(target_features).argmax(1)

    while (has_more_images := limits < source.class_counts).any():
        labels = np.stack([predict_labels(limits // 2), predict_labels(limits)])
        counts, changed_counts = (
            np.bincount(each.ravel(), minlength=class_count) for each in (labels, labels[:, labels[0] != labels[1]])
        )
        # Too few predictions can't show convergence.
        is_growing = has_more_images & (np.maximum(changed_counts, 1) > MAX_CHANGED_FRACTION * counts)
        if not is_growing.any():
            break
        limits[is_growing] *= 2
    return limits
