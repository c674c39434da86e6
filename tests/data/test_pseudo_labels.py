import numpy as np
import pytest

import middlegan_tf as mg
from middlegan_tf.data.labels import parse_pseudo_labels

# The order of the classes of directories named 0 to 11.
TWELVE_NAMES = tuple(sorted(map(str, range(12))))


@pytest.mark.parametrize("pseudo_labels", [["b", "a"], [1, 0], np.array([1, 0], object), [[0, 1], [1, 0]]])
def test_pseudo_labels_are_names_indices_or_probabilities(pseudo_labels):
    assert parse_pseudo_labels(pseudo_labels, 2, ("a", "b")).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("pseudo_labels", [["b", "c"], [0, 2], [0], [[3, -2], [1, 0]], [["a", "b"], ["b", "a"]]])
def test_invalid_pseudo_labels_are_refused(pseudo_labels):
    with pytest.raises(mg.InputError, match="Pseudo-labels should be"):
        parse_pseudo_labels(pseudo_labels, 2, ("a", "b"))


@pytest.mark.parametrize(
    ("labels", "class_names"), [(np.arange(12), TWELVE_NAMES), (np.array([1, 2]), ("1", "2", "3"))]
)
def test_integers_that_differ_as_names_and_as_indices_are_refused_with_both_remedies(labels, class_names):
    with pytest.raises(mg.InputError, match=r"ambiguous.*astype\(str\).*np\.eye"):
        parse_pseudo_labels(labels, len(labels), class_names)
    as_names = parse_pseudo_labels(labels.astype(str), len(labels), class_names)
    assert [class_names[index] for index in as_names.argmax(1)] == list(map(str, labels))
    as_indices = parse_pseudo_labels(np.eye(len(class_names))[labels], len(labels), class_names)
    assert as_indices.argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("labels", "class_names", "expected"),
    [([2, 0], ("0", "1", "2"), [2, 0]), ([3, 1], ("1", "2", "3"), [2, 0]), ([2, 0], ("1", "2", "3"), [2, 0])],
)
def test_integers_with_one_possible_meaning_are_accepted(labels, class_names, expected):
    assert parse_pseudo_labels(labels, 2, class_names).argmax(1).tolist() == expected
