import json
import logging
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

import middlegan_tf as mg
import samples
from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.data import pixels
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.models.unknown_scorer import fit_unknown_scorer
from middlegan_tf.serving.saved_models import LoadedVersion, write_version
from middlegan_tf.serving.signatures import Servable

# Loads through TF_LoadSessionFromSavedModel, the C API of the server's loader, and imports nothing from this package.
SESSION_LOADER = samples.ROOT / "tests/serving/session_loader.py"


@pytest.fixture(scope="module")
def version(run):
    return run.directory / "serving/1"


@pytest.fixture(scope="module")
def signatures(version):
    return tf.saved_model.load(str(version)).signatures


def test_the_servers_loader_agrees_with_predict_and_keras_on_a_mixed_batch(run, version, tmp_path):
    for name, data in samples.create_image_files().items():
        (tmp_path / name).write_bytes(data)
    files = sorted(tmp_path.iterdir())
    served = json.loads(samples.run_python(SESSION_LOADER.read_text(), version, *files))
    predicted = run.predict(files)
    assert served["label"] == predicted.labels
    assert not served["imported"]
    np.testing.assert_allclose(served["probabilities"], predicted.probabilities, atol=1e-4)
    in_keras = run.classifier(pixels.scale(mg.read_unlabelled(files).images(75)))
    np.testing.assert_allclose(served["probabilities"], in_keras, atol=1e-4)


def test_both_signatures_agree_and_have_the_documented_outputs(signatures):
    image = samples.create_scene()
    from_bytes = signatures["serving_default"](image_bytes=[samples.encode_image(image, "PNG")])
    from_pixels = signatures["pixels"](images=np.asarray(image)[None])
    np.testing.assert_array_equal(from_bytes["probabilities"], from_pixels["probabilities"])
    for outputs in (from_bytes, from_pixels):
        actual = {name: (value.dtype.name, value.shape) for name, value in outputs.items()}
        assert actual == {
            "label": ("string", [1]),
            "class_id": ("int64", [1]),
            "probabilities": ("float32", [1, 3]),
            "unknown_score": ("float32", [1]),
            "is_unknown": ("bool", [1]),
        }


