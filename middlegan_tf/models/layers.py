"""Faster implementations of Keras layers, with the same outputs and weights."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="middlegan")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalization of images with one fused op in place of a dozen."""

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        is_fusable = len(inputs.shape) == 4 and self.axis in (-1, 3) and not self.synchronized and mask is None
        if not is_fusable:
            return super().call(inputs, training=training, mask=mask)
        channel_count = inputs.shape[-1]
        normalize = functools.partial(
            tf.compat.v1.nn.fused_batch_norm,
            inputs,
            scale=tf.convert_to_tensor(self.gamma) if self.scale else tf.ones(channel_count),
            offset=tf.convert_to_tensor(self.beta) if self.center else tf.zeros(channel_count),
            epsilon=self.epsilon,
        )
        if not (training and self.trainable):
            mean, variance = map(tf.convert_to_tensor, (self.moving_mean, self.moving_variance))
            return normalize(mean=mean, variance=variance, is_training=False)[0]
        outputs, mean, unbiased_variance = normalize()
        # The op applies Bessel's correction to the variance that it reports; Keras does not.
        sample_count = tf.cast(tf.size(inputs) // channel_count, tf.float32)
        variance = unbiased_variance * (1 - 1 / sample_count)
        for moving_value, batch_value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving_value.assign(moving_value * self.momentum + batch_value * (1 - self.momentum))
        return outputs


@keras.saving.register_keras_serializable(package="middlegan")
class LeakyReLU(keras.layers.LeakyReLU):
    """Computes its gradient from its outputs, which have the same signs as its inputs.

    Grappler fuses the Keras layer into a convolution, loses the inputs, and then skips optimizing the whole graph.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        slope = self.negative_slope

        @tf.custom_gradient
        def apply_activation(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            outputs = tf.nn.leaky_relu(values, slope)
            return outputs, lambda upstream: tf.raw_ops.LeakyReluGrad(gradients=upstream, features=outputs, alpha=slope)

        return apply_activation(inputs)
