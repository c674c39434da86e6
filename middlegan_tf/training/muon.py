"""The Muon optimizer for convolution kernels. `keras.optimizers.Muon` orthogonalizes 2D variables only."""

from typing import Any

import tensorflow as tf

from middlegan_tf.training.optimizers import FusedAdam

# The quintic iteration of `keras.optimizers.Muon`, which brings singular values to between about 0.7 and 1.2.
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEP_COUNT = (3.4445, -4.775, 2.0315), 5
# An orthogonalized update has a spectral norm near 1, whereas Adam's has entries near 1.
KERNEL_LEARNING_RATE_RATIO = 20 / 3
MAX_IMAGE_CHANNEL_COUNT = 3


class ConvolutionMuon(FusedAdam):
    """Orthogonalized Nesterov momentum for the kernels of hidden convolutions, and Adam for all other variables."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        if len(variable.shape) != 4 or variable.shape[2] <= MAX_IMAGE_CHANNEL_COUNT:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self.momentums[self._get_variable_index(variable)]
        self.assign_add(momentum, (1 - self.beta_1) * (gradient - momentum))
        direction = (1 - self.beta_1) * gradient + self.beta_1 * momentum
        update = tf.reshape(orthogonalize_matrix(tf.reshape(direction, (-1, variable.shape[3]))), variable.shape)
        self.assign_sub(variable, KERNEL_LEARNING_RATE_RATIO * tf.cast(learning_rate, tf.float32) * update)


def orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Return `matrix` with its singular values moved toward 1.

    The iteration runs on the Gram matrix of the columns, which is much smaller than a flattened kernel.
    """
    matrix /= tf.norm(matrix) + 1e-7
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    transform = identity = tf.eye(matrix.shape[1])
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        polynomial = constant * identity + linear * gram + quadratic * gram @ gram
        transform, gram = transform @ polynomial, polynomial @ gram @ polynomial
    return matrix @ transform
