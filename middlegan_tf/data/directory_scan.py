"""Recursive listing of the images in a directory."""

import dataclasses
import os
from pathlib import Path

from middlegan_tf.data import image_files
from middlegan_tf.data.tables import TABLE_SUFFIXES
from middlegan_tf.errors import InputError

# Metadata that macOS, Synology and Windows add to directories.
IGNORED_NAMES = frozenset({"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "System Volume Information"})
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".dcm", ".nii", ".tga", ".psd", ".svg", ".ico", ".pcx", ".exr", ".hdr", ".fits", ".dng", ".cr2", ".cr3", ".nef"}
)


@dataclasses.dataclass
class DirectoryScan:
    """The entries below `root`, depth first and in name order."""

    root: Path
    image_paths: list[Path] = dataclasses.field(default_factory=list)
    unsupported_paths: list[Path] = dataclasses.field(default_factory=list)
    table_paths: list[Path] = dataclasses.field(default_factory=list)
    directories: list[Path] = dataclasses.field(default_factory=list)


def scan_directory(root: Path) -> DirectoryScan:
    """Follows symbolic links, except those that form a cycle. Hidden entries are skipped."""
    scan = DirectoryScan(root)

    def visit_directory(directory: Path, ancestors: frozenset[Path]) -> None:
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"{directory} can't be listed: {error.strerror}.") from error
        for entry in entries:
            path = directory / entry.name
            if entry.name.startswith(".") or entry.name in IGNORED_NAMES:
                continue
            suffix = path.suffix.lower()
            # A dangling link with an image suffix is reported later, together with the damaged images.
            if entry.is_symlink() and not path.exists() and suffix not in image_files.SUFFIXES:
                raise InputError(f"{path} is a symbolic link to {path.readlink()}, which does not exist.")
            if path.is_dir():
                if (resolved_path := path.resolve()) not in ancestors:
                    scan.directories.append(path)
                    visit_directory(path, ancestors | {resolved_path})
            elif image_files.is_image_file(path):
                scan.image_paths.append(path)
            elif suffix in UNSUPPORTED_IMAGE_SUFFIXES:
                scan.unsupported_paths.append(path)
            elif suffix in TABLE_SUFFIXES:
                scan.table_paths.append(path)

    visit_directory(root, frozenset({root.resolve()}))
    return scan
