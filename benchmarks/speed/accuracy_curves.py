"""Curves of held-out accuracy against time: their comparison and their plot."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.speed.harness import Result

# A curve's maximum is partly noise, so every contender need only come within this of it.
ACCURACY_TOLERANCE = 0.005


@dataclasses.dataclass(frozen=True)
class Curve:
    """One run of a contender.

    Attributes:
        contender: Its name.
        variant: The settings that distinguish this run from the contender's others.
        architecture: middlegan's, or `None` for a peer.
        points: The seconds since the start, and the accuracy then.
    """

    contender: str
    variant: str
    architecture: str | None
    points: Sequence[tuple[float, float]]


def compare_with_peers(benchmark: str, case: str, curves: Sequence[Curve], architecture: str) -> Result | None:
    """The ratio of the times to the peers' best accuracy, or `None` if either side has no curve.

    The ratio is 0 if middlegan never reaches that accuracy.
    """
    peer_points, own_points = (
        [(*point, curve) for curve in curves if curve.architecture == each for point in curve.points]
        for each in (None, architecture)
    )
    if not peer_points or not own_points:
        return None
    best_accuracy = max(accuracy for _, accuracy, _ in peer_points)
    threshold = best_accuracy - ACCURACY_TOLERANCE
    (peer_seconds, _, peer), (seconds, accuracy, own) = (
        _select_point(points, threshold) for points in (peer_points, own_points)
    )
    return Result(
        benchmark,
        case,
        f"{seconds:.0f} s, {accuracy:.1%} ({own.variant})",
        f"{peer_seconds:.0f} s, {best_accuracy:.1%} ({peer.contender}, {peer.variant})",
        [(accuracy >= threshold) * peer_seconds / seconds],
    )


def _select_point(points: Sequence[tuple[float, float, Curve]], threshold: float) -> tuple[float, float, Curve]:
    """The earliest point that reaches `threshold`, or else the most accurate."""
    return min(points, key=lambda point: (-min(point[1], threshold), point[0]))


def plot_curves(curves: Mapping[str, Sequence[Curve]], path: Path) -> None:
    """A panel per task. A line is a peer's best accuracy so far, over all its runs. A marker is a middlegan run."""
    column_count = min(2, len(curves))
    row_count = -(-len(curves) // column_count)
    figure = Figure(figsize=(5 * column_count + 2.5, 3.4 * row_count), layout="constrained")
    contenders = sorted({curve.contender for task_curves in curves.values() for curve in task_curves})
    handles = {}
    for index, (task, task_curves) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, title=task, xlabel="seconds", ylabel="accuracy")
        for colour_index, contender in enumerate(contenders):
            if not (runs := [curve for curve in task_curves if curve.contender == contender]):
                continue
            seconds, accuracies = np.array(sorted(tuple(point) for curve in runs for point in curve.points)).T
            colour = f"C{colour_index}"
            if runs[0].architecture:
                (handles[contender],) = axes.plot(seconds, accuracies, "*", color=colour, markersize=12)
                for curve in runs:
                    axes.annotate(curve.variant, curve.points[0], (6, -10), textcoords="offset points", fontsize=8)
            else:
                best_accuracies = np.maximum.accumulate(accuracies)
                (handles[contender],) = axes.step(seconds, best_accuracies, where="post", color=colour)
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(list(handles.values()), list(handles), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)
