"""Writing labelled images as PNG files, in a directory per class."""

import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import filelock
import numpy as np
from PIL import Image

from middlegan_tf.errors import InputError
from middlegan_tf.utils.files import PARTIAL_PREFIX

STAGING_NAME = f"{PARTIAL_PREFIX}images"


def write_class_directories(
    directory: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], class_names: Sequence[str]
) -> Path:
    """Write `batches` of uint8 images and class indices into a new or empty `directory`.

    The files are staged in a hidden subdirectory until all are written. After an interrupt or a kill,
    the same call starts again.
    """
    _check_empty(directory)
    staging_directory = directory / STAGING_NAME
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(staging_directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another command is writing to {directory}.") from None
    with lock:
        try:
            for stale_directory in _list_class_directories(staging_directory):
                shutil.rmtree(stale_directory)
            _write_images(staging_directory, batches, class_names)
            _check_empty(directory)
            for class_directory in _list_class_directories(staging_directory):
                class_directory.rename(directory / class_directory.name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return directory


def _check_empty(directory: Path) -> None:
    if directory.is_file() or any(entry.name not in (STAGING_NAME, ".DS_Store") for entry in directory.glob("*")):
        raise InputError(f"{directory} is not empty. Choose a new or empty directory.")


def _list_class_directories(directory: Path) -> list[Path]:
    return [entry for entry in directory.iterdir() if entry.is_dir()]


def _write_images(
    directory: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], class_names: Sequence[str]
) -> None:
    for index, (image, label) in enumerate(pair for batch in batches for pair in zip(*batch, strict=True)):
        # A class name from an array may hold any character, as in "../".
        name = re.sub(r"[/\\\0]|^\.|^$", lambda match: f"%{match[0].encode().hex()}", class_names[label])
        (directory / name).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / name / f"{index:06}.png")
