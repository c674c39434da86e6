"""Class names: normalization, and detection of missing values and of one class spelled in two ways."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from middlegan_tf.errors import InputError

MAX_CLASS_COUNT = 5000
# What Python, pandas, R, SQL and spreadsheets write for a missing value. The match is case-sensitive, so that
# "none", "Na" and "na" remain valid class names.
MISSING_VALUE_PATTERN = re.compile(
    r"|nan|NaN|NAN|None|NA|N/A|n/a|<NA>|NaT|null|NULL|\\N|#N/A|#NAME\?|#(VALUE|REF|NULL|NUM|DIV/0)!"
)
# Terminal colour codes, NUL, soft hyphen, zero-width space, direction marks, word joiner and byte-order mark.
INVISIBLE_PATTERN = re.compile("\x1b\\[[0-9;]*m|[\0\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
STRAY_PUNCTUATION = " \"'`,;\u2018\u2019\u201c\u201d\u201e"


def normalize_class_name(name: str) -> str:
    """`name` in Unicode NFC, without invisible characters, and with each run of whitespace as one space."""
    return " ".join(INVISIBLE_PATTERN.sub("", unicodedata.normalize("NFC", name)).split())


def compute_class_key(name: str) -> str:
    """A key that is equal for spellings of one class: `Cat` and `cat`, `0` and `0.0`, `a_b` and `a b`."""
    name = normalize_class_name(name)
    # Single characters are compared exactly, since `A` and `a` are different classes of glyphs.
    if len(name) == 1:
        return name
    key = unicodedata.normalize("NFKC", name).strip(STRAY_PUNCTUATION).rstrip(".") or name
    if integer := re.fullmatch(r"(-?)0*([0-9]+)([.,]0+)?", key):
        return integer[1] + integer[2]
    return re.sub(r"(?<=\w)[_-](?=\w)", " ", key).casefold() if len(key) > 1 else key


def validate_labels(labels: Sequence[str], get_location: Callable[[int], str]) -> list[str]:
    """The normalized `labels`. `get_location` describes the origin of the label at an index, for error messages."""
    names_by_label, names_by_key = dict[str, str](), dict[str, str]()
    for index, label in enumerate(labels):
        if label in names_by_label:
            continue
        name = names_by_label[label] = normalize_class_name(label)
        if not name:
            raise InputError(f"{get_location(index)}: the label is missing.")
        if MISSING_VALUE_PATTERN.fullmatch(name):
            raise InputError(
                f"{get_location(index)}: the label {name!r} denotes a missing value. Label or remove the images that "
                "have it. If it is a class, rename it; 'none' in lowercase is a valid class name."
            )
        if (first_name := names_by_key.setdefault(compute_class_key(name), name)) != name:
            raise InputError(
                f"{get_location(index)}: {name!r} differs from {first_name!r} only in case, punctuation or number "
                "format. Use one spelling, or rename one of the two classes."
            )
    return [names_by_label[label] for label in labels]


def split_words(name: str) -> set[str]:
    """The lowercase words of a file or directory name, in snake case, camel case or with spaces."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
