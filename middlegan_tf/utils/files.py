"""Atomic writes: neither a concurrent reader nor a crash ever sees a partly written file."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory in `parent`, from which a rename into `parent` is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    staging_directory = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=parent))
    try:
        yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextlib.contextmanager
def write_atomically(destination: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `destination` if the block finishes."""
    with create_staging_directory(destination.parent) as staging_directory:
        yield staging_directory / destination.name
        (staging_directory / destination.name).replace(destination)


def write_text(destination: Path, text: str) -> None:
    with write_atomically(destination) as path:
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
