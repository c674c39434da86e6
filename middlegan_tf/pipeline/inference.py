"""Running and exporting a run's stored model. Where the model has an export, neither imports Keras."""

import functools
import hashlib
import importlib.metadata
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from middlegan_tf.data.domain import Domain, compute_batch_size
from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.data.stores import rebatch
from middlegan_tf.pipeline.predictions import IncompletePredictionsError, Predictions
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.serving import saved_models
from middlegan_tf.utils import progress

if TYPE_CHECKING:
    import keras

    from middlegan_tf.serving.signatures import Servable


class ServedModel:
    """The model of `architecture` in `directory`, behind the serving signatures.

    It is read from a SavedModel of the run if one holds this very model. Otherwise it is built from `model`, by default
    the stored one.
    """

    def __init__(self, directory: RunDirectory, architecture: str, model: "keras.Model | None" = None) -> None:
        settings = directory.read_settings()
        self.class_names, self.decoding = settings["class_names"], DecodingConfig(**settings["decoding"])
        self._directory, self._architecture, self._model = directory, architecture, model
        self._scorer_path = directory.get_unknown_scorer_path(architecture)
        self._digest = self._compute_digest()

    @property
    def image_size(self) -> int:
        return self._servable.size

    def predict(self, domain: Domain) -> Predictions:
        """Decodes without the cache, as the SavedModel does, so a result depends only on its image and this run."""
        store, size = domain.store.with_decoding(self.decoding), self.image_size
        rows, inverse = np.unique(domain.rows, return_inverse=True)
        outputs = {
            "probabilities": np.zeros((len(rows), len(self.class_names)), np.float32),
            "unknown_score": np.zeros(len(rows), np.float32),
            "is_unknown": np.zeros(len(rows), bool),
        }
        errors = dict[int, str]()
        with progress.create_bar("Predicting", len(rows), unit="image") as bar:
            for batch_rows, images in rebatch(store.decode_rows(rows, size, errors), compute_batch_size(size)):
                batch_outputs = self._servable.classify(images)
                for name, values in outputs.items():
                    values[np.searchsorted(rows, batch_rows)] = batch_outputs[name]
                bar.update(len(images))
        is_readable = ~np.isin(domain.rows, list(errors))
        probabilities, scores, mask = (values[inverse[is_readable]] for values in outputs.values())
        predictions = Predictions(domain.subset(is_readable).names, probabilities, self.class_names, scores, mask)
        if errors:
            unreadable = domain.subset(~is_readable)
            causes = [errors[row] for row in unreadable.rows]
            raise IncompletePredictionsError(list(zip(unreadable.names, causes, strict=True)), predictions)
        return predictions

    def export(self, model_base: Path) -> Path:
        """Write the next SavedModel version under `model_base`."""
        if version := saved_models.find_version(self._directory.serving, self._digest):
            return saved_models.copy_version(version, model_base)
        return saved_models.write_version(self._built_servable, model_base, self._digest)

    @functools.cached_property
    def _servable(self) -> "saved_models.LoadedVersion | Servable":
        version = saved_models.find_version(self._directory.serving, self._digest)
        return saved_models.LoadedVersion(version) if version else self._built_servable

    @functools.cached_property
    def _built_servable(self) -> "Servable":
        from middlegan_tf.models.optimization import build_inference_model
        from middlegan_tf.models.unknown_scorer import UnknownScorer
        from middlegan_tf.serving.signatures import Servable

        network = build_inference_model(self._model or self._directory.load_model(self._architecture))
        scorer = UnknownScorer.load(self._scorer_path) if self._scorer_path.exists() else None
        return Servable(network, self.class_names, self.decoding, scorer)

    def _compute_digest(self) -> str:
        """Identifies all that an export is made from. Both files are ZIP archives, which list their checksums."""
        parts = [importlib.metadata.version("middlegan"), self.class_names, self.decoding]
        for path in filter(Path.exists, (self._directory.get_model_path(self._architecture), self._scorer_path)):
            with zipfile.ZipFile(path) as archive:
                parts += [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()


def publish_model(model: ServedModel, directory: RunDirectory) -> Path:
    """Write the next SavedModel version into the run's own `serving` directory."""
    path = model.export(directory.serving)
    directory.update_history("is_published", True)
    return path
