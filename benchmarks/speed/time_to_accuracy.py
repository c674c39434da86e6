"""The time from images to a model with the best peer's held-out accuracy.

Each contender's curve is stored in build/speed/time_to_accuracy/TASK/ and is not measured again until it is deleted.
"""

import csv
import dataclasses
import fnmatch
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import middlegan_tf as mg
from benchmarks.speed.accuracy_curves import Curve, compare_with_peers, plot_curves
from benchmarks.speed.harness import WORK_DIRECTORY, Contender, Result, build_command
from middlegan_tf import demo
from middlegan_tf.experiments.splits import HELD_OUT_FRACTION, load_splits
from middlegan_tf.experiments.tasks import parse_task
from middlegan_tf.models import siglip
from middlegan_tf.pipeline.run_directory import RunDirectory, read_json, write_json
from middlegan_tf.utils import progress
from middlegan_tf.utils.files import write_atomically

RESULTS_DIRECTORY = WORK_DIRECTORY / "time_to_accuracy"
DEFAULT_TASKS, DEMO_TASK = ("usps-mnist", "svhn-mnist", "amazon-webcam", "photo-sketch"), "demo"
MAX_TEST_IMAGE_COUNT = 2000
# Each peer's module, requirements file and method.
DIGIT_PEERS = {
    "pytorch-adapt MCC": ("pytorch_adapt_hooks", "torch", "MCC"),
    "pytorch-adapt DANN+MCC": ("pytorch_adapt_hooks", "torch", "DANN+MCC"),
    "SKADA CDAN": ("skada_cdan", "torch", "CDAN"),
    "ADAPT DANN": ("adapt_dann", "adapt", "DANN"),
}
# ATDOC searches the whole target in every step, which is affordable only for the photograph tasks' targets.
PHOTOGRAPH_PEERS = DIGIT_PEERS | {"pytorch-adapt ATDOC": ("pytorch_adapt_hooks", "torch", "ATDOC")}
# Each peer runs once per weight of its adaptation loss.
ADAPTATION_WEIGHTS = (1.0, 0.1)
# A peer's training steps between two evaluations.
DIGIT_INTERVAL_STEPS, FEATURE_INTERVAL_STEPS = 200, 50
DIGIT_SIZE, SIGLIP_SIZE = 28, 224
# The key in speed.json for each architecture.
BENCHMARK_NAMES = {"labeller": "time_to_accuracy_labeller", "inception_v3": "time_to_accuracy"}
PRESETS = ("quick", "default")


class _Task:
    """A task's images, and the files of them that contenders read, which are written on first use."""

    def __init__(self, name: str, data_directory: Path | None, temporary_directory: Path) -> None:
        self.name, self.temporary_directory = name, temporary_directory
        if name == DEMO_TASK:
            self.source, target = demo.digits()
            test_mask = target.create_holdout_mask(HELD_OUT_FRACTION)
            target, test = target.subset(~test_mask), target.subset(test_mask)
        else:
            self.source, target, test, *_ = load_splits(parse_task(name), data_directory, held_out=True)
        self.target, self.test = target.unlabelled(), test.sample(MAX_TEST_IMAGE_COUNT)
        self.has_photographs = self.source.median_side > 128

    @functools.cached_property
    def command_arguments(self) -> list[object]:
        source, target = self._write_domain(self.source, "source"), self._write_domain(self.target, "target")
        return ["--source", source, "--target", target]

    @functools.cached_property
    def peer_file(self) -> Path:
        """Decoded digits, or SigLIP's features of photographs. Decoding is not timed."""
        if not self.has_photographs:
            return self._write_arrays()
        if not (path := RESULTS_DIRECTORY / self.name / "features.npz").exists():
            weights = dataclasses.replace(siglip.WEIGHTS, files=("config.json", "model.safetensors")).get_directory()
            with write_atomically(path) as temporary_path:
                Contender("siglip_features", (self._write_arrays(), weights, temporary_path), "torch").run()
        return path

    def _write_arrays(self) -> Path:
        arrays = {
            name: domain.images(SIGLIP_SIZE)
            if self.has_photographs
            else domain.images(DIGIT_SIZE).mean(-1, np.float32, keepdims=True) / 255
            for name, domain in {"source": self.source, "target": self.target, "test": self.test}.items()
        }
        path, labels = self.temporary_directory / "task.npz", self.source.labels.astype(int)
        np.savez(path, allow_pickle=False, labels=labels, test_labels=self.test.labels, feature_seconds=0.0, **arrays)
        return path

    def _write_domain(self, domain: mg.Domain, stem: str) -> Path:
        """Write `domain` as a file that the command accepts."""
        path = self.temporary_directory / f"{stem}.{'csv' if self.has_photographs else 'npz'}"
        labels = [""] * len(domain)
        if isinstance(domain, mg.LabelledDomain):
            labels = [domain.class_names[label] for label in domain.labels]
        if self.has_photographs:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(zip(domain.absolute_names, labels, strict=True))
        else:
            np.savez(path, x_train=domain.images(domain.median_side), y_train=labels)
        return path


