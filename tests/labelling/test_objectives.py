import keras
import numpy as np
import pytest

from middlegan_tf.labelling.objectives import TARGET_WEIGHT, FixMatch

STEP_COUNT = 1000


def compute_loss(step, marginal, weak_probabilities, strong_probabilities):
    model = FixMatch(keras.Sequential([keras.Input((3,)), keras.layers.Identity()]), STEP_COUNT)
    model.compile("adam")
    model.optimizer.iterations.assign(step)
    model.target_marginal.assign(marginal)
    logits = (np.log(np.float32([row])) for row in (weak_probabilities, strong_probabilities))
    return float(model.compute_target_loss(*logits)) / TARGET_WEIGHT


def test_an_uncertain_image_gets_no_pseudo_label():
    uniform, strong = [1 / 3] * 3, [0.2, 0.3, 0.5]
    assert compute_loss(STEP_COUNT, uniform, [0.5, 0.3, 0.2], strong) == 0
    assert compute_loss(STEP_COUNT, uniform, [0.9, 0.05, 0.05], strong) == pytest.approx(-np.log(0.2))


@pytest.mark.parametrize(("step", "expected_label", "ramp"), [(250, 2, 0.5), (500, 0, 1)])
def test_alignment_favours_a_rarely_predicted_class_in_the_first_half_only(step, expected_label, ramp):
    strong = [0.2, 0.3, 0.5]
    loss = compute_loss(step, [0.9, 0.1, 0.0], [0.75, 0.001, 0.249], strong)
    assert loss == pytest.approx(-ramp * np.log(strong[expected_label]))


def test_alignment_gives_an_absent_class_no_confidently_classified_image():
    assert compute_loss(250, [0.9, 0.1, 0.0], [0.99, 0.005, 0.005], [0.2, 0.3, 0.5]) == pytest.approx(-np.log(0.2) / 2)


def test_the_weight_of_pseudo_labels_rises_over_the_first_half():
    losses = [compute_loss(step, [1 / 3] * 3, [0.98, 0.01, 0.01], [0.2, 0.3, 0.5]) for step in (0, 250, 500, 900)]
    assert losses == pytest.approx(-np.log(0.2) * np.array([0, 0.5, 1, 1]))
