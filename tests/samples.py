"""Small real domains, short settings and helpers that tests share."""

import csv
import functools
import io
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import sklearn.datasets
from PIL import Image
from typer.testing import CliRunner

import middlegan_tf as mg
from middlegan_tf.cli.commands import app

ROOT = Path(__file__).parent.parent
# Markup and a formula, which must stay text. They are in sorted order, as a run's classes are.
CLASS_NAMES = ["<b>zero & co", "=1+0", "två"]
# Enough to learn three digits.
SHORT_SETTINGS = {
    "fakes": 60,
    "labeller.name": "small",
    "labeller.steps": 60,
    "labeller.probe_steps": 30,
    "labeller.image_size": 16,
    "gan.steps": 40,
    "gan.width": 8,
    "gan.image_size": 16,
    "classifier.steps": 40,
    "classifier.batch_size": 16,
    "classifier.frozen_blocks": 8,
}
# Enough to pass through every stage.
TINY_SETTINGS = SHORT_SETTINGS | {
    "labeller.steps": 4,
    "labeller.probe_steps": 2,
    "gan.steps": 2,
    "classifier.steps": 2,
    "classifier.frozen_blocks": 12,
}


@functools.cache
def load_digits(classes=3):
    """scikit-learn's digits at 16 pixels."""
    images, labels = sklearn.datasets.load_digits(n_class=classes, return_X_y=True)
    return (images.reshape(-1, 8, 8) * 15.9).astype(np.uint8).repeat(2, 1).repeat(2, 2), labels


def load_source():
    images, labels = load_digits()
    return images[:240], labels[:240]


def load_target():
    """Other digits: fainter, noisy and shifted."""
    images, labels = (part[240:390] for part in load_digits())
    noise = np.random.default_rng(0).normal(0, 8, images.shape)
    return np.roll(images * 0.5 + 60 + noise, 1, 2).clip(0, 255).astype(np.uint8), labels


def write_class_directories(directory, images, labels, class_names):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / class_names[label] / f"{number}.png")
    return directory


def encode_image(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def create_scene(width=48, height=36):
    """Smooth colours with no symmetry."""
    corners = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [240, 240, 20]]], np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def create_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def create_image_files():
    """A JPEG or PNG of each common kind, by file name."""
    image = create_scene()
    grey = np.asarray(image.convert("L"))
    translucent = image.copy()
    translucent.putalpha(Image.fromarray(grey))
    return {
        "colour.jpg": encode_image(image, "JPEG", quality=95),
        "grey.jpg": encode_image(image.convert("L"), "JPEG", quality=95),
        "cmyk.jpg": encode_image(image.convert("CMYK"), "JPEG", quality=95),
        "progressive.jpg": encode_image(image, "JPEG", quality=95, progressive=True),
        "phone.jpg": encode_image(create_scene(1600, 1200), "JPEG", quality=95, exif=create_orientation_exif(6)),
        "colour.png": encode_image(image, "PNG"),
        "one-bit.png": encode_image(image.convert("1", dither=Image.Dither.NONE), "PNG"),
        "palette.png": encode_image(image.quantize(), "PNG"),
        "four-bit.png": encode_image(image.quantize(16), "PNG", bits=4),
        "two-bit-see-through.png": encode_image(image.quantize(4), "PNG", bits=2, transparency=1),
        "alpha.png": encode_image(translucent, "PNG"),
        "grey-alpha.png": encode_image(translucent.convert("LA"), "PNG"),
        "sixteen-bit.png": encode_image(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"),
    }


def format_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def build_toy_command(*arguments):
    """The command line in a new process, with the toy backbone registered."""
    script = f"import sys; sys.path.append({str(ROOT / 'tests')!r}); import samples; "
    script += "samples.mg.register_backbone(samples.TOY_BACKBONE); samples.app()"
    return [sys.executable, "-c", script, *map(str, arguments)]


def run_cli(*arguments):
    command = [sys.executable, "-m", "middlegan_tf.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def invoke_cli(*arguments):
    """A command in this process, which saves importing TensorFlow again."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def run_python(script, *arguments):
    """What `script` prints, run in a new process."""
    result = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_same_predictions(csv_text, expected_csv_text):
    """Equal names and labels. Confidences may differ in their last digit, since batches differ in rounding."""
    rows, expected_rows = (list(csv.reader(io.StringIO(text)))[1:] for text in (csv_text, expected_csv_text))
    assert [row[:2] for row in rows] == [row[:2] for row in expected_rows]
    np.testing.assert_allclose([float(row[2]) for row in rows], [float(row[2]) for row in expected_rows], atol=1.5e-4)


def parse_table(table):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if "|" in line)
    return [dict(zip(header, row, strict=True)) for row in rows]


def write_digit_datasets(directory):
    for name, (images, labels) in (("usps", load_source()), ("mnist", load_target())):
        np.savez(
            directory / f"{name}.npz", x_train=images[:90], y_train=labels[:90], x_test=images[80:], y_test=labels[80:]
        )


def _build_toy_backbone(images, weights_file, dtype):
    return keras.layers.Flatten(name="pixels")(keras.layers.AveragePooling2D(2)(images))


# Pooled pixels, in place of InceptionV3, which takes ten seconds to build and trace. conftest.py registers it.
TOY_BACKBONE = mg.BackboneSpec("toy", _build_toy_backbone, {"pixels": 192}, image_size=16, min_image_size=16)
TOY_LABELLER_SETTINGS = {"labeller.name": "features", "labeller.backbone": "toy"}
TOY_CLASSIFIER_SETTINGS = {
    "classifier.backbone": "toy",
    "classifier.frozen_blocks": 0,
    "classifier.learning_rate": 0.03,
}
