"""Frozen float32 convolutions as matrix products, most of them with fewer multiplications than the direct form.

A direct convolution already runs near a CPU's peak rate, so only less arithmetic makes it faster. The large weights
are matrices, which are as fast in variables as in constants. A SavedModel loads variables many times faster.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.models.convolutions import extract_patches

# A smaller kernel stays a constant of a stock convolution, unless Winograd's algorithm applies.
MIN_MATRIX_SIZE = 2**16
# With infinity, the six interpolation points of least float32 error (Barabasz et al., 2020).
WINOGRAD_POINTS = (0, 1, -1, 0.5, -2)
TILE_SIDE = len(WINOGRAD_POINTS) + 1
# Below either limit, the transforms or the reading of their larger kernel take the time that is saved.
MIN_WINOGRAD_SIDE, MIN_WINOGRAD_CHANNEL_COUNT = 12, 48
MIN_FOURIER_TAP_COUNT = 5


class MatrixConvolution(keras.Layer):
    """The product of image patches (im2col) with the kernel, in place of `convolution`."""

    def __init__(self, convolution: keras.layers.Conv2D, kernel: np.ndarray, bias: np.ndarray | None = None) -> None:
        super().__init__(name=convolution.name, dtype="float32", trainable=False)
        self.activation, self.strides, self.bias = convolution.activation, convolution.strides, bias
        self.is_padded, self.kernel_size = convolution.padding == "same", kernel.shape[:2]
        self.input_map_shape, self.output_map_shape = convolution.input.shape[1:], convolution.output.shape[1:]
        matrices = self.transform_kernel(kernel).astype(np.float32)
        self.kernel = self.add_weight(matrices.shape, lambda shape, dtype: matrices, trainable=False, name="kernel")
        self.built = True

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (input_shape[0], *self.output_map_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = tf.reshape(self.convolve(inputs), (-1, *self.output_map_shape))
        return self.activation(outputs if self.bias is None else tf.nn.bias_add(outputs, self.bias))

    def transform_kernel(self, kernel: np.ndarray) -> np.ndarray:
        return kernel.reshape(-1, kernel.shape[-1])

    def convolve(self, images: tf.Tensor) -> tf.Tensor:
        """The output's values in row-major order, in any shape."""
        if self.kernel_size == self.strides == (1, 1):
            return tf.matmul(tf.reshape(images, (-1, images.shape[-1])), self.kernel)
        return tf.matmul(
            extract_patches(images, self.output_map_shape[:2], self.kernel_size, self.strides), self.kernel
        )


class WinogradConvolution(MatrixConvolution):
    """F(4x4, 3x3) or F(2x2, 5x5) of Lavin and Gray (2016): 36 multiplications a tile, in place of 144 or 100."""

    def transform_kernel(self, kernel: np.ndarray) -> np.ndarray:
        transform = _build_vandermonde_matrix(len(kernel))
        return np.tensordot(np.kron(transform, transform), kernel.reshape(-1, *kernel.shape[2:]), 1)

    def convolve(self, images: tf.Tensor) -> tf.Tensor:
        step, margin = TILE_SIDE + 1 - self.kernel_size[0], self.kernel_size[0] // 2 * self.is_padded
        side, tile_count = self.output_map_shape[0], math.ceil(self.output_map_shape[0] / step)
        padded_side = (tile_count - 1) * step + TILE_SIDE
        padding = (margin, padded_side - margin - self.input_map_shape[0])
        padded = tf.pad(images, [(0, 0), padding, padding, (0, 0)])
        image_indices = tf.range(tf.shape(images)[0])

        # Shaped (position in the tile, image, tile, channel), so that each transform is one matrix product.
        lines = np.arange(TILE_SIDE)[:, None] + step * np.arange(tile_count)
        indices = (lines[:, None, :, None] * padded_side + lines[:, None]).reshape(TILE_SIDE**2, 1, -1)
        tiles = _gather_pixels(padded, indices + padded_side**2 * image_indices[:, None])
        transforms = np.linalg.inv(_build_vandermonde_matrix(TILE_SIDE)).T, _build_vandermonde_matrix(step).T
        outputs = _multiply_transformed(tiles, self.kernel, *(np.kron(each, each) for each in transforms))

        tile_indices, offsets = np.divmod(np.arange(side), step)
        indices = (offsets[:, None] * step + offsets) * tile_count**2 * tf.shape(images)[0]
        indices += tile_indices[:, None] * tile_count + tile_indices
        return _gather_pixels(outputs, indices + tile_count**2 * image_indices[:, None, None])


