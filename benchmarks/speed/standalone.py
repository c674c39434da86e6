"""Timings that have no peer: each command on small and large input, and the CPU utilization of training."""

import math
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import sklearn.datasets
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import middlegan_tf as mg
from benchmarks.speed.harness import build_command
from middlegan_tf import demo
from middlegan_tf.classifier.fine_tuning import _list_frozen_layers
from middlegan_tf.experiments.tables import format_markdown
from middlegan_tf.models.optimization import build_optimized_model
from middlegan_tf.models.small_cnn import build_small_cnn
from middlegan_tf.profiling.cnn_probe import BATCH_SIZE
from middlegan_tf.settings import ClassifierSettings, Settings
from middlegan_tf.utils import runtime

PHOTO_COUNT, LARGE_IMAGE_COUNT, EVALUATION_IMAGE_COUNT, MATRIX_SIZE = 100, 10_000, 100, 2048
# The package imports its modules lazily, so a name must be used for TensorFlow to be imported.
IMPORT_STATEMENT = "from middlegan_tf import adapt"


def run_benchmark() -> str:
    """Markdown tables of the commands, the demo's stages and its training loops."""
    with tempfile.TemporaryDirectory() as temporary:
        commands = format_markdown(["command", "seconds"], list(_time_commands(Path(temporary))))
        run = mg.Run(Path(temporary, "run"))
        seconds = run.files.read_history()["seconds"]
        stages = format_markdown(["the demo's stage", "seconds"], [[*map(str, row)] for row in seconds.items()])
        peak_flops = _measure_peak_flops()
        utilization = f"utilization of {peak_flops / 1e9:.0f} GFLOP/s"
        header = ["training", "tracing", "steps per second", "waiting for input", utilization]
        return "\n\n".join([commands, stages, format_markdown(header, list(_summarize_training(run, peak_flops)))])


def _time_commands(directory: Path) -> Iterator[list[str]]:
    run, photos, digits = directory / "run", directory / "photos", directory / "digits.npz"
    photos.mkdir()
    scene = Image.fromarray(sklearn.datasets.load_sample_image("china.jpg")).resize((4000 + PHOTO_COUNT, 3000))
    for offset in range(PHOTO_COUNT):
        scene.crop((offset, 0, offset + 4000, 3000)).save(photos / f"{offset}.jpg", quality=92)
    count, target, labelled_digits = LARGE_IMAGE_COUNT, demo.digits()[1], directory / "labelled.npz"
    np.savez(digits, x_train=np.resize(target.images(28), (count, 28, 28, 3)))
    sample = target.sample(EVALUATION_IMAGE_COUNT)
    np.savez(labelled_digits, x_train=sample.images(28), y_train=sample.labels)
    commands: dict[str, list[object]] = {
        "`--help`": ["--help"],
        "`demo`": ["demo", "--out", run],
        "`predict`, 1 photo of 12 megapixels": ["predict", run, photos / "0.jpg"],
        f"`predict`, {PHOTO_COUNT} such photos": ["predict", run, photos],
        f"`predict`, {count:,} digits": ["predict", run, digits],
        "`generate`, 1 fake": ["generate", run, "--out", directory / "one", "--count", 1],
        f"`generate`, {count:,} fakes": ["generate", run, "--out", directory / "many", "--count", count],
        f"`evaluate`, {EVALUATION_IMAGE_COUNT:,} digits": ["evaluate", run, labelled_digits],
        "`export`": ["export", run],
    }
    seconds = timeit.timeit(lambda: subprocess.run([sys.executable, "-c", IMPORT_STATEMENT], check=True), number=1)
    yield [f"`{IMPORT_STATEMENT}`", f"{seconds:.1f}"]
    for name, arguments in commands.items():
        (command, environment), start_time = build_command(directory / "cache", *arguments), time.perf_counter()
        subprocess.run(command, env=environment, check=True, stdout=sys.stderr if "demo" in name else subprocess.PIPE)
        yield [name, f"{time.perf_counter() - start_time:.1f}"]


def _measure_peak_flops() -> float:
    """Floating-point operations per second in a large matrix product, at the precision of training."""
    matrix = tf.ones((MATRIX_SIZE, MATRIX_SIZE), keras.DTypePolicy(runtime.get_precision()).compute_dtype)
    return 2 * MATRIX_SIZE**3 / min(timeit.repeat(lambda: (matrix @ matrix).numpy(), number=1, repeat=10))


def _summarize_training(run: mg.Run, peak_flops: float) -> Iterator[list[str]]:
    settings, chosen = Settings(**run.settings["settings"]), run.settings["chosen"]
    config, channel_count = ClassifierSettings(**chosen["classifier"]), 1 if "grey" in chosen["invariances"] else 3
    cnn_flops = _count_flops(build_small_cnn(settings.labeller.image_size, channel_count, len(run.class_names), 0))
    classifier = build_optimized_model(run.classifier, "float32", _list_frozen_layers(run.classifier, config))
    flops_per_step = {
        "source_only": BATCH_SIZE * cnn_flops,
        "labeller": 3 * BATCH_SIZE * cnn_flops,
        "classifier": (config.batch_size or 0) * _count_flops(classifier),
    }
    for name, flops in flops_per_step.items():
        events = EventAccumulator(str(run.files.tensorboard / name), {"tensors": 0}).Reload()
        first, *_, last = events.Tensors("input_wait_fraction")
        step_rate = (last.step - first.step) / (last.wall_time - first.wall_time)
        # The summary writer is created before the first step runs.
        tracing_seconds = first.wall_time - first.step / step_rate - events.FirstEventTimestamp()
        input_fraction, utilization = tf.make_ndarray(last.tensor_proto), step_rate * flops / peak_flops
        yield [name, f"{tracing_seconds:.0f} s", f"{step_rate:.1f}", f"{input_fraction:.1%}", f"{utilization:.0%}"]


def _count_flops(model: keras.Model) -> int:
    """For one image: the forward pass, and twice as many for the backward pass of each trainable layer."""
    total = 0
    for layer in (layer for layer in model.layers if hasattr(layer, "kernel")):
        grid = (layer.input if isinstance(layer, keras.layers.Conv2DTranspose) else layer.output).shape[1:-1]
        total += 2 * math.prod((*grid, *layer.kernel.shape)) * (3 if layer.trainable else 1)
    return total
