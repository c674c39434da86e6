"""Results as Markdown."""

from collections.abc import Sequence

import numpy as np


def format_percent(fractions: Sequence[float]) -> str:
    """The mean, and for several values their standard deviation."""
    deviation = f" ± {100 * np.std(fractions, ddof=1):.1f}" if len(fractions) > 1 else ""
    return f"{100 * np.mean(fractions):.1f}{deviation}"


def format_markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
