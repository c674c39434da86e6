"""Labels from class directories, and detection of directories that are splits or copies instead of classes."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from middlegan_tf.data.class_names import split_words, validate_labels
from middlegan_tf.data.directory_scan import DirectoryScan
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress

# Appended to a directory's path, it states that the subdirectories are classes, whatever their structure.
CLASSES_SUFFIX = ":classes"
# `train/cat` and `cat/camera1` have the same structure, which is refused unless the names below decide it.
SPLIT_PATTERN = re.compile(
    r"(train|test|val|dev|eval|pred|holdout|unlabel)(id|idation|uation|ict|ictions?|l?ed|ing)?(set|data)?"
)
ACQUISITION_PATTERN = re.compile(
    r"(cam|camera|webcam|device|phone|scanner|sensor|microscope|site|date|day|week|month|session|batch|run|video"
    r"|clip|image|img|photo)(e?s|[a-d])?"
)
DATE_PATTERN = re.compile(r"(?<!\d)(19|20)\d\d([01]\d([0-3]\d)?)?(?!\d)|\d\d?([-_.])\d\d?\4\d\d")

# The names of the directories from the class level down to an image.
DirectoryNames = tuple[str, ...]


def find_class_level(scan: DirectoryScan) -> Path:
    """The first directory that is not just a wrapper, such as `images/`, around a single subdirectory of images."""
    # The paths are in depth-first order, so the first and the last share the common prefix of all.
    first, last = (path.relative_to(scan.root).parts[:-1] for path in (scan.image_paths[0], scan.image_paths[-1]))
    min_depth = min(len(path.parts) for path in scan.image_paths) - len(scan.root.parts) - 1
    depth = 0
    while depth < min_depth - 1 and first[depth] == last[depth]:
        depth += 1
    return scan.root.joinpath(*first[:depth])


def read_directory_labels(scan: DirectoryScan, validates_structure: bool = True) -> list[str] | None:
    """The class of each image, or `None` if the images are not in subdirectories."""
    root = find_class_level(scan)
    directories = [path.parts[len(root.parts) : -1] for path in scan.image_paths]
    if not any(directories):
        return None
    if unclassified := [path for path, names in zip(scan.image_paths, directories, strict=True) if not names]:
        raise InputError(f"{len(unclassified)} images are outside any class directory, such as {unclassified[0]}.")
    if validates_structure:
        _validate_structure(root, collections.Counter(directories), scan.table_paths)
    labels = [names[0] for names in directories]
    if empty := sorted({path.name for path in scan.directories if path.parent == root} - set(labels)):
        raise InputError(
            f"the class directory {root / empty[0]} contains no image in a supported format ({len(empty)} such in "
            "all). Add or convert its images, or remove it."
        )
    if scan.unsupported_paths:
        progress.log_message(
            f"{len(scan.unsupported_paths)} images in an unsupported format are skipped, such as "
            f"{scan.unsupported_paths[0]}."
        )
    return validate_labels(labels, lambda index: str(root / labels[index]))


def _validate_structure(
    root: Path, image_counts: collections.Counter[DirectoryNames], table_paths: Sequence[Path]
) -> None:
    top_names = sorted({names[0] for names in image_counts})
    override = f"If the subdirectories of {root} are classes, pass {root}{CLASSES_SUFFIX}."
    splits = _find_repeated_structure(image_counts) or _find_named_splits(top_names)
    if splits:
        lists = [path for path in table_paths if path.parent == root and split_words(path.stem) & {"train", "labels"}]
        raise InputError(
            f"{root} contains splits or domains ({', '.join(splits[:10])}), not classes. Pass one of them, such as "
            f"{lists[0] if lists else root / splits[0]}, or several to merge them. {override}"
        )
    if nested_copy := _find_nested_copy(image_counts):
        raise InputError(
            f"{root / nested_copy} contains directories that are named as the classes are, so it is a nested copy or "
            f"a split, not a class. Move it elsewhere. {override}"
        )


def _find_repeated_structure(image_counts: collections.Counter[DirectoryNames]) -> list[str]:
    """The top directories that share subdirectory names, if half of all have half their images under such names."""
    children_by_parent, tops_by_name = collections.defaultdict(set), collections.defaultdict(set)
    candidates = {names: _select_class_candidates(names[1:]) for names in image_counts}
    for names in image_counts:
        for depth in range(1, len(names)):
            children_by_parent[names[:depth]].add(names[depth].casefold())
        for name in candidates[names]:
            tops_by_name[name].add(names[0])
    # A name that never has a sibling is a wrapper, which divides nothing.
    sibling_names = {name for children in children_by_parent.values() if len(children) > 1 for name in children}
    shared_names = {name for name in sibling_names if len(tops_by_name[name]) > 1}
    total_counts, shared_counts = collections.Counter[str](), collections.Counter[str]()
    for names, image_count in image_counts.items():
        total_counts[names[0]] += image_count
        shared_counts[names[0]] += image_count if candidates[names] & shared_names else 0
    repeating_count = sum(2 * shared_counts[top] >= total_counts[top] for top in total_counts)
    return sorted(+shared_counts) if 2 * repeating_count >= len(total_counts) else []


def _select_class_candidates(names: DirectoryNames) -> set[str]:
    """The `names` that could be classes: all but dates, splits, and conditions of acquisition such as cameras."""
    candidates, is_date = set(), False
    for name in names:
        # The month and the day may be directories below the year.
        is_date = bool(DATE_PATTERN.search(name)) or (is_date and name.isdecimal())
        if not (is_date or _get_split_kind(name) or any(map(ACQUISITION_PATTERN.fullmatch, split_words(name)))):
            candidates.add(name.casefold())
    return candidates


def _find_named_splits(top_names: Sequence[str]) -> list[str]:
    """Splits without class directories have no structure to detect. One kind alone may be a class, as `train` is."""
    splits = [name for name in top_names if _get_split_kind(name)]
    return splits if len(set(map(_get_split_kind, splits))) > 1 and 2 * len(splits) >= len(top_names) else []


def _get_split_kind(name: str) -> str | None:
    return next((match[1] for word in sorted(split_words(name)) if (match := SPLIT_PATTERN.fullmatch(word))), None)


def _find_nested_copy(image_counts: collections.Counter[DirectoryNames]) -> str | None:
    """A top directory that contains directories named as two or more of the top directories."""
    top_names, repeated_names = {names[0] for names in image_counts}, collections.defaultdict[str, set[str]](set)
    for names in image_counts:
        repeated_names[names[0]] |= {name for name in names[1:] if name in top_names}
    return next((top for top, names in repeated_names.items() if len(names) > 1), None)
