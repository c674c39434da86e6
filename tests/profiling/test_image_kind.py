import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.profiling.feature_extractors import BackboneFeatureExtractor
from middlegan_tf.profiling.image_kind import compute_reverse_accuracy, select_image_kind
from middlegan_tf.training.trainer import Trainer


@pytest.mark.parametrize(
    ("shape", "source_accuracies", "reverse_accuracies", "expected"),
    [
        ((96, 96, 3), {"photographs": 0.95}, {}, "photographs"),
        ((96, 96, 3), {"photographs": 0.6, "small": 0.9}, {"photographs": 0.55, "small": 0.9}, "small"),
        (
            (96, 96, 3),
            {"photographs": 0.7, "small": 1, "marks": 0.65},
            {"photographs": 0.6, "small": 0.5},
            "photographs",
        ),
        (
            (96, 96, 3),
            {"photographs": 0.6, "small": 0.5, "marks": 1},
            {"photographs": 0.6, "marks": 0.8},
            "marks",
        ),
        (
            (96, 96, 3),
            {"photographs": 0.7, "small": 1, "marks": 0.9},
            {"photographs": 0.6, "small": 0.5, "marks": 0.65},
            "photographs",
        ),
        ((96, 96), {"small": 1, "photographs": 1}, {"small": 0.5, "photographs": 0.95}, "photographs"),
        ((32, 32, 3), {"photographs": 0.6, "small": 0.5}, {}, "photographs"),
        ((28, 28), {"small": 0.9}, {}, "small"),
    ],
)
def test_image_kinds_are_tried_until_one_is_accurate(shape, source_accuracies, reverse_accuracies, expected):
    source = mg.read_labelled((np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8), [0, 1]))
    untried = dict(source_accuracies), dict(reverse_accuracies)
    kind, _ = select_image_kind(source, source, mg.LabellerSettings(), untried[0].pop, untried[1].pop)
    assert kind == expected
    assert untried == ({}, {})


def test_reverse_accuracy_is_at_chance_where_the_target_lacks_the_sources_cue():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2

    def create_images(colours):
        return (colours[:, None, None] + rng.integers(0, 40, (len(colours), 16, 16, 3))).astype(np.uint8)

    colours = np.array([[200, 60, 60], [60, 60, 200]])
    source = mg.read_labelled((create_images(colours[labels]), labels))
    extractor = BackboneFeatureExtractor([Backbone(samples.TOY_BACKBONE, 1)])
    with_cue, without_cue = (
        compute_reverse_accuracy("toy", extractor, source, mg.read_unlabelled(create_images(each)), Trainer())
        for each in (colours[labels] // 2, colours[0 * labels])
    )
    assert (with_cue, without_cue) == pytest.approx((1, 0.5))
