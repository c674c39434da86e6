import csv
import io
import json
import shutil

import filelock
import imagecodecs
import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import middlegan_tf as mg
import samples


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("+a", "'+a"), ("-a", "'-a"), ("-1", "-1"), ('a,"b\nc', 'a,"b\nc')],
)
def test_names_stay_text_in_a_spreadsheet(name, cell):
    text = mg.Predictions([name], np.array([[0.25, 0.75]]), ["other", name]).to_csv()
    assert list(csv.reader(io.StringIO(text)))[1] == [cell, cell, "0.7500"]


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    """The stored run, with a linear classifier that loads faster than InceptionV3."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(samples.ROOT / "tests/stored/format-1.tar.xz", directory, filter="data")
    image = keras.Input((16, 16, 3))
    logits = keras.layers.Dense(3, name="logits")(keras.layers.Flatten()(keras.layers.AveragePooling2D(2)(image)))
    keras.Model(image, keras.layers.Softmax()(logits)).save(directory / "run/classifier.keras")
    return directory / "run"


@pytest.fixture(scope="module")
def stored_run(stored_directory):
    return mg.Run(stored_directory)


def test_predict_prints_the_readable_images_and_names_the_others(stored_run, tmp_path):
    samples.write_class_directories(tmp_path, samples.load_target()[0][:70], [0] * 70, "a")
    paths = sorted(tmp_path.rglob("*.png"))
    expected = stored_run.predict(paths[1:30] + paths[31:])
    paths[0].write_bytes(b"")
    paths[30].write_bytes(paths[30].read_bytes()[:60])
    result = samples.invoke_cli("predict", stored_run.directory, tmp_path)
    assert (result.exit_code, result.stdout) == (2, expected.to_csv())
    assert all(text in result.stderr for text in ("2 of 70", str(paths[0]), str(paths[30])))
    with pytest.raises(mg.IncompletePredictionsError) as raised:
        stored_run.predict(paths)
    assert [name for name, _ in raised.value.errors] == [str(paths[0]), str(paths[30])]
    assert raised.value.predictions.to_csv() == expected.to_csv()
    assert samples.invoke_cli("predict", stored_run.directory, paths[0]).stdout == "image,label,confidence\n"


def test_predict_keeps_the_order_and_repeats_of_a_subset(stored_run):
    domain, indices = mg.read_unlabelled(samples.load_target()), [9, 2, 9, 140]
    expected = stored_run.predict(domain).probabilities[indices]
    np.testing.assert_allclose(stored_run.predict(domain.subset(indices)).probabilities, expected, atol=1e-5)


def test_predict_and_serving_read_12_bit_files_alike_beside_a_saturated_one(stored_run, tmp_path):
    images = np.concatenate([samples.load_source()[0][:3], np.full((1, 16, 16), 255, np.uint8)])
    widened = np.round(images * (4095 / 255)).astype(np.uint16)
    widened[-1] = 65535
    files = [imagecodecs.png_encode(image) for image in widened]
    for index, encoded in enumerate(files):
        (tmp_path / f"{index}.png").write_bytes(encoded)
    expected = stored_run.predict(images).probabilities
    np.testing.assert_allclose(stored_run.predict(tmp_path).probabilities, expected, atol=1e-5)
    model = tf.saved_model.load(str(stored_run.export(tmp_path / "model")))
    served = model.signatures["serving_default"](image_bytes=files)
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)


def test_an_export_is_used_only_while_it_holds_the_stored_model(stored_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(stored_directory, tmp_path / "run", ignore=shutil.ignore_patterns("serving"))
    run, images = mg.Run(directory), samples.load_target()[0][:3]
    expected = run.predict(images).probabilities
    run.export()
    model = run.classifier
    model.set_weights([-weights for weights in model.get_weights()])
    mg.export(model, run.class_names, directory / "serving")
    with monkeypatch.context() as patch:
        patch.setattr(keras.saving, "load_model", pytest.fail)
        np.testing.assert_allclose(mg.Run(directory).predict(images).probabilities, expected, atol=1e-6)
    model.save(run.files.classifier)
    np.testing.assert_array_equal(mg.Run(directory).predict(images).probabilities.argmax(1), expected.argmin(1))


def test_an_interrupted_or_killed_generate_starts_again(stored_directory, tmp_path, monkeypatch):
    def save_and_interrupt(_, path):
        path.write_bytes(b"partial")
        raise KeyboardInterrupt

    arguments = ("generate", stored_directory, "--out", tmp_path, "--count", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", save_and_interrupt)
        result = samples.invoke_cli(*arguments)
    assert (result.exit_code, result.stderr) == (130, "Interrupted. The same command starts again.\n")
    assert not list(tmp_path.iterdir())

    # The files that a killed process leaves.
    stale_directory = tmp_path / ".partial-images" / samples.CLASS_NAMES[0]
    stale_directory.mkdir(parents=True)
    (stale_directory / "000009.png").touch()
    with filelock.FileLock(stale_directory.parent / ".lock"):
        assert "Another command" in samples.invoke_cli(*arguments).stderr
    assert samples.invoke_cli(*arguments).exit_code == 0
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["000000.png", "000001.png", "000002.png"]


def test_a_stored_run_without_a_value_range_matches_floating_point_input(stored_run):
    decoding = {"aspect": "stretch", "white": None, "value_range": "[0, 1]"}
    stored_run.files.check_identity({"decoding": decoding})
    with pytest.raises(mg.InputError, match=r"another run: decoding\.white was None and is now 4095\. Choose"):
        stored_run.files.check_identity({"decoding": decoding | {"white": 4095}})


def test_top_k_lists_classes_by_probability_and_reads_back_as_a_list(tmp_path):
    samples.create_scene().save(tmp_path / "a.png")
    text = mg.Predictions([str(tmp_path / "a.png")], np.array([[0.2, 0.1, 0.7]]), ["=x", "y", "z"]).to_csv(top_k=5)
    header, row = csv.reader(io.StringIO(text))
    assert header == ["image", "label", "confidence", "label_2", "confidence_2", "label_3", "confidence_3"]
    assert row[1:] == ["z", "0.7000", "'=x", "0.2000", "y", "0.1000"]
    (tmp_path / "list.csv").write_text(text)
    assert mg.read_labelled(tmp_path / "list.csv").class_names == ("z",)


def test_the_commands_take_top_k_and_min_accuracy(stored_run, tmp_path):
    images, _ = samples.load_target()
    labels = stored_run.predict(images[:10]).probabilities.argmax(1)
    labels[0] = (labels[0] + 1) % 3
    np.savez(domain := tmp_path / "test.npz", x_train=images[:10], y_train=labels)
    results = [
        samples.invoke_cli("evaluate", stored_run.directory, domain, *options)
        for options in ([], ["--min-accuracy", 0.9], ["--min-accuracy", 0.91], ["--min-accuracy", 91])
    ]
    assert [result.exit_code for result in results] == [0, 0, 3, 2]
    assert [error["image"] for error in json.loads(results[2].stdout)["misclassified"]] == ["0"]
    result = samples.invoke_cli("predict", stored_run.directory, domain, "--top-k", 2)
    assert result.stdout == stored_run.predict(domain).to_csv(2)
