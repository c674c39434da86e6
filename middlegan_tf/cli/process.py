"""Process-wide set-up, and turning errors into exit codes."""

import contextlib
import gc
import importlib
import logging
import os
import platform
import signal
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import NoReturn

EXIT_RUNTIME_ERROR, EXIT_INVALID_INPUT, EXIT_FAILURE_VERDICT, EXIT_INTERRUPTED = 1, 2, 3, 130
# TensorFlow imports these if it can, and needs none. The first brings Keras, pandas, scikit-learn and Matplotlib.
DEFERRED_MODULES = ("keras.src.optimizers", "scipy.sparse", "fsspec")
# Tracing allocates many long-lived objects. At the default of 700, scanning them takes a tenth of its time.
GC_THRESHOLD = 20_000


@contextlib.contextmanager
def initialize_process(is_resumable: bool = True) -> Iterator[None]:
    """Import TensorFlow without its start-up logs, and turn an expected error into one message and an exit code."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves oneDNN off on AVX2 processors, where it still trains these networks faster.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    sys.unraisablehook = _reraise_ignored_interrupt
    with _suppress_stderr():
        if "tensorflow" not in sys.modules:
            _import_tensorflow()
        importlib.import_module("middlegan_tf").tune_process()
        importlib.import_module("tensorflow").config.list_physical_devices()
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)

    from tensorflow import errors

    from middlegan_tf.errors import DivergedError, InputError

    try:
        yield
    except InputError as error:
        exit_with_message(EXIT_INVALID_INPUT, f"Error: {error}")
    except BrokenPipeError:
        raise
    except (
        DivergedError,
        OSError,
        errors.ResourceExhaustedError,
        errors.PermissionDeniedError,
        sqlite3.OperationalError,
    ) as error:
        exit_with_message(EXIT_RUNTIME_ERROR, f"Error: {error}")
    except BaseException as error:
        if not _is_interrupt(error):
            raise
        exit_with_message(
            EXIT_INTERRUPTED, f"Interrupted. The same command {'resumes' if is_resumable else 'starts again'}."
        )


def exit_with_message(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(code)


def _import_tensorflow() -> None:
    """Import TensorFlow without `DEFERRED_MODULES`, and without garbage collection."""
    gc.disable()
    # Importing a name whose entry is `None` raises ImportError.
    sys.modules.update(dict.fromkeys(DEFERRED_MODULES))  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorflow")
    finally:
        for name in DEFERRED_MODULES:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
        gc.set_threshold(GC_THRESHOLD)


def _is_interrupt(error: BaseException | None) -> bool:
    """TensorFlow's C++ code can turn a `KeyboardInterrupt` into a `SystemError`, which AutoGraph wraps again."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interrupt(error.__context__))


def _reraise_ignored_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python ignores a `KeyboardInterrupt` raised in a finalizer, and TensorFlow runs many during tracing."""
    if unraisable.exc_type is KeyboardInterrupt:
        # Delayed, or it would be raised inside this hook and be ignored again.
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(unraisable)


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, which TensorFlow's C++ code writes to before it reads its log level."""
    original_descriptor = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
