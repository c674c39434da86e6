"""The versions of a run. Each is a run directory under `versions`, and the top level mirrors the latest.

A version is committed by one rename, so a killed update leaves either the earlier version or the whole new one.
"""

import os
import shutil
from pathlib import Path

from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.serving.saved_models import list_versions
from middlegan_tf.utils.files import write_atomically


def open_latest_version(path: str | Path) -> RunDirectory:
    """The latest version of the run at `path`. Before its first update, that is the top level.

    The path of a version gives that version.
    """
    root = RunDirectory(path)
    outer = RunDirectory(root.path.absolute().parent.parent)
    if outer.settings.exists() and root.path.absolute() in list_versions(outer.versions):
        return RunDirectory(root.path, outer.path)
    versions = list_versions(root.versions)
    return RunDirectory(versions[-1], root.path) if versions else root


def locate_version(directory: RunDirectory) -> RunDirectory:
    """Where the version that was opened as `directory` is now. An update moves the first one."""
    first_path = directory.versions / "1"
    return (
        RunDirectory(first_path, directory.root)
        if directory.path == directory.root and first_path.exists()
        else directory
    )


def commit_version(pending: RunDirectory) -> None:
    """Make the finished `pending` the latest version."""
    root = RunDirectory(pending.root)
    if not list_versions(root.versions):
        with write_atomically(root.versions / "1") as first_path:
            for path in root.list_version_files():
                link_files(path, first_path / path.name)
    pending.path.rename(root.versions / str(int(list_versions(root.versions)[-1].name) + 1))
    mirror_latest_version(root.path)


def mirror_latest_version(path: Path) -> None:
    """Give the top level the latest version's results. It keeps the settings of the `adapt` that created the run."""
    root, latest = RunDirectory(path), open_latest_version(path)
    if latest.path == root.path:
        return
    for file in latest.list_version_files():
        if file.is_file() and file != latest.settings:
            with write_atomically(root.path / file.name) as temporary_path:
                link_files(file, temporary_path)


def link_files(source: Path, destination: Path) -> None:
    """Hard-link a file, or a directory's files. Writes replace a file and never modify it, so versions can share it."""
    for file in [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]:
        link = destination / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file, link)
        except OSError:
            # FAT and some network file systems have no hard links.
            shutil.copy2(file, link)
