"""The SavedModel from JPEG bytes, against a stock Keras export of the same weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import sklearn.datasets
import tensorflow as tf
from PIL import Image

from benchmarks.speed.harness import Contender, Result, compare_with_fastest, time_interleaved
from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.serving.saved_models import write_version
from middlegan_tf.serving.signatures import Servable
from middlegan_tf.settings import ClassifierSettings
from middlegan_tf.utils import runtime

# The width and height of each JPEG file, by the input size of the two default models.
JPEG_SHAPES = {75: [(32, 32)], 235: [(235, 235), (4000, 3000)]}
# In grey levels. It gives the enlarged photograph the file size, and so the decoding time, of a camera's.
SENSOR_NOISE, JPEG_QUALITY = 4, 92
# By batch size.
CALLS_PER_ROUND = {1: 10, 32: 1}
# The values of TF_ENABLE_ONEDNN_OPTS. middlegan has that of the compose file, and the stock export has its faster one.
# On AVX2 it can take a minute for one image with oneDNN.
ONEDNN_OPTIONS = {1: {"middlegan": ["1"], "stock": ["0"]}, 32: {"middlegan": ["1"], "stock": ["0", "1"]}}
CLASS_COUNT, PROBABILITY_TOLERANCE = 10, 0.01


def run_benchmark(_: Path | None) -> Iterator[Result]:
    for size, shapes in JPEG_SHAPES.items():
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            model = Backbone(INCEPTION_V3, ClassifierSettings().head_blocks).build_classifier(CLASS_COUNT, size)
            head = model.get_layer("logits")
            with runtime.seed_initializers(0):
                head.kernel.assign(keras.initializers.GlorotNormal()(head.kernel.shape))
            servable = Servable(build_inference_model(model), list(map(str, range(CLASS_COUNT))), DecodingConfig())
            exports = {
                "middlegan": write_version(servable, directory / "middlegan"),
                "stock": _export_with_keras(model, directory / "stock"),
            }
            for width, height in shapes:
                _write_photograph(jpeg := directory / "image.jpg", width, height)
                case = f"{size} px from a {width}x{height} JPEG of {jpeg.stat().st_size / 1000:,.0f} kB"
                for batch_size in CALLS_PER_ROUND:
                    yield _compare_exports(case, exports, jpeg, batch_size)


def _compare_exports(case: str, exports: dict[str, Path], jpeg: Path, batch_size: int) -> Result:
    contenders = {
        f"{name} {'with' if option == '1' else 'without'} oneDNN": Contender(
            "saved_model",
            (export, jpeg, batch_size, CALLS_PER_ROUND[batch_size]),
            environment={"TF_ENABLE_ONEDNN_OPTS": option},
        )
        for name, export in exports.items()
        for option in ONEDNN_OPTIONS[batch_size][name]
    }
    seconds = time_interleaved(contenders)
    actual, expected = (np.load(export / "probabilities.npy") for export in exports.values())
    np.testing.assert_allclose(actual, expected, atol=PROBABILITY_TOLERANCE)
    case = f"{case}, batch {batch_size}, probabilities within {np.abs(actual - expected).max():.0e}"
    return compare_with_fastest("serving", case, seconds.pop("middlegan with oneDNN"), seconds)


def _write_photograph(path: Path, width: int, height: int) -> None:
    scene = np.asarray(Image.fromarray(sklearn.datasets.load_sample_image("china.jpg")).resize((width, height)))
    noisy = scene + np.random.default_rng(0).normal(0, SENSOR_NOISE, (height, width, 1))
    Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)).save(path, quality=JPEG_QUALITY)


def _export_with_keras(model: keras.Model, directory: Path) -> Path:
    size = model.input_shape[1]

    def decode(encoded: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_jpeg(encoded, channels=3, dct_method="INTEGER_ACCURATE")
        return tf.image.resize(image, (size, size), antialias=True) / 127.5 - 1

    def serve(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": model(tf.map_fn(decode, image_bytes, fn_output_signature=tf.float32))}

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", serve, [tf.TensorSpec((None,), tf.string, "image_bytes")])
    archive.write_out(str(directory), verbose=False)
    return directory
