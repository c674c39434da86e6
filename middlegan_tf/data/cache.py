"""Arrays cached on disk between runs, keyed by the inputs that they were computed from."""

import contextlib
import dataclasses
import hashlib
import math
import os
import re
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import numpy.typing as npt

from middlegan_tf.errors import InputError
from middlegan_tf.utils import runtime

# Part of every key. Increment it when decoding or resizing changes, to invalidate the existing entries.
CACHE_VERSION = 2
DEFAULT_SIZE_LIMIT_GB = 20
# Only files that match are evicted, since MIDDLEGAN_CACHE may name a directory that holds other files.
ENTRY_NAME_PATTERN = r"[0-9a-f]{32}\.(array|sqlite)"
LOCK_TIMEOUT_SECONDS = 60


class OpenFile:
    """A file that is closed when the last reference to it is dropped. It stays readable if it is deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, _close_file, file)

    def write_array(self, array: np.ndarray) -> None:
        with _wrap_cache_errors():
            self.file.write(np.ascontiguousarray(array).data)
            self.file.flush()


@dataclasses.dataclass(frozen=True)
class DiskArray:
    """An array in a file. Each read maps it again, since pages that stay mapped count as resident memory."""

    source: OpenFile
    dtype: npt.DTypeLike
    shape: tuple[int, ...]
    offset: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.array(np.memmap(self.source.file, self.dtype, "r", self.offset, self.shape)[rows])


class ArraySpool:
    """An anonymous temporary file in the cache directory, for arrays that may not fit in memory together."""

    def __init__(self) -> None:
        with _wrap_cache_errors():
            self._source = OpenFile(tempfile.TemporaryFile(dir=runtime.get_cache_directory()))  # noqa: SIM115

    def append(self, array: np.ndarray) -> DiskArray:
        offset = self._source.file.seek(0, os.SEEK_END)
        self._source.write_array(array)
        return DiskArray(self._source, array.dtype, array.shape, offset)


def get_or_compute_array(
    key: bytes, shape: tuple[int, ...], dtype: npt.DTypeLike, compute_rows: Callable[[int], Iterable[np.ndarray]]
) -> DiskArray:
    """The cached array for `key`. `compute_rows` takes the first missing row, and yields the rest in batches.

    An entry's file size records its progress. Concurrent writers write the same bytes at the same offsets.
    """
    row_size = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    with _wrap_cache_errors():
        entry_path = _touch_entry(key + repr((shape, np.dtype(dtype))).encode(), "array")
        entry = OpenFile(entry_path.open("r+b"))
        cached_row_count = entry.file.seek(0, os.SEEK_END) // row_size
        if cached_row_count >= shape[0]:
            return DiskArray(entry, dtype, shape)
        _evict_entries(entry_path, shape[0] * row_size)
        _check_free_space(entry_path.parent, (shape[0] - cached_row_count) * row_size)
    entry.file.seek(cached_row_count * row_size)
    for rows in compute_rows(cached_row_count):
        entry.write_array(np.asarray(rows, dtype))
    return DiskArray(entry, dtype, shape)


class RowCache(contextlib.AbstractContextManager["RowCache"]):
    """float32 vectors by key. Each `put` is one transaction, so an interrupted job loses at most one batch."""

    def __init__(self, name: str) -> None:
        with _wrap_cache_errors():
            self._path = _touch_entry(name.encode(), "sqlite")
            _evict_entries(self._path, self._path.stat().st_size)
        with _wrap_cache_errors(self._path):
            self._database = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT_SECONDS)
            self._database.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, row BLOB)")

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def get(self, key: str) -> np.ndarray | None:
        with _wrap_cache_errors(self._path):
            record = self._database.execute("SELECT row FROM rows WHERE key = ?", (key,)).fetchone()
        return record and np.frombuffer(record[0], np.float32)

    def put(self, rows: Mapping[str, np.ndarray]) -> None:
        records = [(key, row.astype(np.float32).tobytes()) for key, row in rows.items()]
        with _wrap_cache_errors(self._path), self._database:
            self._database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", records)


@contextlib.contextmanager
def _wrap_cache_errors(entry_path: Path | None = None) -> Iterator[None]:
    """Re-raise a storage error as an OSError that names MIDDLEGAN_CACHE."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        deletion = f"Delete {entry_path}, which is recomputed, or set" if entry_path else "Set"
        raise OSError(
            f"The cache can't be used: {error}. {deletion} MIDDLEGAN_CACHE to a writable directory with free space."
        ) from error


def _close_file(file: IO[bytes]) -> None:
    # After a failed write, closing flushes again and repeats the error that was already raised.
    with contextlib.suppress(OSError):
        file.close()


def _touch_entry(key: bytes, extension: str) -> Path:
    """Create the entry's file, or mark it as recently used."""
    name = hashlib.blake2b(key + bytes([CACHE_VERSION]), digest_size=16).hexdigest()
    entry_path = runtime.get_cache_directory() / f"{name}.{extension}"
    entry_path.touch()
    return entry_path


def _get_size_limit() -> float:
    """In bytes."""
    value = os.environ.get("MIDDLEGAN_CACHE_GB") or DEFAULT_SIZE_LIMIT_GB
    try:
        return float(value) * 1e9
    except ValueError:
        raise InputError(f"MIDDLEGAN_CACHE_GB should be a number. Received {value!r}.") from None


def _evict_entries(entry_path: Path, entry_size: int) -> None:
    """Delete the least recently used other entries until they and `entry_size` bytes fit the size limit."""
    entries = []
    for path in entry_path.parent.iterdir():
        # Another process may evict an entry first.
        with contextlib.suppress(FileNotFoundError):
            if path != entry_path and re.fullmatch(ENTRY_NAME_PATTERN, path.name):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
    remaining_size = _get_size_limit() - entry_size
    for _, size, path in sorted(entries, reverse=True):
        remaining_size -= size
        if remaining_size < 0:
            path.unlink(missing_ok=True)


def _check_free_space(directory: Path, required_size: int) -> None:
    if (free_size := shutil.disk_usage(directory).free) < required_size:
        raise InputError(
            f"The cache in {directory} needs {required_size / 1e9:.1f} GB more, and {free_size / 1e9:.1f} GB is free. "
            "Free some space, or set MIDDLEGAN_CACHE to a directory on a larger disk."
        )
