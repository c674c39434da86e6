"""A full disk, an unreachable model hub, and interrupts."""

import errno
import os
import socket
import subprocess
import sys

import pytest
import tensorflow as tf

import middlegan_tf as mg
import samples
from middlegan_tf.cli.process import initialize_process
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.training.trainer import Trainer


def test_a_full_disk_keeps_finished_stages_and_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_disk_full(_, path):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(mg.MiddleGAN, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        mg.adapt(
            samples.load_source(),
            samples.load_target(),
            tmp_path,
            settings=samples.TINY_SETTINGS | samples.TOY_LABELLER_SETTINGS | samples.TOY_CLASSIFIER_SETTINGS,
        )
    assert mg.Run(tmp_path).stage_accuracies(samples.load_target()).keys() == {"source_only", "pseudo_labels"}
    assert [path.name for path in (tmp_path / "gan").iterdir()] == ["source_sample.npz"]


def test_an_unreachable_hub_gives_a_one_line_error(workspace, tmp_path):
    with socket.socket() as endpoint:
        # Bound but not listening, so connections are refused.
        endpoint.bind(("127.0.0.1", 0))
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{endpoint.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        # The hub's client would wait 23 s between its retries.
        script = "import time; time.sleep = lambda _: None; from middlegan_tf.cli.commands import app; app()"
        command = [
            sys.executable,
            "-c",
            script,
            "adapt",
            "--source",
            workspace / "source",
            "--target",
            workspace / "target",
        ]
        process = subprocess.run(
            [*command, "--out", tmp_path / "run"], env=os.environ | environment, capture_output=True, text=True
        )
    assert process.returncode == 2
    assert process.stderr.startswith("Error: Could not download timm/inception_v3")
    assert process.stderr.count("\n") == 1


def test_a_file_missing_from_the_weights_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_WEIGHTS", str(tmp_path))
    with pytest.raises(mg.InputError, match=r"missing: .*inception_v3\.tv_in1k/model\.safetensors"):
        INCEPTION_V3.weights.get_directory()


def test_chunked_prediction_resumes_after_the_last_finished_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("middlegan_tf.data.domain.IMAGES_PER_CHUNK", 50)
    target, trainer, first_rows = mg.read_unlabelled(samples.load_target()), Trainer(checkpoints=tmp_path), []

    def predictor(chunk):
        first_rows.append(chunk.rows[0])
        if len(first_rows) == 3:
            raise KeyboardInterrupt
        return chunk.rows

    with pytest.raises(KeyboardInterrupt):
        trainer.predict("model", predictor, target)
    assert trainer.predict("model", predictor, target).tolist() == list(range(150))
    assert first_rows == [0, 38, 76, 76, 113]


def test_an_interrupt_that_tracing_wraps_in_other_errors_is_reported_as_an_interrupt():
    def raise_wrapped_interrupt():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as error:
            raise SystemError from error

    with pytest.raises(SystemExit, match="130"), initialize_process():
        tf.function(lambda: raise_wrapped_interrupt())()
    with pytest.raises(SystemError), initialize_process():
        raise SystemError


def test_sigint_during_a_finalizer_still_stops_the_command():
    script = """
import signal, time, weakref
from middlegan_tf.cli.process import initialize_process

signal.signal(signal.SIGINT, signal.default_int_handler)
with initialize_process():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    for _ in range(100):
        time.sleep(0.1)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "Interrupted. The same command resumes.\n")
