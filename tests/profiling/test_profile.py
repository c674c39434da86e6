import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.profiling.augmentation_selection import preserves_contrast_in_grey, select_cnn_augmentations
from middlegan_tf.training.trainer import Trainer


def test_colour_is_kept_where_it_separates_classes():
    images, _ = samples.load_source()
    labels = np.arange(len(images)) % 2
    tinted = images[..., None] * np.array([[1, 0, 0], [0, 1, 0]], np.uint8)[labels][:, None, None]
    source = mg.read_labelled((tinted, labels))
    augmentation_config, accuracy = select_cnn_augmentations(source, source, 16, 60, Trainer())
    assert not augmentation_config.ignores_colour
    assert augmentation_config.flips
    assert accuracy > 0.9


@pytest.mark.parametrize(("hidden_count", "expected"), [(0, True), (10, False)])
def test_grey_is_rejected_if_a_tenth_of_the_target_differs_only_in_hue(hidden_count, expected):
    digits = samples.load_source()[0][:100, :, :, None]
    images = (digits * np.array([0.9, 0.7, 0.6]) + [20, 0, 60]).astype(np.uint8)
    images[:hidden_count] = (digits * np.array([1, -1, 0]) + [0, 255, 128])[:hidden_count]
    images[-10:] = 200
    assert preserves_contrast_in_grey(mg.read_unlabelled(images), 16) == expected


def test_polarity_and_direction_are_kept_where_they_separate_classes():
    images, labels = samples.load_digits()
    twos = images[labels == 2]
    source = mg.read_labelled((np.concatenate([twos, 255 - twos, twos[:, :, ::-1]]), np.repeat([0, 1, 2], len(twos))))
    augmentation_config, _ = select_cnn_augmentations(source, source, 16, 60, Trainer())
    assert augmentation_config.grey
    assert not augmentation_config.inversion
    assert not augmentation_config.flips
