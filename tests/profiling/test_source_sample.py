import numpy as np

import middlegan_tf as mg
import samples
from middlegan_tf.profiling.profile import create_profile
from middlegan_tf.training.trainer import Trainer


def test_only_confusable_classes_and_those_absent_from_the_target_get_more_source_images():
    rng, class_count = np.random.default_rng(0), 40
    patterns = rng.integers(60, 200, (class_count, 16, 16, 3))
    patterns[1] = patterns[0]

    def create_images(labels):
        return (patterns[labels] + rng.integers(-20, 20, (len(labels), 16, 16, 3))).astype(np.uint8)

    labels = np.repeat(np.arange(class_count), 60)
    source, target = mg.read_labelled((create_images(labels), labels)), create_images(labels[labels != 2][::2])
    settings = mg.LabellerSettings(name="features", backbone=samples.TOY_BACKBONE.name)
    profile = create_profile(source, mg.read_unlabelled(target), settings, Trainer())
    assert profile.feature_extractor.subsample_source(source).class_counts.tolist() == [48] * 3 + [12] * 37
