"""Writes a run of the current format as a fixture: `python -m stored.make_run`, from `tests`.

Add one for each new format version, and never regenerate an old one.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np

import middlegan_tf as mg
import samples
from middlegan_tf.pipeline.run_directory import FORMAT_VERSION

ARCHIVE_STEM = Path(__file__).resolve().parent / f"format-{FORMAT_VERSION}"

with tempfile.TemporaryDirectory() as temporary_directory:
    os.chdir(temporary_directory)
    # Periodic weights compress to almost nothing, and their features still separate the digit classes.
    backbone = keras.applications.InceptionV3(include_top=False, weights=None, input_shape=(75, 75, 3), pooling="avg")
    pattern = np.random.default_rng(0).normal(size=251)
    pattern -= pattern.mean()
    for layer in backbone.layers:
        if isinstance(layer, keras.layers.Conv2D):
            shape = layer.kernel.shape
            layer.set_weights([np.resize(pattern, shape) * (2 / np.prod(shape[:3])) ** 0.5])
    backbone.save_weights("repeating.weights.h5")
    closed_form = {"weights": "repeating.weights.h5", "frozen_blocks": 12, "head_blocks": 11, "ridge": 0.01}
    settings = samples.SHORT_SETTINGS | {"gan.width": 2, "gan.image_size": 8, "fakes": None, "classifier": closed_form}
    run = mg.adapt(samples.load_source(), samples.load_target(), "run", settings=settings)
    expected = {
        "probabilities": run.predict(samples.load_target()[0][:12]).probabilities.tolist(),
        "fakes": run.generate(3)[0].tolist(),
        "verdict": run.verdict,
    }
    Path("expected.json").write_text(json.dumps(expected))
    Path("repeating.weights.h5").unlink()
    # The names of event files contain the host name.
    shutil.rmtree("run/tensorboard")
    archive = shutil.make_archive(str(ARCHIVE_STEM), "xztar", ".")
    print(archive, run.evaluate(samples.load_target())["accuracy"], expected["verdict"])
