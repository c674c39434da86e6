"""The regret of `tune`: how far the accuracy of the trial that it selects falls below that of the best trial."""

import argparse
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np

import middlegan_tf as mg
from middlegan_tf.experiments.splits import load_splits
from middlegan_tf.experiments.tables import format_markdown
from middlegan_tf.experiments.tasks import Task, select_tasks
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.tuning import search_settings

MAX_TEST_IMAGE_COUNT = 2000


class EvaluatedHyperModel(mg.AdaptationHyperModel):
    """Also records each finished trial's accuracy on the task's test images, which the search never sees."""

    def __init__(self, task: Task, data_directory: Path | None, directory: Path, settings: dict[str, Any]) -> None:
        source, target, test, *_ = load_splits(task, data_directory, held_out=True)
        super().__init__(source, target.unlabelled(), directory, settings)
        self.test = test.align_classes(source.class_names).sample(MAX_TEST_IMAGE_COUNT)

    def fit(self, hp: keras_tuner.HyperParameters, model: keras.Model, *_: Any, **__: Any) -> dict[str, float]:
        score, (settings, directory) = super().fit(hp, model), self.resolve_trial(hp)
        predicted = self.create_predictor(model, settings)(self.test).argmax(1)
        directory.update_history("accuracy", 100 * float(np.mean(predicted == self.test.labels)))
        return score

    def summarize_trials(self) -> list[float]:
        """The accuracy of the worst, the initial, the selected and the best trial, and the regret."""
        initial = self.resolve_trial(keras_tuner.HyperParameters())[1].read_history()
        paths = sorted(self.directory.path.glob("trials/*"))
        histories = [initial, *(RunDirectory(path).read_history() for path in paths)]
        accuracies = [history["accuracy"] for history in histories]
        selected = max(histories, key=lambda history: history["score"])["accuracy"]
        return [min(accuracies), initial["accuracy"], selected, max(accuracies), max(accuracies) - selected]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/regret"))
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--preset")
    parser.add_argument("--fakes", type=int)
    arguments = parser.parse_args()
    mg.tune_process()
    overrides, rows = {"preset": arguments.preset, "fakes": arguments.fakes}, []
    for task in select_tasks(arguments.tasks):
        model = EvaluatedHyperModel(task, arguments.data, arguments.out / task.name, overrides)
        search_settings(model, arguments.trials)
        rows.append([task.name, *(f"{value:.2f}" for value in model.summarize_trials())])
    print(format_markdown(["task", "worst", "initial", "selected", "best", "regret"], rows))
