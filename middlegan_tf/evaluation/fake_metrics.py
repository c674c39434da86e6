"""Metrics of fakes, and whether the classifier should train on them. No target label is used."""

import dataclasses
from collections.abc import Callable

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import euclidean_distances, polynomial_kernel

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain, LabelledDomain, compute_batch_size
from middlegan_tf.data.pipeline import compute_balancing_weights
from middlegan_tf.models.ridge import fit_ridge_probe

MAX_SAMPLE_SIZE, THUMBNAIL_SIZE, FOLD_COUNT = 1500, 16, 4
# As a fraction of the real images' diversity. Below it the GAN is in mode collapse.
MIN_DIVERSITY = 0.25
# As chance-corrected accuracy.
MIN_CLASS_FIDELITY = 0.4


@dataclasses.dataclass(frozen=True)
class FakeMetrics:
    """The fields are report keys, which docs/report.md defines. `None` is a metric that needs more images."""

    kid_to_source: float | None
    kid_to_target: float | None
    kid_between_domains: float | None
    undecided: float
    undecided_on_real: float
    class_fidelity: float
    diversity: float | None
    distance_to_nearest: float | None
    agreement_gain: float
    agreement_error: float

    @property
    def is_collapsed(self) -> bool:
        return self.diversity is not None and self.diversity < MIN_DIVERSITY

    def get_failure_reason(self, class_count: int) -> str | None:
        """Why the GAN has failed, or `None`."""
        if self.is_collapsed:
            return "the GAN collapsed to a few images"
        if self.class_fidelity < 1 / class_count + MIN_CLASS_FIDELITY * (1 - 1 / class_count):
            return f"only {self.class_fidelity:.0%} of the fakes are classified as their own class"
        return None

    def get_rejection_reason(self, class_count: int) -> str | None:
        """Why these fakes would not help, or `None`."""
        reason = self.get_failure_reason(class_count)
        if not reason and self.agreement_gain < -2 * self.agreement_error:
            return "they lower a linear probe's agreement with the labeller"
        return reason


def assess_fakes(
    fakes: LabelledDomain,
    source: LabelledDomain,
    target: LabelledDomain,
    extract_features: Callable[[Domain], np.ndarray],
    fake_fraction: float,
) -> tuple[FakeMetrics, LabelledDomain]:
    """The metrics of `fakes`, and those that a probe assigns to their own class. `target` holds pseudo-labels."""
    class_count = len(source.class_names)
    real_domains = [domain.sample(MAX_SAMPLE_SIZE) for domain in (source, target)]
    source_features, target_features, fake_features = map(extract_features, (*real_domains, fakes))
    real_features = np.concatenate([source_features, target_features])
    real_labels = np.concatenate([domain.labels for domain in real_domains])
    target_mask = np.arange(len(real_labels)) >= len(source_features)

    probe = fit_ridge_probe(real_features, real_labels, class_count)
    class_consistent_mask = probe(fake_features).argmax(1) == fakes.labels
    consistent_fakes = (fake_features[class_consistent_mask], fakes.labels[class_consistent_mask])
    gains = _cross_validate_gains(
        real_features, real_labels, target_mask, *consistent_fakes, class_count, fake_fraction
    )
    domain_classifier = LogisticRegression(C=100, class_weight="balanced", max_iter=1000)
    domain_classifier.fit(real_features, target_mask)

    fake_sample = fakes.sample(MAX_SAMPLE_SIZE)
    fake_thumbnails, *real_thumbnails = (
        _compute_thumbnails(domain, fakes.median_side) for domain in (fake_sample, *real_domains)
    )
    fake_distance = _compute_intra_class_distance(fake_thumbnails, fake_sample.labels)
    real_distances = [
        distance
        for thumbnails, domain in zip(real_thumbnails, real_domains, strict=True)
        if (distance := _compute_intra_class_distance(thumbnails, domain.labels))
    ]
    metrics = FakeMetrics(
        kid_to_source=compute_kid(fake_features[:MAX_SAMPLE_SIZE], source_features),
        kid_to_target=compute_kid(fake_features[:MAX_SAMPLE_SIZE], target_features),
        kid_between_domains=compute_kid(source_features, target_features),
        undecided=_compute_domain_confusion(domain_classifier, fake_features),
        undecided_on_real=_compute_domain_confusion(domain_classifier, real_features),
        class_fidelity=float(class_consistent_mask.mean()),
        diversity=fake_distance / min(real_distances) if real_distances and fake_distance is not None else None,
        distance_to_nearest=_compute_nearest_neighbour_ratio(fake_thumbnails, np.concatenate(real_thumbnails)),
        agreement_gain=float(gains.mean()),
        agreement_error=float(gains.std() / np.sqrt(len(gains))),
    )
    return metrics, fakes.subset(class_consistent_mask)


