"""The composition of the classifier's batches: source, pseudo-labelled target and fakes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from middlegan_tf.data import augmentation, pixels
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import Domain, LabelledDomain, select_round_robin
from middlegan_tf.data.labels import encode_one_hot, parse_pseudo_labels
from middlegan_tf.data.pipeline import (
    BatchFunction,
    StatelessRng,
    build_dataset,
    build_sampler,
    compute_balancing_weights,
)
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.errors import InputError

# Of a batch's real images. The target is what the model is for.
TARGET_FRACTION = 0.8
# By default a fake counts as one target image, up to this many fakes and this fraction of each batch.
MAX_COUNTED_FAKES, MAX_FAKE_FRACTION = 1000, 0.5
# Halfway between the classes' own frequencies and equal ones, so that rare classes are learnt.
CLASS_BALANCING_STRENGTH = 0.5
# Target images that the user labelled are oversampled by this factor, up to this fraction of the target's rows.
LABELLED_TARGET_OVERSAMPLING, MAX_LABELLED_TARGET_FRACTION = 3, 0.2


@dataclasses.dataclass(frozen=True)
class MixtureComponent:
    """Images that fill `fraction` of each batch. `targets` holds a class index or a row of probabilities for each.

    `logits` are the labeller's, where it has a linear head. They keep the similarities that probabilities round to 0.
    """

    domain: Domain
    targets: np.ndarray
    fraction: float
    logits: np.ndarray | None = None

    @property
    def is_pseudo_labelled(self) -> bool:
        return self.targets.ndim == 2

    @property
    def labels(self) -> np.ndarray:
        return self.targets if self.targets.ndim == 1 else self.targets.argmax(1)

    @property
    def sampling_weights(self) -> np.ndarray:
        weights = compute_balancing_weights(self.labels, CLASS_BALANCING_STRENGTH)
        return weights / weights.sum()

    def get_probabilities(self, num_classes: int) -> np.ndarray:
        return self.targets.astype(np.float32) if self.targets.ndim == 2 else encode_one_hot(self.targets, num_classes)

    def subset(self, indices: np.ndarray) -> "MixtureComponent":
        logits = None if self.logits is None else self.logits[indices]
        return MixtureComponent(self.domain.subset(indices), self.targets[indices], self.fraction, logits)

    def subsample_stratified(self, count: int) -> "MixtureComponent":
        """At most `count` images, taken from the classes in round-robin order."""
        return self.subset(np.sort(select_round_robin(self.domain.digests, self.labels, count)))


def compute_fake_fraction(fake_count: int, target_count: int) -> float:
    """The default fraction of fakes. It grows as the target shrinks, since a classifier overfits a small target."""
    counted = min(fake_count, MAX_COUNTED_FAKES)
    return min(MAX_FAKE_FRACTION, counted / (counted + target_count))


def build_mixture(
    source: LabelledDomain,
    target: Domain,
    pseudo_labels: np.ndarray,
    fakes: LabelledDomain | None,
    fake_fraction: float | None,
    labelled_target: LabelledDomain | None = None,
    labeller_logits: np.ndarray | None = None,
) -> list[MixtureComponent]:
    fake_fraction = (fake_fraction or compute_fake_fraction(len(fakes), len(target))) if fakes else 0
    real_fraction = 1 - fake_fraction
    target_fraction = real_fraction * TARGET_FRACTION
    labelled_fraction = min(
        MAX_LABELLED_TARGET_FRACTION, LABELLED_TARGET_OVERSAMPLING * len(labelled_target or ()) / len(target)
    )
    optional = ((labelled_target, target_fraction * labelled_fraction), (fakes, fake_fraction))
    return [
        MixtureComponent(source, source.labels, real_fraction * (1 - TARGET_FRACTION)),
        MixtureComponent(target, pseudo_labels, target_fraction * (1 - labelled_fraction), labeller_logits),
        *(MixtureComponent(domain, domain.labels, fraction) for domain, fraction in optional if domain),
    ]


def mixed_batches(
    source: Any,
    target: Any,
    pseudo_labels: npt.ArrayLike,
    fakes: tuple[np.ndarray, np.ndarray] | None = None,
    *,
    image_size: int,
    batch_size: int = 64,
    fake_fraction: float = 0.125,
    seed: int = 0,
) -> tf.data.Dataset:
    """An infinite dataset for any classifier's `fit`: RGB images in [-1, 1] and a row of probabilities for each.

    `fakes` is what `MiddleGAN.generate` returns, and fills `fake_fraction` of each batch. Every image is mildly warped.
    """
    if not 0 < fake_fraction < 1:
        raise InputError(f"`fake_fraction` should be between 0 and 1. Received {fake_fraction}.")
    source, target = read_labelled(source), read_unlabelled(target)
    probabilities = parse_pseudo_labels(pseudo_labels, len(target), source.class_names)
    fake_domain = None
    if fakes is not None:
        fake_domain = read_unlabelled(pixels.unscale(fakes[0]), "The fakes").with_labels(fakes[1], source.class_names)
    mixture = build_mixture(source, target, probabilities, fake_domain, fake_fraction)
    class_count = len(source.class_names)
    make_batch = build_mixture_batch_function(mixture, image_size, class_count, batch_size, AugmentationConfig())
    return build_dataset(make_batch, seed, tf.data.Dataset.counter())


def build_mixture_batch_function(
    mixture: Sequence[MixtureComponent],
    image_size: int,
    num_classes: int,
    batch_size: int,
    augmentation_config: AugmentationConfig | None,
) -> BatchFunction:
    """Batches of images and probabilities. With no `augmentation_config` the images are not augmented."""
    row_counts = allocate_rows([component.fraction for component in mixture], batch_size)
    samplers = [
        (build_sampler(component.domain, image_size, component.sampling_weights), tf.constant(component.targets), count)
        for component, count in zip(mixture, row_counts, strict=True)
        if count
    ]

    def make_batch(rng: StatelessRng) -> tuple[tf.Tensor, tf.Tensor]:
        images, probabilities = [], []
        for sample, targets, count in samplers:
            sampled, indices = sample(rng, count)
            rows = tf.gather(targets, indices)
            images.append(sampled)
            probabilities.append(tf.one_hot(rows, num_classes) if rows.shape.rank == 1 else tf.cast(rows, tf.float32))
        batch = tf.concat(images, 0)
        if augmentation_config:
            batch = augmentation.augment_for_classifier(batch, rng, augmentation_config)
        return batch, tf.concat(probabilities, 0)

    return make_batch


def allocate_rows(fractions: Sequence[float], batch_size: int) -> list[int]:
    """Each component's row count. However small its fraction, it gets one row if another can spare it."""
    counts = np.diff(np.round(np.cumsum([0, *fractions]) * batch_size).astype(int))
    for index in np.flatnonzero(counts == 0):
        if counts.max() > 1:
            counts[counts.argmax()] -= 1
            counts[index] = 1
    return counts.tolist()
