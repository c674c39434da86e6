"""The compose file, the server configuration and the clients under export/."""

import base64
import concurrent.futures
import http.server
import json
import re
import runpy
import shutil
import socket
import subprocess
import threading

import grpc
import keras
import pytest
import tensorflow as tf
import yaml
from google.protobuf import text_format
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from tensorflow_serving.config import model_server_config_pb2

import middlegan_tf as mg
import samples
from middlegan_tf.serving import saved_models

EXPORT_DIRECTORY = samples.ROOT / "export"
IMAGE_FILES = samples.create_image_files()


def load_client(name):
    return runpy.run_path(str(EXPORT_DIRECTORY / f"clients/{name}_client.py"))["classify"]


def load_service(batching):
    """Return the service of compose.yaml as Compose resolves it, with `$BATCHING` set to `batching`."""
    service = yaml.safe_load((EXPORT_DIRECTORY / "compose.yaml").read_text())["services"]["serving"]
    base_name = re.sub(r"\$\{BATCHING:-(\w+)}", lambda match: batching or match[1], service["extends"]["service"])
    return yaml.safe_load((EXPORT_DIRECTORY / service["extends"]["file"]).read_text())["services"][base_name] | service


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(len(samples.CLASS_NAMES), "softmax")]
    return keras.Sequential([keras.Input((8, 8, 3)), *layers])


@pytest.fixture(scope="module")
def version_directory(classifier, tmp_path_factory):
    return mg.export(classifier, samples.CLASS_NAMES, tmp_path_factory.mktemp("serving"))


@pytest.fixture(scope="module")
def signatures(version_directory):
    return tf.saved_model.load(str(version_directory)).signatures


@pytest.fixture(scope="module")
def expected(signatures):
    outputs = signatures["serving_default"](image_bytes=list(IMAGE_FILES.values()))
    rows = zip(outputs["label"].numpy(), outputs["probabilities"].numpy(), strict=True)
    return [(label.decode(), pytest.approx(probabilities.max(), abs=1e-3)) for label, probabilities in rows]


def test_the_configuration_parses_and_matches_the_compose_file():
    config = text_format.Parse(
        (EXPORT_DIRECTORY / "models.config").read_text(), model_server_config_pb2.ModelServerConfig()
    )
    (model,) = config.model_config_list.config
    service = load_service("")
    assert (model.name, model.base_path) == ("middlegan", service["volumes"][0]["target"])
    assert service["ports"] == ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]


@pytest.mark.parametrize("batching", ["", "false", "true"])
def test_the_compose_flags_pass_the_servers_startup_checks(batching):
    service = load_service(batching)
    flags = dict(flag.removeprefix("--").split("=") for flag in service["command"])
    is_batching_enabled = flags.get("enable_batching") == "true"
    assert is_batching_enabled == (batching == "true")
    # `Server::BuildAndStart` in model_servers/server.cc rejects a parameters file unless batching is enabled.
    assert ("batching_parameters_file" in flags) == is_batching_enabled
    sources_by_target = {target: source for source, target, _ in (mount.split(":") for mount in service["volumes"][1:])}
    for path in (flags["model_config_file"], flags.get("batching_parameters_file")):
        assert path is None or (EXPORT_DIRECTORY / sources_by_target[path]).is_file()


def test_concurrent_exports_get_consecutive_versions(classifier, tmp_path, monkeypatch):
    list_versions, barrier = saved_models.list_versions, threading.Barrier(2, timeout=60)

    def list_versions_in_lockstep(model_base):
        """Make both exports choose version 1."""
        if not (versions := list_versions(model_base)):
            barrier.wait()
        return versions

    monkeypatch.setattr(saved_models, "list_versions", list_versions_in_lockstep)
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        versions = list(executor.map(lambda prefix: mg.export(classifier, [prefix + s for s in "123"], tmp_path), "ab"))
    assert sorted(versions) == sorted(tmp_path.iterdir()) == [tmp_path / "1", tmp_path / "2"]
    for prefix, version in zip("ab", versions, strict=True):
        outputs = tf.saved_model.load(str(version)).signatures["pixels"](images=tf.zeros((1, 8, 8, 3), tf.uint8))
        assert outputs["label"].numpy()[0].decode().startswith(prefix)


def test_the_grpc_client_against_a_stub_server(signatures, expected):
    class StubServer(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            assert request.model_spec.name == "middlegan"
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            outputs = signatures[request.model_spec.signature_name](**inputs)
            return predict_pb2.PredictResponse(outputs={k: tf.make_tensor_proto(v.numpy()) for k, v in outputs.items()})

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(StubServer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert load_client("grpc")(list(IMAGE_FILES.values()), f"127.0.0.1:{port}") == expected
    finally:
        server.stop(None)


def test_the_rest_client_against_a_stub_server(signatures, expected):
    class StubServer(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/models/middlegan:predict"
            instances = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
            outputs = signatures["serving_default"](image_bytes=[base64.b64decode(row["b64"]) for row in instances])
            rows = zip(outputs["label"].numpy(), outputs["probabilities"].numpy().tolist(), strict=True)
            self.send_response(200)
            self.end_headers()
            response = {"predictions": [{"label": label.decode(), "probabilities": row} for label, row in rows]}
            self.wfile.write(json.dumps(response).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), StubServer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert load_client("rest")(list(IMAGE_FILES.values()), f"127.0.0.1:{server.server_port}") == expected


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="needs tensorflow_model_server on PATH")
@pytest.mark.parametrize("batching", ["false", "true"])
def test_both_clients_against_a_real_server(batching, version_directory, expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"grpc": one.getsockname()[1], "rest": other.getsockname()[1]}
    config = (
        (EXPORT_DIRECTORY / "models.config").read_text().replace("/models/middlegan", str(version_directory.parent))
    )
    (tmp_path / "models.config").write_text(config)
    shutil.copy(EXPORT_DIRECTORY / "batching.config", tmp_path)
    flags = [flag.replace("/config/", f"{tmp_path}/") for flag in load_service(batching)["command"]]
    flags += [f"--port={ports['grpc']}", f"--rest_api_port={ports['rest']}"]
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            # The server opens its ports once the model has loaded.
            with grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}") as channel:
                grpc.channel_ready_future(channel).result(timeout=120)
            for name, port in ports.items():
                assert load_client(name)(list(IMAGE_FILES.values()), f"127.0.0.1:{port}") == expected
        finally:
            server.kill()
