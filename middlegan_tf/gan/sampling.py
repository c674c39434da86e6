"""Drawing fakes from a MiddleGAN's generator."""

from typing import Any

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain, compute_batch_size
from middlegan_tf.data.pipeline import StatelessRng
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.errors import InputError

GENERATION_BATCH_SIZE = 256


class SamplingMixin:
    """The methods of `MiddleGAN` that run only its generator."""

    generator: keras.Model
    translates: bool
    num_classes: int | None
    latent_dim: int
    image_shape: tuple[int, ...]

    def generate(
        self,
        count: int | None = None,
        *,
        labels: npt.ArrayLike | None = None,
        seed: int = 0,
        source: Any = None,
        interpolation: npt.ArrayLike = 1.0,
        image_size: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Generate `count` fakes that cycle through the classes, or one for each of `labels`.

        The translation generator makes each from a random image of that class in `source`, as `translate` does.

        Returns:
            The fakes, as float32 on the generator's scale ([-1, 1] for the built-in ones), and their labels.
        """
        if self.translates != (source is not None):
            raise InputError("`source` should be given for the generator 'translation', and for no other.")
        class_count = self.num_classes or 1
        if (count is None) == (labels is None) or (count or 0) < 0:
            raise InputError(f"Pass either a `count` of 0 or more, or `labels`. Received count={count}.")
        indices = np.arange(count or 0) % class_count if labels is None else np.asarray(labels).reshape(-1)
        if not np.isin(indices, np.arange(class_count)).all():
            raise InputError(f"`labels` should be integers from 0 to {class_count - 1}. Received {np.unique(indices)}.")
        indices = indices.astype(np.int32)
        if self.translates:
            images = _select_source_images(source, indices, self.num_classes, seed)
            return self.translate(images, interpolation, seed=seed, image_size=image_size), indices
        fakes = np.empty((len(indices), *self.image_shape), np.float32)
        for start in range(0, len(indices), GENERATION_BATCH_SIZE):
            batch = indices[start : start + GENERATION_BATCH_SIZE]
            noise = StatelessRng(seed, start).normal((len(batch), self.latent_dim))
            fakes[start : start + len(batch)] = self._call_generator(noise, tf.constant(batch), training=False)
        return fakes, indices

    def translate(
        self, images: Any, interpolation: npt.ArrayLike = 1.0, *, seed: int = 0, image_size: int | None = None
    ) -> np.ndarray:
        """Move each of `images` towards the target. One `seed` gives an image the same noise at every interpolation.

        Args:
            images: Source images, in any form that `adapt` takes.
            interpolation: From 0, the image itself, to 1, the nearest to the target. One value, or one per image.
            seed: The seed of the noise.
            image_size: The side of the fakes. By default that of `image_shape`.

        Returns:
            The fakes, as float32 in [-1, 1].
        """
        if not self.translates:
            raise InputError("`translate` needs a MiddleGAN that was built with generator='translation'.")
        domain, values = read_unlabelled(images, "The images"), np.asarray(interpolation, np.float32)
        if values.shape not in ((), (len(domain),)) or not ((values >= 0) & (values <= 1)).all():
            raise InputError(f"`interpolation` should be 1 or {len(domain)} values from 0 to 1. Received {values}.")
        size, values = image_size or self.image_shape[0], np.broadcast_to(values, len(domain))
        fakes = np.empty((len(domain), size, size, self.image_shape[2]), np.float32)
        noise = StatelessRng(seed, 0).normal((len(domain), self.latent_dim)).numpy()
        for rows in np.array_split(np.arange(len(domain)), len(domain) // compute_batch_size(size) + 1):
            batch = pixels.scale(domain.subset(rows).images(size))
            fakes[rows] = self.generator([batch, tf.constant(noise[rows]), tf.constant(values[rows])])
        return fakes

    def sweep(self, images: Any, value_count: int = 5, *, seed: int = 0, image_size: int | None = None) -> np.ndarray:
        """`translate` at `value_count` interpolations from 0 to 1, image by image, for `grid(fakes, value_count)`."""
        domain = read_unlabelled(images, "The images")
        columns = [
            self.translate(domain, each, seed=seed, image_size=image_size) for each in np.linspace(0, 1, value_count)
        ]
        return np.stack(columns, 1).reshape(-1, *columns[0].shape[1:])

    def _pack_inputs(self, values: tf.Tensor, labels: tf.Tensor | None) -> Any:
        return [values, labels] if self.num_classes else values

    def _call_generator(self, noise: tf.Tensor, labels: tf.Tensor | None, training: bool | None) -> tf.Tensor:
        return tf.cast(self.generator(self._pack_inputs(noise, labels), training=training), tf.float32)


def _select_source_images(source: Any, labels: np.ndarray, num_classes: int | None, seed: int) -> Domain:
    """A random image of `source` for each of `labels`. An image repeats only after all of its class were used."""
    domain = read_labelled(source) if num_classes else read_unlabelled(source, "The source")
    source_labels = getattr(domain, "labels", np.zeros(len(domain), int))
    rng, rows = np.random.default_rng(seed), np.zeros(len(labels), int)
    for label in np.unique(labels):
        if not len(members := np.flatnonzero(source_labels == label)):
            raise InputError(f"`source` should hold an image of each class to generate. It has none of class {label}.")
        rows[labels == label] = np.resize(rng.permutation(members), np.sum(labels == label))
    return domain.subset(rows)