class FourierConvolution(MatrixConvolution):
    """A 1xN or Nx1 convolution by the discrete Fourier transform of each line: 23 multiplications in place of 91
    for 7 taps on 13 pixels. A complex product takes three real ones."""

    def transform_kernel(self, kernel: np.ndarray) -> np.ndarray:
        taps = kernel.reshape(-1, *kernel.shape[2:])
        phases = self._compute_phases(np.arange(len(taps)) - len(taps) // 2)
        return np.tensordot(self._stack_terms(phases.real, phases.imag, phases.real + phases.imag), taps, 1)

    def convolve(self, images: tf.Tensor) -> tf.Tensor:
        phases = self._compute_phases(np.arange(self.input_map_shape[self._axis]))
        cosines, sines = phases.real, phases.imag
        input_transform = self._stack_terms(cosines, -sines, cosines - sines)
        # A complex frequency also stands for its conjugate.
        weights = np.where(self._complex_mask, 2, 1)[:, None] / self._period
        output_transform = self._stack_terms(*(weights * each for each in (cosines + sines, sines - cosines, -sines))).T
        permutation = (self._axis + 1, 0, 2 - self._axis, 3)
        outputs = _multiply_transformed(
            tf.transpose(images, permutation), self.kernel, input_transform, output_transform
        )
        shape = (-1, *self.output_map_shape)
        return tf.transpose(tf.reshape(outputs, [shape[axis] for axis in permutation]), np.argsort(permutation))

    @property
    def _axis(self) -> int:
        return int(np.argmax(self.kernel_size))

    @property
    def _period(self) -> int:
        """The shortest period at which a tap that wraps around meets only padding."""
        return self.input_map_shape[self._axis] + max(self.kernel_size) // 2

    @property
    def _complex_mask(self) -> np.ndarray:
        return 2 * np.arange(self._period // 2 + 1) % self._period > 0

    def _compute_phases(self, positions: np.ndarray) -> np.ndarray:
        """A row per frequency, and a column per position."""
        return np.exp(2j * np.pi * np.outer(np.arange(self._period // 2 + 1), positions) / self._period)

    def _stack_terms(self, real: np.ndarray, imaginary: np.ndarray, total: np.ndarray) -> np.ndarray:
        """A row per multiplication. A real frequency needs only the first of the three."""
        return np.concatenate([real, imaginary[self._complex_mask], total[self._complex_mask]])


def select_inference_class(
    convolution: keras.layers.Conv2D, kernel_shape: tuple[int, ...]
) -> type[MatrixConvolution] | None:
    """The fastest class for `convolution` with a kernel of `kernel_shape`, or `None` to keep a stock convolution."""
    if convolution.groups > 1 or convolution.dilation_rate != (1, 1):
        return None
    (height, width), (short_side, long_side) = convolution.output.shape[1:3], sorted(kernel_shape[:2])
    if convolution.strides == (1, 1) and long_side % 2:
        is_large = height == width >= MIN_WINOGRAD_SIDE and min(kernel_shape[2:]) >= MIN_WINOGRAD_CHANNEL_COUNT
        if is_large and 1 < short_side == long_side < TILE_SIDE:
            return WinogradConvolution
        if convolution.padding == "same" and short_side == 1 and long_side >= MIN_FOURIER_TAP_COUNT:
            return FourierConvolution
    return MatrixConvolution if math.prod(kernel_shape) >= MIN_MATRIX_SIZE else None


def _build_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at `WINOGRAD_POINTS` and at infinity."""
    return np.vstack([np.vander(WINOGRAD_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


def _gather_pixels(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(values, (-1, values.shape[-1])), indices)


def _multiply_transformed(
    values: tf.Tensor, kernel: keras.Variable, input_transform: np.ndarray, output_transform: np.ndarray
) -> tf.Tensor:
    """Transform the first axis of `values`, multiply each term's channels by its matrix in `kernel`, and transform
    that axis back. The result is shaped (position, the middle axes flattened, filter)."""
    term_count, channel_count, filter_count = kernel.shape
    terms = tf.matmul(input_transform.astype(np.float32), tf.reshape(values, (input_transform.shape[1], -1)))
    products = tf.matmul(tf.reshape(terms, (term_count, -1, channel_count)), kernel)
    outputs = tf.matmul(output_transform.astype(np.float32), tf.reshape(products, (term_count, -1)))
    return tf.reshape(outputs, (len(output_transform), -1, filter_count))
