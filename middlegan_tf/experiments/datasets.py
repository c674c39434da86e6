"""The benchmarks' data sets, from a local copy if there is one and otherwise from tensorflow-datasets."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sklearn.datasets

from middlegan_tf.data.dataset_readers import load_tfds
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.errors import InputError

TFDS_NAMES = {"mnist": "mnist", "svhn": "svhn_cropped", "cifar10": "cifar10", "stl10": "stl10"}
OFFICE_31, OFFICE_HOME = ("amazon", "dslr", "webcam"), ("art", "clipart", "product", "real")
# For a data set without splits: its collection's directory, and its own inside that.
DIRECTORY_NAMES = {
    **{name: ("office31", name) for name in OFFICE_31},
    **{name: ("officehome", name) for name in OFFICE_HOME},
    "photo": ("pacs", "photo"),
    "sketch": ("pacs", "sketch"),
    "studio": ("waste", "source"),
    "landfill": ("waste", "target"),
}
# Images in the published training and test splits. For CIFAR-10 and STL-10, in their nine shared classes.
FULL_SIZES = {
    "mnist": (60_000, 10_000),
    "usps": (7_291, 2_007),
    "mnistm": (59_001, 9_001),
    "svhn": (73_257, 26_032),
    "cifar10": (45_000, 9_000),
    "stl10": (4_500, 7_200),
    "photo": (1_670,),
    "sketch": (3_929,),
    # The five materials that TrashNet and RealWaste share.
    "studio": (2_390,),
    "landfill": (3_092,),
    **{name: (size,) for name, size in zip(OFFICE_31, (2_817, 498, 795), strict=True)},
    **{name: (size,) for name, size in zip(OFFICE_HOME, (2_427, 4_365, 4_439, 4_357), strict=True)},
}
_CLASS_NAMES = {
    "cifar10": ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    "stl10": ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"),
}
SHARED_CLASS_NAMES = tuple(name for name in _CLASS_NAMES["cifar10"] if name != "frog")
MAX_FACE_COUNT = 10_000


def has_test_split(name: str) -> bool:
    return len(FULL_SIZES[name]) == 2


def is_full(name: str, domain: Domain, split: str) -> bool:
    return len(domain) >= FULL_SIZES[name][split == "test"]


def load_dataset(name: str, split: str, root: Path | None) -> LabelledDomain:
    """The "train" or "test" split of a data set. One of `DIRECTORY_NAMES` has only "train"."""
    role = f"The data set {name}"
    if not has_test_split(name):
        collection, entry = DIRECTORY_NAMES[name]
        parent = _find_entry(root, collection, f"{collection}dataset", f"{collection}dataset10072016") or root
        if directory := _find_entry(parent, entry, f"{entry}world"):
            return read_labelled(directory, role)
        raise InputError(f"{role} needs a local copy: --data DIRECTORY, with DIRECTORY/{collection}/{entry}/ inside.")
    if archive := _find_entry(root, f"{name}npz"):
        domain = read_labelled(f"{archive}:{split}", role)
    elif directory := _find_entry(_find_entry(root, name), split):
        domain = read_labelled(directory, role)
    elif name in TFDS_NAMES:
        domain = read_labelled(f"tfds:{TFDS_NAMES[name]}:{split}", role)
    elif name == "usps":
        domain = _load_libsvm_usps(split, _find_entry(root, "usps") or root)
    else:
        raise InputError(f"{role} needs a local copy: --data DIRECTORY, with DIRECTORY/{name}.npz inside.")
    return _select_shared_classes(name, domain) if name in _CLASS_NAMES else domain


def load_celeba(root: Path | None) -> tuple[Domain, Domain]:
    """Faces without CelebA's attribute "Male", and faces with it."""
    directory = _find_entry(root, "celeba")
    if (images := _find_entry(directory, "imgalignceleba")) and (
        attributes := _find_entry(directory, "listattrcelebatxt")
    ):
        _, header, *rows = (line.split() for line in attributes.read_text().splitlines() if line.strip())
        column = header.index("Male") + 1
        groups = [[images / row[0] for row in rows if row[column] == value][:MAX_FACE_COUNT] for value in ("-1", "1")]
    else:
        faces = load_tfds("celeb_a", "The data set CelebA")[0]
        groups = [
            faces.filter(lambda face, male=male: face["attributes"]["Male"] == male).take(MAX_FACE_COUNT)
            for male in (False, True)
        ]
    return read_unlabelled(groups[0], "CelebA"), read_unlabelled(groups[1], "CelebA")


def _load_libsvm_usps(split: str, directory: Path | None) -> LabelledDomain:
    if not (file := _find_entry(directory, "uspsbz2" if split == "train" else "uspstbz2")):
        raise InputError(
            "USPS needs a local copy: --data DIRECTORY, with LIBSVM's usps.bz2 and usps.t.bz2, or usps.npz."
        )
    values, labels = sklearn.datasets.load_svmlight_file(str(file), n_features=256, zero_based=False)
    # LIBSVM's labels run from 1 to 10, and its pixels from -1 to 1.
    return read_labelled(((values.toarray().reshape(-1, 16, 16) + 1) / 2, labels - 1))


def _select_shared_classes(name: str, domain: LabelledDomain) -> LabelledDomain:
    names: Sequence[str] = domain.class_names
    if all(each.isdecimal() for each in names):
        # Numbered classes follow the data set's own order. STL-10's files count from 1.
        first_index = int("10" in names)
        names = [_CLASS_NAMES[name][int(each) - first_index] for each in names]
    names = ["automobile" if each.lower() == "car" else each.lower() for each in names]
    shared_mask = np.isin(np.array(names)[domain.labels], SHARED_CLASS_NAMES)
    return domain.with_labels(domain.labels, names).subset(shared_mask).align_classes(SHARED_CLASS_NAMES)


def _find_entry(directory: Path | None, *names: str) -> Path | None:
    """The entry with one of these names, ignoring case and punctuation."""
    entries = sorted(directory.glob("*")) if directory else []
    return next((entry for entry in entries if re.sub(r"[^a-z0-9]", "", entry.name.lower()) in names), None)