def run_benchmark(
    data_directory: Path | None, task_names: Sequence[str] = (), patterns: Sequence[str] = ("*",)
) -> Iterator[Result]:
    """Measure the contenders that match `patterns` and have no stored curve. Compare and plot all stored curves."""
    for name in task_names or (DEFAULT_TASKS if data_directory else [DEMO_TASK]):
        with tempfile.TemporaryDirectory() as temporary_directory:
            _measure_curves(_Task(name, data_directory, Path(temporary_directory)), patterns)
    curves = dict[str, list[Curve]]()
    for path in sorted(RESULTS_DIRECTORY.glob("*/*.json")):
        curves.setdefault(path.parent.name, []).append(Curve(**read_json(path)))
    if curves:
        plot_curves(curves, RESULTS_DIRECTORY.with_suffix(".png"))
    for name, task_curves in curves.items():
        for architecture, benchmark in BENCHMARK_NAMES.items():
            if result := compare_with_peers(benchmark, name, task_curves, architecture):
                yield result


def _measure_curves(task: _Task, patterns: Sequence[str]) -> None:
    peers = PHOTOGRAPH_PEERS if task.has_photographs else DIGIT_PEERS
    contenders = {
        f"{peer} {weight}": functools.partial(_measure_peer, task, peer, weight)
        for peer in peers
        for weight in ADAPTATION_WEIGHTS
    } | {
        f"middlegan {architecture} {preset}": functools.partial(_measure_middlegan, task, architecture, preset)
        for architecture in BENCHMARK_NAMES
        for preset in PRESETS
    }
    for description, measure in contenders.items():
        name = description.lower().replace(" ", "-")
        if not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        path = RESULTS_DIRECTORY / task.name / f"{name}.json"
        if not (is_stored := path.exists()):
            write_json(path, dataclasses.asdict(measure()))
        seconds, accuracy = max(Curve(**read_json(path)).points, key=lambda point: point[1])
        progress.log_message(f"{task.name}, {name}: {accuracy:.1%} after {seconds:.0f} s{' (stored)' * is_stored}.")


def _measure_peer(task: _Task, peer: str, weight: float) -> Curve:
    module, requirements, method = PHOTOGRAPH_PEERS[peer]
    interval_steps = FEATURE_INTERVAL_STEPS if task.has_photographs else DIGIT_INTERVAL_STEPS
    measurements = Contender(module, (task.peer_file, interval_steps, weight, method), requirements).run()
    with np.load(task.peer_file) as arrays:
        feature_seconds = float(arrays["feature_seconds"])
    points = [(feature_seconds + each["seconds"], each["accuracy"]) for each in measurements]
    return Curve(peer, f"weight {weight}", None, points)


def _measure_middlegan(task: _Task, architecture: str, preset: str) -> Curve:
    """The peers write no report and label no images, so the command is killed once it has saved its classifier."""
    run = RunDirectory(task.temporary_directory / f"{architecture}-{preset}")
    options = ("--out", run.path, "--architecture", architecture, "--preset", preset, "--fakes", 0)
    command, environment = build_command(run.path.with_suffix(".cache"), "adapt", *task.command_arguments, *options)
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=sys.stderr) as process:
        while not run.classifier.exists() and process.poll() is None:
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        process.kill()
    if not run.classifier.exists():
        raise subprocess.CalledProcessError(process.returncode, command)
    accuracy = mg.Run(run.path).evaluate(task.test, update_report=False)["accuracy"]
    return Curve(f"middlegan {architecture}", preset, architecture, [(seconds, accuracy)])
