import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import sklearn.datasets
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import middlegan_tf as mg
import samples
from middlegan_tf.models.dinov2 import DINOV2_SMALL
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.training.trainer import Trainer


def test_the_model_is_accurate_on_the_target(run, workspace):
    scores = run.evaluate(workspace / "target", update_report=False)
    assert scores["accuracy"] > 0.85
    assert np.sum(scores["confusion_matrix"], 1).tolist() == np.bincount(samples.load_target()[1]).tolist()
    assert list(scores["class_accuracy"]) == samples.CLASS_NAMES


def test_the_run_directory_holds_what_the_docs_name(run):
    for name in ("settings.json", "predictions.csv", "report.html", "report.json", "gan/middlegan.keras"):
        assert (run.directory / name).is_file()
    assert (run.directory / "serving/1/saved_model.pb").is_file()
    assert run.settings["middlegan_format"] == 1
    assert run.settings["settings"]["gan"]["steps"] == samples.SHORT_SETTINGS["gan.steps"]


def test_the_classifier_is_a_stock_float32_inception(run):
    assert {type(layer).__module__.split(".")[0] for layer in run.classifier.layers} == {"keras"}
    assert {layer.compute_dtype for layer in run.classifier.layers} == {"float32"}
    assert run.classifier.count_params() == 21_802_784 + (10_048 + 1) * 3  # the head reads all 11 modules


def test_tensorboard_has_three_losses_and_fakes(run):
    tags = EventAccumulator(str(run.directory / "tensorboard/gan")).Reload().Tags()["tensors"]
    assert set(tags) == {"generator_loss", "source_loss", "target_loss", "fakes", "input_wait_fraction"}
    quality = EventAccumulator(str(run.directory / "tensorboard/fakes")).Reload().Tags()["tensors"]
    assert set(quality) == set(run.report["fakes"]["quality"])


def test_neither_permuted_target_labels_nor_a_kill_change_a_run(tmp_path):
    (images, labels), class_names = samples.load_target(), samples.CLASS_NAMES
    source = samples.write_class_directories(tmp_path / "source", *samples.load_source(), class_names)
    permuted_labels = np.random.default_rng(0).permutation(labels)
    target = samples.write_class_directories(tmp_path / "target", images, permuted_labels, class_names)
    settings = samples.TINY_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS | {"labeller.steps": 12, "classifier.steps": 20}
    unpermuted_target = samples.write_class_directories(tmp_path / "unpermuted", images, labels, class_names)
    expected = mg.adapt(source, unpermuted_target, tmp_path / "expected", settings=settings)

    out = tmp_path / "run"
    arguments = ("adapt", "--source", source, "--target", target, "--out", out, *samples.format_options(settings))
    with subprocess.Popen(samples.build_toy_command(*arguments), stderr=subprocess.DEVNULL) as first:
        while not (out / "tensorboard/labeller").exists() and first.poll() is None:
            time.sleep(0.05)
        first.kill()
    assert first.returncode == -signal.SIGKILL

    result = samples.invoke_cli(*arguments)
    assert json.loads(result.stdout)["verdict"] == expected.verdict
    resumed = mg.Run(out)
    for model, expected_model in ((resumed.classifier, expected.classifier), (resumed.gans[0], expected.gans[0])):
        for weights, expected_weights in zip(model.get_weights(), expected_model.get_weights(), strict=True):
            np.testing.assert_array_equal(weights, expected_weights)
    assert resumed.report["validators"] == expected.report["validators"]


def test_an_unrelated_target_fails_and_is_published_only_on_request(workspace, tmp_path):
    np.savez(tmp_path / "noise.npz", x_train=np.random.default_rng(0).integers(0, 256, (90, 16, 16), np.uint8))
    settings = samples.format_options(samples.TOY_LABELLER_SETTINGS | {"classifier.backbone": "toy", "fakes": 0})
    out = tmp_path / "run"
    result = samples.invoke_cli(
        "adapt", "--source", workspace / "source", "--target", tmp_path / "noise.npz", "--out", out, *settings
    )
    assert result.exit_code == 3, result.stderr
    assert json.loads(result.stdout)["verdict"] == "failure"
    assert (out / "report.html").exists()
    assert not (out / "serving").exists()
    assert mg.Run(out).export() == out / "serving/1"
    with pytest.raises(mg.InputError, match="no GAN"):
        mg.Run(out).generate(1)


