import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.experiments.scenarios import SCENARIOS, Splits
from middlegan_tf.experiments.splits import load_splits
from middlegan_tf.experiments.tasks import parse_task, select_tasks

IMAGES, LABELS = samples.load_digits(6)


def apply_scenario(name):
    domains = (mg.read_labelled((IMAGES[start : start + 360], LABELS[start : start + 360])) for start in (0, 360, 720))
    splits = Splits(*domains, is_full=False)
    return splits, SCENARIOS[name](splits, np.random.default_rng(0))


def test_the_suite_uses_every_scenario():
    # "hundred" is for the ablation.
    assert {task.scenario for task in select_tasks(["shifts"])} == {"", *SCENARIOS} - {"hundred"}
    with pytest.raises(mg.InputError, match="Scenarios"):
        parse_task("usps-mnist:rain")


@pytest.mark.parametrize(("name", "absent_count", "max_ratio"), [("skewed", 0, 20), ("partial", 2, 1)])
def test_the_test_set_is_weighted_like_a_label_shifted_target(name, absent_count, max_ratio):
    _, shifted = apply_scenario(name)
    counts, weights = shifted.target.class_counts, np.bincount(shifted.test.labels, shifted.test_weights)
    assert np.sum(counts == 0) == absent_count
    assert counts.max() / counts[counts > 0].min() == pytest.approx(max_ratio, rel=0.3)
    np.testing.assert_allclose(weights / weights.sum(), counts / counts.sum(), atol=0.02)


@pytest.mark.parametrize("name", ["colour-cast", "noise", "zoom", "blur"])
def test_a_camera_changes_the_target_and_the_test_images_but_not_their_labels(name):
    original, shifted = apply_scenario(name)
    assert shifted.source is original.source
    for before, after in ((original.target, shifted.target), (original.test, shifted.test)):
        before = before.sample(len(before))
        assert after.labels.tolist() == before.labels.tolist()
        assert not np.isin(after.digests, before.digests).any()


def test_mnist_m_shares_no_digit_with_its_source(tmp_path):
    for name, images in (("mnist", IMAGES), ("mnist_m", 255 - IMAGES)):
        arrays = {
            "x_train": images[:100],
            "y_train": LABELS[:100],
            "x_test": images[100:120],
            "y_test": LABELS[100:120],
        }
        np.savez(tmp_path / f"{name}.npz", **arrays)
    splits = load_splits(parse_task("mnist-mnistm"), tmp_path, held_out=True)
    assert (splits.source.rows.tolist(), splits.target.rows.tolist()) == (list(range(50, 100)), list(range(50)))


def test_the_labeller_only_form_scores_held_out_images_and_trains_no_classifier(tmp_path):
    for name, domain in (("photo", samples.load_source()), ("sketch", samples.load_target())):
        samples.write_class_directories(tmp_path / "pacs" / name, *domain, "abc")
    settings = {"labeller.name": "features", "labeller.backbone": "toy", "classifier.backbone": "toy"}
    arguments = ("--labeller-only", "--held-out", "--data", tmp_path, "--out", tmp_path / "out")
    result = samples.invoke_cli(
        "benchmark", "photo-sketch", "photo-sketch:fifty", *arguments, *samples.format_options(settings)
    )
    rows = samples.parse_table(result.stdout)
    assert [(row["task"], row["final is"]) for row in rows] == [
        ("photo-sketch", "held-out"),
        ("photo-sketch:fifty", "held-out"),
    ]
    assert f"the worst is {min(float(row['final']) for row in rows)}" in result.stdout
    assert float(rows[0]["final"]) > 85
    assert not list((tmp_path / "out").rglob("*.keras"))
