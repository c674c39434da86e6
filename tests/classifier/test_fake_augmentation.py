import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.classifier.fake_augmentation import augment_fakes
from middlegan_tf.classifier.mixture import compute_fake_fraction
from middlegan_tf.data.augmentation import AugmentationConfig

BLUE_TARGET = np.random.default_rng(0).integers(0, 40, (5, 16, 16, 3), np.uint8) + np.uint8([0, 60, 180])


def augment(config):
    source = mg.read_labelled(samples.load_source())
    fakes = source.subset(np.arange(101))
    augmented = augment_fakes(fakes, source, mg.read_unlabelled(BLUE_TARGET), config, seed=0)
    assert augmented.labels[:101].tolist() == fakes.labels.tolist()
    return fakes.images(16), *np.split(augmented.images(16), 2)


def test_views_take_the_targets_colours_and_half_of_the_fakes_are_inverted():
    fakes, flipped, views = augment(AugmentationConfig(grey=True, lighting=True, inversion=True))
    assert views.mean((0, 1, 2)) == pytest.approx([20, 80, 200], abs=3)
    is_inverted = (flipped == 255 - fakes).all((1, 2, 3))
    assert 30 < is_inverted.sum() < 70
    np.testing.assert_array_equal(flipped[~is_inverted], fakes[~is_inverted])


def test_colour_and_polarity_stay_if_the_classes_depend_on_them():
    fakes, flipped, views = augment(AugmentationConfig())
    np.testing.assert_array_equal(flipped, fakes)
    assert np.ptp(views, axis=-1).max() == 0


def test_fakes_fill_more_of_a_batch_as_the_target_shrinks():
    fractions = [compute_fake_fraction(10_000, target_count) for target_count in (50, 4000, 99_000)]
    assert fractions == pytest.approx([0.5, 0.2, 0.01])
    assert compute_fake_fraction(100, 900) == pytest.approx(0.1)