def test_the_warm_up_requests_parse_and_run(version, signatures):
    records = tf.data.TFRecordDataset(str(version / "assets.extra/tf_serving_warmup_requests"))
    requests = [prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert {request.model_spec.signature_name for request in requests} == {"serving_default", "pixels"}
    for request in requests:
        ((name, tensor),) = request.inputs.items()
        outputs = signatures[request.model_spec.signature_name](**{name: tf.make_ndarray(tensor)})
        assert len(outputs["label"]) == tensor.tensor_shape.dim[0].size


def assert_stock_float32_graph(version):
    graph = saved_model_pb2.SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    assert not [
        node.op for node in nodes if "PyFunc" in node.op or "Xla" in node.op or not hasattr(tf.raw_ops, node.op)
    ]
    assert not any(node.attr["_XlaMustCompile"].b for node in nodes)
    types = {value.type for node in nodes for value in node.attr.values()}
    assert tf.float32.as_datatype_enum in types
    assert not types & {tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum}


def test_the_graph_has_only_stock_float32_ops(version):
    assert_stock_float32_graph(version)


def test_matrices_are_variables_and_convolution_kernels_are_constants_as_onednn_needs(version):
    shapes = [shape for _, shape in tf.train.list_variables(str(version / "variables/variables")) if shape]
    assert set(map(len, shapes)) == {2, 3}
    assert (version / "saved_model.pb").stat().st_size < 10e6


def test_a_users_half_precision_classifier_is_exported_in_float32(global_policy, tmp_path):
    global_policy("mixed_float16")
    layers = [keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    assert_stock_float32_graph(mg.export(model, ["a", "b"], tmp_path))
    with pytest.raises(mg.InputError, match="softmax over the 3 classes"):
        mg.export(model, ["a", "b", "c"], tmp_path)


def test_a_version_appears_atomically(run, tmp_path, monkeypatch):
    def fail_to_write(*_):
        assert list(tmp_path.iterdir())
        assert not any(path.name.isdecimal() for path in tmp_path.iterdir())
        raise OSError("disk full")

    monkeypatch.setattr(tf.saved_model, "save", fail_to_write)
    monkeypatch.setattr(shutil, "copyfile", fail_to_write)
    with pytest.raises(OSError, match="disk full"):
        run.export(tmp_path)
    with pytest.raises(OSError, match="disk full"):
        run.export(tmp_path, architecture="labeller")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    layers = [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")]
    return tf.saved_model.load(str(mg.export(keras.Sequential(layers), "ab", tmp_path_factory.mktemp("model"))))


def create_oversized_file(file_format):
    """A small file whose header declares 20,000 by 20,000 pixels."""
    byte_count = {"PNG": 4, "JPEG": 2}[file_format]
    encoded = samples.encode_image(Image.new("L", (77, 77)), file_format)
    return encoded.replace((77).to_bytes(byte_count) * 2, (20_000).to_bytes(byte_count) * 2, 1)


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        pytest.param(create_oversized_file("PNG"), "limit of 178956970 pixels.*20000 20000", id="oversized PNG"),
        pytest.param(create_oversized_file("JPEG"), "limit of 178956970 pixels.*20000 20000", id="oversized JPEG"),
        pytest.param(samples.create_image_files()["colour.jpg"][:-50], "truncated", id="truncated JPEG"),
        pytest.param(b"", "JPEG or PNG", id="empty"),
        *(
            pytest.param(samples.encode_image(samples.create_scene(), name), "JPEG or PNG.*`pixels`", id=name)
            for name in ("GIF", "BMP", "WEBP", "TIFF")
        ),
    ],
)
def test_the_saved_model_rejects_a_file_with_the_cause(small_model, encoded, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        small_model.signatures["serving_default"](image_bytes=[encoded])


def test_the_saved_model_reads_a_jpeg_without_its_end_marker(small_model):
    encoded = samples.create_image_files()["phone.jpg"]
    outputs = small_model.signatures["serving_default"](image_bytes=[encoded, encoded[:-2]])
    np.testing.assert_allclose(*outputs["probabilities"], atol=1e-6)


def test_the_matrices_of_nested_and_outer_models_are_stored_as_variables(tmp_path):
    layers = [keras.layers.Conv2D(4, 3), keras.layers.Flatten(), keras.layers.Dense(8)]
    images = keras.Input((8, 8, 3))
    features = keras.Sequential([keras.Input((8, 8, 3)), *layers])(images)
    model = keras.Model(images, keras.layers.Dense(2, "softmax")(features))
    loaded = tf.saved_model.load(str(mg.export(model, ["a", "b"], tmp_path)))
    assert [variable.shape for variable in loaded.unbound_variables] == [(144, 8), (8, 2)]
    batch = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    probabilities = loaded.signatures["pixels"](images=batch)["probabilities"]
    np.testing.assert_allclose(probabilities, model(batch / 127.5 - 1), atol=1e-5)


def test_without_a_scorer_the_unknown_score_is_one_minus_the_top_probability(small_model):
    outputs = small_model.signatures["pixels"](images=np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8))
    np.testing.assert_allclose(outputs["unknown_score"], 1 - np.max(outputs["probabilities"], 1), atol=1e-6)
    assert outputs["is_unknown"].numpy().tolist() == [False] * 4


def test_the_saved_model_gives_the_scorers_scores_and_keeps_the_nearest_class(tmp_path):
    backbone = Backbone(samples.TOY_BACKBONE, 1)
    classifier, source = backbone.build_classifier(3, 16), mg.read_labelled(samples.load_source())
    classifier.get_layer("logits").set_weights([np.random.default_rng(0).normal(size=(192, 3)), np.zeros(3)])
    predictor = ClassifierPredictor(classifier)
    scorer = fit_unknown_scorer(predictor.extract_features, source, mg.read_labelled(samples.load_target()), None)
    servable = Servable(build_inference_model(classifier), "abc", pixels.DecodingConfig(), scorer)
    version = write_version(servable, tmp_path)
    noise = np.random.default_rng(0).integers(0, 256, (2, 16, 16), np.uint8)
    domain = mg.read_unlabelled(np.concatenate([samples.load_target()[0][:3], noise]))
    outputs = tf.saved_model.load(str(version)).signatures["pixels"](images=domain.images(16))
    np.testing.assert_allclose(outputs["unknown_score"], scorer(predictor.extract_features(domain)), 1e-3, 1e-3)
    assert outputs["is_unknown"].numpy().tolist() == [False, False, False, True, True]
    np.testing.assert_array_equal(outputs["class_id"], predictor(domain).argmax(1))
    assert_stock_float32_graph(version)


def test_loading_a_version_logs_nothing_and_leaves_later_logs(tmp_path, caplog):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2, "softmax")])
    version = mg.export(model, "ab", tmp_path)
    caplog.clear()
    with caplog.at_level(logging.INFO, tf.get_logger().name):
        LoadedVersion(version)
        tf.get_logger().info("later")
    assert caplog.messages == ["later"]
