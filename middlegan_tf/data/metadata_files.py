"""Labels of a directory that contains its own list, as Hugging Face's and Roboflow's exports do."""

import contextlib
import os
import re
from pathlib import Path

from middlegan_tf.data import image_files
from middlegan_tf.data.class_directories import find_class_level, read_directory_labels
from middlegan_tf.data.directory_scan import DirectoryScan
from middlegan_tf.data.image_lists import ImageList, NoImagesListedError
from middlegan_tf.data.label_columns import NoLabelColumnError
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress

METADATA_NAME_PATTERN = re.compile(r"(.*[_-])?(metadata|classes|labels)\.(csv|tsv|jsonl)", re.IGNORECASE)


def read_scan_labels(scan: DirectoryScan) -> list[str] | None:
    """The class of each image, from a metadata file if there is one, and otherwise from the class directories."""
    common_directory = Path(os.path.commonpath([scan.image_paths[0].parent, scan.image_paths[-1].parent]))
    metadata_files = [path for path in scan.table_paths if METADATA_NAME_PATTERN.fullmatch(path.name)]
    # A list describes the whole domain only if every image is below its directory, or `train.csv`'s below `train/`.
    files = [path for path in metadata_files if common_directory.is_relative_to(path.parent)]
    files += [path for path in scan.table_paths if common_directory.is_relative_to(path.with_suffix(""))]
    file = next(iter(files), None)
    if file is None:
        _validate_no_listed_splits(metadata_files, find_class_level(scan))
        return read_directory_labels(scan)
    directory_labels = None
    with contextlib.suppress(InputError):
        directory_labels = read_directory_labels(scan)
    # A lone subdirectory, such as `images/`, is not a class.
    if len(set(directory_labels or ())) < 2:
        directory_labels = None
    try:
        labels_by_path = _read_labels_by_path(file)
    except (NoImagesListedError, NoLabelColumnError) as error:
        if directory_labels is None:
            raise
        progress.log_message(f"The labels are the names of the subdirectories, not those of a list: {error}")
        return directory_labels
    labels = [labels_by_path.get(os.path.realpath(path)) for path in scan.image_paths]
    if directory_labels:
        pairs = {pair for pair in zip(labels, directory_labels, strict=True) if pair[0]}
        if len(pairs) == len({label for label, _ in pairs}) == len({name for _, name in pairs}):
            # The list and the directories define the same classes, and the directories have the readable names.
            return directory_labels
    if None in labels:
        raise InputError(
            f"{file} has no label for {labels.count(None)} images, such as {scan.image_paths[labels.index(None)]}. "
            "To read only the images that it lists, pass that file instead of the directory."
        )
    return [str(label) for label in labels]


def _read_labels_by_path(file: Path) -> dict[str, str]:
    image_list, labels_by_path = ImageList(file, image_files.SUFFIXES), dict[str, str]()
    for path, label in zip(image_list.paths, image_list.read_labels(), strict=True):
        if (first_label := labels_by_path.setdefault(os.path.realpath(path), label)) != label:
            raise InputError(f"{file} gives {path} two labels, {first_label!r} and {label!r}.")
    return labels_by_path


def _validate_no_listed_splits(metadata_files: list[Path], class_level: Path) -> None:
    """A subdirectory whose own list has several classes is a split, whatever its name."""
    for file in metadata_files:
        if file.parent.parent == class_level:
            try:
                class_count = len(set(_read_labels_by_path(file).values()))
            except InputError:
                continue
            if class_count > 1:
                raise InputError(
                    f"{class_level} contains splits, not classes: {file} labels the images in {file.parent}. Pass "
                    "one split, or several to merge them."
                )
