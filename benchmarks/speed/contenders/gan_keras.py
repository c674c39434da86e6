"""MiddleGAN in stock float32 Keras layers. Arguments: the image size, and steps per round."""

import sys

import keras
import tensorflow as tf
from keras import layers

from benchmarks.speed.contenders import timing

size, steps = map(int, sys.argv[1:])
WIDTHS = [64, 128, 256, 512][: size.bit_length() - 3]


def build_generator() -> keras.Model:
    stack = [keras.Input((1, 1, 100)), layers.Conv2DTranspose(WIDTHS[-1], 4, use_bias=False)]
    for filters in [*WIDTHS[-2::-1], 3]:
        stack += [layers.BatchNormalization(), layers.ReLU()]
        stack += [layers.Conv2DTranspose(filters, 4, 2, "same", use_bias=False)]
    return keras.Sequential([*stack, layers.Activation("tanh")])


def build_discriminator() -> keras.Model:
    stack = [keras.Input((size, size, 3)), layers.Conv2D(WIDTHS[0], 4, 2, "same"), layers.LeakyReLU(0.2)]
    for filters in WIDTHS[1:]:
        stack += [layers.Conv2D(filters, 4, 2, "same", use_bias=False), layers.BatchNormalization()]
        stack += [layers.LeakyReLU(0.2)]
    return keras.Sequential([*stack, layers.Conv2D(1, 4), layers.Flatten()])


generator, *discriminators = networks = [build_generator(), build_discriminator(), build_discriminator()]
optimizers = [keras.optimizers.Adam(2e-4, 0.5) for _ in networks]


def compute_logits(discriminator: keras.Model, images: tf.Tensor) -> tf.Tensor:
    return discriminator(images + 0.8 * tf.random.normal(images.shape), training=True)


@tf.function
def train_step(reals: tf.Tensor) -> tf.Tensor:
    fakes = generator(tf.random.normal((64, 1, 1, 100)), training=True)
    for discriminator, optimizer, real in zip(discriminators, optimizers[1:], tf.unstack(reals), strict=True):
        with tf.GradientTape() as tape:
            real_logits, fake_logits = tf.split(compute_logits(discriminator, tf.concat([real, fakes], 0)), 2)
            loss = tf.reduce_mean(tf.nn.softplus(-real_logits) + tf.nn.softplus(fake_logits))
        optimizer.apply(tape.gradient(loss, discriminator.trainable_weights), discriminator.trainable_weights)
    with tf.GradientTape() as tape:
        fakes = generator(tf.random.normal((64, 1, 1, 100)), training=True)
        loss = -tf.reduce_mean(
            [tf.nn.softplus(compute_logits(discriminator, fakes)) for discriminator in discriminators]
        )
    optimizers[0].apply(tape.gradient(loss, generator.trainable_weights), generator.trainable_weights)
    return loss


batch = tf.random.uniform((2, 64, size, size, 3), -1, 1)
timing.run_rounds(lambda: train_step(batch).numpy(), steps)
