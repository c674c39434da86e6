"""The paper's two theorems, on the real `train_step`.

The source is uniform on [0, 2] and the target on [1, 3], so their masses in three unit bins are (.5, .5, 0)
and (0, .5, .5). The generator can give the bins any masses, and a discriminator can be any curve.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize, spatial, special

import middlegan_tf as mg
from middlegan_tf.training.trainer import Trainer

SOURCE, TARGET = np.array([0.5, 0.5, 0]), np.array([0, 0.5, 0.5])
BATCH_SIZE, STEP_COUNT, KNOT_COUNT = 1024, 1500, 61


class Histogram(keras.Model):
    def __init__(self, masses):
        super().__init__()
        self.logits = self.add_weight((3,), keras.initializers.Constant(np.log(masses)))

    def call(self, noise):
        """The quantile function, at a uniform number made from the noise."""
        masses = tf.nn.softmax(self.logits)
        uniform = (1 + tf.math.erf(noise / 2**0.5)) / 2
        bin_fractions = (uniform - tf.cumsum(masses, exclusive=True)) / masses
        return tf.reduce_sum(tf.clip_by_value(bin_fractions, 0, 1), 1, keepdims=True)


class PiecewiseLinear(keras.Model):
    def __init__(self):
        super().__init__()
        self.heights = self.add_weight((KNOT_COUNT,), "zeros")

    def call(self, x):
        basis = tf.nn.relu(1 - tf.abs(x * (KNOT_COUNT - 1) / 3 - tf.range(KNOT_COUNT, dtype=tf.float32)))
        return tf.reduce_sum(basis * self.heights, 1, keepdims=True)


def train_gan(generator, has_target=1.0, **options):
    gan = mg.MiddleGAN(
        generator=generator,
        source_discriminator=PiecewiseLinear(),
        target_discriminator=PiecewiseLinear(),
        latent_dim=1,
        instance_noise=0,
        **options,
    )
    gan.compile(
        *(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, STEP_COUNT), beta_1=0.0)
            for rate in (0.01, 0.05, 0.05)
        )
    )

    def make_batch(rng):
        source, target = rng.uniform((BATCH_SIZE, 1), 0, 2), rng.uniform((BATCH_SIZE, 1), 1, 3)
        return {"source": source, "target": target, "has_target": tf.fill([BATCH_SIZE], has_target)}

    Trainer().train("toy", gan, make_batch, STEP_COUNT)
    return gan


def estimate_masses(gan):
    return np.histogram(gan.generate(20_000)[0], [0, 1, 2, 3])[0] / 20_000


def compute_centroid():
    def compute_divergence(logits):
        return sum(spatial.distance.jensenshannon(p, special.softmax(logits)) ** 2 for p in (SOURCE, TARGET))

    return special.softmax(optimize.minimize(compute_divergence, np.zeros(3)).x)


def is_centroid(actual_masses):
    return np.abs(actual_masses - compute_centroid()).max() < 0.03


def test_theorem_1_discriminators_approach_p_over_p_plus_pm():
    fake_masses = np.array([0.2, 0.2, 0.6])
    generator = Histogram(fake_masses)
    generator.trainable = False
    gan = train_gan(generator)
    bin_centers = np.array([[0.5], [1.5], [2.5]], np.float32)
    for discriminator, real in ((gan.source_discriminator, SOURCE), (gan.target_discriminator, TARGET)):
        np.testing.assert_allclose(
            special.expit(discriminator(bin_centers))[:, 0], real / (real + fake_masses), atol=0.03
        )


@pytest.mark.parametrize("saturating", [True, False])
def test_theorem_2_the_generator_approaches_the_centroid(saturating):
    actual_masses = estimate_masses(train_gan(Histogram([0.6, 0.1, 0.3]), saturating=saturating))
    assert is_centroid(actual_masses), actual_masses


def test_the_plain_mixture_is_not_the_centroid():
    np.testing.assert_allclose(compute_centroid(), [0.206, 0.588, 0.206], atol=0.002)
    assert not is_centroid((SOURCE + TARGET) / 2)


def test_with_one_discriminator_ignored_the_generator_approaches_the_source():
    actual_masses = estimate_masses(train_gan(Histogram([0.6, 0.1, 0.3]), has_target=0.0))
    assert not is_centroid(actual_masses)
    np.testing.assert_allclose(actual_masses, SOURCE, atol=0.05)
