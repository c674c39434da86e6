"""Fitting the classifier's linear head in closed form, on cached features of its frozen backbone."""

from collections.abc import Sequence

import keras
import numpy as np
from scipy import special

from middlegan_tf.classifier.config import create_backbone
from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.classifier.mixture import MixtureComponent
from middlegan_tf.models.feature_cache import CachedFeatures
from middlegan_tf.models.ridge import PROBE_PENALTY, RidgeRegression
from middlegan_tf.settings import ClassifierSettings

# Ridge scores lie near [0, 1], so they are scaled before the softmax. Calibration refines this.
LOGIT_SCALE = 12.0
# Budgets for the whole mixture, divided by fraction: images, and images of the components with true labels.
MAX_IMAGE_COUNT, MAX_LABELLED_IMAGE_COUNT = 20_000, 8000
MIN_IMAGES_PER_CLASS = 48
# Added to a feature's variance as a fraction of its layer's mean variance, so that a nearly constant one stays small.
VARIANCE_FLOOR = 0.1
EPSILON = 1e-12


class LinearHead:
    """The ridge regression of `targets` on `features` times `scales`.

    `features` has a row for each image of `mixture`, and is overwritten.
    """

    def __init__(
        self,
        mixture: Sequence[MixtureComponent],
        features: np.ndarray,
        scales: np.ndarray,
        targets: np.ndarray,
        penalty: float,
    ) -> None:
        self.digests, self._scales = np.concatenate([each.domain.digests for each in mixture]), scales
        weights = np.concatenate([each.sampling_weights * each.fraction for each in mixture])
        features *= scales
        self._regression, self._penalty = RidgeRegression(features, targets, len(weights) * weights, penalty), penalty

    def set_penalty(self, penalty: float) -> None:
        if penalty != self._penalty:
            self._regression.solve(penalty)
            self._penalty = penalty

    def copy_weights(self, classifier: keras.Model) -> None:
        """Set the layer "logits" of `classifier`."""
        kernel, bias = self._regression.kernel * self._scales[:, None], self._regression.bias
        classifier.get_layer("logits").set_weights([LOGIT_SCALE * kernel, LOGIT_SCALE * bias])

    def predict_held_out(self, digests: np.ndarray) -> np.ndarray:
        """For each of `digests`, the probabilities of the head that is fitted without any copy of that image."""
        order = np.argsort(self.digests, kind="stable")
        unique_digests, inverse = np.unique(digests, return_inverse=True)
        starts, stops = (np.searchsorted(self.digests[order], unique_digests, side) for side in ("left", "right"))
        groups = [order[start:stop] for start, stop in zip(starts, stops, strict=True)]
        scores = np.array([rows[0] for rows in self._regression.predict_leave_group_out(groups)])
        return special.softmax(LOGIT_SCALE * scores[inverse], 1).astype(np.float32)


def fit_linear_head(
    classifier: keras.Model,
    mixture: Sequence[MixtureComponent],
    config: ClassifierSettings,
    seed: int,
    extract_features: CachedFeatures | None = None,
) -> LinearHead:
    """A head for `classifier`, whose backbone must have its initial weights. `classifier` is not modified.

    Passing that backbone's `extract_features` lets the caller reuse its compiled network.
    """
    assert config.ridge
    image_size, class_count = classifier.input_shape[1], classifier.output_shape[-1]
    extract_features = extract_features or CachedFeatures(create_backbone(config, seed), classifier)
    backbone, samples = extract_features.backbone, []
    for component in mixture:
        # Every pseudo-labelled image is used, since it comes from the distribution that the model is for.
        budget = MAX_IMAGE_COUNT if component.is_pseudo_labelled else MAX_LABELLED_IMAGE_COUNT
        count = max(int(component.fraction * budget), MIN_IMAGES_PER_CLASS * class_count)
        samples.append(component.subsample_stratified(min(count, MAX_IMAGE_COUNT)))
    targets = np.concatenate([compute_regression_targets(sample, class_count) for sample in samples])
    # The features can take over a gigabyte, so they are allocated once and modified in place.
    features, row_count = np.empty((len(targets), sum(backbone.feature_layers.values())), np.float32), 0
    for sample in samples:
        for chunk in sample.domain.split_into_chunks():
            features[row_count : row_count + len(chunk)] = extract_features(chunk, image_size)
            row_count += len(chunk)
    scales = _compute_feature_scales([layer.var(0) for layer in backbone.split_features(features)])
    return LinearHead(samples, features, scales, targets, config.ridge)


def refit_linear_head(predictor: ClassifierPredictor, mixture: Sequence[MixtureComponent]) -> None:
    """Replace the head of the predictor's classifier by a ridge regression on `mixture`."""
    class_count = predictor.classifier.output_shape[-1]
    samples = [each.subsample_stratified(max(1, int(each.fraction * MAX_IMAGE_COUNT))) for each in mixture]
    features = np.concatenate([predictor.extract_features(sample.domain) for sample in samples])
    targets = np.concatenate([sample.get_probabilities(class_count) for sample in samples])
    scales = np.full_like(features[0], (features.var(0).sum() + EPSILON) ** -0.5)
    LinearHead(samples, features, scales, targets, PROBE_PENALTY).copy_weights(predictor.classifier)


def compute_regression_targets(component: MixtureComponent, class_count: int) -> np.ndarray:
    """The probabilities, averaged with the labeller's logits if there are any, scaled to a mean maximum of 1."""
    probabilities = component.get_probabilities(class_count)
    if component.logits is None:
        return probabilities
    logits = component.logits - component.logits.mean(1, keepdims=True)
    # Where propagation or a user's label has changed the class, the two classes exchange their logits.
    rows, labels, former_labels = np.arange(len(logits)), component.labels, logits.argmax(1)
    logits[rows, labels], logits[rows, former_labels] = logits[rows, former_labels], logits[rows, labels]
    return (probabilities + logits / (logits.max(1).mean() + EPSILON)) / 2


def _compute_feature_scales(layer_variances: Sequence[np.ndarray]) -> np.ndarray:
    """Factors that standardize the features, and then give each layer an equal part of a total variance of 1."""
    scales = []
    for variances in layer_variances:
        precisions = 1 / (variances + VARIANCE_FLOOR * variances.mean() + EPSILON)
        scales.append(np.sqrt(precisions / (len(layer_variances) * precisions @ variances + EPSILON)))
    return np.concatenate(scales)
