"""Resolution of the paths and identifiers in a list to image files."""

import collections
import functools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath

from middlegan_tf.data.class_names import split_words
from middlegan_tf.errors import InputError
from middlegan_tf.utils.spreadsheets import unescape_formula

MAX_SEARCH_DEPTH = 3
MAX_SEARCHED_FILE_COUNT = 2_000_000


class PathResolver:
    """Finds the files that the cells of `list_file` name. `locate_path` maps a path inside an archive to its file."""

    def __init__(self, list_file: Path, image_suffixes: Collection[str], locate_path: Callable[[Path], Path]) -> None:
        self.list_file, self.image_suffixes, self.locate_path = list_file, image_suffixes, locate_path
        self.directory = list_file.parent

    def has_image_suffix(self, cell: str) -> bool:
        return PurePosixPath(cell).suffix.lower() in self.image_suffixes

    def resolve_path(self, cell: str, directory: Path | None = None) -> Path | None:
        """The file at exactly the path `cell`. A relative path starts at `directory`, by default the list's."""
        for text in dict.fromkeys([cell, *_list_spellings(cell)]) if cell else ():
            # Unlike their pathlib counterparts, these two accept any text, such as an overlong cell.
            path = self.locate_path((directory or self.directory) / os.path.expanduser(text))  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113
                return path
        return None

    def search_files(self, cell: str) -> dict[Path, set[Path]]:
        """The files that `cell` could name, with or without their suffix, by the base directory that it implies."""
        matches = collections.defaultdict[Path, set[Path]](set)
        for parts in {PurePosixPath(unicodedata.normalize("NFC", text)).parts for text in _list_spellings(cell)}:
            for directory_parts, path in self._files_by_name.get(parts[-1], ()) if parts else ():
                base_depth = len(directory_parts) - len(parts) + 1
                if base_depth >= 0 and directory_parts[base_depth:] == parts[:-1]:
                    matches[path.parents[len(parts) - 1]].add(path)
        # Lists such as TLlib's are in a subdirectory of the root that their paths start at.
        if not matches and re.search(r"[/\\]", cell):
            parent = self.directory.resolve().parent
            if path_from_parent := self.resolve_path(cell, parent):
                matches[parent].add(path_from_parent)
        return matches

    def resolve_column(self, cells: Sequence[str]) -> list[Path | None]:
        """The file of each cell, or `None`. One base directory serves all the cells, if there is such a directory."""
        paths = [self.resolve_path(cell) for cell in cells]
        if all(paths):
            return paths
        matches = [
            {self.directory: {path}} if path else self.search_files(cell)
            for cell, path in zip(cells, paths, strict=True)
        ]
        base = self._select_base(collections.Counter(base for match in matches for base in match), matches)
        paths = []
        for cell, match in zip(cells, matches, strict=True):
            files = sorted(match.get(base, ()) if base else set[Path]().union(*match.values()))
            if len(files) > 1:
                raise InputError(
                    f"{self.list_file}: {cell!r} could be {files[0]} or {files[1]}. "
                    "Write each path with its directory and its suffix."
                )
            paths.append(files[0] if files else None)
        return paths

    def _select_base(self, counts: collections.Counter[Path], matches: Sequence[dict[Path, set[Path]]]) -> Path | None:
        """The base directory of the column, or `None` if the files are spread over several."""
        if self.directory in counts:
            return self.directory
        # `train.csv` and `train_labels.csv` describe `train/` or `train_images/`, though `test/` has the same names.
        list_words = split_words(self.list_file.stem) - {"images", "image", "data"}
        named = [
            base
            for base in counts
            if base.is_relative_to(self.directory) and list_words & split_words(str(base.relative_to(self.directory)))
        ]
        match_count = sum(map(bool, matches))
        for candidates in (named, counts):
            complete = [base for base in candidates if counts[base] == match_count]
            if len(complete) == 1:
                return complete[0]
        return None

    @functools.cached_property
    def _files_by_name(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        """The images near the list, by name and by stem, each with its directory relative to the list's."""
        files_by_name, file_count = collections.defaultdict(list), 0
        for directory, subdirectories, file_names in os.walk(self.directory, followlinks=True):
            parts = Path(unicodedata.normalize("NFC", os.path.relpath(directory, self.directory))).parts
            is_deepest = len(parts) >= MAX_SEARCH_DEPTH
            subdirectories[:] = [name for name in subdirectories if not is_deepest and not name.startswith(".")]
            if (file_count := file_count + len(file_names)) > MAX_SEARCHED_FILE_COUNT:
                raise InputError(
                    f"{self.list_file} has paths that are not relative to its directory, which contains more than "
                    f"{MAX_SEARCHED_FILE_COUNT} files to search. Write each path with its directory and its suffix."
                )
            for file_name in filter(self.has_image_suffix, file_names):
                name = unicodedata.normalize("NFC", file_name)
                for key in (name, name.rpartition(".")[0]):
                    files_by_name[key].append((parts, Path(directory, file_name)))
        return files_by_name


def _list_spellings(cell: str) -> list[str]:
    """The paths that `cell` may denote, with forward slashes, in both Unicode normal forms."""
    texts = [unescape_formula(cell).replace("\\", "/")]
    # Label Studio exports its own URLs, and prefixes the name of an uploaded file with eight hexadecimal digits.
    if local_file := re.match(r"(?:https?://[^/]+)?/data/local-files/\?d=(.+)", cell):
        texts = [urllib.parse.unquote(local_file[1]).replace("\\", "/")]
    elif upload := re.match(r"(?:https?://[^/]+)?/data/upload/(?:\d+/)?((?:[0-9a-f]{8}-)?([^/]+))$", cell):
        texts = [urllib.parse.unquote(name) for name in upload.groups()]
    return [spelling for text in texts for spelling in (text, *_normalize_both_ways(text))]


def _normalize_both_ways(text: str) -> tuple[str, str]:
    """macOS stores accented names decomposed, and other systems treat the two forms as different names."""
    return unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
