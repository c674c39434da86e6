"""Training on several devices or machines."""

import atexit
import contextlib
import functools
import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.errors import InputError
from middlegan_tf.training.checkpoints import CHECKPOINT_SUFFIX
from middlegan_tf.utils import runtime

# The files of a run directory that decide which training steps remain.
RESUME_FILE_PATTERNS = ("**/*.np[yz]", "**/*.keras", f"**/*{CHECKPOINT_SUFFIX}", "report.json")


def get_strategy() -> tf.distribute.Strategy:
    """Return the strategy in scope, else one for the workers in `TF_CONFIG`, else one for all visible GPUs.

    Workers must call it before any other TensorFlow op.
    """
    if not tf.distribute.has_strategy():
        if os.environ.get("TF_CONFIG"):
            return _get_multi_worker_strategy()
        if len(tf.config.list_logical_devices("GPU")) > 1:
            return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


@functools.cache
def _get_multi_worker_strategy() -> tf.distribute.Strategy:
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, AttributeError) as error:
        raise InputError(f"TF_CONFIG does not describe a cluster of workers: {error}") from error


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    resolver = strategy.cluster_resolver
    if not resolver or not resolver.task_type:
        return True
    chief_task_type = "chief" if "chief" in resolver.cluster_spec().jobs else "worker"
    return resolver.task_id == 0 and resolver.task_type == chief_task_type


@contextlib.contextmanager
def open_worker_directory(strategy: tf.distribute.Strategy, run_directory: Path, identity: str) -> Iterator[Path]:
    """Yield this worker's output directory: `run_directory` for the chief, and a temporary copy for the others.

    Every worker must take the same steps, so all must have the same `identity` and the same stored results.
    """
    if not strategy.cluster_resolver:
        yield run_directory
        return
    worker_directory = run_directory
    if not is_chief(strategy):
        worker_directory = Path(tempfile.mkdtemp(dir=runtime.get_cache_directory()))
        atexit.register(shutil.rmtree, worker_directory, ignore_errors=True)
        if run_directory.is_dir():
            ignore = shutil.ignore_patterns("tensorboard", ".*")
            shutil.copytree(run_directory, worker_directory, dirs_exist_ok=True, ignore=ignore)
    if not is_equal_on_all_workers(strategy, repr((identity, compute_resume_digests(run_directory)))):
        raise InputError(
            f"The workers differ in their data, their settings or the contents of {run_directory}. "
            "Give each the same command, and to resume, the same copy of the run directory."
        )
    yield worker_directory
    is_equal_on_all_workers(strategy, "finished")  # a barrier


def compute_resume_digests(run_directory: Path) -> dict[str, str]:
    """Return the SHA-256 digest of each file that a run resumes from, by relative path."""
    digests = {}
    for path in sorted(path for pattern in RESUME_FILE_PATTERNS for path in run_directory.glob(pattern)):
        with path.open("rb") as file:
            digests[path.relative_to(run_directory).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def is_equal_on_all_workers(strategy: tf.distribute.Strategy, text: str) -> bool:
    """Wait for every worker, and return whether all passed the same `text`."""
    digests = gather_from_workers(strategy, np.frombuffer(hashlib.sha256(text.encode()).digest(), np.int64))
    return bool((digests == digests[0]).all())


def gather_from_workers(strategy: tf.distribute.Strategy, array: np.ndarray) -> np.ndarray:
    """Wait for every worker, and return their arrays, which have one shape, stacked in the order of the workers."""
    if not strategy.cluster_resolver:
        return array[None]
    values = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(array[None]))
    # Each of a worker's replicas contributes a copy.
    return strategy.gather(values, 0).numpy()[:: len(strategy.extended.worker_devices)]


def synchronize_statistics(model: keras.Model) -> None:
    """Give every worker the first one's non-trainable weights, such as batch norm statistics, which are per replica.

    The workers then make the same predictions, and so the same decisions.
    """
    if model.distribute_strategy.cluster_resolver:
        for weight in model.non_trainable_weights:
            weight.assign(gather_from_workers(model.distribute_strategy, np.asarray(weight.numpy()))[0])


def select_worker_shard(strategy: tf.distribute.Strategy, indices: np.ndarray) -> np.ndarray:
    """Return this worker's part of `indices`. A few are repeated, so that all parts have one length."""
    if not strategy.cluster_resolver:
        return indices
    values = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(context.replica_id_in_sync_group)
    )
    replica_ids = strategy.experimental_local_results(values)
    worker_index, worker_count = (
        int(replica_ids[0]) // len(replica_ids),
        strategy.num_replicas_in_sync // len(replica_ids),
    )
    return np.resize(indices, (math.ceil(len(indices) / worker_count), worker_count))[:, worker_index]
