import numpy as np
import pytest
import tensorflow as tf
from sklearn.preprocessing import normalize

import middlegan_tf as mg
import samples
from middlegan_tf.data.augmentation import apply_diff_augment
from middlegan_tf.evaluation.fake_metrics import assess_fakes, compute_kid

SOURCE, TARGET = samples.load_source(), samples.load_target()
OTHERS = tuple(part[390:] for part in samples.load_digits())


def extract_pixels(domain):
    return normalize(domain.images(8).reshape(len(domain), -1).astype(float))


def assess_images(images, labels):
    source, target, fakes = map(mg.read_labelled, (SOURCE, TARGET, (images, labels)))
    return assess_fakes(fakes, source, target, extract_pixels, 0.125)


def test_new_source_images_pass_and_lie_near_the_source():
    metrics, consistent_fakes = assess_images(*OTHERS)
    assert metrics.get_rejection_reason(3) is None
    assert len(consistent_fakes) == round(metrics.class_fidelity * len(OTHERS[1])) > 0.8 * len(OTHERS[1])
    assert metrics.kid_to_source < metrics.kid_to_target / 5
    assert metrics.distance_to_nearest > 0.8


def test_copies_are_at_no_distance_and_only_blends_confuse_the_domain_classifier():
    mixture, _ = assess_images(*(np.concatenate(pair) for pair in zip(SOURCE, TARGET, strict=True)))
    paired_images = np.array([SOURCE[0][SOURCE[1] == label][0] for label in TARGET[1]])
    blends, _ = assess_images((0.4 * paired_images + 0.6 * TARGET[0]).astype(np.uint8), TARGET[1])
    assert mixture.distance_to_nearest < 0.01
    assert blends.undecided > 5 * mixture.undecided


def test_collapsed_and_mislabelled_fakes_are_rejected():
    one_each = np.arange(90) % 3
    assert "collapsed" in assess_images(SOURCE[0][one_each], SOURCE[1][one_each])[0].get_rejection_reason(3)
    assert "their own class" in assess_images(OTHERS[0], (OTHERS[1] + 1) % 3)[0].get_rejection_reason(3)


def test_kid_has_its_closed_form():
    assert compute_kid(np.array([[1.0, 0]] * 2), np.array([[0, 1.0]] * 3)) == pytest.approx(8 + 8 - 2)


def test_differentiable_augmentation_shifts_cuts_and_passes_gradients():
    images = tf.reshape(tf.range(1.0, 257), (1, 16, 16, 1))
    with tf.GradientTape() as tape:
        tape.watch(images)
        moved = apply_diff_augment(images, tf.constant([[9.0, 0, 0, 0]]))
    expected = np.pad(images[0, 2:, :, 0], ((0, 2), (0, 0)))
    expected[5:12, 5:12] = 0
    np.testing.assert_array_equal(moved[0, ..., 0], expected)
    assert np.sum(tape.gradient(moved, images)) == np.count_nonzero(expected)
