import io
import types

import pytest

from middlegan_tf.utils import progress


@pytest.fixture
def timer(monkeypatch):
    """The clock of the display and of tqdm, which only a test advances."""
    timer = types.SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: timer.seconds))
    monkeypatch.setattr("tqdm.std.time", lambda: timer.seconds)
    return timer


def run_bar(timer, step_count, step_seconds):
    with progress.create_bar("Steps", step_count) as bar:
        for _ in range(step_count):
            timer.seconds += step_seconds
            bar.update()


def test_a_log_shows_the_remaining_time_of_the_run_at_the_measured_speed(timer, capsys):
    with progress.track_run({"First": 35, "Skipped": 500, "Cached": 20, "Last": 60}):
        with progress.track_stage("First"):
            run_bar(timer, 4, 20)
        for name in ("Cached", "Last"):
            with progress.track_stage(name):
                pass
    with progress.track_stage("Outside"):
        run_bar(timer, 3, 20)
    assert capsys.readouterr().err.split("\n") == [
        "[1/4] First (00:00 elapsed, about 10:15 left)",
        "[1/4] Steps: 2/4 (00:40 elapsed, about 10:20 left)",
        "[1/4] Steps: 4/4 (01:20 elapsed, about 09:40 left)",
        "[3/4] Cached (01:20 elapsed, about 02:40 left)",
        "[4/4] Last (01:20 elapsed, about 02:00 left)",
        "Outside...",
        "Steps: 2/3 (about 00:20 left)",
        "",
    ]


def test_nested_bars_overwrite_one_terminal_line_without_escape_codes(timer, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    with progress.create_bar("Chunks", 2) as bar:
        run_bar(timer, 2, 1)
        bar.update()
    text = terminal.getvalue()
    assert all(f"\r{state}" in text for state in ("Steps: 1/2 (about 00:01 left)", "Chunks: 1/2 (about 00:02 left)"))
    assert not {"\n", "\x1b"} & set(text)
