import keras
import numpy as np
import pytest
import tensorflow as tf

from middlegan_tf.training.muon import KERNEL_LEARNING_RATE_RATIO, ConvolutionMuon
from middlegan_tf.training.optimizers import FusedAdam


def compute_first_update(optimizer, gradient):
    variable = keras.Variable(np.zeros_like(gradient))
    optimizer.apply([tf.constant(gradient)], [variable])
    return variable.numpy()


def test_a_hidden_kernel_gets_the_update_of_keras_muon():
    gradient = np.random.default_rng(0).normal(size=(3, 3, 8, 16)).astype(np.float32)
    reference = keras.optimizers.Muon(KERNEL_LEARNING_RATE_RATIO * 0.01, weight_decay=None, rms_rate=None)
    expected = compute_first_update(reference, gradient.reshape(-1, 16)).reshape(gradient.shape)
    np.testing.assert_allclose(compute_first_update(ConvolutionMuon(0.01), gradient), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 5, 3, 8), (8, 4), (8,)])
def test_other_variables_get_the_update_of_adam(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal(
        *(compute_first_update(kind(0.01), gradient) for kind in (ConvolutionMuon, FusedAdam))
    )
