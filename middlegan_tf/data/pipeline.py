"""tf.data pipelines in which every batch is a function of the seed and the step."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.utils.class_weight import compute_sample_weight

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.utils import runtime

MAX_DEFAULT_SIZE = 128


class StatelessRng:
    """Stateless random numbers: the n-th sample for a given seed and step is always the same."""

    def __init__(self, seed: int, step: tf.Tensor | int, first_stream: int = 0) -> None:
        self.step = tf.cast(step, tf.int64)
        self._streams = itertools.count(seed * 2**16 + first_stream)

    def _get_next_seed(self) -> tf.Tensor:
        return tf.stack([tf.constant(next(self._streams), tf.int64), self.step])

    def uniform(self, shape: Any, low: float = 0, high: float = 1, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self._get_next_seed(), low, high, dtype)

    def normal(self, shape: Any) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self._get_next_seed())

    def choice(self, cumulative: tf.Tensor, count: int) -> tf.Tensor:
        """Sample `count` indices in proportion to the weights whose float64 cumulative sum is `cumulative`."""
        positions = self.uniform([count], dtype=tf.float64) * cumulative[-1]
        return tf.ensure_shape(tf.searchsorted(cumulative, positions, side="right"), [count])


# Creates one step's batch. It depends on no earlier step, so training can resume at any step.
BatchFunction = Callable[[StatelessRng], Any]


def build_dataset(make_batch: BatchFunction, seed: int, steps: tf.data.Dataset) -> tf.data.Dataset:
    """Return a prefetched dataset with one batch for each step number in `steps`."""
    options = tf.data.Options()
    # Every worker creates the global batch and keeps its shard, so the worker count changes nothing.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return runtime.disable_autotuning(
        steps.map(lambda step: make_batch(StatelessRng(seed, step))).prefetch(2).with_options(options)
    )


def build_sampler(
    domain: Domain, size: int, weights: np.ndarray | None = None
) -> Callable[[StatelessRng, int], tuple[tf.Tensor, tf.Tensor]]:
    """Build a function that samples images in proportion to `weights`, and returns them in [-1, 1] with indices."""
    read_images = domain.build_reader(size)
    cumulative = tf.constant(np.cumsum(np.ones(len(domain)) if weights is None else weights, dtype=np.float64))

    def sample_images(rng: StatelessRng, count: int) -> tuple[tf.Tensor, tf.Tensor]:
        indices = rng.choice(cumulative, count)
        return pixels.scale(read_images(indices)), indices

    return sample_images


def compute_balancing_weights(labels: np.ndarray, strength: float = 1.0) -> np.ndarray:
    """Return sample weights that sum to 1 within each class at `strength` 1, and are all 1 at `strength` 0."""
    return (compute_sample_weight("balanced", labels) * len(np.unique(labels)) / len(labels)) ** strength


def build_paired_batch_function(source: Domain, target: Domain, batch_size: int, image_size: int) -> BatchFunction:
    """Build batches whose i-th source and target images have the same class. An unlabelled domain is one class."""
    source_sampler, target_sampler = _ClassSampler(source, image_size), _ClassSampler(target, image_size)
    cumulative_weights = tf.constant(np.cumsum(source_sampler.counts > 0, dtype=np.float64))

    def make_batch(rng: StatelessRng) -> dict[str, tf.Tensor]:
        labels = rng.choice(cumulative_weights, batch_size)
        return {
            "source": source_sampler.sample_images(rng, labels),
            "target": target_sampler.sample_images(rng, labels),
            "labels": labels,
            "has_target": tf.cast(tf.gather(target_sampler.counts, labels) > 0, tf.float32),
        }

    return make_batch


class _ClassSampler:
    def __init__(self, domain: Domain, size: int) -> None:
        self.counts, self.order = np.array([len(domain)]), np.arange(len(domain))
        if isinstance(domain, LabelledDomain):
            self.counts, self.order = domain.class_counts, np.argsort(domain.labels, kind="stable")
        self.read_images, self.size = domain.build_reader(size), size

    def sample_images(self, rng: StatelessRng, labels: tf.Tensor) -> tf.Tensor:
        """Sample one image for each of `labels`. It is all zeros for a class without images."""
        if not len(self.order):
            return tf.zeros((len(labels), self.size, self.size, 3))
        counts, starts = tf.gather(self.counts, labels), tf.gather(np.cumsum(self.counts) - self.counts, labels)
        offsets = rng.uniform(labels.shape, 0, 2**62, tf.int64) % tf.maximum(counts, 1)
        images = pixels.scale(
            self.read_images(tf.gather(self.order, tf.minimum(starts + offsets, len(self.order) - 1)))
        )
        return images * tf.cast(counts > 0, tf.float32)[:, None, None, None]


def by_class(
    source: Any,
    target: Any,
    *,
    batch_size: int = 64,
    image_size: int | None = None,
    steps_per_epoch: int | None = None,
    initial_epoch: int = 0,
    seed: int = 0,
) -> tf.data.Dataset:
    """Build batches for `MiddleGAN.fit` that pair source and target images of the same class.

    Args:
        source: Labelled images, in any form that `adapt` takes.
        target: Pseudo-labelled images, matched to the source's classes by name. It may lack classes.
            If both are unlabelled `Domain`s, images are paired at random, for a GAN with no classes.
        batch_size: Pairs per batch. Classes are equally likely.
        image_size: Side in pixels. By default the larger of the domains' median sides, up to 128.
        steps_per_epoch: By default, enough batches to cover the larger domain.
        initial_epoch: The epoch to start at. Each pass over the dataset is the next epoch.
        seed: The seed of every batch.

    Returns:
        A dataset of dictionaries: `source` and `target` (RGB in [-1, 1]), `labels`, and `has_target`,
        which is 0 where the target lacks the class.
    """
    if batch_size < 1:
        raise InputError(f"`batch_size` should be at least 1. Received {batch_size}.")
    if type(source) is Domain:
        target = read_unlabelled(target)
    else:
        source = read_labelled(source)
        target = read_labelled(target, "The pseudo-labelled target").align_classes(source.class_names)
    size = image_size or min(max(domain.median_side for domain in (source, target) if len(domain)), MAX_DEFAULT_SIZE)
    steps_per_epoch = steps_per_epoch or -(-max(len(source), len(target)) // batch_size)
    epochs = itertools.count(initial_epoch)

    def get_next_epoch_steps(_: tf.Tensor) -> tf.data.Dataset:
        first_step = tf.ensure_shape(
            tf.numpy_function(lambda: np.int64(next(epochs) * steps_per_epoch), [], tf.int64), ()
        )
        return tf.data.Dataset.range(first_step, first_step + steps_per_epoch)

    steps = tf.data.Dataset.range(1).flat_map(get_next_epoch_steps)
    return build_dataset(
        build_paired_batch_function(source, target, batch_size, size),
        seed,
        steps.apply(tf.data.experimental.assert_cardinality(steps_per_epoch)),
    )
