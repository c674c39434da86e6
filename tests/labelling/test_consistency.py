import numpy as np

import middlegan_tf as mg
import samples

SETTINGS = mg.LabellerSettings(steps=100, probe_steps=30, image_size=16)


def test_an_absent_class_attracts_no_images_of_a_skewed_target():
    images, labels = samples.load_target()
    indices = np.r_[np.flatnonzero(labels == 0), np.flatnonzero(labels == 1)[:6]]
    probabilities = mg.SmallImageLabeller(SETTINGS)(samples.load_source(), images[indices])
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-4)
    assert np.mean(probabilities.argmax(1) == labels[indices]) > 0.95


def test_rare_classes_keep_their_recall_under_a_skew_that_both_domains_have():
    def apply_skew(images, labels):
        indices = np.r_[np.tile(np.flatnonzero(labels == 0), 4), np.flatnonzero(labels == 1)[:6]]
        return images[indices], labels[indices]

    source, (images, labels) = apply_skew(*samples.load_source()), apply_skew(*samples.load_target())
    predicted = mg.SmallImageLabeller(SETTINGS)(source, images).argmax(1)
    assert np.mean([np.mean(predicted[labels == label] == label) for label in (0, 1)]) > 0.9


def test_a_grey_source_adapts_to_digits_that_are_invisible_in_grey():
    images, labels = (part[240:390] for part in samples.load_digits())
    target = np.stack([images, 255 - images, np.full_like(images, 128)], -1)
    assert np.mean(mg.SmallImageLabeller(SETTINGS)(samples.load_source(), target).argmax(1) == labels) > 0.9
