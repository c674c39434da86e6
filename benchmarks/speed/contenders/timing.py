"""How a contender reports its measurements: as lines of JSON on stdout."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MEASUREMENT_PREFIX, START_TIME_VARIABLE = "measured: ", "SPEED_START_TIME"
# A peer's learning rate before its first plateau, and after it.
LEARNING_RATE, FINAL_LEARNING_RATE = 1e-3, 1e-4
# A plateau is this many consecutive evaluations that raise the best accuracy by less than `MIN_ACCURACY_GAIN`.
PLATEAU_EVALUATION_COUNT, MIN_ACCURACY_GAIN = 4, 0.001


def report_measurement(**values: Any) -> None:
    print(f"\n{MEASUREMENT_PREFIX}{json.dumps(values)}", flush=True)


def run_rounds(function: Callable[[], object], call_count: int) -> None:
    """For each line on stdin, report the mean seconds of `call_count` calls."""
    for _ in sys.stdin:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        report_measurement(seconds=(time.perf_counter() - start_time) / call_count)


def get_elapsed_seconds() -> float:
    """Seconds since this process was spawned, its imports included."""
    return time.time() - float(os.environ[START_TIME_VARIABLE])


def has_bfloat16() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def parse_peer_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("task", help="An .npz file of the source, the target and the test set.")
    parser.add_argument("interval", type=int, help="The training steps between two evaluations.")
    parser.add_argument("weight", type=float, help="The weight of the adaptation loss.")
    parser.add_argument("method")
    return parser.parse_args()


class AccuracyCurve:
    """Reports accuracy against time until training stops improving it. Evaluation is not timed."""

    def __init__(
        self, interval_steps: int, compute_accuracy: Callable[[], float], set_learning_rate: Callable[[float], None]
    ) -> None:
        self.interval_steps, self.compute_accuracy = interval_steps, compute_accuracy
        self.set_learning_rate = set_learning_rate
        self.step = self.stale_evaluation_count = self.plateau_count = 0
        self.best_accuracy = self.evaluation_seconds = 0.0

    def on_step_end(self) -> None:
        """Lowers the learning rate at the first plateau, and exits the process at the second."""
        self.step += 1
        if self.step % self.interval_steps:
            return
        seconds, accuracy = get_elapsed_seconds() - self.evaluation_seconds, self.compute_accuracy()
        report_measurement(seconds=seconds, accuracy=accuracy)
        self.evaluation_seconds = get_elapsed_seconds() - seconds
        self.stale_evaluation_count += 1
        if accuracy >= self.best_accuracy + MIN_ACCURACY_GAIN:
            self.best_accuracy, self.stale_evaluation_count = accuracy, 0
        if self.stale_evaluation_count == PLATEAU_EVALUATION_COUNT:
            self.stale_evaluation_count, self.plateau_count = 0, self.plateau_count + 1
            self.set_learning_rate(FINAL_LEARNING_RATE)
        if self.plateau_count == 2:
            raise SystemExit
