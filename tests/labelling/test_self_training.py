import numpy as np
from sklearn.preprocessing import normalize

from middlegan_tf.labelling.self_training import self_train
from middlegan_tf.models.ridge import fit_ridge_probe


def compute_accuracy(probabilities, labels):
    return np.mean(probabilities.argmax(1) == labels)


def test_self_training_follows_shifted_clusters():
    rng = np.random.default_rng(0)
    labels, centres = np.arange(300) % 5, rng.normal(size=(5, 32))
    shifted = centres + 1.2 * rng.normal(size=(5, 32)) + 0.8 * centres[0]
    source, target, test = (normalize(at[labels] + rng.normal(size=(300, 32))) for at in (centres, shifted, shifted))
    result = self_train(source, labels, target, 5)
    assert compute_accuracy(fit_ridge_probe(source, labels, 5)(target), labels) < 0.95
    assert compute_accuracy(result.probabilities, labels) > 0.95
    assert compute_accuracy(result.probe(test), labels) > 0.95


def test_propagation_preserves_a_detail_that_neighbours_do_not_share():
    rng = np.random.default_rng(0)
    labels, scenes = np.arange(400) % 2, rng.normal(size=(20, 64))

    def create_features(offset):
        rows = scenes[rng.integers(20, size=400)] + rng.normal(0, 0.5, (400, 64)) + offset
        return normalize(np.c_[rows, 1.2 * labels])

    source, target = create_features(0), create_features(rng.normal(0, 0.5, 64))
    assert compute_accuracy(self_train(source, labels, target, 2).probabilities, labels) > 0.97


def test_adaptation_has_little_weight_without_a_shift():
    labels, rng = np.arange(600) % 5, np.random.default_rng(0)
    rows = normalize(rng.normal(size=(5, 32))[labels] + rng.normal(0, 2, (600, 32)))
    assert self_train(rows[:300], labels[:300], rows[300:], 5).adaptation_weight < 0.2


def test_text_overrides_a_spurious_cue_and_misleading_text_is_ignored():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2

    def create_features(background_labels):
        """Column 0 is the object, and column 1 a background that predicts the class in the source alone."""
        cues = np.c_[labels - 0.5, 3 * (background_labels - 0.5)]
        return normalize(np.c_[cues + rng.normal(0, 0.1, (200, 2)), np.full(200, 3)])

    source, target = create_features(labels), create_features(rng.permutation(labels))
    kernel = np.array([[-1, 1], [0, 0], [0, 0]], np.float32)
    without_text, with_text, with_swapped_text = (
        self_train(source, labels, target, 2, each).probabilities for each in (None, kernel, kernel[:, ::-1])
    )
    assert compute_accuracy(without_text, labels) < 0.7
    assert compute_accuracy(with_text, labels) > 0.95
    np.testing.assert_allclose(with_swapped_text, without_text, atol=1e-3)
