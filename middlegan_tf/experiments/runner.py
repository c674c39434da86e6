"""Running tasks over seeds, and tabulating them beside the paper's results."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from middlegan_tf.data.inputs import Inputs
from middlegan_tf.errors import InputError
from middlegan_tf.evaluation.metrics import compute_calibration_error
from middlegan_tf.experiments import datasets
from middlegan_tf.experiments.ablation import Ablation
from middlegan_tf.experiments.blend import render_blend
from middlegan_tf.experiments.rotation import run_table_1
from middlegan_tf.experiments.scenarios import Splits
from middlegan_tf.experiments.splits import load_splits
from middlegan_tf.experiments.tables import format_markdown, format_percent
from middlegan_tf.experiments.tasks import SHIFT_SUITES, Task, select_tasks
from middlegan_tf.labelling.registry import create_labeller
from middlegan_tf.pipeline import stages
from middlegan_tf.pipeline.adapt import adapt
from middlegan_tf.pipeline.identity import compute_run_identity
from middlegan_tf.pipeline.run_directory import RunDirectory, read_json, write_json
from middlegan_tf.pipeline.settings_checks import check_settings
from middlegan_tf.pipeline.training_data import prepare_data
from middlegan_tf.serving.saved_models import list_versions, predict_with_saved_model
from middlegan_tf.settings import resolve_settings
from middlegan_tf.utils import progress

# The columns of percentages, and their keys in a seed's result.
RESULT_KEYS = {
    "source only": "source_only",
    "DANN": "dann",
    "pseudo-labels": "pseudo_labels",
    "final": "accuracy",
    "ECE": "ece",
}
COLUMNS = ("task", "data", "seeds", *list(RESULT_KEYS)[:-1], "final is", "paper", "ECE", "verdict", "minutes")


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """The options of `middlegan benchmark`. `labeller_only` stops each run at the labeller, and scores that."""

    output_directory: Path
    data_directory: Path | None
    seeds: Sequence[int]
    overrides: Mapping[str, Any]
    held_out: bool = False
    labeller_only: bool = False
    ablation: Ablation | None = None

    def run(self, names: Sequence[str]) -> tuple[str, bool]:
        """Markdown results for the named tasks and suites, and whether all of them could be run."""
        check_settings(resolve_settings(self.overrides))
        if self.data_directory and not self.data_directory.is_dir():
            raise InputError(f"--data: {self.data_directory} is not a directory.")
        options = (self.data_directory, self.seeds, self.overrides)
        if self.ablation:
            return self.ablation.run(select_tasks(names), self.output_directory, *options), True
        held_out = self.held_out or any(name.lower() in SHIFT_SUITES for name in names)
        rows, accuracies, notes = [], {}, []
        for task in select_tasks([name for name in names if name not in ("table1", "figure2")]):
            row = {"task": task.name, "paper": "not given" if task.paper is None else f"{task.paper:.1f}"}
            try:
                cells, accuracies[task.name] = self._run_task(task, held_out)
            except InputError as error:
                cells = {"final": "not run"}
                notes.append(f"{task.name} was not run. {error}")
            rows.append(row | cells)
        sections = [self._format_table(rows, accuracies), *notes] if rows else []
        if "table1" in names:
            sections.append(run_table_1(self.output_directory / "table1", *options))
        if "figure2" in names:
            if not (figure_path := self.output_directory / "figure2.png").exists():
                render_blend(
                    *datasets.load_celeba(self.data_directory),
                    figure_path,
                    {"gan.generator": "noise", **self.overrides},
                )
            sections.append(f"Figure 2: {figure_path}")
        return "\n\n".join(sections), not notes

    def _format_table(self, rows: Sequence[Mapping[str, str]], accuracies: Mapping[str, float]) -> str:
        header = [column for column in COLUMNS if any(column in row for row in rows)]
        table = format_markdown(header, [[row.get(column, "") for column in header] for row in rows])
        legend = "Percentages; ± is the standard deviation over seeds. " + (
            "`final` is the labeller. `source only` is scored on the same images, and `pseudo-labels` is transductive."
            if self.labeller_only
            else "Columns before `final` are transductive."
        )
        if len(accuracies) > 1:
            worst = min(accuracies, key=lambda name: accuracies[name])
            mean = 100 * np.mean(list(accuracies.values()))
            legend += f" The mean of `final` is {mean:.1f}, and the worst is {100 * accuracies[worst]:.1f}, on {worst}."
        return f"{table}\n\n{legend}"

    def _run_task(self, task: Task, held_out: bool) -> tuple[dict[str, str], float]:
        """The task's cells, and its mean final accuracy."""
        is_split = held_out and not task.scenario and not datasets.has_test_split(task.target)
        name = task.name.replace(":", "-") + "-held-out" * is_split + "-labeller-only" * self.labeller_only
        score_seed, results = _score_labeller if self.labeller_only else _score_run, []
        for seed in self.seeds:
            progress.log_message(f"== {task.name}, seed {seed}")
            splits = load_splits(task, self.data_directory, held_out, seed)
            path = self.output_directory / name / f"seed-{seed}"
            results.append(score_seed(splits, path, {**self.overrides, "seed": seed}))
        cells = {
            "data": "full" if splits.is_full else "subset",
            "seeds": str(len(results)),
            "final is": "transductive" if splits.test is splits.target else "held-out",
            "minutes": f"{np.mean([result['seconds'] for result in results]) / 60:.1f}",
        }
        for column, key in RESULT_KEYS.items():
            if key in results[0]:
                cells[column] = format_percent([result[key] for result in results])
        if not self.labeller_only:
            cells["verdict"] = ", ".join(sorted({result["verdict"] for result in results}))
        return cells, float(np.mean([result["accuracy"] for result in results]))


