"""The peak memory and the duration of `adapt` on synthetic domains of any size.

A network's cost is linear in the number of images, and takes hours on a large domain. `--stand-ins` replaces each
network with a stub of dense layers of the same output width, so that superlinear costs are measured in minutes.
"""

import argparse
import dataclasses
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from PIL import Image

import middlegan_tf as mg
from middlegan_tf import demo
from middlegan_tf.models.registry import get_backbone_spec, get_labelling_specs
from middlegan_tf.settings import Settings

PHOTOGRAPH_SIZE, SMALL_CNN_WIDTH = 240, 128
# The cost of a training step does not depend on the number of images.
SHORT_SCHEDULE = {"labeller.steps": 100, "labeller.probe_steps": 40, "gan.steps": 100, "classifier.steps": 2}


def write_digits(path: Path, count: int, rng: np.random.Generator) -> Path:
    """MNIST digits, each with a row of noise that makes it distinct."""
    mnist = demo.digits()[1]
    indices = rng.integers(len(mnist), size=count)
    images = mnist.images(28)[..., 0][indices]
    images[:, 0] = rng.integers(32, size=(count, 28), dtype=np.uint8)
    np.savez(path.with_suffix(".npz"), x_train=images, y_train=mnist.labels[indices])
    return path.with_suffix(".npz")


def write_photographs(directory: Path, count: int, class_count: int, rng: np.random.Generator) -> Path:
    """JPEG files, with a pattern of colours for each class."""
    patterns = np.random.default_rng(0).uniform(40, 215, (class_count, 4, 4, 3))
    for index in range(count):
        colours = (patterns[index % class_count] + rng.uniform(-40, 40, (4, 4, 3))).astype(np.uint8)
        (class_directory := directory / str(index % class_count)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(colours).resize((PHOTOGRAPH_SIZE,) * 2, Image.Resampling.NEAREST)
        image.save(class_directory / f"{index}.jpg")
    return directory


def register_stub_backbone(spec: mg.BackboneSpec) -> str:
    """Register a backbone with the image sizes and feature widths of `spec`, and return its name."""

    def build_stub(images: keras.KerasTensor, *_: object) -> keras.KerasTensor:
        thumbnails = keras.layers.Flatten()(keras.layers.Resizing(8, 8, "nearest")(images))
        first, *others = (keras.layers.Dense(width, name=layer) for layer, width in spec.feature_layers.items())
        # The others read the first layer, so that a classifier has it to freeze even if its head does not read it.
        outputs = [features := first(thumbnails), *(layer(features) for layer in others)]
        return keras.layers.Concatenate()(outputs)

    stub = dataclasses.replace(spec, name=f"stub-{spec.name}", build=build_stub, weights=None, load_text_encoder=None)
    mg.register_backbone(stub)
    return stub.name


def build_stub_cnn(
    image_size: int, channel_count: int, num_classes: int, seed: int, policy: str | None = None
) -> keras.Model:
    images = keras.Input((image_size, image_size, channel_count))
    features = keras.layers.Dense(SMALL_CNN_WIDTH, "relu")(keras.layers.Flatten()(images))
    return keras.Model(images, keras.layers.Dense(num_classes, name="logits")(features))


def install_stubs() -> dict[str, str]:
    """Replace the small CNN, and return the settings that select stub backbones."""
    mock.patch("middlegan_tf.profiling.cnn_probe.build_small_cnn", build_stub_cnn).start()
    defaults = Settings()
    labelling_specs = get_labelling_specs(defaults.labeller.backbone, PHOTOGRAPH_SIZE)
    return {
        "labeller.backbone": "+".join(map(register_stub_backbone, labelling_specs)),
        "classifier.backbone": register_stub_backbone(get_backbone_spec(defaults.classifier.backbone)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("digits", "photographs"))
    parser.add_argument("source", type=int, help="The number of source images.")
    parser.add_argument("target", type=int, help="The number of target images.")
    parser.add_argument("--classes", type=int, default=31, help="The number of classes of photographs.")
    parser.add_argument("--stand-ins", dest="use_stubs", action="store_true", help="Replace the networks with stubs.")
    arguments = parser.parse_args()
    mg.tune_process()
    settings = {**SHORT_SCHEDULE, **(install_stubs() if arguments.use_stubs else {})}
    with tempfile.TemporaryDirectory() as temporary:
        directory, rng = Path(temporary), np.random.default_rng(1)
        os.environ["MIDDLEGAN_CACHE"] = str(directory / "cache")
        source, target = (
            write_digits(directory / name, count, rng)
            if arguments.kind == "digits"
            else write_photographs(directory / name, count, arguments.classes, rng)
            for name, count in (("source", arguments.source), ("target", arguments.target))
        )
        start_time = time.perf_counter()
        labeller = "small" if arguments.kind == "digits" else "features"
        run = mg.adapt(source, target, directory / "run", labeller=labeller, settings=settings)
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{time.perf_counter() - start_time:.0f} s, {peak_gib:.1f} GiB. Stages: {run.report['seconds']}")
