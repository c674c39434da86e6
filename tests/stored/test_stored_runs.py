import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.pipeline.migrations import migrate_identity, migrate_settings
from middlegan_tf.pipeline.run_directory import FORMAT_VERSION
from middlegan_tf.settings import flatten_settings, resolve_settings


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_every_format_version_opens_with_the_same_outputs(tmp_path, monkeypatch, version):
    monkeypatch.setenv("MIDDLEGAN_PRECISION", "float32")
    shutil.unpack_archive(Path(__file__).parent / f"format-{version}.tar.xz", tmp_path, filter="data")
    run, expected = mg.Run(tmp_path / "run"), json.loads((tmp_path / "expected.json").read_text())
    images = samples.load_target()[0][:12]
    assert run.verdict == expected["verdict"]
    np.testing.assert_allclose(run.predict(images).probabilities, expected["probabilities"], atol=2e-3)
    np.testing.assert_allclose(run.generate(3)[0], expected["fakes"], atol=1)
    assert run.stage_accuracies(samples.load_target())["pseudo_labels"] > 0.8
    served = tf.saved_model.load(run.summary()["saved_model"]).signatures["pixels"](images=np.stack([images] * 3, -1))
    np.testing.assert_allclose(served["probabilities"], expected["probabilities"], atol=2e-3)


def test_the_command_of_a_finished_first_release_run_returns_it_unchanged(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "format-1.tar.xz", tmp_path, filter="data")
    record = json.loads((tmp_path / "run/settings.json").read_text())
    # The fixture leaves out its file of initial weights.
    monkeypatch.setattr(Backbone, "compute_weights_digest", lambda _: record["first_weights"])
    settings = record["settings"]
    assert settings["labeller"].pop("backbone") == "dinov2-base"

    def read_write_times():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}

    write_times, arguments = read_write_times(), (samples.load_source(), samples.load_target(), tmp_path / "run")
    mg.adapt(*arguments, settings=settings)
    assert read_write_times() == write_times
    with pytest.raises(mg.InputError, match="backbone was 'dinov2-base' and is now 'dinov2-small'"):
        mg.adapt(*arguments, settings=settings | {"labeller.backbone": "dinov2-small"})


def test_an_update_gives_a_first_release_run_an_estimate_and_keeps_its_files(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "format-1.tar.xz", tmp_path, filter="data")
    path = tmp_path / "run"
    # The fixture leaves out its file of initial weights, so the next version has the toy backbone.
    record = json.loads((path / "settings.json").read_text())
    record["settings"] |= {"fakes": 0, "classifier": {"backbone": "toy"}}
    record["settings"]["labeller"] |= {"name": "features", "backbone": "toy"}
    (path / "settings.json").write_text(json.dumps(record))
    names = [file.relative_to(path) for file in path.rglob("*") if file.is_file() and "serving" not in file.parts]
    contents = {name: (path / name).read_bytes() for name in names if name.name != ".lock"}
    run = mg.Run(path).update(source=samples.load_source(), target=samples.load_target())
    assert [version["estimated_accuracy"] is None for version in run.report["versions"]] == [True, False]
    assert len(run.suggest_images(3)) == 3
    assert {name: (path / "versions/1" / name).read_bytes() for name in contents} == contents


@pytest.mark.parametrize("preset", ["default", "quick"])
def test_a_run_from_before_the_translation_generator_matches_its_command_and_keeps_its_generator(preset):
    former = {"gan.generator": "noise", "classifier.fake_share": 0.125}
    expected = resolve_settings({"preset": preset}, former)
    stored = expected.model_dump(mode="json")
    del stored["gan"]["generator"]
    assert expected.gan.steps == {"default": 2000, "quick": 1400}[preset]
    assert migrate_settings(stored) == expected
    for command in (resolve_settings({"preset": preset}), expected):
        current = flatten_settings(command.model_dump(mode="json"), "settings.")
        assert migrate_identity(flatten_settings(stored, "settings."), current).items() >= current.items()
