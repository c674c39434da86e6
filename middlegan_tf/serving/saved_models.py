"""The SavedModel versions in a directory that TF Serving may be watching."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from middlegan_tf.data.domain import Domain
from middlegan_tf.utils.files import create_staging_directory

if TYPE_CHECKING:
    from middlegan_tf.serving.signatures import Servable

WARM_UP_BATCH_SIZES = (1, 8, 32)
METADATA_PATH = "assets.extra/middlegan.json"
# One round of inlining, pruning and fusing. The other passes double the first call's time, and save none later.
GRAPH_OPTIONS = {
    "optimizer_options": {"opt_level": "L0"},
    "rewrite_options": {
        "meta_optimizer_iterations": "ONE",
        "memory_optimization": "NO_MEM_OPT",
        "disable_tfg_optimizer": True,
        **dict.fromkeys(("arithmetic_optimization", "constant_folding", "layout_optimizer"), "OFF"),
    },
}


class LoadedVersion:
    """The `pixels` signature of a SavedModel, in a session as in TF Serving.

    `tf.saved_model.load` takes twice as long, since it rebuilds every operation in Python.
    """

    def __init__(self, version: Path) -> None:
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, graph_options=GRAPH_OPTIONS)
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default(), _suppress_loader_logs():
            meta_graph = tf.compat.v1.saved_model.load(self._session, [tf.saved_model.SERVING], str(version))
        self._signature, self.size = meta_graph.signature_def["pixels"], _read_metadata(version)["image_size"]

    def classify(self, images: np.ndarray) -> dict[str, np.ndarray]:
        fetches = {key: output.name for key, output in self._signature.outputs.items()}
        return self._session.run(fetches, {self._signature.inputs["images"].name: np.asarray(images)})


@contextlib.contextmanager
def _suppress_loader_logs() -> Iterator[None]:
    """Hide the session loader's deprecation warning and progress, on which a user cannot act."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    tf.get_logger().addFilter(is_error)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_error)


def list_versions(model_base: Path) -> list[Path]:
    """Return the version directories, oldest first."""
    return sorted((path for path in model_base.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def find_version(model_base: Path, digest: str) -> Path | None:
    """The latest version that was written with `digest`."""
    for version in reversed(list_versions(model_base)):
        if (version / METADATA_PATH).exists() and _read_metadata(version)["model_digest"] == digest:
            return version
    return None


def write_version(servable: "Servable", model_base: Path, digest: str | None = None) -> Path:
    """Write the next version atomically, since the server loads any directory with an integer name."""
    with create_staging_directory(model_base) as staging_directory:
        export_directory = staging_directory / "export"
        signatures = {"serving_default": servable.from_bytes, "pixels": servable.from_pixels}
        tf.saved_model.save(servable, str(export_directory), signatures)
        _write_warm_up_requests(export_directory / "assets.extra" / "tf_serving_warmup_requests", servable.size)
        (export_directory / METADATA_PATH).write_text(json.dumps({"model_digest": digest, "image_size": servable.size}))
        return _rename_to_next_version(export_directory, model_base)


def copy_version(version: Path, model_base: Path) -> Path:
    """Write a copy of `version` as the next version, atomically."""
    with create_staging_directory(model_base) as staging_directory:
        # Without its permissions, since `version` may be read-only.
        for file in filter(Path.is_file, version.rglob("*")):
            (copy := staging_directory / "export" / file.relative_to(version)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return _rename_to_next_version(staging_directory / "export", model_base)


def _rename_to_next_version(export_directory: Path, model_base: Path) -> Path:
    """A rename fails if a concurrent export has just taken the version number, and is retried with the next."""
    while True:
        versions = list_versions(model_base)
        destination = model_base / str(int(versions[-1].name) + 1 if versions else 1)
        try:
            return export_directory.rename(destination)
        except OSError:
            if not destination.exists():
                raise


def predict_with_saved_model(version: Path, domain: Domain, size: int) -> np.ndarray:
    """Return the probabilities of the `pixels` signature in `version`, for `domain` at the classifier's `size`."""
    model = tf.saved_model.load(str(version))
    batches = domain.iterate_batches(size, "Scoring")
    return np.concatenate([model.signatures["pixels"](images=batch)["probabilities"] for batch in batches])


def _read_metadata(version: Path) -> dict[str, Any]:
    return json.loads((version / METADATA_PATH).read_text())


def _write_warm_up_requests(path: Path, size: int) -> None:
    from tensorflow_serving.apis import prediction_log_pb2  # imports gRPC, which `predict` does not need

    # Noise, so that the export contains no user data.
    image = tf.cast(tf.random.stateless_uniform((size, size, 3), (0, 0), 0, 256, tf.int32), tf.uint8)
    requests = [("serving_default", "image_bytes", [tf.io.encode_jpeg(image)] * count) for count in WARM_UP_BATCH_SIZES]
    requests += [("serving_default", "image_bytes", [tf.io.encode_png(image)]), ("pixels", "images", [image])]
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, name, batch in requests:
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature
            log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(tf.stack(batch).numpy()))
            writer.write(log.SerializeToString())
