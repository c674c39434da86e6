"""`suggest`, `update`, and labels that replace the estimated accuracy."""

import csv
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.pipeline import stages, versions
from middlegan_tf.pipeline.job import Job
from samples import invoke_cli

IMAGES, LABELS = samples.load_target()
SETTINGS = samples.TOY_LABELLER_SETTINGS | {"classifier.backbone": "toy", "fakes": 0}
# The target's first two classes have each other's names, which only labels can reveal.
SWAPPED_LABELS = np.array([1, 0, 2])[LABELS]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loop")
    samples.write_class_directories(directory / "source", *samples.load_source(), samples.CLASS_NAMES)
    samples.write_class_directories(directory / "target", IMAGES[:100], SWAPPED_LABELS[:100], samples.CLASS_NAMES)
    samples.write_class_directories(directory / "new", IMAGES[100:], SWAPPED_LABELS[100:], samples.CLASS_NAMES)
    mg.adapt(directory / "source", directory / "target", directory / "run", settings=SETTINGS)
    return directory


@pytest.fixture
def run_path(template, tmp_path):
    return shutil.copytree(template / "run", tmp_path / "my run")


def fill_in_suggestions(run_path, file, count=25):
    """Label each suggestion by its directory but skip the first, and save as a spreadsheet does."""
    rows = list(csv.reader(io.StringIO(invoke_cli("suggest", run_path, "--count", count).stdout)))
    for row in rows[2:]:
        row[1] = Path(row[0]).parent.name
    with file.open("w", encoding="utf-8-sig", newline="") as output:
        csv.writer(output, delimiter=";").writerows(rows)
    return file


def test_suggestions_are_distinct_files_with_empty_labels_and_a_longer_list_extends_a_shorter(run_path):
    short, long = (invoke_cli("suggest", run_path, *options).stdout for options in ((), ("--count", 500)))
    rows = list(csv.DictReader(io.StringIO(long)))
    assert short.splitlines() == long.splitlines()[:26]
    assert list(rows[0]) == ["path", "label", "predicted_label"]
    assert len({row["path"] for row in rows}) == len(rows) > 95
    assert all(Path(row["path"]).is_absolute() and Path(row["path"]).is_file() and not row["label"] for row in rows)
    assert "from 1 to 1000" in invoke_cli("suggest", run_path, "--count", 1001).stderr


def test_updates_publish_versions_and_keep_earlier_labels_and_models(template, run_path, tmp_path):
    first = mg.Run(run_path).predict(template / "new")
    labels = fill_in_suggestions(run_path, tmp_path / "labels.csv", 40)
    result = invoke_cli("update", run_path, "--target-labelled", labels)
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["saved_model"]) == (0, str(run_path / "serving/2"))
    assert [summary["estimated_accuracy"][key] for key in ("basis", "images")] == ["random_labels", 10]
    labels.unlink()
    run = mg.Run(run_path)
    assert run.evaluate(template / "new")["accuracy"] > 0.85
    assert run.report["update_command"] == f"middlegan update '{run_path}' --target-labelled labels.csv"
    np.testing.assert_array_equal(
        mg.Run(run_path / "versions/1").predict(template / "new").probabilities, first.probabilities
    )

    run.update(target=[template / "target", template / "new"])
    history = [(each["target_images"], each["labelled_images"]) for each in run.report["versions"]]
    assert history == [(100, 0), (100, 39), (150, 39)]
    assert run.report["versions"][1]["changed_fraction"] > 0.5
    assert json.loads((run_path / "report.json").read_text()) == run.report
    assert len((run_path / "predictions.csv").read_text().splitlines()) == 151
    assert len(run.suggest_images(1000)) <= 150 - 39
    with mock.patch.object(Job, "decode_images", side_effect=AssertionError):
        assert run.update().report["version"] == 3
    assert mg.Run(run_path / "versions/1").export().parent == run_path / "serving"
    assert mg.adapt(template / "source", template / "target", run_path, settings=SETTINGS).report["version"] == 3


