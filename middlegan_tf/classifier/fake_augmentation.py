"""The variation that the generator lacks, for a classifier of small images that has few target images."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.augmentation import AugmentationConfig, apply_random_flips, augment_strongly
from middlegan_tf.data.domain import Domain, LabelledDomain, collect_batches, compute_batch_size, concatenate_domains
from middlegan_tf.data.pipeline import StatelessRng

MAX_REFERENCE_COUNT = 1000
# Training draws from lower streams.
FIRST_STREAM = 2**14


def augment_fakes(
    fakes: LabelledDomain, source: LabelledDomain, target: Domain, config: AugmentationConfig, seed: int
) -> LabelledDomain:
    """`fakes` under the flips and inversion that `config` enables, and as many strong views of `source`."""
    flipped = transform_images(
        fakes, fakes.median_side, lambda images, rng: apply_random_flips(images, rng, config), seed
    )
    views = render_strong_views(source, len(fakes), fakes.median_side, target, config, seed)
    return concatenate_domains(flipped, views).with_labels(
        np.concatenate([flipped.labels, views.labels]), fakes.class_names
    )


def render_strong_views(
    source: LabelledDomain, count: int, size: int, target: Domain, config: AugmentationConfig, seed: int
) -> LabelledDomain:
    """`count` images of `source` under the labeller's strong augmentation, in the colours of `target`."""
    references = pixels.scale(target.sample(MAX_REFERENCE_COUNT).images(size))

    def render_views(images: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        views = augment_strongly(images, rng, config)
        return transfer_colour_statistics(views, references, rng, config.ignores_colour) if config.lighting else views

    rows = np.resize(np.random.default_rng(seed).permutation(len(source)), count)
    return transform_images(source.subset(rows), size, render_views, seed)


def transfer_colour_statistics(
    images: tf.Tensor, references: tf.Tensor, rng: StatelessRng, per_channel: bool = True
) -> tf.Tensor:
    """Give each of `images` the mean and variance of a random one of `references` (Reinhard et al., 2001).

    Without `per_channel` an image keeps its hues.
    """
    selected = tf.gather(references, rng.uniform(images.shape[:1], 0, len(references), tf.int32))
    axes = [1, 2] if per_channel else [1, 2, 3]
    (mean, variance), (new_mean, new_variance) = (
        tf.nn.moments(each, axes, keepdims=True) for each in (images, selected)
    )
    return (images - mean) * tf.sqrt(new_variance / (variance + 1e-6)) + new_mean


def transform_images(
    domain: LabelledDomain, size: int, transform: Callable[[tf.Tensor, StatelessRng], tf.Tensor], seed: int
) -> LabelledDomain:
    """`domain` under `transform`, which receives batches of one size, in [-1, 1]."""
    batch_size = compute_batch_size(size)

    def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(domain), batch_size):
            batch = domain.subset(np.arange(start, start + batch_size) % len(domain))
            images = transform(pixels.scale(batch.images(size)), StatelessRng(seed, start, FIRST_STREAM))
            yield pixels.unscale(images).numpy()[: len(domain) - start], batch.labels[: len(domain) - start]

    return collect_batches(iterate_batches(), domain.class_names)
