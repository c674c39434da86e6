"""Whether a run that is repeatedly killed and resumed gives the results of an uninterrupted one.

Each stage of a short run is interrupted partway, alternately by SIGKILL and SIGINT. The run is on the demo's digits, or
on synthetic JPEG files with the default backbones for photographs.
"""

import argparse
import collections
import functools
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

import middlegan_tf as mg
from benchmarks.scale import write_photographs
from middlegan_tf import demo
from middlegan_tf.experiments.tables import format_markdown

# The checkpoint interval is scaled down with the stages, so that each has as many checkpoints as in a full run.
PROGRAM = (
    "from middlegan_tf.training import trainer; from middlegan_tf.cli.commands import app; "
    "trainer.CHECKPOINT_SECONDS = 1; app()"
)
SETTINGS_BY_KIND: dict[str, dict[str, object]] = {
    "digits": {
        "preset": "quick",
        "labeller.name": "small",
        "labeller.steps": 150,
        "labeller.probe_steps": 40,
        "gan.steps": 300,
        "classifier.steps": 60,
        "classifier.batch_size": 16,
        "fakes": 200,
    },
    "photographs": {"labeller.name": "features", "gan.steps": 40, "fakes": 12},
}
# Three classes can be learnt in so few steps, and a run whose verdict is "failure" is not exported.
CLASS_COUNT, DIGIT_COUNT, PHOTOGRAPH_COUNT = 3, 500, 30
STAGE_PATTERN = re.compile(r"\[\d+/\d+\] ([^:(]+) \(")
# The exit codes of a finished run: any verdict but "failure", and "failure".
FINISHED_EXIT_CODES, INTERRUPTED_EXIT_CODES = (0, 3), (130, -signal.SIGKILL)


def write_domains(kind: str, directory: Path) -> list[str]:
    """Write a source and a target, and return the options of `adapt` for them."""
    options, rng = [f"--set={key}={value}" for key, value in SETTINGS_BY_KIND[kind].items()], np.random.default_rng(0)
    for index, name in enumerate(("source", "target")):
        if kind == "photographs":
            path = write_photographs(directory / name, PHOTOGRAPH_COUNT, CLASS_COUNT, rng)
        else:
            domain, path = demo.digits()[index], directory / f"{name}.npz"
            subset = domain.subset(domain.labels < CLASS_COUNT).sample(DIGIT_COUNT)
            np.savez(path, x_train=subset.images(subset.median_side), y_train=subset.labels)
        options.append(f"--{name}={path}")
    return options


def run_adapt(
    options: list[str],
    directory: Path,
    run_name: str,
    stages: tuple[str, ...] = (),
    delay_seconds: float = 0,
    signal_number: int = 0,
) -> str | None:
    """Send the signal `delay_seconds` after any of `stages` begins. Returns the interrupted stage, if any."""
    command = [sys.executable, "-c", PROGRAM, "adapt", f"--out={directory / run_name}", *options]
    # A separate cache, or the killed run would find its images decoded and their features computed.
    environment = {**os.environ, "MIDDLEGAN_CACHE": str(directory / f"{run_name}-cache")}
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        timer, lines, stage = threading.Timer(delay_seconds, process.send_signal, [signal_number]), [], None
        for line in process.stderr or ():
            lines.append(line)
            if match := STAGE_PATTERN.match(line):
                stage = match[1]
            if stage in stages and timer.ident is None:
                timer.start()
    timer.cancel()
    if process.returncode not in (*FINISHED_EXIT_CODES, *INTERRUPTED_EXIT_CODES) or "Traceback" in "".join(lines):
        raise SystemExit("".join(lines))
    return None if process.returncode in FINISHED_EXIT_CODES else stage


def read_results(path: Path) -> dict[str, object]:
    run = mg.Run(path)
    results = {"predictions": run.files.predictions.read_text(), "estimate": run.report["estimated_accuracy"]}
    for architecture in ("inception_v3", "labeller"):
        scorer = dict(np.load(run.files.get_unknown_scorer_path(architecture)))
        results[architecture] = (run.files.load_model(architecture).get_weights(), scorer)
    return results | {"gan": run.gans[0].get_weights()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=SETTINGS_BY_KIND, default="digits")
    parser.add_argument("--kills-per-stage", type=int, default=3)
    arguments = parser.parse_args()
    # A shell starts background jobs with SIGINT ignored, and the runs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        run = functools.partial(run_adapt, write_domains(arguments.kind, directory), directory)
        run("uninterrupted")
        seconds, interrupted_stages = mg.Run(directory / "uninterrupted").report["seconds"], []
        signals = itertools.cycle((signal.SIGKILL, signal.SIGINT))
        for index, stage in enumerate(seconds):
            for delay_seconds in np.linspace(0, 0.8, arguments.kills_per_stage + 2)[1:-1] * seconds[stage]:
                interrupted_stages.append(run("killed", tuple(seconds)[index:], delay_seconds, next(signals)))
        run("killed")
        counts = collections.Counter(filter(None, interrupted_stages))
        print(format_markdown(["stage", "kills"], [[stage, str(count)] for stage, count in counts.items()]))
        assert counts, "No stage was interrupted."
        np.testing.assert_equal(read_results(directory / "killed"), read_results(directory / "uninterrupted"))
        print(
            f"After {counts.total()} kills the predictions, the estimate and all weights are the uninterrupted run's."
        )
