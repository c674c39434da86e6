import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

import middlegan_tf as mg
import samples
from middlegan_tf.serving.saved_models import LoadedVersion
from samples import invoke_cli


def test_help_does_not_import_tensorflow():
    script = "import sys, middlegan_tf.cli.commands as c; c.app(['--help'], standalone_mode=False); print(*sys.modules)"
    tokens = samples.run_python(script).split()
    assert "adapt" in tokens
    assert "tensorflow" not in tokens


def test_bad_input_is_one_line_without_start_up_logs(tmp_path):
    process = samples.run_cli(
        "adapt", "--source", tmp_path / "missing", "--target", tmp_path, "--out", tmp_path / "run"
    )
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr == f"Error: The source: {tmp_path / 'missing'} does not exist.\n"


def test_predict_reproduces_the_runs_predictions(run, workspace):
    stdout = invoke_cli("predict", run.directory, workspace / "target").stdout
    samples.assert_same_predictions(stdout, (run.directory / "predictions.csv").read_text(encoding="utf-8"))
    rows = list(csv.DictReader(io.StringIO(stdout)))
    assert list(rows[0]) == ["image", "label", "confidence"]
    assert {row["label"] for row in rows} == {"<b>zero & co", "'=1+0", "två"}


def test_predict_and_export_use_the_saved_model_without_importing_keras(run, workspace, tmp_path):
    script = "import sys; from middlegan_tf.cli.commands import app; run, image, to = sys.argv[1:]; "
    script += "app(['predict', run, image], standalone_mode=False); "
    script += "app(['export', run, '--to', to], standalone_mode=False); "
    script += "print({'keras', 'matplotlib', 'pandas', 'scipy', 'sklearn'} & set(sys.modules))"
    image = next((workspace / "target").rglob("*.png"))
    *rows, version, imported = samples.run_python(script, run.directory, image, tmp_path).splitlines()
    samples.assert_same_predictions("\n".join(rows), run.predict(image).to_csv())
    assert (version, imported) == (str(tmp_path / "1"), "set()")
    np.testing.assert_array_equal(
        LoadedVersion(tmp_path / "1").classify(mg.read_unlabelled(image).images(75))["probabilities"],
        run.predict(image).probabilities,
    )


def test_evaluate_matches_a_subset_of_classes_by_name(run, tmp_path):
    images, labels = samples.load_target()
    samples.write_class_directories(tmp_path, images[labels == 2], labels[labels == 2], {2: "TVÅ"})
    metrics = json.loads(invoke_cli("evaluate", run.directory, tmp_path, "--no-update-report").stdout)
    assert list(metrics["class_accuracy"]) == ["två"]
    assert 0.7 < metrics["accuracy"] <= 1


def test_generate_writes_a_directory_per_class_and_never_overwrites(run, tmp_path):
    assert invoke_cli("generate", run.directory, "--out", tmp_path, "--count", 7).exit_code == 0
    assert [len(list((tmp_path / name).glob("*.png"))) for name in samples.CLASS_NAMES] == [3, 2, 2]
    assert invoke_cli("generate", run.directory, "--out", tmp_path).exit_code == 2


def test_export_writes_the_next_version(run, tmp_path):
    for name in ("2", "10", "notes"):
        (tmp_path / name).mkdir()
    assert invoke_cli("export", run.directory, "--to", tmp_path).stdout.strip() == str(tmp_path / "11")
    assert {path.name for path in tmp_path.iterdir()} == {"2", "10", "11", "notes"}


def test_blend_renders_three_panels_from_unlabelled_directories(workspace, tmp_path):
    source, target = (workspace / name / "två" for name in ("source", "target"))
    settings = samples.format_options(samples.TINY_SETTINGS)
    result = invoke_cli("blend", "--source", source, "--target", target, "--out", tmp_path / "a.png", *settings)
    assert result.exit_code == 0
    assert Image.open(tmp_path / "a.png").width == 3 * 8 * 17 + 24


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--preset", "fast"], "quick"),
        (["--set", "gan.step=5"], "`gan.step` is not a setting"),
        (["--set", "gan.steps=many"], "Received 'many'"),
        (["--set", "gan.steps"], "KEY=VALUE"),
        (["--fakes", "-1"], "`fakes`"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(tmp_path, arguments, message):
    result = invoke_cli("adapt", "--source", "a", "--target", "b", "--out", tmp_path, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