@pytest.mark.parametrize("interrupted", [(stages, "select_classifier"), (versions, "mirror_latest_version")])
def test_an_interrupted_update_resumes_without_its_arguments(run_path, tmp_path, interrupted):
    labels = fill_in_suggestions(run_path, tmp_path / "labels.csv")
    with mock.patch.object(*interrupted, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        mg.Run(run_path).update(target_labelled=labels)
    labels.unlink()
    assert json.loads((run_path / "report.json").read_text())["version"] == 1
    mg.Run(run_path).update()
    assert json.loads((run_path / "report.json").read_text())["versions"][-1]["labelled_images"] == 24
    assert sorted(path.name for path in (run_path / "versions").iterdir()) == ["1", "2"]


def test_bad_labels_are_refused_and_change_nothing(run_path, tmp_path):
    path, record = mg.Run(run_path).suggest_images(1)[0].path, (run_path / "inputs.json").read_text()
    for label, message in (("", "'label' is empty"), ("zebra", "zebra"), ("zebra", path)):
        (tmp_path / "labels.csv").write_text(f'path,label,predicted_label\n"{path}",{label},x\n')
        result = invoke_cli("update", run_path, "--target-labelled", tmp_path / "labels.csv")
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert (run_path / "inputs.json").read_text() == record


def test_array_targets_are_suggested_as_files_and_unknown_images_are_not_trained_on(tmp_path):
    blank_frames = np.arange(0, 250, 50, dtype=np.uint8)[:, None, None] + np.zeros_like(IMAGES[0])
    target = np.concatenate([IMAGES, blank_frames])
    run = mg.adapt(samples.load_source(), target, tmp_path / "run", architecture="labeller", settings=SETTINGS)
    assert {each["image"] for each in run.report["unknown"]["images"]} >= {"150", "151", "152", "153", "154"}
    served = tf.saved_model.load(run.summary()["saved_model"]).signatures["pixels"](images=np.stack([target] * 3, -1))
    assert served["is_unknown"].numpy()[150:].all()
    assert served["is_unknown"].numpy()[:150].mean() < 0.1
    rows = list(csv.DictReader(io.StringIO(run.predict(target).to_csv(unknown_score=True))))
    assert [row["is_unknown"] == "true" for row in rows] == served["is_unknown"].numpy().tolist()
    metrics = run.evaluate((target, [*map(str, LABELS), *["Unknown"] * 5]))
    assert (metrics["images"], metrics["unknown"]["images"], metrics["unknown"]["recall"]) == (150, 5, 1)

    unknown_count, labelled = run.report["unknown"]["count"], [(run.suggest_images(30)[-1].path, "unknown")]
    with pytest.raises(mg.InputError, match="Pass it again as `source`"):
        mg.Run(run.directory).update(target_labelled=labelled)
    with pytest.raises(mg.InputError, match="passed in memory"):
        mg.Run(run.directory).update(source=samples.load_source(), target=target[:50])
    report = run.update(target_labelled=labelled).report
    assert (report["images"]["target"], report["unknown"]["count"]) == (155, unknown_count + 1)


def test_labels_outrank_the_estimate_unless_they_are_no_random_sample(template, run_path, tmp_path):
    run = mg.Run(run_path)
    assert (run.verdict, run.report["estimated_accuracy"]["basis"]) == ("success", "validators")
    run.evaluate(template / "source")
    run.evaluate((IMAGES[100:][LABELS[100:] == 2], ["två"] * np.sum(LABELS[100:] == 2)))
    assert run.report["estimated_accuracy"]["basis"] == "validators"
    run.evaluate(fill_in_suggestions(run_path, tmp_path / "labels.csv"))
    assert [run.report["estimated_accuracy"][key] for key in ("basis", "images")] == ["random_labels", 6]

    result = invoke_cli("evaluate", run_path, template / "new", "--min-accuracy", 0.9)
    metrics, report = json.loads(result.stdout), run.report
    assert (result.exit_code, report["verdict"], report["min_accuracy"]) == (3, "failure", 0.9)
    expected = {"value": metrics["accuracy"], **metrics["accuracy_interval"], "basis": "evaluation", "images": 50}
    assert report["estimated_accuracy"] == expected
    assert Path(metrics["misclassified"][0]["image"]).name in run.files.report_html.read_text(encoding="utf-8")


def test_validation_images_decide_the_verdict_and_the_confidence(template, tmp_path):
    arguments = ["adapt", "--source", template / "source", "--target", template / "target", "--out", tmp_path]
    arguments += ["--validation", template / "new", *samples.format_options(SETTINGS)]
    result = invoke_cli(*arguments)
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["saved_model"], summary["estimated_accuracy"]["basis"]) == (3, None, "validation")
    confidence = mg.Run(tmp_path).predict(template / "new").confidences.mean()
    assert confidence == pytest.approx(summary["estimated_accuracy"]["value"], abs=0.1)
    moved = shutil.copytree(template / "target", tmp_path / "moved")
    assert mg.adapt(template / "source", moved, tmp_path, settings=SETTINGS).summary() == summary
    summary = json.loads(invoke_cli(*arguments, "--min-accuracy", 0.1).stdout)
    assert (summary["verdict"], summary["saved_model"]) == ("success", str(tmp_path / "serving/1"))


def test_each_version_exports_its_own_edge_file(run_path):
    path = invoke_cli("export", run_path, "--format", "onnx", "--quantize").stdout.strip()
    assert path == str(run_path / "edge/inception_v3-1-int8.onnx")
    session, images = onnxruntime.InferenceSession(path), np.stack([IMAGES] * 3, -1)
    [probabilities] = session.run(None, {session.get_inputs()[0].name: images})
    np.testing.assert_allclose(probabilities, mg.Run(run_path).predict(images).probabilities, atol=0.05)
    assert "litert or onnx" in invoke_cli("export", run_path, "--quantize").stderr


def test_an_update_loses_neither_labels_of_float_arrays_nor_images_that_were_in_memory(tmp_path):
    images = IMAGES / 127.5 - 1
    images[:6] = np.abs(images[:6])
    arguments = {"source": samples.load_source(), "target": images[:100], "out": tmp_path, "settings": SETTINGS}
    run = mg.adapt(**arguments).update(target=images[100:], target_labelled=(images[:6], LABELS[:6]))
    assert (run.report["images"]["target"], run.report["target_labelled"]["images"]) == (150, 6)
    with pytest.raises(mg.InputError, match="passed in memory"):
        mg.adapt(**arguments).update(target_labelled=(images[:7], LABELS[:7]))
