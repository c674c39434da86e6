import numpy as np

import middlegan_tf as mg
from middlegan_tf.classifier.config import resolve_classifier_config
from middlegan_tf.settings import ClassifierSettings


def test_a_small_mark_is_found_under_lower_contrast():
    rng, labels = np.random.default_rng(0), np.arange(12) % 2

    def create_images():
        images = rng.normal(150, 4, (12, 96, 96)).astype(np.uint8)
        for index in np.flatnonzero(labels):
            top, left = rng.integers(10, 80, 2)
            images[index, top : top + 5, left : left + 5] = 0
        return images

    source, target = mg.read_labelled((create_images(), labels)), mg.read_unlabelled(create_images() // 3 * 2 + 30)
    assert mg.MarkLabeller()(source, target).argmax(1).tolist() == labels.tolist()
    assert resolve_classifier_config(ClassifierSettings(), "marks", 96).pooling == "max"
