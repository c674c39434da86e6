import platform

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import middlegan_tf as mg
import samples
from middlegan_tf.data import pixels
from middlegan_tf.data.pipeline import compute_balancing_weights


def create_uniform_images(counts, offset):
    """Create uniform images whose grey level encodes their class and domain."""
    labels = np.repeat(np.arange(len(counts)), counts)
    return np.broadcast_to((10 * labels + offset).astype(np.uint8)[:, None, None], (len(labels), 8, 8)), labels


@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), min_size=4, max_size=4).filter(any))
def test_pairs_have_the_same_class_for_any_target_class_counts(counts):
    (batch,) = mg.by_class(
        create_uniform_images([1, 9, 2, 5], 0), create_uniform_images(counts, 100), batch_size=64
    ).as_numpy_iterator()
    labels, has_target = batch["labels"], batch["has_target"] == 1
    assert set(labels) == {0, 1, 2, 3}
    np.testing.assert_array_equal(has_target, np.array(counts)[labels] > 0)
    np.testing.assert_array_equal(pixels.unscale(batch["source"][:, 0, 0, 0]), 10 * labels)
    np.testing.assert_array_equal(pixels.unscale(batch["target"][has_target, 0, 0, 0]), 10 * labels[has_target] + 100)


def test_each_epoch_differs_and_can_be_the_initial_epoch():
    def read_epoch(dataset):
        return np.stack([batch["source"] for batch in dataset])

    from_start, from_second = (
        mg.by_class(samples.load_source(), samples.load_target(), initial_epoch=epoch) for epoch in (0, 1)
    )
    first, second = read_epoch(from_start), read_epoch(from_start)
    assert len(first) == len(from_start) == 4
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(read_epoch(from_second), second)


@pytest.mark.parametrize(("strength", "expected"), [(1, [0.25] * 4 + [1]), (0.5, [0.5] * 4 + [1]), (0, [1] * 5)])
def test_balancing_weights_are_a_power_of_the_inverse_class_count(strength, expected):
    np.testing.assert_allclose(compute_balancing_weights(np.array([0, 0, 0, 0, 3]), strength), expected)


def test_no_batch_has_size_one():
    domain = mg.read_unlabelled(np.zeros((17, 2, 2), np.uint8))
    assert [len(batch) for batch in domain.iterate_batches(235, "Reading")] == [9, 8]


def test_one_image_under_two_labels_is_sampled_independently_of_order():
    duplicates = np.zeros((2, 2, 2), np.uint8)
    assert [mg.read_labelled((duplicates, labels)).sample(2).labels.tolist() for labels in ([0, 1], [1, 0])] == [
        [0, 1]
    ] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_retained_after_files_are_read_and_paired(tmp_path):
    samples.write_class_directories(tmp_path, *(part[:9] for part in samples.load_source()), "abc")
    script = """
import resource, sys, middlegan_tf as mg
mg.tune_process()
list(mg.by_class(sys.argv[1], sys.argv[1], batch_size=4))
count_page_faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
size = 2**27
b"x" * size
before = count_page_faults()
b"x" * size
print(count_page_faults() - before)
"""
    assert int(samples.run_python(script, tmp_path)) < 50
