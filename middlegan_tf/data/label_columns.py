"""The labels of a list: selection of their column, and validation of its cells."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from middlegan_tf.data.class_names import validate_labels
from middlegan_tf.data.tables import Row
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress
from middlegan_tf.utils.spreadsheets import unescape_formula

# In order of preference.
LABEL_HEADINGS = (
    *("label", "labels", "labelname", "class", "classname", "category", "categoryname", "choice"),
    *("target", "labelid", "classid", "categoryid"),
)
# Columns that data sets and annotation tools write beside the labels.
METADATA_HEADING_PATTERN = re.compile(
    r"|id|index|unnamed:\d+|split|set|subset|k?fold|usage|isvalid|width|height|size|confidence|score|date|url|text"
    r"|caption|notes?|remarks?|comments?|annotator|annotationid|createdat|updatedat|leadtime|predictedlabel"
)
NUMBER_PATTERN = re.compile(r"-?\d+([.,]\d+)?")


class NoLabelColumnError(InputError):
    """A list has no column that is identifiable as its labels."""


def normalize_heading(cell: str) -> str:
    return re.sub(r"[\s_#-]", "", cell).lower()


def read_label_column(
    file: Path, header: Row | None, rows: Sequence[Row], path_column: int, get_location: Callable[[Row], str]
) -> list[str]:
    """The class name of each row. `get_location` describes a row, for error messages."""
    column_count = max(len(row.cells) for row in [*rows, *filter(None, [header])])
    columns = {column: [row.get_cell(column) for row in rows] for column in range(column_count)}
    del columns[path_column]
    _validate_rows(header, rows, get_location)
    headings = {column: header.get_cell(column) if header else "" for column in columns}
    label_column = _find_column_by_heading(columns, headings)
    columns_with_values = {column: cells for column, cells in columns.items() if any(cells)}
    if header:
        candidates = {
            column: cells
            for column, cells in columns_with_values.items()
            if not METADATA_HEADING_PATTERN.fullmatch(normalize_heading(headings[column]))
        }
    else:
        candidates = columns_with_values
    if label_column is not None:
        labels = columns[label_column]
    elif header and _is_one_hot(list(candidates.values())):
        labels = [_decode_one_hot(row, header, list(candidates), get_location) for row in rows]
    else:
        if header and len(candidates) > 1:
            candidates = {column: cells for column, cells in candidates.items() if _is_categorical(cells)}
        if len(candidates) != 1:
            found = [headings[column] or f"column {column + 1}" for column in columns_with_values]
            raise NoLabelColumnError(
                f"{file} should have one column of labels. Beside the paths it has {found or 'none'}. "
                "Give the columns the headings 'path' and 'label'."
            )
        [(label_column, labels)] = candidates.items()
        if len(columns_with_values) > 1:
            progress.log_message(f"{file}: the labels are read from the column {headings[label_column]!r}.")
    for row, label in zip(rows, labels, strict=True):
        if re.fullmatch(r"\[.*\]|\{.*\}|-?\d+(\s+-?\d+)+|.*\n.*", label, re.DOTALL):
            raise InputError(f"{get_location(row)}: expected one label, and received {label!r}.")
    return validate_labels([unescape_formula(label) for label in labels], lambda index: get_location(rows[index]))


def _validate_rows(header: Row | None, rows: Sequence[Row], get_location: Callable[[Row], str]) -> None:
    """Refuse a row with a stray quote, or with a stray delimiter that truncates its label or shifts its columns."""
    lengths = collections.Counter(len(row.cells) for row in rows)
    # Without a header, the most common length is expected, and of two such the shorter.
    expected_count = len(header.cells) if header else max(2, max(sorted(lengths), key=lengths.__getitem__))
    # Trailing delimiters are harmless, unless only this row has them and a cell may have moved into the next column.
    can_shift = expected_count > 2 and lengths[expected_count] > 0
    for row in rows:
        if row.has_stray_quote:
            raise InputError(
                f"{get_location(row)}: a quote is unbalanced. Enclose the cell in quotes, and double each quote in it."
            )
        if len(row.cells) > expected_count and any(row.cells[expected_count - can_shift :]):
            raise InputError(
                f"{get_location(row)}: expected {expected_count} cells, and received {len(row.cells)}: {row.cells}. "
                "Enclose in quotes any cell that contains the delimiter."
            )


def _find_column_by_heading(columns: dict[int, list[str]], headings: dict[int, str]) -> int | None:
    """The column with the preferred heading. Of equivalent columns of indices and of names, the names."""
    matches = [column for name in LABEL_HEADINGS for column in columns if normalize_heading(headings[column]) == name]
    if not matches:
        return None
    first = columns[matches[0]]
    for column in matches:
        cells = columns[column]
        is_equivalent = len(set(first)) == len(set(cells)) == len(set(zip(first, cells, strict=True)))
        if is_equivalent and not all(map(NUMBER_PATTERN.fullmatch, set(cells) - {""})):
            return column
    return matches[0]


def _is_categorical(cells: Sequence[str]) -> bool:
    """False for a constant, an identifier that never repeats, or a measurement."""
    values = set(cells)
    return 1 < len(values) < len(cells) and not any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", value) for value in values)


def _is_one_hot(columns: Sequence[Sequence[str]]) -> bool:
    return len(columns) > 1 and all(re.fullmatch(r"|[01]([.,]0+)?", value) for cells in columns for value in set(cells))


def _decode_one_hot(row: Row, header: Row, columns: Sequence[int], get_location: Callable[[Row], str]) -> str:
    names = [header.cells[column] for column in columns if row.get_cell(column).startswith("1")]
    # Roboflow has a column for images without an annotation.
    if names in ([], ["Unlabeled"]):
        return ""
    if len(names) > 1:
        raise InputError(f"{get_location(row)}: expected one label, and received {names}.")
    return names[0]
