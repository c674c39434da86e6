"""The generator that moves a source image towards the target, at any image size."""

import itertools

import keras
import tensorflow as tf
from keras import layers

from middlegan_tf.gan.preprocessing import match_image_shape, resample_images

THUMBNAIL_SIZE = 4
# The sides of the random textures' grids, and the channels of each.
TEXTURE_SIZES, CHANNELS_PER_TEXTURE = (3, 7, 16), 2
# At interpolation 1: the logarithms of the scale and of the aspect ratio, and two shifts as fractions of the side.
MAX_GEOMETRY = (0.5, 0.25, 0.125, 0.125)
# The initial standard deviation of each style parameter. A GAN this small keeps diversity, but does not discover it.
STYLE_SCALE = 0.3
CONTENT_WEIGHT, GEOMETRY_WEIGHT = 6.0, 2.0
# The content loss resists a fall in contrast to about this fraction of the image's.
MIN_CONTRAST = 0.25


class TranslationGenerator(keras.Model):
    """A model from `[images, noise, interpolation]` to images of the same size, in [-1, 1].

    It rescales and shifts each image, then gives each pixel a gain and an offset. Those depend on the pixel's 5x5
    neighbourhood, on random textures, and on a style that is computed from the noise and a 4x4 thumbnail. It sees no
    label and no larger shape, so it cannot redraw an object as another class. Every change is multiplied by
    `interpolation`, so 0 returns the image itself.
    """

    def __init__(self, channel_count: int, width: int, dtype: str) -> None:
        super().__init__(name="generator", dtype="float32")
        self.channel_count = channel_count
        # Geometry; gain, offset and saturation; gain and offset by channel; texture amplitudes; feature gains.
        texture_channel_count = CHANNELS_PER_TEXTURE * len(TEXTURE_SIZES)
        self.style_sizes = (len(MAX_GEOMETRY), 3, 2 * channel_count, texture_channel_count, width)
        self.style_hidden = layers.Dense(8 * width, "relu", kernel_initializer="he_normal", dtype="float32")
        self.style_output = layers.Dense(sum(self.style_sizes), kernel_initializer="zeros", dtype="float32")
        projection = {"use_bias": False, "kernel_initializer": "lecun_normal", "dtype": "float32"}
        self.style_projection = layers.Dense(sum(self.style_sizes), **projection)
        # Frozen, since a trained texture collapses to one pattern.
        self.texture_projections = [
            layers.Dense(size**2 * CHANNELS_PER_TEXTURE, trainable=False, **projection) for size in TEXTURE_SIZES
        ]
        self.convolutions = [
            layers.Conv2D(width, 3, activation="relu", kernel_initializer="he_normal", dtype=dtype) for _ in range(2)
        ]
        initializer = keras.initializers.RandomNormal(stddev=0.02)
        self.pixel_output = layers.Dense(2 * channel_count, kernel_initializer=initializer, dtype="float32")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        images, noise, interpolation = inputs
        interpolation, size = tf.reshape(interpolation, (-1, 1)), images.shape[1:3]
        images = match_image_shape(images, (*size, self.channel_count))
        geometry, *style = tf.split(self._compute_style(images, noise, interpolation), self.style_sizes, 1)
        tone, colour, amplitudes, feature_gains = (parameters[:, None, None] for parameters in style)

        geometry = interpolation * tf.tanh(geometry)
        # Otherwise the cheapest way to hide an object from the target discriminator is to shrink it.
        self.add_loss(GEOMETRY_WEIGHT * tf.reduce_mean(tf.square(geometry)))
        log_scale, log_aspect_ratio, *shifts = tf.unstack(geometry * MAX_GEOMETRY, axis=1)
        images = resample_images(images, (tf.exp(log_scale), tf.exp(log_scale + log_aspect_ratio)), shifts)

        textures = self._compute_textures(noise, size) * (STYLE_SCALE + amplitudes)
        features = tf.pad(tf.concat([images, textures], -1), [(0, 0), (2, 2), (2, 2), (0, 0)], "SYMMETRIC")
        for convolution in self.convolutions:
            features = convolution(features)
        features = tf.concat([tf.cast(features, tf.float32) * (1 + feature_gains), textures], -1)
        pixel_gain, pixel_offset = tf.split(self.pixel_output(features) + colour / 2, 2, -1)
        gain, offset, saturation = tf.split(tone, 3, -1)
        chroma = images - tf.reduce_mean(images, -1, keepdims=True)
        change = (gain + pixel_gain) * images + offset + pixel_offset + saturation * chroma
        unclipped = images + interpolation[..., None, None] * change
        fakes = tf.clip_by_value(unclipped, -1, 1)
        # A clipped pixel has no other gradient, so without the second term a white target leaves blank fakes.
        self.add_loss(CONTENT_WEIGHT * (compute_content_loss(images, fakes) + tf.reduce_mean((unclipped - fakes) ** 2)))
        return fakes

    def _compute_style(self, images: tf.Tensor, noise: tf.Tensor, interpolation: tf.Tensor) -> tf.Tensor:
        thumbnails = match_image_shape(images, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, self.channel_count))
        thumbnails = tf.reshape(thumbnails, (-1, THUMBNAIL_SIZE**2 * self.channel_count))
        hidden = self.style_hidden(tf.concat([thumbnails, noise, interpolation], 1))
        return STYLE_SCALE * (self.style_output(hidden) + self.style_projection(noise))

    def _compute_textures(self, noise: tf.Tensor, size: tf.TensorShape) -> tf.Tensor:
        grids = (
            tf.reshape(projection(noise), (-1, side, side, CHANNELS_PER_TEXTURE))
            for side, projection in zip(TEXTURE_SIZES, self.texture_projections, strict=True)
        )
        return tf.concat([match_image_shape(grid, (*size, CHANNELS_PER_TEXTURE)) for grid in grids], -1)


def compute_content_loss(images: tf.Tensor, fakes: tf.Tensor) -> tf.Tensor:
    """1 less the correlation between the edges of `images` and of `fakes`. It also rises as a fake loses contrast."""

    def compute_edges(values: tf.Tensor) -> tf.Tensor:
        corners = values[:, :-1, :-1]
        return tf.concat([values[:, 1:, :-1] - corners, values[:, :-1, 1:] - corners], 1)

    pairs = itertools.combinations_with_replacement(map(compute_edges, (images, fakes)), 2)
    energy, covariance, fake_energy = (tf.reduce_mean(first * second, (1, 2, 3)) for first, second in pairs)
    return 1 - tf.reduce_mean(covariance * tf.math.rsqrt(energy * (fake_energy + MIN_CONTRAST**2 * energy) + 1e-8))