def get_global_state():
    return (
        keras.config.dtype_policy().name,
        keras.config.floatx(),
        tf.config.optimizer.get_experimental_options(),
        tf.config.threading.get_intra_op_parallelism_threads(),
        tf.config.functions_run_eagerly(),
        tf.distribute.has_strategy(),
        np.random.get_state()[1].tolist(),
        dict(os.environ),
    )


def test_a_users_labeller_and_labels_are_used_and_no_global_state_changes(tmp_path):
    def labeller(source, target):
        assert not hasattr(target, "labels")
        return samples.load_target()[1]

    before = get_global_state()
    settings = samples.TINY_SETTINGS | samples.TOY_LABELLER_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS
    labelled_target = tuple(part[380:400] for part in samples.load_digits())
    run = mg.adapt(
        samples.load_source(),
        samples.load_target(),
        tmp_path,
        target_labelled=labelled_target,
        labeller=labeller,
        settings=settings,
    )
    assert get_global_state() == before
    assert [run.stage_accuracies(each)["pseudo_labels"] for each in (samples.load_target(), labelled_target)] == [1, 1]
    assert run.report["target_labelled"]["images"] == 20
    assert "The labeller on your labelled images" in run.files.report_html.read_text(encoding="utf-8")
    samples.assert_same_predictions(run.files.predictions.read_text(), run.predict(samples.load_target()).to_csv())


