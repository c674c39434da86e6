"""The training loop of every stage, with distribution, checkpoints, progress and TensorBoard logging.

It calls `train_step` itself because Keras 3's `fit` fails under `MultiWorkerMirroredStrategy`
and cannot resume in the middle of an epoch.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data.domain import Domain
from middlegan_tf.data.pipeline import BatchFunction, build_dataset
from middlegan_tf.errors import DivergedError
from middlegan_tf.training.checkpoints import Checkpoint, Curve
from middlegan_tf.training.distribution import synchronize_statistics
from middlegan_tf.training.loss_scaling import uses_float16, wrap_loss_scaling
from middlegan_tf.training.optimizer_setup import OptimizerSetupMixin
from middlegan_tf.utils import progress
from middlegan_tf.utils.files import write_atomically

CHECKPOINT_SECONDS = 45.0
LOG_INTERVAL_STEPS = 20


@dataclasses.dataclass
class Trainer:
    """Trains models for a number of steps.

    Attributes:
        seed: The seed of every batch.
        checkpoints: The directory for checkpoints. With `None`, training cannot resume.
        logs: The directory for TensorBoard logs, or `None` for no logs.
        curves: The loss curve of each training, by name.
    """

    seed: int = 0
    checkpoints: Path | None = None
    logs: Path | None = None
    curves: dict[str, Curve] = dataclasses.field(default_factory=dict)
    _last_model: keras.Model | None = dataclasses.field(default=None, init=False, repr=False)

    def train(
        self,
        name: str,
        model: keras.Model,
        make_batch: BatchFunction,
        steps: int,
        callbacks: Sequence[Callable[[int], None]] = (),
    ) -> None:
        """Train a compiled model up to step `steps`, with loss scaling if it computes in float16.

        A second call with the same model continues its training.
        Each of `callbacks` is called with every logged step, while the TensorBoard writer is the default one.
        """
        _build_optimizers(model)
        checkpoint = Checkpoint(model)
        if self.checkpoints:
            self.curves[name] = checkpoint.restore(self.checkpoints, name)
        elif model is not self._last_model or name not in self.curves:
            self.curves[name] = []
        self._last_model, curve, initial_step = model, self.curves[name], self.count_steps(name)
        if initial_step >= steps:
            return
        dataset = build_dataset(make_batch, self.seed, tf.data.Dataset.range(initial_step, steps))
        batches = iter(model.distribute_strategy.experimental_distribute_dataset(dataset))
        run_step = _trace_train_step(model, batches.element_spec)
        writer, input_seconds = self.create_writer(name), 0.0
        start_time = checkpoint_time = time.monotonic()
        model.reset_metrics()
        bar = progress.create_bar(f"Training {name}", steps, initial=initial_step, unit="step")
        with bar, writer.as_default():
            for step in range(initial_step + 1, steps + 1):
                request_time = time.monotonic()
                batch = next(batches)
                input_seconds += time.monotonic() - request_time
                run_step(batch)
                bar.update()
                if step % LOG_INTERVAL_STEPS and step < steps:
                    continue
                metrics = _log_metrics(name, model, step)
                curve.append({"step": step, **metrics})
                bar.set_postfix(metrics, refresh=False)
                tf.summary.scalar("input_wait_fraction", input_seconds / (time.monotonic() - start_time), step)
                for callback in callbacks:
                    callback(step)
                if self.checkpoints and (step == steps or time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS):
                    checkpoint.write(self.checkpoints, name, curve)
                    checkpoint_time = time.monotonic()
        writer.close()
        synchronize_statistics(model)

    def count_steps(self, name: str) -> int:
        """The step that the training `name` has reached, or 0."""
        return int(curve[-1]["step"]) if (curve := self.curves.get(name)) else 0

    def predict(self, name: str, predictor: Callable[[Domain], np.ndarray], domain: Domain) -> np.ndarray:
        """Return `predictor(domain)`. A pass over a large domain resumes after its last finished chunk."""
        if not self.checkpoints or len(chunks := domain.split_into_chunks()) == 1:
            return predictor(domain)
        paths = [self.checkpoints / f"{name}-{chunk.compute_fingerprint()}.npy" for chunk in chunks]
        with progress.create_bar(f"Labelling with {name}", len(domain), unit="image") as bar:
            for chunk, path in zip(chunks, paths, strict=True):
                if not path.exists():
                    with write_atomically(path) as temporary_path:
                        np.save(temporary_path, predictor(chunk))
                bar.update(len(chunk))
        return np.concatenate([np.load(path) for path in paths])

    def create_writer(self, name: str) -> tf.summary.SummaryWriter:
        return tf.summary.create_file_writer(str(self.logs / name)) if self.logs else tf.summary.create_noop_writer()


def _build_optimizers(model: keras.Model) -> None:
    with model.distribute_strategy.scope():
        model.optimizer = wrap_loss_scaling(model.optimizer, uses_float16(model))
        if isinstance(model, OptimizerSetupMixin):
            model.build_optimizers()
        elif not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)


def _trace_train_step(model: keras.Model, batch_spec: object) -> Callable[[object], object]:
    """Return a concrete function, or TensorFlow would count each stage's single trace as retracing and warn."""
    train_step = tf.function(model.train_step, jit_compile=True) if model.jit_compile else model.train_step
    run_step = tf.function(lambda batch: model.distribute_strategy.run(train_step, (batch,)), autograph=False)
    return run_step.get_concrete_function(batch_spec)


def _log_metrics(name: str, model: keras.Model, step: int) -> dict[str, float]:
    """Write the model's metrics to the default summary writer, reset them, and return their values."""
    metrics = {key: float(value) for key, value in model.get_metrics_result().items()}
    model.reset_metrics()
    if not all(map(math.isfinite, metrics.values())):
        raise DivergedError(f"Training {name} diverged by step {step}: {metrics}. Try a lower learning rate.")
    for key, value in metrics.items():
        tf.summary.scalar(key, value, step)
    return metrics
