"""DCGAN networks. At 64 pixels and width 64 they are the paper's five-layer ones."""

import math
from typing import Any

import keras
from keras import layers

from middlegan_tf.errors import InputError
from middlegan_tf.models.convolutions import Conv2D, Conv2DTranspose
from middlegan_tf.models.layers import FusedBatchNormalization, LeakyReLU

# Much smaller than the noise dimension, or the generator collapses to one image per class.
CLASS_EMBEDDING_DIM = 16


def build_generator(
    image_shape: tuple[int, int, int], num_classes: int | None, latent_dim: int, width: int, dtype: str
) -> keras.Model:
    """Build a model from `[noise, label]`, or `noise` without classes, to an image in [-1, 1]."""
    image_height, image_width, channel_count = image_shape
    level_count = _count_levels(image_shape)
    noise = x = keras.Input((latent_dim,), name="noise")
    label = keras.Input((), dtype="int32", name="label")
    if num_classes:
        initializer = keras.initializers.RandomNormal(stddev=1)
        embedding = layers.Embedding(num_classes, CLASS_EMBEDDING_DIM, initializer, dtype=dtype)(label)
        x = layers.Concatenate(dtype=dtype)([noise, embedding])
    # A transposed convolution of a 1x1 input equals this matrix product, which is ten times faster.
    shape = (image_height >> level_count, image_width >> level_count, _count_filters(width, level_count - 1))
    x = layers.Reshape(shape, dtype=dtype)(layers.Dense(math.prod(shape), **_create_layer_options(dtype))(x))
    for level in reversed(range(level_count)):
        x = layers.ReLU(dtype=dtype)(FusedBatchNormalization(momentum=0.9, dtype=dtype)(x))
        filter_count = _count_filters(width, level - 1) if level else channel_count
        x = Conv2DTranspose(filter_count, 4, 2, "same", **_create_layer_options(dtype, use_bias=not level))(x)
    image = layers.Activation("tanh", dtype="float32")(x)
    return keras.Model([noise, label] if num_classes else noise, image, name="generator")


def build_discriminator(
    image_shape: tuple[int, int, int],
    num_classes: int | None,
    width: int,
    batch_norm: bool,
    dtype: str,
    name: str,
    pool: bool = False,
) -> keras.Model:
    """Build a model from `[image, label]`, or `image` without classes, to the logit that the image is real.

    With `pool` the logit is a mean over patches, so it judges style and scale, and not the object's outline.
    """
    image = x = keras.Input(image_shape, name="image")
    label = keras.Input((), dtype="int32", name="label")
    for level in range(_count_levels(image_shape)):
        has_batch_norm = batch_norm and level > 0
        options = _create_layer_options(dtype, use_bias=not has_batch_norm)
        x = Conv2D(_count_filters(width, level), 4, 2, "same", **options)(x)
        if has_batch_norm:
            x = FusedBatchNormalization(momentum=0.9, dtype=dtype)(x)
        x = LeakyReLU(0.2, dtype=dtype)(x)
    # DCGAN's last convolution covers the whole feature map, so it is a dense layer.
    features = (layers.GlobalAveragePooling2D if pool else layers.Flatten)(dtype="float32")(x)
    logit = layers.Dense(1, **_create_layer_options("float32", use_bias=True))(features)
    if not num_classes:
        return keras.Model(image, logit, name=name)
    # A projection discriminator (Miyato and Koyama, 2018).
    embedding = layers.Embedding(num_classes, features.shape[-1], _create_initializer(), dtype="float32")(label)
    projection = layers.Dot(1, dtype="float32")([features, embedding])
    return keras.Model([image, label], layers.Add(dtype="float32")([logit, projection]), name=name)


def _count_levels(image_shape: tuple[int, ...]) -> int:
    """Count the stride-2 layers: how often both sides halve evenly before one falls below 4."""
    count = 0
    while len(image_shape) == 3 and all(side % (2 << count) == 0 and side >= 8 << count for side in image_shape[:2]):
        count += 1
    if not count or image_shape[2] not in (1, 3):
        raise InputError(
            "`image_shape` should be (height, width, 1 or 3), with even sides of at least 8, "
            f"unless you pass your own networks. Received {image_shape}."
        )
    return count


def _count_filters(width: int, level: int) -> int:
    return width << min(level, 3)


def _create_initializer() -> keras.initializers.Initializer:
    return keras.initializers.RandomNormal(stddev=0.02)


def _create_layer_options(dtype: str, use_bias: bool = False) -> dict[str, Any]:
    return {"kernel_initializer": _create_initializer(), "use_bias": use_bias, "dtype": dtype}