def test_importing_changes_no_global_state():
    script = """
import os, random, keras, tensorflow as tf
state = lambda: (keras.config.dtype_policy().name, tf.config.optimizer.get_experimental_options(),
                 tf.get_logger().level, random.getstate(), {k: v for k, v in os.environ.items() if k[:3] == "TF_"})
before = state()
import middlegan_tf
tf.config.threading.set_intra_op_parallelism_threads(1)  # raises once the runtime has started
print(state() == before)
"""
    assert samples.run_python(script).strip() == "True"


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("missing", "images", "The source: .*missing does not exist"),
        ("images", "missing", "The target: .*missing does not exist"),
        ("images", "empty", "The target: .*empty contains no images"),
        ("one", "images", "one class, 'a'"),
        ("images/a", "images", "The source has no labels"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, source, target, message):
    images, labels = (part[:9] for part in samples.load_source())
    samples.write_class_directories(tmp_path / "images", images, labels, "abc")
    samples.write_class_directories(tmp_path / "one", images, 0 * labels, "a")
    (tmp_path / "empty").mkdir()
    with pytest.raises(mg.InputError, match=message):
        mg.adapt(tmp_path / source, tmp_path / target, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_settings_or_data_in_the_same_directory_are_named(run, workspace):
    with pytest.raises(mg.InputError, match=r"settings\.seed was 0 and is now 1"):
        mg.adapt(workspace / "source", workspace / "target", run.directory, seed=1, settings=samples.SHORT_SETTINGS)
    with pytest.raises(mg.InputError, match=r"target\.images was 150 and is now 240"):
        mg.adapt(workspace / "source", workspace / "source", run.directory, settings=samples.SHORT_SETTINGS)


def test_a_directory_that_is_no_run_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(mg.InputError, match="not a middlegan run"):
        mg.adapt(samples.load_source(), samples.load_target(), tmp_path, settings=samples.TINY_SETTINGS)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_two_commands_cannot_write_one_run(tmp_path):
    with (
        RunDirectory(tmp_path).acquire_lock({}),
        pytest.raises(mg.InputError, match="Another command"),
        RunDirectory(tmp_path).acquire_lock({}),
    ):
        pass


def crop_photographs(top):
    photographs = sklearn.datasets.load_sample_images().images
    return np.stack([photo[top : top + 120, at : at + 200] for photo in photographs for at in range(150, 270, 20)])


@pytest.fixture
def offline_weights(tmp_path, monkeypatch):
    """Provides the weights through MIDDLEGAN_WEIGHTS, and fails the test on any download."""
    for weights in (INCEPTION_V3.weights, DINOV2_SMALL.weights):
        shutil.copytree(weights.get_directory(), tmp_path / "weights" / weights.repository)
    monkeypatch.setenv("MIDDLEGAN_WEIGHTS", str(tmp_path / "weights"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)


def test_dinov2_labels_photographs_offline_and_its_classifier_agrees(offline_weights):
    labels = np.repeat([0, 1], 6)
    source, target = mg.read_labelled((crop_photographs(120), labels)), mg.read_unlabelled(crop_photographs(180) // 2)
    predictor = mg.FeatureLabeller(mg.LabellerSettings(backbone="dinov2-small")).fit(source, target, Trainer())
    assert predictor(target).argmax(1).tolist() == labels.tolist()
    classifier = predictor.build_classifier()
    probabilities = classifier(target.images(classifier.input_shape[1])[[0, -1]] / 127.5 - 1)
    assert np.argmax(probabilities, 1).tolist() == [0, 1]


def test_photographs_are_adapted_to_offline_and_served_as_they_were_framed(offline_weights, tmp_path):
    labels, settings = np.repeat(["temple", "flower"], 6), {"labeller.backbone": "toy", "aspect": "pad"}
    run = mg.adapt((crop_photographs(120), labels), crop_photographs(180), tmp_path / "run", fakes=0, settings=settings)
    assert run.report["chosen"]["labeller"] == "features"
    assert run.classifier.input_shape == (None, 235, 235, 3)
    others = crop_photographs(190)[[0, -1]]
    predictions = run.predict(others)
    assert predictions.labels == ["temple", "flower"]
    served = tf.saved_model.load(run.summary()["saved_model"]).signatures
    for answer in (served["pixels"](images=others), served["serving_default"](tf.io.encode_png(others))):
        np.testing.assert_allclose(answer["probabilities"], predictions.probabilities, atol=1e-5)


def test_renamed_target_files_refresh_a_finished_run_without_training_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = samples.load_target()
    settings = {"classifier.backbone": "toy", "labeller.backbone": "toy", "labeller.name": "features", "fakes": 0}
    write_times = []
    for name, order in (("first", slice(None)), ("second", slice(None, None, -1))):
        samples.write_class_directories(tmp_path / name, images[order], labels[order], "012")
        run = mg.adapt(samples.load_source(), name, "run", settings=settings)
        write_times.append(run.files.classifier.stat().st_mtime_ns)
    assert write_times[0] == write_times[1]
    samples.assert_same_predictions(run.files.predictions.read_text(), run.predict(tmp_path / "second").to_csv())
    assert run.report["least_certain"][0]["image"].startswith("second")
    with np.load(run.files.pseudo_labels) as stored:
        predicted = stored["class_names"][stored["pseudo_labels"].argmax(1)]
        assert {Path(name).parent.parent for name in stored["names"]} == {tmp_path / "second"}
        assert np.mean(predicted == [Path(name).parent.name for name in stored["names"]]) > 0.9
    assert mg.read_labelled("run/predictions.csv").names == mg.read_unlabelled(tmp_path / "second").names


def test_settings_without_effect_are_named_on_stderr_and_in_the_report(tmp_path, capsys):
    settings = {"classifier.backbone": "toy", "labeller.backbone": "toy", "classifier.steps": 2000, "gan.steps": 5}
    run = mg.adapt(
        samples.load_source(), samples.load_target(), tmp_path, fakes=0, labeller="features", settings=settings
    )
    warnings, stderr = (
        [text for text in run.report["warnings"] if text.startswith("No effect")],
        capsys.readouterr().err,
    )
    assert [text.split("`")[1] for text in warnings] == ["gan.steps", "classifier.steps"]
    assert stderr.index(warnings[1]) < stderr.index("Pseudo-labelling")
