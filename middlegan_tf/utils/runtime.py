"""Machine and process state: devices, precision, the cache directory, seeding and the allocator."""

import collections
import contextlib
import ctypes
import functools
import os
import platform
import random
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import tensorflow as tf

# For `tune_process`, by environment variable: the option's number in malloc.h, and its value.
MALLOC_OPTIONS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**30),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**28),
    "MALLOC_ARENA_MAX": (-8, 1),
}


def get_precision() -> str:
    """Return the Keras dtype policy for training: the global one, else `MIDDLEGAN_PRECISION`, else the fastest."""
    import keras  # takes seconds, and `predict` does not need it

    global_policy = keras.config.dtype_policy().name
    if global_policy != "float32":
        return global_policy
    return os.environ.get("MIDDLEGAN_PRECISION") or _select_fastest_precision()


def _select_fastest_precision() -> str:
    if gpus := tf.config.get_visible_devices("GPU"):
        details = map(tf.config.experimental.get_device_details, gpus)
        capability = min(detail.get("compute_capability") or (0, 0) for detail in details)
        return "mixed_bfloat16" if capability >= (8, 0) else "mixed_float16" if capability >= (7, 0) else "float32"
    # TensorFlow's fast bfloat16 CPU kernels all come from oneDNN.
    return "mixed_bfloat16" if os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0" and _has_cpu_bfloat16() else "float32"


@functools.cache
def _has_cpu_bfloat16() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def describe_devices() -> str:
    """Return the training devices and precision, such as "CPU, mixed_bfloat16" or "2 x GPU (Tesla T4), float32"."""
    gpus = tf.config.get_visible_devices("GPU")
    names = collections.Counter(tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in gpus)
    devices = [f"{count} x " * (count > 1) + (f"GPU ({name})" if name else "GPU") for name, count in names.items()]
    return ", ".join([*(devices or ["CPU"]), get_precision()])


def get_cache_directory() -> Path:
    """Return the directory of decoded images and features. It contains user data, so only its owner may read it."""
    directory = Path(os.environ.get("MIDDLEGAN_CACHE") or platformdirs.user_cache_path("middlegan"))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


@contextlib.contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Make the initial weights of layers built in the block reproducible. Keras seeds them from `random`."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def tune_process() -> None:
    """Stop glibc from returning freed tensors to the kernel, which costs a sixth of a CPU training step.

    It affects the whole process, so only the command line calls it by default.
    `Dataset.from_generator` sets the trim threshold back to 128 kB, so this package never uses that.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(option, value)


def disable_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn off autotuning, whose sleeping thread delays the end of a long iteration by up to a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
