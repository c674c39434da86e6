"""A user's descriptions of the classes, which a text encoder reads in place of their names."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from middlegan_tf.data.class_names import compute_class_key
from middlegan_tf.data.tables import DELIMITERS, Row, read_table
from middlegan_tf.errors import InputError

# A CSV file of `class,description` rows, or a mapping from a class name to one description or several.
ClassDescriptionsSource = str | Path | Mapping[str, str | Sequence[str]]
MAX_DESCRIPTION_COUNT = 10_000


def read_class_descriptions(source: ClassDescriptionsSource) -> tuple[tuple[str, str], ...]:
    """Distinct pairs of a class name and a description, sorted so that the order of rows changes no run's identity."""
    if isinstance(source, str | Path):
        pairs = _read_pairs(Path(source).expanduser())
    elif isinstance(source, Mapping):
        pairs = [(str(name), text) for name, value in source.items() for text in _list_descriptions(name, value)]
    else:
        raise InputError(f"`class_descriptions` should be a CSV file or a mapping. Received {type(source).__name__}.")
    described = {(name, " ".join(text.split())) for name, text in pairs if text.strip()}
    if not 0 < len(described) <= MAX_DESCRIPTION_COUNT:
        raise InputError(f"Expected from 1 to {MAX_DESCRIPTION_COUNT} class descriptions. Received {len(described)}.")
    return tuple(sorted(described))


def group_descriptions(pairs: Iterable[tuple[str, str]], class_names: Sequence[str]) -> list[list[str]]:
    """The descriptions of each of `class_names`. A name may differ from its class's in case or punctuation."""
    groups: dict[str, list[str]] = {compute_class_key(name): [] for name in class_names}
    for name, description in pairs:
        if (key := compute_class_key(name)) not in groups:
            raise InputError(f"The class descriptions name {name!r}, and the source's classes are {list(class_names)}.")
        groups[key].append(description)
    return [groups[compute_class_key(name)] for name in class_names]


def _list_descriptions(name: object, value: object) -> Sequence[str]:
    descriptions = [value] if isinstance(value, str) else value
    if not isinstance(descriptions, Sequence) or not all(isinstance(text, str) for text in descriptions):
        raise InputError(f"The description of {name!r} should be a string or a list of strings. Received {value!r}.")
    return descriptions


def _read_pairs(file: Path) -> list[tuple[str, str]]:
    rows = read_table(file, (), _select_delimiter).rows
    if rows and rows[0].get_cell(1).casefold() in ("description", "descriptions"):
        rows = rows[1:]
    for row in rows:
        if row.has_stray_quote or len(row.cells) < 2 or any(row.cells[2:]):
            raise InputError(
                f"{file}, line {row.line_number}: expected a class and a description. Received {row.cells}. "
                "Enclose a description that contains the delimiter in double quotes."
            )
    return [(row.cells[0], row.cells[1]) for row in rows]


def _select_delimiter(samples: list[list[Row]]) -> int:
    """The index of the delimiter that ends the first cell earliest, since a description may contain the others."""
    lengths = [sum(len(row.get_cell(0)) for row in rows) for rows in samples[: len(DELIMITERS)]]
    return lengths.index(min(lengths))
