"""Escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import re


def escape_formula(cell: str) -> str:
    """`cell`, with a leading apostrophe if it is a formula."""
    return f"'{cell}" if _is_formula(cell) else cell


def unescape_formula(cell: str) -> str:
    """The inverse of `escape_formula`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    """A negative number is not a formula. Leading apostrophes are skipped, which makes the escaping reversible."""
    cell = cell.lstrip("'")
    return bool(re.match(r"\s*[=+\-@]|[\t\r]", cell)) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
