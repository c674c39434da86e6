"""Grids of fakes in TensorBoard."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data.domain import Domain
from middlegan_tf.data.image_grid import grid
from middlegan_tf.data.readers import read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.gan.model import MiddleGAN

COLUMN_COUNT, MAX_ROW_COUNT, UNCONDITIONAL_ROW_COUNT, SWEEP_ROW_COUNT = 10, 32, 4, 8


def log_fake_grid(gan: MiddleGAN, step: int, source: Domain | None) -> None:
    """Log fakes from fixed noise to the default summary writer: a row per class, or a sweep per image of `source`."""
    if gan.translates:
        if not source:
            raise InputError("`FakeGrids` needs `source` for the generator 'translation'. Received None.")
        images = gan.sweep(source.sample(SWEEP_ROW_COUNT), COLUMN_COUNT)
    else:
        class_count = gan.num_classes or 1
        labels = np.arange(min(class_count, MAX_ROW_COUNT)) if class_count > 1 else [0] * UNCONDITIONAL_ROW_COUNT
        images, _ = gan.generate(labels=np.repeat(labels, COLUMN_COUNT))
    tf.summary.image("fakes", np.asarray(grid(images, COLUMN_COUNT))[None], step)


class FakeGrids(keras.callbacks.Callback):
    """Writes a grid of fakes to TensorBoard after each epoch of `MiddleGAN.fit`. Translation needs `source`."""

    def __init__(self, log_dir: str | Path, source: Any = None) -> None:
        super().__init__()
        self.writer = tf.summary.create_file_writer(str(log_dir))
        self.source = None if source is None else read_unlabelled(source, "The source")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with self.writer.as_default():
            log_fake_grid(self.model, epoch, self.source)
        self.writer.flush()