def _score_run(splits: Splits, path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    run = adapt(splits.source, splits.target.unlabelled(), path, settings=overrides)
    result_path = path / f"benchmark-{splits.test.compute_fingerprint()}.json"
    if not result_path.exists():
        test = splits.test.with_decoding(run.decoding)
        if versions := list_versions(run.files.serving):
            probabilities = predict_with_saved_model(versions[-1], test, run.classifier.input_shape[1])
        else:
            probabilities = run.predict(test).probabilities
        result = {
            **run.stage_accuracies(splits.target),
            "accuracy": _compute_accuracy(probabilities, splits),
            "ece": compute_calibration_error(probabilities.max(1), probabilities.argmax(1) == test.labels),
            "verdict": run.verdict,
            "seconds": sum(run.report["seconds"].values()),
        }
        write_json(result_path, result)
    return read_json(result_path)


def _score_labeller(splits: Splits, path: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    settings, directory = resolve_settings(overrides), RunDirectory(path)
    inputs = Inputs.read(splits.source, splits.target.unlabelled(), aspect=settings.aspect)
    identity = compute_run_identity("benchmark", settings, inputs) | {"test": splits.test.compute_fingerprint()}
    with directory.acquire_lock(identity):
        if "result" not in directory.read_history():
            profile = stages.profile_data(prepare_data(inputs, settings.seed), settings, directory)
            with directory.record_stage("Pseudo-labelling", settings.seed) as trainer:
                predictor = create_labeller(settings, profile).fit(inputs.source, inputs.target, trainer)
                pseudo_labels = predictor(inputs.target).argmax(1)
            test = splits.test.unlabelled().with_decoding(inputs.target.store.decoding)
            result = {
                "source_only": _compute_accuracy(profile.source_only(test), splits),
                "pseudo_labels": float(np.mean(pseudo_labels == splits.target.labels)),
                "accuracy": _compute_accuracy(predictor(test), splits),
                "seconds": sum(directory.read_history()["seconds"].values()),
            }
            directory.update_history("result", result)
    return directory.read_history()["result"]


def _compute_accuracy(probabilities: np.ndarray, splits: Splits) -> float:
    return float(np.average(probabilities.argmax(1) == splits.test.labels, weights=splits.test_weights))
