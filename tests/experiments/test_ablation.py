import numpy as np

import samples
from middlegan_tf.experiments.ablation import ARMS, LABELLER, MIDDLEGAN, Ablation, format_error_reduction
from middlegan_tf.experiments.runner import Benchmark


def test_the_error_reduction_is_against_the_best_arm_without_a_gan():
    errors = {MIDDLEGAN: 100, LABELLER: 0, "colour transfer": 200, "strong augmentation": 500}
    reduction, low, _, high = format_error_reduction(
        {arm: np.tile(np.arange(1000) >= n, (3, 1)) for arm, n in errors.items()}
    ).split()
    assert reduction == "50%"
    assert 40 < int(low.strip("(%")) < 46 < 54 < int(high.strip("%)")) < 60


def test_every_arm_is_trained_on_the_same_subsampled_task(tmp_path):
    samples.write_digit_datasets(tmp_path)
    settings = samples.TINY_SETTINGS | samples.TOY_LABELLER_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS
    table, _ = Benchmark(tmp_path / "out", tmp_path, [0], settings, ablation=Ablation(5, True)).run(["usps-mnist"])
    (row,) = samples.parse_table(table)
    assert list(row) == ["task", *ARMS, LABELLER, "error reduction"]
    (labels,) = (tmp_path / "out").rglob("pseudo_labels.npz")
    assert np.load(labels)["pseudo_labels"].shape == (15, 3)
    assert {path.parent.parent.name for path in (tmp_path / "out").rglob("*.keras")} == {MIDDLEGAN}
