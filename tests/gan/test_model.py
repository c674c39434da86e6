import keras
import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
from middlegan_tf.gan import networks
from middlegan_tf.gan.model import NETWORK_NAMES


def build_mlp(input_dim, output_dim, regularized=False):
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l2"} if regularized else {}
    hidden = [keras.layers.Dense(5, "tanh", **options), *([OutputPenalty()] if regularized else [])]
    return keras.Sequential([keras.Input((input_dim,)), *hidden, keras.layers.Dense(output_dim)])


class OutputPenalty(keras.layers.Layer):
    def call(self, inputs):
        self.add_loss(tf.reduce_mean(tf.abs(inputs)))
        return inputs


class RecordingGenerator(keras.Model):
    """A generator that stores its last input."""

    def __init__(self, regularized):
        super().__init__()
        self.inner = build_mlp(4, 2, regularized)

    def call(self, noise):
        self.noise = noise
        return self.inner(noise)


@pytest.mark.parametrize("saturating", [True, False])
@pytest.mark.parametrize("regularized", [False, True])
def test_each_network_minimizes_only_its_own_loss(saturating, regularized):
    custom_networks = dict(
        zip(
            NETWORK_NAMES,
            (RecordingGenerator(regularized), build_mlp(2, 1, regularized), build_mlp(2, 1, regularized)),
            strict=True,
        )
    )
    gan = mg.MiddleGAN(**custom_networks, latent_dim=4, instance_noise=0, saturating=saturating)
    gan.compile(keras.optimizers.SGD(1.0))
    batch = {key: tf.random.stateless_normal((6, 2), (seed, 0)) for seed, key in enumerate(("source", "target"))}
    batch["has_target"] = mask = tf.constant([1.0, 1, 0, 1, 0, 1])
    logs = gan.test_step(batch)  # records the noise of the next training step

    generator, *discriminators = custom_networks.values()
    with tf.GradientTape(persistent=True) as tape:
        fakes = generator.inner(generator.noise)
        penalties, real, fake = [sum(generator.inner.losses)], [], []
        for discriminator, key in zip(discriminators, ("source", "target"), strict=True):
            probabilities = tf.sigmoid(discriminator(tf.concat([batch[key], fakes], 0))[:, 0])
            penalties.append(sum(discriminator.losses))
            real.append(tf.math.log(probabilities[:6]))
            fake.append(tf.math.log(1 - probabilities[6:]))
        log_rejection = fake[0] + mask * fake[1]
        losses = [
            tf.reduce_mean(log_rejection if saturating else -tf.math.log(tf.exp(-log_rejection) - 1)),
            -tf.reduce_mean(real[0] + fake[0]),
            -tf.reduce_mean(mask * (real[1] + fake[1])),
        ]
        losses = [loss + penalty for loss, penalty in zip(losses, penalties, strict=True)]
    np.testing.assert_allclose([logs["source_loss"], logs["target_loss"]], losses[1:], atol=1e-5)
    expected = [
        (weights, weights.numpy() - tape.gradient(loss, weights))
        for network, loss in zip(custom_networks.values(), losses, strict=True)
        for weights in network.trainable_weights
    ]
    gan.train_step(batch)
    for weights, value in expected:
        np.testing.assert_allclose(weights.numpy(), value, atol=1e-4)


def test_the_default_optimizers_apply_constraints():
    constraint = keras.constraints.NonNeg()
    generator = keras.Sequential([keras.Input((100,)), keras.layers.Dense(2, kernel_constraint=constraint)])
    gan = mg.MiddleGAN(generator=generator, source_discriminator=build_mlp(2, 1), target_discriminator=build_mlp(2, 1))
    gan.compile()
    assert generator.get_weights()[0].min() < 0
    gan.train_step({"source": tf.ones((2, 2)), "target": tf.ones((2, 2))})
    assert generator.get_weights()[0].min() == 0


def test_generate_cycles_through_classes_and_follows_its_seed():
    gan = mg.MiddleGAN(3, (8, 16, 3), width=4)
    images, labels = gan.generate(300)
    assert (images.shape, images.dtype) == ((300, 8, 16, 3), np.float32)
    assert labels[:5].tolist() == [0, 1, 2, 0, 1]
    assert len(np.unique(images, axis=0)) == 300
    np.testing.assert_array_equal(gan.generate(300)[0], images)
    assert not np.array_equal(gan.generate(300, seed=1)[0], images)
    with pytest.raises(mg.InputError, match="from 0 to 2"):
        gan.generate(labels=[3])


def test_the_papers_networks_have_five_layers():
    generator = networks.build_generator((64, 64, 3), None, 100, 64, "float32")
    discriminator = networks.build_discriminator((64, 64, 3), None, 64, True, "float32", "d")
    widths = [
        [layer.output.shape[-1] for layer in model.layers if hasattr(layer, "kernel")]
        for model in (generator, discriminator)
    ]
    assert widths == [[4 * 4 * 512, 256, 128, 64, 3], [64, 128, 256, 512, 1]]


def test_invalid_arguments_are_named():
    shared = build_mlp(2, 1)
    with pytest.raises(mg.InputError, match="two models"):
        mg.MiddleGAN(generator=build_mlp(100, 2), source_discriminator=shared, target_discriminator=shared)
    with pytest.raises(mg.InputError, match="one logit"):
        mg.MiddleGAN(generator=build_mlp(100, 2), source_discriminator=shared, target_discriminator=build_mlp(2, 2))
    with pytest.raises(mg.InputError, match="`image_shape`"):
        mg.MiddleGAN(3, (7, 7, 3))
