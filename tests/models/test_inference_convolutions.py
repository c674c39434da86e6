import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from middlegan_tf.models.inference_convolutions import FourierConvolution, MatrixConvolution, WinogradConvolution
from middlegan_tf.models.optimization import build_inference_model, build_optimized_model


def assert_same_outputs(network, model):
    """In a graph whose batch size is unknown, as in an export."""
    function = tf.function(network, [tf.TensorSpec(model.input_shape)], autograph=False)
    for batch_size in (1, 3):
        inputs = tf.random.stateless_normal((batch_size, *model.input_shape[1:]), (0, 0))
        np.testing.assert_allclose(function(inputs), model(inputs), atol=5e-5)


def randomize_vectors(model):
    for variable in (each for each in model.weights if each.ndim == 1):
        variable.assign(np.random.default_rng(0).uniform(0.5, 1.5, variable.shape))


@pytest.mark.parametrize(
    ("expected_class", "shape", "kernel_size", "options"),
    [
        (WinogradConvolution, (13, 13, 48), 3, {}),
        (WinogradConvolution, (14, 14, 48), 3, {"padding": "valid", "use_bias": False}),
        (WinogradConvolution, (13, 13, 48), 5, {"activation": "relu"}),
        (FourierConvolution, (5, 13, 4), (1, 7), {}),
        (FourierConvolution, (12, 5, 4), (7, 1), {}),
        (FourierConvolution, (3, 3, 4), (7, 1), {}),
        (MatrixConvolution, (2, 3, 1400), 1, {}),
        (MatrixConvolution, (6, 7, 160), 3, {"strides": 2}),
        (MatrixConvolution, (6, 7, 160), 3, {"strides": 2, "padding": "valid"}),
        (MatrixConvolution, (3, 9, 200), (1, 7), {"padding": "valid"}),
        (MatrixConvolution, (13, 13, 90), 4, {}),
        (layers.Conv2D, (13, 13, 4), 3, {}),
        (layers.Conv2D, (13, 13, 48), 3, {"dilation_rate": 2}),
    ],
)
def test_a_convolution_gets_its_class_and_keeps_its_outputs(expected_class, shape, kernel_size, options):
    images = keras.Input(shape)
    model = keras.Model(images, layers.Conv2D(50, kernel_size, **{"padding": "same"} | options)(images))
    randomize_vectors(model)
    network = build_inference_model(model)
    assert type(network.layers[-1]) is expected_class
    assert_same_outputs(network, model)


@pytest.mark.parametrize(("activation", "pooled_channel_count"), [(None, 2), ("relu", 8)])
def test_average_pooling_follows_a_linear_pointwise_convolution(activation, pooled_channel_count):
    images = keras.Input((5, 5, 8))
    convolved = layers.Conv2D(2, 1, activation=activation)(layers.AveragePooling2D(3, 1, "same")(images))
    model = keras.Model(images, convolved if activation else layers.BatchNormalization()(convolved))
    randomize_vectors(model)
    network = build_inference_model(model)
    (pooling,) = (layer for layer in network.layers if isinstance(layer, layers.AveragePooling2D))
    assert pooling.output.shape[-1] == pooled_channel_count
    assert_same_outputs(network, model)


def test_an_output_with_a_second_consumer_is_left_unchanged():
    images = keras.Input((5, 5, 2))
    pooled = layers.AveragePooling2D(3, 1, "same")(images)
    convolved = layers.Conv2D(2, 1)(pooled)
    model = keras.Model(images, layers.BatchNormalization()(convolved) * convolved + pooled)
    randomize_vectors(model)
    assert_same_outputs(build_inference_model(model), model)
    assert_same_outputs(build_optimized_model(model, "float32", model.layers), model)
