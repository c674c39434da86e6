"""Time middlegan against its peers. Prints a table, and writes each benchmark's worst ratio to build/speed.json."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.speed import classifier, gan_step, per_class, serving, standalone, time_to_accuracy
from benchmarks.speed.harness import WORK_DIRECTORY, Result
from middlegan_tf import tune_process
from middlegan_tf.experiments.tables import format_markdown
from middlegan_tf.pipeline.run_directory import read_json, write_json
from middlegan_tf.utils import progress

BENCHMARKS: dict[str, Callable[..., Iterator[Result]]] = {
    "gan_step": gan_step.run_benchmark,
    "serving": serving.run_benchmark,
    "classifier": classifier.run_benchmark,
    "per_class": per_class.run_benchmark,
    "time_to_accuracy": time_to_accuracy.run_benchmark,
}


def format_row(result: Result) -> list[str]:
    ratio_range = f"{min(result.ratios):.2f} to {max(result.ratios):.2f}" if len(result.ratios) > 1 else "one round"
    return [result.benchmark, result.case, result.middlegan, result.peer, f"{result.ratio:.2f}", ratio_range]


def write_worst_ratios(results: list[Result], path: Path) -> None:
    """Benchmarks that are not in `results` keep their stored ratios."""
    worst = {each.benchmark: round(each.ratio, 2) for each in sorted(results, key=lambda each: -each.ratio)}
    write_json(path, (read_json(path) if path.exists() else {}) | worst)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*BENCHMARKS, "own_times"], default=[*BENCHMARKS, "own_times"])
    parser.add_argument("--data", type=Path, help="Local copies of the data sets. Without them: the demo's digits.")
    parser.add_argument("--tasks", nargs="+", default=[], help="The tasks of time_to_accuracy, such as photo-sketch.")
    parser.add_argument("--contenders", nargs="+", default=["*"], help="Its contenders, as glob patterns.")
    arguments = parser.parse_args()
    BENCHMARKS["time_to_accuracy"] = functools.partial(
        time_to_accuracy.run_benchmark, task_names=arguments.tasks, patterns=arguments.contenders
    )
    tune_process()
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for name in filter(BENCHMARKS.__contains__, arguments.only):
        for result in BENCHMARKS[name](arguments.data and arguments.data.resolve()):
            progress.log_message(" | ".join(format_row(result)))
            results.append(result)
        write_worst_ratios(results, WORK_DIRECTORY.with_suffix(".json"))
    if results:
        header = ["benchmark", "case", "middlegan", "peer", "ratio", "range"]
        print(format_markdown(header, [format_row(result) for result in results]))
    if "own_times" in arguments.only:
        print(f"\n{standalone.run_benchmark()}")
