"""Text files as rows of cells: delimited text, `path label` lines and JSON records."""

import collections
import csv
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from middlegan_tf.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
DELIMITERS = "\t;,|"
MAX_TABLE_BYTE_COUNT = 500 * 10**6
SAMPLE_LINE_COUNT = 200


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    """`line_number` counts from 1. In a JSON file it is the number of the record."""

    line_number: int
    cells: list[str]
    has_stray_quote: bool = False

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclasses.dataclass(frozen=True)
class Table:
    rows: list[Row]
    encoding: str


def read_table(file: Path, image_suffixes: Collection[str], select_sample: Callable[[list[list[Row]]], int]) -> Table:
    """The non-blank rows of `file`. `select_sample` receives its first lines, split by each delimiter in turn."""
    try:
        if file.stat().st_size > MAX_TABLE_BYTE_COUNT:
            raise InputError(f"{file} exceeds the limit of {MAX_TABLE_BYTE_COUNT // 10**6} MB for a list.")
        decoded = UnicodeDammit(file.read_bytes() or b"\n", user_encodings=["utf-8", "windows-1252"])
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}.") from error
    # The end-of-file character of DOS, and the byte-order marks within concatenated files, are not content.
    text, encoding = (decoded.unicode_markup or "").rstrip("\x1a\0").replace("\ufeff", ""), decoded.original_encoding
    if "\0" in text:
        raise InputError(f"{file} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark.")
    lines = re.split(r"\r\n|\r|\n", text)
    if file.suffix.lower() in JSON_SUFFIXES:
        rows = _parse_json(lines if file.suffix.lower() == ".jsonl" else [text], file)
        return Table([row for row in rows if row.cells], str(encoding))
    parsers: list[Callable[[Sequence[str]], list[Row]]] = [
        *(functools.partial(_parse_delimited, delimiter) for delimiter in DELIMITERS),
        functools.partial(_parse_path_label_lines, image_suffixes),
        functools.partial(_parse_delimited, " "),
    ]
    sample = [line for line in lines if line.strip()][:SAMPLE_LINE_COUNT]
    rows = parsers[select_sample([parser(sample) for parser in parsers])](lines)
    return Table([row for row in rows if any(row.cells)], str(encoding))


def _parse_delimited(delimiter: str, lines: Sequence[str]) -> list[Row]:
    """RFC 4180 records, except that a stray quote marks its own row and never consumes the following ones."""
    lines = [re.sub(rf'(?<=") +(?=[{delimiter}]|$)', "", line) if '"' in line else line for line in lines]
    delimiter_counts = collections.Counter(line.count(delimiter) for line in lines if line.strip())
    usual_count = max(delimiter_counts, key=delimiter_counts.__getitem__, default=0)
    rows, start = [], 0
    while start < len(lines):
        remaining_lines = (f"{lines[index]}\n" for index in range(start, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, line_count = next(reader), reader.line_num
            # A multi-line cell that contains whole records results from two stray quotes.
            record_count = sum(line.count(delimiter) >= usual_count for line in lines[start : start + line_count])
            has_stray_quote = record_count > 1
        except csv.Error:
            has_stray_quote = True
        if has_stray_quote:
            cells, line_count = [cell.strip().strip('"') for cell in lines[start].split(delimiter)], 1
        rows.append(Row(start + 1, [cell.strip() for cell in cells], has_stray_quote))
        start += line_count
    return rows


def _parse_path_label_lines(image_suffixes: Collection[str], lines: Sequence[str]) -> list[Row]:
    """Lines of `path label`. The path ends at its image suffix, so that both cells may contain spaces."""
    pattern = re.compile(rf"(.*(?:{'|'.join(map(re.escape, image_suffixes))}))(?:\s+(.*))?", re.IGNORECASE)
    rows = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        match = pattern.fullmatch(line)
        rows.append(Row(line_number, list(match.groups("")) if match else line.rsplit(maxsplit=1)))
    return rows


def _parse_json(documents: Sequence[str], file: Path) -> list[Row]:
    """A header row of the keys, and a row per record."""
    try:
        values = [json.loads(document) for document in documents if document.strip()]
        records = [_flatten_record(item) for value in values for item in (value if type(value) is list else [value])]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} should contain a JSON object per image: {error}.") from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(number, [record.get(key, "") for key in keys]) for number, record in enumerate(records, 1)]
    return [Row(0, keys), *rows]


def _flatten_record(record: dict[str, Any]) -> dict[str, str]:
    """The record's values as text. A Label Studio task contributes its data and its annotators' choices."""
    if isinstance(record.get("data"), dict):
        annotations = [item for item in record.get("annotations") or () if not item.get("was_cancelled")]
        results = [result for annotation in annotations for result in annotation.get("result", ())]
        choices = sorted({choice for result in results for choice in result.get("value", {}).get("choices", ())})
        record = record["data"] | {"label": choices}
    return {key: _format_value(value) for key, value in record.items()}


def _format_value(value: Any) -> str:
    if value is None or value == []:
        return ""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) else json.dumps(value)
