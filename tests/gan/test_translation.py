"""The generator that translates source images."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
from middlegan_tf.data import pixels
from middlegan_tf.gan.preprocessing import resample_images
from middlegan_tf.gan.storage import SavedGans, TranslationConfig
from middlegan_tf.gan.training import train_gan, train_gans
from middlegan_tf.settings import GanSettings
from middlegan_tf.training.trainer import Trainer


def draw_bars(length, background, size=16, count=40):
    """Class 0 is a horizontal white bar, and class 1 a vertical one."""
    images, labels = np.full((count, size, size, 3), background, np.uint8), np.arange(count) % 2
    start, noise = (size - length) // 2, np.random.default_rng(0).integers(0, 20, images.shape, np.uint8)
    images[:, size // 2 - length // 6 : size // 2 + length // 6, start : start + length] = 230
    images[labels == 1] = images[labels == 1].swapaxes(1, 2)
    return images + noise, labels


def measure_extents(images):
    """The height and the width of each image's bright region."""
    grey = np.asarray(images, np.float32).mean(-1)
    mask = grey > (grey.max((1, 2), keepdims=True) + np.median(grey, (1, 2), keepdims=True)) / 2
    return mask.any(2).sum(1), mask.any(1).sum(1)


SOURCE, TARGET = draw_bars(12, (0, 0, 0)), draw_bars(6, (10, 10, 150))


@pytest.fixture(scope="module")
def gan():
    model = mg.MiddleGAN(2, (16, 16, 3), generator="translation", width=8)
    model.compile()
    model.fit(mg.by_class(SOURCE, TARGET, batch_size=16, steps_per_epoch=300), verbose=0)
    return model


def test_a_sweep_moves_colour_and_scale_from_the_source_to_the_target_and_keeps_the_class(gan):
    images, labels = SOURCE
    sweep = gan.sweep(images, 3).reshape(len(images), 3, 16, 16, 3)
    np.testing.assert_allclose(sweep[:, 0], pixels.scale(images), atol=1e-6)
    blue = np.median(pixels.unscale(sweep).numpy()[..., 2], (0, 2, 3))
    assert blue[0] + 30 < blue[1] < blue[2] - 30
    assert blue[2] == pytest.approx(160, abs=40)
    heights, widths = measure_extents(sweep[:, 2])
    assert np.maximum(heights, widths).mean() < 11
    np.testing.assert_array_equal(heights > widths, labels == 1)


def test_fakes_are_sharp_at_another_size_and_have_the_requested_labels(gan):
    large = draw_bars(48, (0, 0, 0), size=64)
    fakes, labels = gan.generate(labels=[1, 1, 0], source=large, interpolation=0.5, image_size=64)
    assert fakes.shape == (3, 64, 64, 3)
    heights, widths = measure_extents(fakes)
    assert (heights > widths).tolist() == [True, True, False] == (labels == 1).tolist()
    # An enlarged 16-pixel fake would spread an edge over 4 pixels.
    assert np.abs(np.diff(fakes, axis=1)).max() > 0.4 * np.ptp(fakes[..., 0])


def test_a_saved_gan_gives_the_same_fakes_and_its_optimizer_state(gan, tmp_path):
    gan.save(tmp_path / "gan.keras")
    loaded = keras.saving.load_model(tmp_path / "gan.keras")
    np.testing.assert_array_equal(loaded.generate(4, source=SOURCE)[0], gan.generate(4, source=SOURCE)[0])
    assert int(loaded.optimizer.iterations) == 300


def test_invalid_arguments_are_named(gan):
    calls = {
        "`source` should be given": lambda: gan.generate(2),
        "none of class 1": lambda: gan.generate(2, source=mg.read_labelled(SOURCE).select_class(0)),
        "`interpolation` should be": lambda: gan.translate(SOURCE[0], 1.5),
        "`generator` should be": lambda: mg.MiddleGAN(generator="translate"),
        "`translate` needs": lambda: mg.MiddleGAN(image_shape=(8, 8, 1), width=2).translate(SOURCE[0]),
    }
    for message, call in calls.items():
        with pytest.raises(mg.InputError, match=message):
            call()


def test_resampling_shrinks_about_the_centre_and_shifts():
    ramp = tf.broadcast_to(tf.range(9.0)[:, None], (1, 9, 9, 1))
    one, zero = tf.ones(1), tf.zeros(1)
    assert resample_images(ramp, (one, 2 * one), (zero, zero))[0, 0, :, 0].numpy().tolist() == [
        0,
        0,
        0,
        2,
        4,
        6,
        8,
        8,
        8,
    ]
    np.testing.assert_allclose(resample_images(ramp, (one, one), (zero, one / 18))[0, 0, :3, 0], [0.5, 1.5, 2.5])


@pytest.mark.parametrize(("is_failing", "expected_steps"), [(True, 5), (False, 10)])
def test_training_stops_halfway_if_the_fakes_fail(is_failing, expected_steps):
    settings, domains = (
        GanSettings(image_size=8, width=2, steps=10, batch_size=4),
        map(mg.read_labelled, (SOURCE, TARGET)),
    )
    gan = train_gan("gan", *domains, settings, Trainer(), should_stop=lambda _: is_failing)
    assert int(gan.optimizer.iterations) == expected_steps


def test_gans_per_class_generate_from_their_stored_source_images(tmp_path):
    settings = GanSettings(per_class=True, image_size=8, width=2, steps=1, batch_size=4)
    gans, source = SavedGans(tmp_path), mg.read_labelled(SOURCE)
    train_gans(source, mg.read_labelled(TARGET), settings, Trainer(), gans)
    with pytest.raises(mg.InputError, match=r"source_sample\.npz is missing"):
        next(gans.generate(6, ["0", "1"], seed=0))
    gans.write_source_sample(source, TranslationConfig(16, (0, 0)))
    images, labels = map(np.concatenate, zip(*gans.generate(6, ["0", "1"], seed=0), strict=True))
    heights, widths = measure_extents(images)
    assert (heights > widths).tolist() == (labels == 1).tolist() == [False] * 3 + [True] * 3
