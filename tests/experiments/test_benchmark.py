import bz2

import numpy as np
import pytest

import middlegan_tf as mg
import samples
from middlegan_tf.experiments import datasets, runner
from middlegan_tf.experiments.tasks import select_tasks

IMAGES, LABELS = samples.load_source()


def test_there_are_24_tasks_in_four_suites():
    assert len(select_tasks(["all", "digits"])) == 24
    assert [len(select_tasks([suite])) for suite in ("digits", "objects", "office31", "office-home")] == [4, 2, 6, 12]
    assert np.mean([task.paper for task in select_tasks(["office31"])]) == pytest.approx(92.4, abs=0.1)
    assert np.mean([task.paper for task in select_tasks(["office-home"])]) == pytest.approx(75.3, abs=0.1)
    with pytest.raises(mg.InputError, match="not a benchmark"):
        select_tasks(["mnist"])


def test_the_command_runs_the_paper_preset_and_a_second_call_repeats_nothing(tmp_path):
    samples.write_digit_datasets(tmp_path)
    paper = {
        "labeller.name": "fixbi",
        "labeller.steps": 150,
        "labeller.probe_steps": 40,
        "labeller.backbone": "toy",
        "fixbi.network": "small",
        "fixbi.steps": 2,
        "fixbi.baseline_steps": 2,
    }
    settings = samples.TINY_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS | paper | {"classifier.steps": 30}
    arguments = ("benchmark", "usps-mnist", "amazon-dslr", "--out", tmp_path / "out", "--data", tmp_path)
    arguments += ("--preset", "paper", *samples.format_options(settings))
    result = samples.invoke_cli(*arguments)
    finished, missing = samples.parse_table(result.stdout)
    assert (finished["data"], finished["final is"], finished["paper"]) == ("subset", "held-out", "not given")
    assert min(float(finished[stage]) for stage in ("source only", "DANN", "pseudo-labels", "final")) > 60
    assert (missing["final"], missing["paper"], result.exit_code) == ("not run", "94.1", 2)

    run = mg.Run(tmp_path / "out/usps-mnist/seed-0")
    assert run.report["images"]["target"] == 80  # the ten that the test split repeats are left out
    assert [gan.num_classes for gan in run.gans] == [None] * 3
    assert np.bincount(run.generate(8)[1]).tolist() == [3, 3, 2]
    written = run.files.classifier.stat().st_mtime_ns
    assert samples.invoke_cli(*arguments).stdout == result.stdout
    assert run.files.classifier.stat().st_mtime_ns == written


def test_table_1_has_both_kinds_of_fakes_and_the_control(tmp_path):
    samples.write_digit_datasets(tmp_path)
    settings = samples.TINY_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS | {"classifier.steps": 40}
    table, _ = runner.Benchmark(tmp_path / "out", tmp_path, [0], settings).run(["table1"])
    assert [row["fakes"] for row in samples.parse_table(table)] == ["upright", "rotated", "none"]
    assert all(float(row["target"]) > 60 for row in samples.parse_table(table))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("real", "OfficeHomeDataset_10072016/Real World"),
        ("real", "office-home/Real_World"),
        ("real", "real_world"),
        ("art", "office_home/Art"),
        ("dslr", "office31/dslr/images"),
        ("dslr", "Office-31/dslr"),
    ],
)
def test_office_domains_are_found_in_their_published_layouts(tmp_path, name, layout):
    samples.write_class_directories(tmp_path / layout, IMAGES[:6], LABELS[:6], ["Alarm_Clock", "Backpack", "Batteries"])
    domain = datasets.load_dataset(name, "train", tmp_path)
    assert (domain.class_names, len(domain)) == (("Alarm_Clock", "Backpack", "Batteries"), 6)


def test_libsvms_usps_counts_classes_from_one(tmp_path):
    lines = [
        f"{label + 1} " + " ".join(f"{index}:{value / 127.5 - 1:.5f}" for index, value in enumerate(image.ravel(), 1))
        for image, label in zip(IMAGES[:3], LABELS[:3], strict=True)
    ]
    (tmp_path / "usps.t.bz2").write_bytes(bz2.compress("\n".join(lines).encode()))
    domain = datasets.load_dataset("usps", "test", tmp_path)
    assert domain.class_names == ("0", "1", "2")
    np.testing.assert_array_equal(domain.images(16)[..., 0], IMAGES[:3])


def test_cifar_and_stl_meet_in_nine_classes(tmp_path):
    np.savez(tmp_path / "cifar10.npz", x_train=IMAGES[:10], y_train=np.arange(10))
    np.savez(tmp_path / "stl10.npz", x_train=IMAGES[:10], y_train=np.arange(1, 11))
    cifar, stl = (datasets.load_dataset(name, "train", tmp_path) for name in ("cifar10", "stl10"))
    assert cifar.class_names == stl.class_names
    assert (cifar.rows.tolist(), cifar.labels.tolist()) == ([0, 1, 2, 3, 4, 5, 7, 8, 9], list(range(9)))
    assert (stl.rows.tolist(), stl.labels.tolist()) == ([0, 1, 2, 3, 4, 5, 6, 8, 9], [0, 2, 1, 3, 4, 5, 6, 7, 8])


def test_celeba_is_split_by_its_attribute_file(tmp_path):
    samples.write_class_directories(tmp_path / "celeba", IMAGES[:3], [0, 0, 0], ["img_align_celeba"])
    (tmp_path / "celeba/list_attr_celeba.txt").write_text("3\nBald Male\n0.png  1 -1\n1.png -1  1\n2.png -1 -1\n")
    assert [[name[-5:] for name in domain.names] for domain in datasets.load_celeba(tmp_path)] == [
        ["0.png", "2.png"],
        ["1.png"],
    ]
