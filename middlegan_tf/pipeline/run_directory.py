"""The files of a run, and the rules for opening one."""

import contextlib
import csv
import hashlib
import importlib.metadata
import json
import shutil
import time
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import tensorflow as tf

from middlegan_tf.data.domain import Domain
from middlegan_tf.errors import InputError
from middlegan_tf.pipeline.migrations import migrate_identity
from middlegan_tf.serving.saved_models import list_versions
from middlegan_tf.settings import Architecture, ClassifierSettings, Settings, flatten_settings
from middlegan_tf.utils import progress
from middlegan_tf.utils.files import PARTIAL_PREFIX, write_atomically, write_text

# `predict` imports this module, and must not import Keras.
if TYPE_CHECKING:
    import keras

    from middlegan_tf.training.trainer import Trainer

FORMAT_VERSION = 1
LOCK_FILE_NAME = ".lock"
# The arrays of pseudo_labels.npz that describe its rows and columns. Every other one holds probabilities.
PSEUDO_LABEL_INDEX_KEYS = ("digests", "names", "class_names")


class RunDirectory:
    """The files of one version. `root` is the top level of the run, which holds what all its versions share."""

    SUGGESTED_IMAGES_NAME = "suggested_images"

    def __init__(self, path: str | Path, root: Path | None = None) -> None:
        self.path = path = Path(path).expanduser()
        self.root = root = root or path
        self.settings = path / "settings.json"
        self.history = path / "history.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.pseudo_labels = path / "pseudo_labels.npz"
        self.labeller_logits = path / "labeller_logits.npy"
        self.gans = path / "gan"
        self.classifier = path / "classifier.keras"
        self.labeller = path / "labeller.keras"
        self.predictions = path / "predictions.csv"
        self.report_html = path / "report.html"
        self.report_json = path / "report.json"
        self.report_images = path / "report_images.json"
        self.held_out = path / "held_out.npz"
        self.suggestions = path / "suggestions.json"
        self.serving = root / "serving"
        self.edge = root / "edge"
        self.inputs = root / "inputs.json"
        self.suggested_images = root / self.SUGGESTED_IMAGES_NAME
        self.versions = root / "versions"
        self.pending_version = root / "pending_version"

    def get_unknown_scorer_path(self, architecture: str) -> Path:
        return self.path / f"unknown_{architecture}.npz"

    def list_version_files(self) -> list[Path]:
        """The version's existing files and directories. report.json, which marks it as finished, is the last."""
        paths = [self.settings, self.history, self.checkpoints, self.tensorboard, self.pseudo_labels, self.gans]
        paths += [self.classifier, self.labeller, *map(self.get_unknown_scorer_path, typing.get_args(Architecture))]
        paths += [
            self.labeller_logits,
            self.predictions,
            self.held_out,
            self.suggestions,
            self.report_images,
            self.report_html,
        ]
        return [path for path in (*paths, self.report_json) if path.exists()]

    def read_settings(self) -> dict[str, Any]:
        try:
            record = read_json(self.settings)
            version = record["middlegan_format"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.path} is not a middlegan run: it has no valid settings.json.") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer middlegan. Upgrade to open it.")
        return record

    def update_choices(self, **choices: object) -> None:
        stored = self.read_settings()
        write_json(self.settings, {**stored, "chosen": {**stored.get("chosen", {}), **choices}})

    def read_classifier_config(self) -> ClassifierSettings:
        """The classifier's settings, as they were resolved."""
        return ClassifierSettings(**self.read_settings()["chosen"]["classifier"])

    def get_architecture(self) -> str:
        """The architecture of `classifier.keras`."""
        return self.read_settings()["settings"].get("architecture", Settings().architecture)

    def load_model(self, architecture: str) -> "keras.Model":
        """The stored float32 model of `architecture`."""
        import keras

        return keras.saving.load_model(self.get_model_path(architecture), compile=False)

    def get_model_path(self, architecture: str) -> Path:
        if architecture not in (architectures := typing.get_args(Architecture)):
            raise InputError(f"`architecture` should be one of {', '.join(architectures)}. Received {architecture!r}.")
        is_served = architecture == self.get_architecture()
        if (is_served or architecture == "labeller") and (
            path := self.classifier if is_served else self.labeller
        ).exists():
            return path
        if not self.classifier.exists():
            raise InputError(f"{self.path} is unfinished: it has no classifier.keras. Repeat its `adapt` to resume it.")
        raise InputError(
            f"{self.path} holds no {architecture} model. `adapt --architecture {architecture}` trains one."
        )

    def is_published(self) -> bool:
        """Whether this version has been exported to `serving`. Before any update, every SavedModel there is its own."""
        is_only_version = self.path == self.root and not self.versions.exists()
        return self.read_history().get("is_published", False) or (is_only_version and bool(list_versions(self.serving)))

    def read_history(self) -> dict[str, Any]:
        return read_json(self.history) if self.history.exists() else {"seconds": {}, "curves": {}}

    def update_history(self, key: str, value: object) -> None:
        write_json(self.history, {**self.read_history(), key: value})

    @contextlib.contextmanager
    def record_stage(self, name: str, seed: int = 0) -> Iterator["Trainer"]:
        """Yield a trainer that checkpoints here, and add the block's duration and loss curves to the history."""
        from middlegan_tf.training.trainer import Trainer

        trainer, start_time = Trainer(seed, self.checkpoints, self.tensorboard), time.monotonic()
        with progress.track_stage(name):
            yield trainer
        history = self.read_history()
        history["seconds"][name] = round(history["seconds"].get(name, 0) + time.monotonic() - start_time, 1)
        history["curves"] |= trainer.curves
        write_json(self.history, history)

    def read_pseudo_labels(self) -> dict[str, np.ndarray]:
        """Each stored model's probabilities for the target, whose rows are sorted by digest."""
        with np.load(self.pseudo_labels) as stored:
            return {name: stored[name] for name in stored.files if name not in PSEUDO_LABEL_INDEX_KEYS}

    def read_target_digests(self) -> np.ndarray:
        with np.load(self.pseudo_labels) as stored:
            return stored["digests"]

    def write_pseudo_labels(
        self, target: Domain, class_names: Sequence[str], probabilities: Mapping[str, np.ndarray]
    ) -> None:
        index = (target.digests, np.array(target.absolute_names), np.array(class_names))
        arrays: dict[str, Any] = {**dict(zip(PSEUDO_LABEL_INDEX_KEYS, index, strict=True)), **probabilities}
        with write_atomically(self.pseudo_labels) as path:
            np.savez_compressed(path, **arrays)

    def has_results_for(self, target: Domain) -> bool:
        """Whether the run is finished, and its results name the images as `target` does. Files may have moved."""
        if not self.report_json.exists():
            return False
        if digest := self.read_settings().get("target_names"):
            return digest == _digest_names(target)
        # 0.1.0 recorded the names in predictions.csv alone.
        with self.predictions.open(encoding="utf-8", newline="") as file:
            return [row["image"] for row in csv.DictReader(file)] == target.names

    def mark_results_for(self, target: Domain) -> None:
        write_json(self.settings, {**self.read_settings(), "target_names": _digest_names(target)})

    def check_identity(self, identity: dict[str, Any]) -> None:
        """Refuse a directory that holds anything but a run of this data and these settings."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Choose a new or empty directory for the run.")
        if all(entry.name.startswith((LOCK_FILE_NAME, PARTIAL_PREFIX, ".DS_Store")) for entry in self.path.glob("*")):
            return
        try:
            changes = self.list_differences(identity)
        except InputError as error:
            raise InputError(f"{error} Nothing was changed. Choose a new or empty directory.") from None
        if changes:
            advice = ", or run `middlegan update`" * all(change.startswith("target") for change in changes)
            raise InputError(f"{self.path} holds another run: {'; '.join(changes)}. Choose a new directory{advice}.")

    def list_differences(self, identity: dict[str, Any]) -> list[str]:
        """A description of each value of `identity` that is not the stored one. Each starts with its dotted key."""
        current = flatten_settings(json.loads(json.dumps(identity)))
        stored = migrate_identity(flatten_settings(self.read_settings()), current)
        return [
            f"{key} was {stored.get(key)!r} and is now {value!r}"
            for key, value in current.items()
            if stored.get(key) != value
        ]

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / LOCK_FILE_NAME, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another command is writing to {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def acquire_lock(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the directory exclusively for training, and create the run if it is new."""
        self.check_identity(identity)
        self.path.mkdir(parents=True, exist_ok=True)
        with self.hold_lock():
            self.check_identity(identity)
            if not self.settings.exists():
                versions = {name: importlib.metadata.version(name) for name in ("middlegan", "keras")}
                versions["tensorflow"] = tf.__version__
                write_json(self.settings, {"middlegan_format": FORMAT_VERSION, "versions": versions, **identity})
            # Incomplete writes of a killed command.
            for partial in list(self.path.rglob(f"{PARTIAL_PREFIX}*")):
                shutil.rmtree(partial, ignore_errors=True)
            yield


def _digest_names(target: Domain) -> str:
    return hashlib.sha256(ascii(target.absolute_names).encode() + target.digests.tobytes()).hexdigest()[:16]


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
