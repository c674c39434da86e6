import numpy as np

import middlegan_tf as mg
import samples
from middlegan_tf.gan.training import train_gan
from middlegan_tf.settings import GanSettings
from middlegan_tf.training.trainer import Trainer


def test_the_generator_ends_with_its_ema_weights_and_their_batch_norm_statistics():
    def train(average):
        source, target = mg.read_labelled(samples.load_source()), mg.read_labelled(samples.load_target())
        settings = GanSettings(
            generator="noise", image_size=8, width=4, steps=200, generator_learning_rate=0.01, average=average
        )
        return train_gan("gan", source, target, settings, Trainer())

    averaged, latest = train(True), train(False)
    np.testing.assert_array_equal(*(gan.source_discriminator.get_weights()[0] for gan in (averaged, latest)))
    kernel, latest_kernel = (gan.generator.trainable_weights[-2].numpy() for gan in (averaged, latest))
    assert 0 < np.linalg.norm(kernel - latest_kernel) < 0.3 * np.linalg.norm(latest_kernel)

    inputs = [np.random.default_rng(0).normal(size=(3000, 100)), np.arange(3000) % 3]
    with_stored_statistics, with_batch_statistics = (
        averaged.generator(inputs, training=mode) for mode in (False, True)
    )
    assert np.abs(with_stored_statistics - with_batch_statistics).mean() < 0.02
