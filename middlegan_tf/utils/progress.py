"""Progress on stderr, without escape codes: one line that a terminal overwrites, or occasional lines in a log."""

import contextlib
import contextvars
import dataclasses
import io
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

TERMINAL_INTERVAL_SECONDS, LOG_INTERVAL_SECONDS = 0.5, 30
# Added to both the measured and the expected seconds, so that one short stage does not decide their ratio.
PRIOR_SECONDS = 10


@dataclasses.dataclass
class RunClock:
    """The position of a run among its stages, and its remaining time.

    Attributes:
        expected_seconds: By stage name, in order, on a reference machine. They are scaled by the speed measured so far.
    """

    expected_seconds: Mapping[str, float]
    stage: str = ""
    start_time: float = dataclasses.field(default_factory=lambda: time.monotonic())
    stage_start_time: float = 0
    bar_count: int = 0
    measured_seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def estimate_remaining_seconds(self, bar_seconds: float = 0) -> float:
        """`bar_seconds` remain of the current progress bar."""
        expected, measured = self.expected_seconds, self.measured_seconds
        ratio = (PRIOR_SECONDS + sum(measured.values())) / (PRIOR_SECONDS + sum(expected[name] for name in measured))
        current, *later = list(expected.values())[list(expected).index(self.stage) :]
        return max(bar_seconds, ratio * current - (time.monotonic() - self.stage_start_time)) + ratio * sum(later)

    def format_status(self, text: str, bar_seconds: float = 0) -> str:
        number, count = list(self.expected_seconds).index(self.stage) + 1, len(self.expected_seconds)
        seconds = (time.monotonic() - self.start_time, self.estimate_remaining_seconds(bar_seconds))
        elapsed, remaining = map(tqdm.format_interval, seconds)
        return f"[{number}/{count}] {text} ({elapsed} elapsed, about {remaining} left)"


_clock = contextvars.ContextVar[RunClock | None]("clock", default=None)


@contextlib.contextmanager
def track_run(expected_seconds: Mapping[str, float]) -> Iterator[RunClock]:
    """In the block, the stages of `expected_seconds` and their bars show the remaining time of the whole run."""
    token = _clock.set(clock := RunClock(expected_seconds))
    try:
        yield clock
    finally:
        _clock.reset(token)


@contextlib.contextmanager
def track_stage(name: str) -> Iterator[None]:
    clock = _clock.get()
    if not clock or name not in clock.expected_seconds:
        log_message(f"{name}...")
        yield
        return
    clock.stage, clock.stage_start_time, clock.bar_count = name, time.monotonic(), 0
    log_message(clock.format_status(name))
    yield
    # A stage without a bar may have read its result from a cache or a checkpoint, which says nothing about speed.
    if clock.bar_count:
        clock.measured_seconds[name] = time.monotonic() - clock.stage_start_time
    clock.stage = ""


class _Bar(tqdm):
    def __str__(self) -> str:
        values, clock = self.format_dict, _clock.get()
        seconds = (self.total - self.n) * values["elapsed"] / max(self.n - self.initial, 1)
        text = f"{self.desc}: {self.n}/{self.total}"
        if clock and clock.stage:
            status = clock.format_status(text, seconds)
        else:
            status = f"{text} (about {self.format_interval(seconds)} left)"
        # A terminal can't overwrite a line that has wrapped.
        return f"{status} {self.postfix or ''}"[: values["ncols"]].rstrip()


class _LogStream(io.TextIOBase):
    """Writes each state of a bar as a line of stderr."""

    def write(self, text: str) -> int:
        if line := text.strip():
            log_message(line)
        return len(text)


def create_bar(description: str, total: int, **options: Any) -> tqdm:
    """Create a progress line. Nested ones share a terminal's last line."""
    if clock := _clock.get():
        clock.bar_count += 1
    file, interval = (
        (sys.stderr, TERMINAL_INTERVAL_SECONDS) if sys.stderr.isatty() else (_LogStream(), LOG_INTERVAL_SECONDS)
    )
    options |= {"delay": interval, "mininterval": interval, "miniters": 1, "position": 0, "leave": False}
    return _Bar(desc=description, total=total, file=file, **options)


def log_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
