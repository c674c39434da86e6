"""Zip and tar archives, extracted to private temporary directories within size limits."""

import contextlib
import functools
import lzma
import os
import shutil
import stat
import tarfile
import uuid
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import filelock
from bs4 import UnicodeDammit

from middlegan_tf.errors import InputError
from middlegan_tf.utils import runtime

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXTRACTED_BYTE_COUNT = 50 * 10**9
MAX_MEMBER_COUNT = 2_000_000
# An archive may expand to `MIN_BYTE_LIMIT` at any ratio, and beyond that at `MAX_COMPRESSION_RATIO`.
MAX_COMPRESSION_RATIO, MIN_BYTE_LIMIT = 100, 250 * 10**6
DIRECTORY_PREFIX = "extracted-"
UTF8_NAME_FLAG = 0x800
# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, KeyError)

# A member's name, its size in bytes, and a function that opens it. A directory has no such function.
Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]


class ExtractedArchives:
    """Maps paths such as `data.zip/cat/1.jpg` to extracted files, which are deleted with this object."""

    def __init__(self) -> None:
        self._roots_by_archive: dict[Path, Path] = {}

    def __bool__(self) -> bool:
        return bool(self._roots_by_archive)

    def locate_path(self, path: Path) -> Path:
        """The extracted counterpart of `path` if it is an archive or lies inside one, and otherwise `path`."""
        if any(suffix in str(path).lower() for suffix in ARCHIVE_SUFFIXES):
            for archive in (*reversed(path.parents), path):
                if archive.name.lower().endswith(ARCHIVE_SUFFIXES) and os.path.isfile(archive):  # noqa: PTH113
                    if archive not in self._roots_by_archive:
                        self._roots_by_archive[archive] = self._extract_archive(archive)
                    return self._roots_by_archive[archive] / path.relative_to(archive)
        return path

    def restore_paths(self, text: str) -> str:
        """`text`, with each extracted path replaced by the path inside its archive."""
        for archive, root in reversed(self._roots_by_archive.items()):
            text = text.replace(str(root), str(archive))
        return text

    def _extract_archive(self, archive: Path) -> Path:
        cache_directory = runtime.get_cache_directory().resolve()
        _remove_stale_directories(cache_directory)
        directory = cache_directory / f"{DIRECTORY_PREFIX}{uuid.uuid4().hex}"
        lock = _acquire_lock(directory)
        remove_directory = weakref.finalize(self, _remove_directory, directory, lock)
        try:
            directory.mkdir(mode=0o700)
            _extract_members(archive, directory / archive.name)
        except BaseException:
            remove_directory()
            raise
        return directory / archive.name


def _acquire_lock(directory: Path) -> filelock.BaseFileLock:
    """The lock that marks `directory` as in use. The operating system releases it if the process is killed."""
    lock = filelock.FileLock(directory.with_suffix(".lock"), thread_local=False)
    lock.acquire(timeout=0)
    return lock


def _remove_directory(directory: Path, lock: filelock.BaseFileLock) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _remove_stale_directories(cache_directory: Path) -> None:
    """Remove what killed processes extracted."""
    for directory in cache_directory.glob(DIRECTORY_PREFIX + "[0-9a-f]" * 32):
        with contextlib.suppress(filelock.Timeout, PermissionError):
            _remove_directory(directory, _acquire_lock(directory))


def _extract_members(archive: Path, root: Path) -> None:
    """Write regular files and directories only, so that no member can refer to a path outside `root`."""
    byte_limit = min(MAX_EXTRACTED_BYTE_COUNT, max(MIN_BYTE_LIMIT, MAX_COMPRESSION_RATIO * archive.stat().st_size))
    free_byte_count = shutil.disk_usage(root.parent).free

    def validate_totals(member_count: int, byte_count: int) -> None:
        if member_count > MAX_MEMBER_COUNT or byte_count > byte_limit:
            raise InputError(
                f"{archive} exceeds the limit of {byte_limit / 1e6:.0f} MB or {MAX_MEMBER_COUNT} files when "
                "extracted. If you trust it, extract it and pass the directory."
            )
        if byte_count > free_byte_count:
            raise InputError(
                f"{archive} needs more than the {free_byte_count / 1e9:.1f} GB that is free in the cache directory. "
                "Free some space, or set MIDDLEGAN_CACHE to a directory on a larger disk."
            )

    root.mkdir()
    is_zip = archive.suffix.lower() == ".zip"
    members = _iterate_zip_members(archive, validate_totals) if is_zip else _iterate_tar_members(archive)
    total_byte_count = 0
    try:
        for member_count, (name, byte_count, open_member) in enumerate(members, 1):
            validate_totals(member_count, total_byte_count := total_byte_count + byte_count)
            # Some Windows tools write backslashes.
            relative_path = PurePosixPath(name.replace("\\", "/"))
            destination = root / relative_path
            if ".." in relative_path.parts or not destination.is_relative_to(root):
                raise InputError(f"{archive}: the member {name!r} has a path outside the archive.")
            source = None if open_member is None or name.endswith("\\") else open_member()
            (destination.parent if source else destination).mkdir(parents=True, exist_ok=True)
            if source:
                with source, destination.open("wb") as file:
                    shutil.copyfileobj(source, file)
    except (*FORMAT_ERRORS, OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{archive} can't be extracted: {cause}.") from error


def _iterate_zip_members(archive: Path, validate_totals: Callable[[int, int], None]) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as file:
        # zipfile never reads more than a member's declared size, so the total can be checked before extraction.
        validate_totals(len(file.infolist()), sum(member.file_size for member in file.infolist()))
        for member in file.infolist():
            name = member.filename
            if not member.flag_bits & UTF8_NAME_FLAG and not name.isascii():
                # macOS writes UTF-8 names without the flag.
                name = str(UnicodeDammit(name.encode("cp437"), ["utf-8", "cp437"]).unicode_markup)
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _create_link_error(archive, name)
            yield name, member.file_size, None if member.is_dir() else functools.partial(file.open, member)


def _iterate_tar_members(archive: Path) -> Iterator[Member]:
    sizes_by_name: dict[str, int] = {}
    with tarfile.open(archive) as file:
        for member in file:
            if not (member.isfile() or member.isdir() or member.islnk()):
                raise _create_link_error(archive, member.name)
            # A hard link becomes a copy of the earlier member that it refers to.
            size = sizes_by_name[member.name] = sizes_by_name[member.linkname] if member.islnk() else member.size
            yield member.name, size, None if member.isdir() else functools.partial(file.extractfile, member)


def _create_link_error(archive: Path, name: str) -> InputError:
    return InputError(f"{archive}: the member {name!r} is a symbolic link or a special file, which is not extracted.")
