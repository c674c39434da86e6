import hypothesis
import numpy as np
from hypothesis import strategies

import middlegan_tf as mg
import samples
from middlegan_tf.classifier.mixture import allocate_rows, build_mixture, build_mixture_batch_function
from middlegan_tf.data.pipeline import StatelessRng


def test_a_batch_mixes_source_target_and_fakes():
    source = (samples.load_source()[0][:4], [0, 0, 0, 1])
    fakes = (np.ones((5, 8, 8, 1), np.float32), np.ones(5, int))
    soft_labels = np.tile([0.75, 0.25], (150, 1))
    images, targets = next(iter(mg.mixed_batches(source, samples.load_target(), soft_labels, fakes, image_size=20)))
    assert images.shape == (64, 20, 20, 3)
    is_fake, is_target = np.min(images, (1, 2, 3)) > 0.99, targets.numpy()[:, 0] == 0.75
    assert (is_fake.sum(), is_target.sum()) == (8, 45)
    assert (targets.numpy()[is_fake] == [0, 1]).all()


def test_30_labelled_images_in_a_target_of_10000_are_in_every_batch():
    images = mg.read_unlabelled(np.zeros((10_000, 8, 8), np.uint8))
    source, labelled = (images.subset(range(30)).with_labels(np.full(30, label), "abc") for label in (0, 2))
    mixture = build_mixture(source, images, np.tile([0, 1.0, 0], (10_000, 1)), None, 0.125, labelled)
    for batch_size in (16, 32, 64):
        _, targets = build_mixture_batch_function(mixture, 8, 3, batch_size, None)(StatelessRng(0, 0))
        assert np.sum(targets, 0)[2] == 1


@hypothesis.given(strategies.lists(strategies.floats(1e-6, 1), min_size=1, max_size=4), strategies.integers(4, 512))
def test_every_component_gets_a_row_and_the_rows_fill_the_batch(weights, batch_size):
    fractions = np.array(weights) / sum(weights)
    counts = allocate_rows(fractions, batch_size)
    assert sum(counts) == batch_size
    assert min(counts) >= 1
    assert np.abs(counts - fractions * batch_size).max() < len(counts)
