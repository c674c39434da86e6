"""Starting contenders, timing them in interleaved rounds, and computing their speed ratios."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.speed.contenders.timing import MEASUREMENT_PREFIX, START_TIME_VARIABLE
from middlegan_tf.utils.runtime import MALLOC_OPTIONS

REPOSITORY_ROOT = Path(__file__).parents[2]
WORK_DIRECTORY = REPOSITORY_ROOT / "build" / "speed"
ROUND_COUNT = 3
# Every contender gets the allocator options and the kernels of the `middlegan` command.
TUNED_ENVIRONMENT = {
    **{name: str(value) for name, (_, value) in MALLOC_OPTIONS.items()},
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


@dataclasses.dataclass(frozen=True)
class Result:
    """`ratios` holds the peer's time divided by middlegan's, per round. `benchmark` is the key in speed.json."""

    benchmark: str
    case: str
    middlegan: str
    peer: str
    ratios: Sequence[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


@dataclasses.dataclass(frozen=True)
class Contender:
    """A process to time.

    Args:
        module: A module of `contenders`.
        arguments: Its command-line arguments.
        requirements: The stem of the file in `peers` that lists its packages, or `None` for this interpreter's.
        environment: Additional environment variables.
    """

    module: str
    arguments: Sequence[object] = ()
    requirements: str | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def start_process(self) -> Iterator[subprocess.Popen[str]]:
        python = _install_requirements(self.requirements) if self.requirements else sys.executable
        command = [python, "-m", f"benchmarks.speed.contenders.{self.module}", *map(str, self.arguments)]
        env = {**os.environ, **TUNED_ENVIRONMENT, **self.environment, START_TIME_VARIABLE: str(time.time())}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=env, stdin=pipe, stdout=pipe, text=True) as process:
            try:
                yield process
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)

    def run(self) -> list[dict[str, float]]:
        """Run the process to its end, and return its measurements."""
        with self.start_process() as process:
            return list(_read_measurements(process))


def build_command(cache_directory: Path, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The `middlegan` command line, and an environment in which it uses `cache_directory`."""
    environment = {**os.environ, "MIDDLEGAN_CACHE": str(cache_directory)}
    return [sys.executable, "-m", "middlegan_tf.cli", *map(str, arguments)], environment


def time_interleaved(contenders: Mapping[str, Contender]) -> dict[str, list[float]]:
    """Each contender's seconds in each round, after one warm-up round. Only one runs at a time."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, contender in contenders.items():
            processes[name] = stack.enter_context(contender.start_process())
            _time_round(processes[name])
        rounds = [[_time_round(process) for process in processes.values()] for _ in range(ROUND_COUNT)]
    return {name: list(seconds) for name, seconds in zip(contenders, zip(*rounds, strict=True), strict=True)}


def compare_with_fastest(
    benchmark: str, case: str, seconds: Sequence[float], peer_seconds: Mapping[str, Sequence[float]]
) -> Result:
    """middlegan's `seconds` per round, against the peer with the lowest median."""
    name = min(peer_seconds, key=lambda name: statistics.median(peer_seconds[name]))
    middlegan, peer = (f"{1000 * statistics.median(each):,.0f} ms" for each in (seconds, peer_seconds[name]))
    ratios = [b / a for a, b in zip(seconds, peer_seconds[name], strict=True)]
    return Result(benchmark, case, middlegan, f"{peer} ({name})", ratios)


def _time_round(process: subprocess.Popen[str]) -> float:
    print(file=process.stdin, flush=True)
    for measurement in _read_measurements(process):
        return measurement["seconds"]
    raise subprocess.CalledProcessError(process.wait(), process.args)


def _read_measurements(process: subprocess.Popen[str]) -> Iterator[dict[str, float]]:
    lines = (line for line in process.stdout or () if line.startswith(MEASUREMENT_PREFIX))
    return (json.loads(line.removeprefix(MEASUREMENT_PREFIX)) for line in lines)


def _install_requirements(name: str) -> str:
    """Create or update the virtual environment of the files `peers/NAME.*`, and return its interpreter's path."""
    directory, files = WORK_DIRECTORY / name, sorted((Path(__file__).parent / "peers").glob(f"{name}.*"))
    python, installed = str(directory / "bin" / "python"), directory / "installed.txt"
    requirements = "".join(file.read_text() for file in files)
    if not installed.exists() or installed.read_text() != requirements:
        venv.create(directory, with_pip=True)
        for file in files:
            options = ["--quiet", "-r", str(file), *["--no-deps"] * (".no-deps" in file.suffixes)]
            subprocess.run([python, "-m", "pip", "install", *options], check=True, stdout=sys.stderr)
        installed.write_text(requirements)
    return python
