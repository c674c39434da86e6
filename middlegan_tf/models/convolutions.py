"""CPU-optimized implementations of Keras convolutions, with the same outputs and weights.

oneDNN reorders a kernel and its gradient in memory at every call. On small feature maps that takes longer than the
arithmetic, especially in bfloat16. A matrix product of image patches (im2col) reads the kernel without reordering.
"""

import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

GradientFunction = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


# A `.keras` file keys weights by class name, so these two keep the names of the Keras layers.
@keras.saving.register_keras_serializable(package="middlegan")
class Conv2D(keras.layers.Conv2D):
    """Channels last, without dilation or groups."""

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        map_shape = self.compute_output_shape(inputs.shape)[1:3]
        if self.kernel_size == self.strides == (1, 1) and _is_cpu_only():
            return _reshape_to_feature_map(_flatten_to_matrix(inputs) @ _flatten_to_matrix(kernel), map_shape)
        if not _is_im2col_faster(inputs, map_shape, self.filters):
            return super().convolution_op(inputs, kernel)

        @tf.custom_gradient
        def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
            patches = extract_patches(images, map_shape, self.kernel_size, self.strides)

            def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                image_gradient = _convolve_transposed(upstream, kernel, images.shape[1:3], self)
                return image_gradient, _compute_kernel_gradient(patches, upstream, kernel)

            return _reshape_to_feature_map(patches @ _flatten_to_matrix(kernel), map_shape), compute_gradients

        return convolve(inputs, tf.convert_to_tensor(kernel))


@keras.saving.register_keras_serializable(package="middlegan")
class Conv2DTranspose(keras.layers.Conv2DTranspose):
    """Channels last, without dilation."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        map_shape = inputs.shape[1:3]
        if not _is_im2col_faster(inputs, map_shape, inputs.shape[3]):
            return super().call(inputs)

        @tf.custom_gradient
        def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, GradientFunction]:
            def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                patches = extract_patches(upstream, map_shape, self.kernel_size, self.strides)
                return _reshape_to_feature_map(
                    patches @ _flatten_to_matrix(kernel), map_shape
                ), _compute_kernel_gradient(patches, images, kernel)

            return _convolve_transposed(
                images, kernel, self.compute_output_shape(images.shape)[1:3], self
            ), compute_gradients

        outputs = convolve(inputs, tf.convert_to_tensor(self.kernel))
        return self.activation(outputs + self.bias if self.use_bias else outputs)


@keras.saving.register_keras_serializable(package="middlegan")
class LineConvolution(keras.layers.Conv2D):
    """A 1xN or Nx1 convolution whose kernel, centred on any pixel, spans its whole row or column.

    That makes it one matrix product with no padding in it. oneDNN has no fast AVX2 gradient for these shapes.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        along_rows = self.kernel_size[0] == 1
        lines = inputs if along_rows else tf.transpose(inputs, (0, 2, 1, 3))
        _, line_count, length, channels = lines.shape
        taps = tf.reshape(kernel, (2 * length - 1, channels, self.filters))
        matrix = tf.concat([taps[length - 1 - offset : 2 * length - 1 - offset] for offset in range(length)], -1)
        product = tf.reshape(lines, (-1, length * channels)) @ tf.reshape(matrix, (length * channels, -1))
        outputs = tf.reshape(product, (-1, line_count, length, self.filters))
        return outputs if along_rows else tf.transpose(outputs, (0, 2, 1, 3))


@keras.saving.register_keras_serializable(package="middlegan")
class PaddedConvolution(keras.layers.Conv2D):
    """A centred convolution that pads its input first.

    If the kernel is taller than the feature map, oneDNN's AVX2 gradient is otherwise about 15 times slower.
    """

    def convolution_op(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        paddings = [(side // 2, side // 2) for side in (1, *self.kernel_size, 1)]
        return tf.nn.conv2d(tf.pad(inputs, paddings), kernel, 1, "VALID")


def _is_cpu_only() -> bool:
    return not tf.config.get_visible_devices("GPU")


def _is_im2col_faster(inputs: tf.Tensor, map_shape: Sequence[int], filters: int) -> bool:
    """On larger feature maps, copying the patches costs more time than the matrix product saves."""
    return inputs.dtype == tf.bfloat16 and math.prod(map_shape) <= filters and _is_cpu_only()


def _flatten_to_matrix(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, (-1, values.shape[-1]))


def _reshape_to_feature_map(rows: tf.Tensor, map_shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(rows, (-1, *map_shape, rows.shape[-1]))


def extract_patches(
    images: tf.Tensor, map_shape: Sequence[int], kernel_size: Sequence[int], strides: Sequence[int]
) -> tf.Tensor:
    """Return one row for each image and output position, with the input pixels under the kernel."""
    paddings, input_indices = [], []
    for side, position_count, taps, stride in zip(images.shape[1:3], map_shape, kernel_size, strides, strict=True):
        padding = max(0, (position_count - 1) * stride + taps - side)
        paddings.append((padding // 2, padding - padding // 2))
        input_indices.append(stride * np.arange(position_count)[:, None] + np.arange(taps))
    padded = tf.pad(images, [(0, 0), *paddings, (0, 0)])
    _, height, width, channels = padded.shape
    indices = input_indices[0][:, None, :, None] * width + input_indices[1][:, None]
    gathered = tf.gather(tf.reshape(padded, (-1, height * width, channels)), indices.ravel(), axis=1)
    return tf.reshape(gathered, (-1, math.prod(kernel_size) * channels))


def _convolve_transposed(
    values: tf.Tensor, kernel: tf.Tensor, output_shape: Sequence[int], layer: keras.Layer
) -> tf.Tensor:
    shape = (tf.shape(values)[0], *output_shape, kernel.shape[2])
    return tf.nn.conv2d_transpose(values, kernel, shape, layer.strides, layer.padding.upper())


def _compute_kernel_gradient(patches: tf.Tensor, values: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.matmul(patches, _flatten_to_matrix(values), transpose_a=True), kernel.shape)