def compute_kid(first: np.ndarray, second: np.ndarray) -> float | None:
    """The unbiased kernel distance of Binkowski et al. (2018), between sets of unit-length features."""
    if min(len(first), len(second)) < 2:
        return None
    within = sum(polynomial_kernel(rows, gamma=1)[~np.eye(len(rows), dtype=bool)].mean() for rows in (first, second))
    return float(within - 2 * polynomial_kernel(first, second, gamma=1).mean())


def _compute_domain_confusion(domain_classifier: LogisticRegression, features: np.ndarray) -> float:
    return float(2 * domain_classifier.predict_proba(features).min(1).mean())


def _cross_validate_gains(
    real_features: np.ndarray,
    real_labels: np.ndarray,
    target_mask: np.ndarray,
    fake_features: np.ndarray,
    fake_labels: np.ndarray,
    class_count: int,
    fake_fraction: float,
) -> np.ndarray:
    """For each held-out target image: 1 if only a probe with fakes gives its pseudo-label, -1 if only one without."""
    gains = []
    for fold in range(min(FOLD_COUNT, target_mask.sum()) if len(fake_features) else 0):
        test_mask = target_mask & ((np.cumsum(target_mask) - 1) % FOLD_COUNT == fold)
        real_weights, fake_weights = map(compute_balancing_weights, (real_labels[~test_mask], fake_labels))
        fake_weights *= fake_fraction / (1 - fake_fraction) * real_weights.sum() / fake_weights.sum()
        real_set = (real_features[~test_mask], real_labels[~test_mask], real_weights)
        fake_set = (fake_features, fake_labels, fake_weights)
        combined_set = [np.concatenate(pair) for pair in zip(real_set, fake_set, strict=True)]
        correct_before, correct_after = (
            fit_ridge_probe(features, labels, class_count, weights)(real_features[test_mask]).argmax(1)
            == real_labels[test_mask]
            for features, labels, weights in (real_set, combined_set)
        )
        gains.append(correct_after.astype(int) - correct_before)
    return np.concatenate(gains or [[0]])


def _compute_thumbnails(domain: Domain, cached_size: int) -> np.ndarray:
    """Flat grey thumbnails, standardized because the GAN may have trained without brightness and contrast."""
    batches = domain.split_into_chunks(compute_batch_size(cached_size))
    thumbnails = [pixels.resize(batch.images(cached_size), THUMBNAIL_SIZE) for batch in batches]
    grey = np.concatenate(thumbnails).mean(-1).reshape(len(domain), -1)
    return (grey - grey.mean(1, keepdims=True)) / np.sqrt(grey.var(1, keepdims=True) + 64)


def _compute_intra_class_distance(thumbnails: np.ndarray, labels: np.ndarray) -> float | None:
    pair_mask = (labels[:, None] == labels) & ~np.eye(len(labels), dtype=bool)
    return float(euclidean_distances(thumbnails)[pair_mask].mean()) if pair_mask.any() else None


def _compute_nearest_neighbour_ratio(fakes: np.ndarray, reals: np.ndarray) -> float | None:
    """The distance from a fake to its nearest real image, as a multiple of that from a real image to another."""
    real_distance = np.median(np.partition(euclidean_distances(reals), 1)[:, 1])
    return float(np.median(euclidean_distances(fakes, reals).min(1)) / real_distance) if real_distance else None
