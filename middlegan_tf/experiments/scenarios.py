"""Variants of a task: targets with other class frequencies or sizes, and simulated changes of camera."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.data.pipeline import compute_balancing_weights
from middlegan_tf.data.readers import read_unlabelled

MAX_CAMERA_IMAGE_SIZE, MAX_CAMERA_IMAGE_COUNT = 224, 5000


class Splits(NamedTuple):
    """`test_weights` holds each test image's weight in the score, or is `None` for equal weights."""

    source: LabelledDomain
    target: LabelledDomain
    test: LabelledDomain
    is_full: bool
    test_weights: np.ndarray | None = None


Scenario = Callable[[Splits, np.random.Generator], Splits]


def _resample_classes(domain: LabelledDomain, frequencies: np.ndarray, rng: np.random.Generator) -> LabelledDomain:
    """All of the most frequent class, and of the others as many as `frequencies` asks for and `domain` has."""
    counts = np.ceil(frequencies / frequencies.max() * domain.class_counts[frequencies.argmax()]).astype(int)
    members = [rng.permutation(np.flatnonzero(domain.labels == label))[:count] for label, count in enumerate(counts)]
    return domain.subset(np.concatenate(members))


def _weight_test_classes(splits: Splits, frequencies: np.ndarray) -> Splits:
    """Weighting gives the score of a resampled test set, with less noise."""
    labels = splits.test.labels
    return splits._replace(test_weights=frequencies[labels] * compute_balancing_weights(labels))


def _shift_labels(splits: Splits, rng: np.random.Generator, max_ratio: float, absent_fraction: float) -> Splits:
    ranks = rng.permutation(len(splits.source.class_names))
    frequencies = max_ratio ** (-ranks / ranks.max()) * (ranks >= int(absent_fraction * len(ranks)))
    return _weight_test_classes(splits._replace(target=_resample_classes(splits.target, frequencies, rng)), frequencies)


def _subsample_target(splits: Splits, rng: np.random.Generator, count: int) -> Splits:
    return splits._replace(target=splits.target.subset(rng.permutation(len(splits.target))[:count]))


def _remove_shift(splits: Splits, rng: np.random.Generator) -> Splits:
    target_mask = splits.target.create_holdout_mask(0.5, int(rng.integers(2**31)))
    return splits._replace(source=splits.target.subset(~target_mask), target=splits.target.subset(target_mask))


def _make_one_class_dominant(splits: Splits, rng: np.random.Generator) -> Splits:
    """As in inspection: one class is 95% of both domains, two are rare, and the score is mean recall."""
    ranks = rng.permutation(len(splits.source.class_names))
    frequencies = np.where(ranks == 0, 95, 2.5) * (ranks < 3)
    source, target = (_resample_classes(domain, frequencies, rng) for domain in (splits.source, splits.target))
    return _weight_test_classes(splits._replace(source=source, target=target), 1.0 * (ranks < 3))


def _simulate_camera(transform: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> Scenario:
    """A scenario that passes each target and test image, as floats from 0 to 255, through `transform`."""

    def transform_domain(domain: LabelledDomain, rng: np.random.Generator) -> LabelledDomain:
        domain = domain.sample(MAX_CAMERA_IMAGE_COUNT)
        images = domain.images(min(domain.median_side, MAX_CAMERA_IMAGE_SIZE))
        transformed = [transform(image.astype(np.float32), rng).clip(0, 255).astype(np.uint8) for image in images]
        return read_unlabelled(np.stack(transformed)).with_labels(domain.labels, domain.class_names)

    return lambda splits, rng: splits._replace(
        target=transform_domain(splits.target, rng), test=transform_domain(splits.test, rng)
    )


def _zoom_out(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    margin = len(image) // 4
    padded = np.pad(image, ((margin, margin), (margin, margin), (0, 0)), "edge").astype(np.uint8)
    return pixels.resize(padded[None], len(image)).numpy()[0]


SCENARIOS: dict[str, Scenario] = {
    "skewed": lambda splits, rng: _shift_labels(splits, rng, max_ratio=20.0, absent_fraction=0),
    "partial": lambda splits, rng: _shift_labels(splits, rng, max_ratio=1.0, absent_fraction=1 / 3),
    "skewed-partial": lambda splits, rng: _shift_labels(splits, rng, max_ratio=20.0, absent_fraction=1 / 3),
    "fifty": lambda splits, rng: _subsample_target(splits, rng, 50),
    "hundred": lambda splits, rng: _subsample_target(splits, rng, 100),
    "same": _remove_shift,
    "dominant": _make_one_class_dominant,
    "blur": _simulate_camera(lambda image, _: ndimage.gaussian_filter(image, (len(image) / 50,) * 2 + (0,))),
    "colour-cast": _simulate_camera(lambda image, _: image * (0.9, 0.65, 0.4) + (40, 20, 0)),
    "noise": _simulate_camera(lambda image, rng: image + rng.normal(0, 40, image.shape)),
    "zoom": _simulate_camera(_zoom_out),
}
