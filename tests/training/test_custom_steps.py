"""Regularization, loss scaling and XLA in the models that define their own `train_step`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
from middlegan_tf.training.traced_once import TracedOnce
from middlegan_tf.training.trainer import Trainer

BATCH = {
    "source": tf.random.stateless_normal((8, 2), (0, 0)),
    "target": tf.random.stateless_normal((8, 2), (1, 0)),
    "labels": tf.range(8) % 3,
}
MODEL_CLASSES = [mg.DANN, mg.FixBi]


class BiasPenalty(keras.layers.Dense):
    def call(self, inputs):
        self.add_loss(0.5 * tf.reduce_sum(self.bias))
        return super().call(inputs)


def build_network(layer_class=keras.layers.Dense, **options):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((2,))
    hidden = keras.layers.Dense(4, "tanh", dtype=options.get("dtype"))(inputs)
    return keras.Model(inputs, layer_class(3, bias_initializer="ones", **options)(hidden))


def compute_trained_biases(model_class, network):
    model = model_class(network, 10)
    model.compile(keras.optimizers.SGD(1.0))
    model.train_step(BATCH)
    networks = model.networks if model_class is mg.FixBi else [network]
    return np.array([network.layers[-1].bias.numpy() for network in networks])


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
@pytest.mark.parametrize(
    "options",
    [
        {"bias_regularizer": keras.regularizers.L1(0.5)},
        {"activity_regularizer": keras.regularizers.L1(0.5)},
        {"layer_class": BiasPenalty},
    ],
)
def test_regularization_losses_are_applied_once(model_class, options):
    # With a zero kernel every logit is 1, so each kind of penalty has a gradient of 0.5 at every bias.
    baseline = compute_trained_biases(model_class, build_network(kernel_initializer="zeros"))
    regularized = compute_trained_biases(model_class, build_network(kernel_initializer="zeros", **options))
    np.testing.assert_allclose(regularized, baseline - 0.5, atol=1e-5)


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_a_float16_network_gets_loss_scaling_and_matches_float32(model_class):
    model = model_class(build_network(dtype="mixed_float16"), 10)
    model.compile("sgd")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    half, full = (compute_trained_biases(model_class, build_network(dtype=dtype)) for dtype in ("mixed_float16", None))
    np.testing.assert_allclose(half, full, atol=0.01)


@pytest.mark.parametrize("auto_scale_loss", [True, False])
def test_a_functional_model_with_float16_layers_follows_auto_scale_loss(auto_scale_loss):
    network = build_network(dtype="mixed_float16")
    model = TracedOnce(network.input, network.output)
    model.compile("adam", "mse", auto_scale_loss=auto_scale_loss)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == auto_scale_loss


@pytest.mark.parametrize("model_class", MODEL_CLASSES)
def test_xla_gives_the_same_weights(model_class):
    def train(jit_compile):
        model = model_class(build_network(), 1)
        model.compile(keras.optimizers.SGD(0.1), jit_compile=jit_compile)
        assert model.jit_compile == jit_compile
        Trainer().train("model", model, lambda _: BATCH, 3)
        return np.concatenate([np.ravel(weight) for weight in model.weights])

    np.testing.assert_allclose(train(True), train(False), atol=1e-4)
