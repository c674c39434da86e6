"""Image transforms inside the GAN's training step. Every op here has an XLA kernel."""

from collections.abc import Sequence

import tensorflow as tf


def match_image_shape(images: tf.Tensor, image_shape: tuple[int, ...]) -> tf.Tensor:
    """Return `images` as float32 in the size and channels of `image_shape`. Other kinds of sample are only cast."""
    images = tf.cast(images, tf.float32)
    if len(image_shape) != 3 or images.shape.rank != 4:
        return images
    if image_shape[2] == 1:
        images = tf.reduce_mean(images, -1, keepdims=True)
    if images.shape[1:3] != image_shape[:2]:
        # As `tf.image.resize(antialias=True)`, whose `ScaleAndTranslate` op has no XLA kernel.
        rows, columns = (_compute_resize_matrix(tf.shape(images)[axis + 1], image_shape[axis]) for axis in range(2))
        images = tf.einsum("xw,bywc->byxc", columns, tf.einsum("yh,bhwc->bywc", rows, images))
    return images


def _compute_resize_matrix(input_size: tf.Tensor, output_size: int) -> tf.Tensor:
    """Return the `[output_size, input_size]` weights of antialiased linear interpolation along one axis."""
    scale = tf.cast(input_size, tf.float32) / output_size
    output_centers = (tf.range(output_size, dtype=tf.float32) + 0.5) * scale
    input_centers = tf.cast(tf.range(input_size), tf.float32) + 0.5
    weights = tf.nn.relu(1 - tf.abs(input_centers - output_centers[:, None]) / tf.maximum(scale, 1))
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


def resample_images(images: tf.Tensor, scales: Sequence[tf.Tensor], shifts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Shrink each image by its `scales` and move it by its `shifts`, differentiably. Border pixels fill the margin.

    Both arguments hold a vector for the rows and one for the columns. Shifts are fractions of the side.
    """
    matrices = []
    for side, scale, shift in zip(images.shape[1:3], scales, shifts, strict=True):
        indices = tf.range(side, dtype=tf.float32)
        positions = (indices - (side - 1) / 2) * scale[:, None] + (side - 1) / 2 + side * shift[:, None]
        positions = tf.clip_by_value(positions, 0, side - 1)
        lower = tf.stop_gradient(tf.minimum(tf.floor(positions), side - 2))
        lower_weights, upper_weights = (tf.one_hot(tf.cast(lower, tf.int32) + offset, side) for offset in (0, 1))
        matrices.append(lower_weights + (positions - lower)[..., None] * (upper_weights - lower_weights))
    return tf.einsum("bxw,bywc->byxc", matrices[1], tf.einsum("byh,bhwc->bywc", matrices[0], images))


def normalize_contrast(images: tf.Tensor) -> tf.Tensor:
    """Bring each image close to a standard deviation of 0.6 and a mean of 0.

    The exponent below 0.5 and the residual mean keep it invertible, so the GAN's optimum does not move.
    """
    mean = tf.reduce_mean(images, (1, 2), keepdims=True)
    variance = tf.reduce_mean(tf.square(images - mean), (1, 2, 3), keepdims=True)
    return (images - mean) * (0.36 / (variance + 1e-3)) ** 0.45 + 0.2 * mean
