"""A run on disk: its models, and what can be done with them.

Keras, scikit-learn and Matplotlib take longer to import than `predict` takes to run, so each method imports its own.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from middlegan_tf.data.image_writer import write_class_directories
from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.pipeline import suggestions, versions
from middlegan_tf.pipeline.inference import ServedModel, publish_model
from middlegan_tf.pipeline.predictions import Predictions
from middlegan_tf.pipeline.run_directory import RunDirectory, read_json
from middlegan_tf.serving.saved_models import list_versions

if TYPE_CHECKING:
    import keras

    from middlegan_tf.data.domain import Domain
    from middlegan_tf.gan.storage import SavedGans
    from middlegan_tf.pipeline.job import Job


class Run:
    """The result of `adapt`. `Run(directory)` opens a stored run, at its latest version.

    `job` keeps any images that were passed in memory, for `update`.
    """

    def __init__(self, directory: str | Path, job: "Job | None" = None) -> None:
        self.files, self._job = versions.open_latest_version(directory), job
        self.directory = self.files.root
        self.settings = self.files.read_settings()
        self.class_names: list[str] = self.settings["class_names"]
        self.decoding = DecodingConfig(**self.settings["decoding"])

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    def _repr_html_(self) -> str:
        from middlegan_tf.evaluation import page

        return page.embed_in_iframe(self._require_file(self.files.report_html).read_text(encoding="utf-8"))

    @property
    def report(self) -> dict[str, Any]:
        """The contents of report.json."""
        return read_json(self._require_file(self.files.report_json))

    @property
    def verdict(self) -> str:
        """Whether the accuracy on the target is high enough: "success", "uncertain" or "failure"."""
        return self.report["verdict"]

    def summary(self) -> dict[str, Any]:
        """The verdict, the estimated accuracy and the output paths. `saved_model` is `None` until one is exported."""
        is_latest = versions.open_latest_version(self.directory).path == self.files.path
        files = RunDirectory(self.directory) if is_latest else self.files
        saved_models, report = list_versions(files.serving), self.report
        return {
            "verdict": report["verdict"],
            "estimated_accuracy": report.get("estimated_accuracy"),
            "report": str(files.report_html),
            "predictions": str(files.predictions),
            "saved_model": str(saved_models[-1]) if saved_models else None,
        }

    @functools.cached_property
    def classifier(self) -> "keras.Model":
        """A copy of the served Keras model, from RGB in [-1, 1] to probabilities. `mg.export` serves a changed one."""
        return self.files.load_model(self.files.get_architecture())

    @property
    def gans(self) -> "SavedGans":
        """No `MiddleGAN`, one, or one per class, as a sequence."""
        from middlegan_tf.gan.storage import SavedGans

        return SavedGans(self.files.gans)

    @functools.cached_property
    def _served_model(self) -> ServedModel:
        return ServedModel(self.files, self.files.get_architecture())

    def predict(self, images: Any) -> Predictions:
        """Label images given in any form that `adapt` takes, or as a list of paths.

        Raises:
            IncompletePredictionsError: If any image can't be read. It holds the predictions for all the others.
        """
        return self._served_model.predict(read_unlabelled(images, "The input", validate=False))

    def evaluate(
        self, labelled: Any, *, min_accuracy: float | None = None, update_report: bool = True
    ) -> dict[str, Any]:
        """Accuracy and its interval, the confusion matrix and the wrong images. Classes are matched by name.

        With `update_report` the images count as a random sample of the target, and replace the estimated accuracy.
        `min_accuracy` then replaces the one that this version's verdict requires.
        """
        from middlegan_tf.evaluation.estimate import validate_min_accuracy
        from middlegan_tf.pipeline.evaluation import evaluate_model, read_evaluation_set, record_evaluation

        validate_min_accuracy(min_accuracy)
        evaluation = evaluate_model(self._served_model, read_evaluation_set(labelled, self.class_names))
        if update_report:
            record_evaluation(self.files, evaluation, min_accuracy)
        return evaluation.metrics

    def suggest_images(self, count: int = suggestions.DEFAULT_SUGGESTION_COUNT) -> suggestions.Suggestions:
        """The target images that are most worth labelling. Each has a `path` and a `predicted_label`."""
        if not 1 <= count <= suggestions.MAX_SUGGESTION_COUNT:
            raise InputError(f"`count` should be from 1 to {suggestions.MAX_SUGGESTION_COUNT}. Received {count}.")
        self._require_file(self.files.report_json)
        if not self.files.suggestions.exists():
            raise InputError(f"{self.directory} has no suggestions. Run `update` with its source and target first.")
        return suggestions.read_suggestions(self.files, count, self._read_target)

    def update(
        self, *, target: Any = None, target_labelled: Any = None, source: Any = None, labeller: Any = None
    ) -> Self:
        """Train and publish the next version, which this object then refers to. Called again, it resumes.

        Args:
            target: Newly arrived target images. The earlier ones stay.
            target_labelled: Labelled target images, such as the CSV of `suggest_images`. Earlier labels stay.
            source: The source, if it has moved or was passed in memory to another process.
            labeller: The run's own labeller, if it has one and there are new images.
        """
        from middlegan_tf.pipeline.update import update_run

        self._require_file(self.files.report_json)
        job = update_run(self.directory, self._job, source, target, target_labelled, labeller)
        # This also drops the cached models.
        self.__dict__ = Run(self.directory, job).__dict__
        return self

    def stage_accuracies(self, labelled_target: Any) -> dict[str, float]:
        """The accuracy of the source-only model and the pseudo-labels, given the run's own target with its labels."""
        target = read_labelled(labelled_target, "The labelled target").align_classes(self.class_names)
        with np.load(self._require_file(self.files.pseudo_labels)) as saved:
            if not np.isin(target.digests, saved["digests"]).all():
                raise InputError(f"These are not the images that {self.directory} adapted to.")
            rows = np.searchsorted(saved["digests"], target.digests)
        return {
            name: float(np.mean(probabilities[rows].argmax(1) == target.labels))
            for name, probabilities in self.files.read_pseudo_labels().items()
        }

    def generate(self, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """`count` fakes as uint8 RGB, and their indices into `class_names`."""
        images, labels = zip(*self._generate_batches(count, seed), strict=True)
        return np.concatenate(images), np.concatenate(labels)

    def save_fakes(self, to: str | Path, count: int, seed: int = 0) -> Path:
        """Write fakes as PNG files into a new or empty directory, with a subdirectory per class."""
        return write_class_directories(Path(to).expanduser(), self._generate_batches(count, seed), self.class_names)

    def _generate_batches(self, count: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if count < 1:
            raise InputError(f"`count` should be at least 1. Received {count}.")
        if self.settings["settings"]["fakes"] == 0:
            raise InputError(f"{self.directory} has no GAN, since it was trained with `fakes` = 0.")
        self._require_file(self.files.classifier)
        if not len(self.gans):
            raise InputError(f"{self.directory} has no GAN. With `architecture` = 'labeller', only `fakes` trains one.")
        return self.gans.generate(count, self.class_names, seed)

    def export(
        self,
        to: str | Path | None = None,
        *,
        architecture: str | None = None,
        format: str = "saved_model",
        quantize: bool = False,
    ) -> Path:
        """Write the model, and return its path.

        Args:
            to: For a SavedModel, the directory of its versions, by default the run's `serving`. For the other formats,
                a new file or an existing directory, by default the run's `edge`.
            architecture: "inception_v3" or "labeller". By default it is the run's own.
            format: "saved_model", "litert" or "onnx".
            quantize: Store the kernels of a LiteRT or ONNX file as int8, calibrated and checked on the run's target.
        """
        path = Path(to).expanduser() if to else None
        if format != "saved_model":
            return self._export_edge_model(path, architecture or self.files.get_architecture(), format, quantize)
        if quantize:
            raise InputError("`quantize` needs a `format` of litert or onnx.")
        model = ServedModel(self.files, architecture) if architecture else self._served_model
        if path:
            return model.export(path)
        from middlegan_tf.pipeline.reports import edit_report_if_possible

        directory = versions.locate_version(self.files)
        path = publish_model(model, directory)
        edit_report_if_possible(directory)
        return path

    def _export_edge_model(self, path: Path | None, architecture: str, format: str, quantize: bool) -> Path:
        from middlegan_tf.serving import edge

        if format not in (formats := ("saved_model", *edge.FILE_SUFFIXES)):
            raise InputError(f"`format` should be one of {', '.join(formats)}. Received {format!r}.")
        model, is_own_file = self.files.load_model(architecture), path is None
        if path is None or path.is_dir():
            name = f"{architecture}-{self.report.get('version', 1)}{'-int8' * quantize}{edge.FILE_SUFFIXES[format]}"
            path = (path or self.files.edge) / name
        images = self._read_target() if quantize else None
        return edge.export_edge_model(
            model, self.class_names, self.decoding, format, path, images, overwrite=is_own_file
        )

    def _read_target(self) -> "Domain":
        from middlegan_tf.pipeline.input_record import InputRecord
        from middlegan_tf.pipeline.update import read_target

        return read_target(self.files, InputRecord.read(self.files.inputs), self._job)

    def _require_file(self, path: Path) -> Path:
        if not path.exists():
            raise InputError(f"{self.directory} is unfinished: it has no {path.name}. Repeat its `adapt` to resume it.")
        return path
