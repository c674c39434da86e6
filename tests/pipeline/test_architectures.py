from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.pipeline import stages

IMAGES, LABELS = samples.load_target()
RGB_IMAGES = np.stack([IMAGES] * 3, -1)


def classify_with_saved_model(version):
    model = tf.saved_model.load(str(version))
    return model.signatures["pixels"](images=RGB_IMAGES)["probabilities"].numpy()


def test_the_labeller_is_served_without_inception_v3_or_a_gan(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", pytest.fail)
    run = mg.adapt(
        samples.load_source(), IMAGES, tmp_path, architecture="labeller", settings=samples.TOY_LABELLER_SETTINGS
    )
    probabilities = classify_with_saved_model(run.summary()["saved_model"])
    assert np.mean(probabilities.argmax(1) == LABELS) > 0.9
    np.testing.assert_allclose(run.predict(IMAGES).probabilities, probabilities, atol=1e-5)
    assert [path.name for path in tmp_path.rglob("*.keras")] == ["classifier.keras"]
    assert list(run.report["latency_ms"]) == ["labeller"]
    with pytest.raises(mg.InputError, match="holds no inception_v3 model"):
        run.export(architecture="inception_v3")
    with pytest.raises(mg.InputError, match="no GAN"):
        run.generate(1)


def test_a_labeller_that_was_interrupted_before_it_was_stored_is_refitted(tmp_path, monkeypatch):
    arguments = {"architecture": "labeller", "settings": samples.TOY_LABELLER_SETTINGS}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stages, "finish_classifier", mock.Mock(side_effect=KeyboardInterrupt))
        mg.adapt(samples.load_source(), IMAGES, tmp_path, **arguments)
    expected = mg.Run(tmp_path).files.read_pseudo_labels()
    assert not list(tmp_path.rglob("*.keras"))
    run = mg.adapt(samples.load_source(), IMAGES, tmp_path, validation=(IMAGES, LABELS), **arguments)
    np.testing.assert_equal(run.files.read_pseudo_labels(), expected)
    validated = run.report["evaluation"]
    assert validated["accuracy"] == run.evaluate((IMAGES, LABELS), update_report=False)["accuracy"] > 0.9


def test_the_served_labeller_learns_from_labelled_target_images(tmp_path):
    swapped_labels = np.array([1, 0, 2])[LABELS]
    labelled = (IMAGES[:45], swapped_labels[:45])
    arguments = {"target_labelled": labelled, "architecture": "labeller", "settings": samples.TOY_LABELLER_SETTINGS}
    run = mg.adapt(samples.load_source(), IMAGES, tmp_path, **arguments)
    assert run.evaluate((IMAGES[45:], swapped_labels[45:]))["accuracy"] > 0.8


def test_an_inception_v3_run_also_exports_its_labeller(run, workspace, tmp_path):
    result = samples.invoke_cli("export", run.directory, "--to", tmp_path, "--architecture", "labeller")
    accuracy = np.mean(classify_with_saved_model(result.stdout.strip()).argmax(1) == LABELS)
    assert accuracy == pytest.approx(run.stage_accuracies(workspace / "target")["pseudo_labels"], abs=0.02)
    assert run.report["latency_ms"]["labeller"] < run.report["latency_ms"]["inception_v3"]


@pytest.mark.parametrize("labeller", ["fixbi", LABELS])
def test_a_labeller_without_a_servable_network_is_refused_before_training(tmp_path, labeller):
    with pytest.raises(mg.InputError, match="only with the labellers"):
        mg.adapt(samples.load_source(), IMAGES, tmp_path / "run", architecture="labeller", labeller=labeller)
    assert not (tmp_path / "run").exists()
