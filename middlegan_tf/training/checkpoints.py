"""Checkpoints of unfinished training, as Keras weights files."""

import hashlib
import json
from pathlib import Path
from typing import Any

import keras
import numpy as np

from middlegan_tf.training.custom_step import CustomStepModel
from middlegan_tf.utils.files import write_atomically

CHECKPOINT_SUFFIX = ".weights.h5"
# The step and the mean of each metric, for every logged step.
Curve = list[dict[str, float]]


class Checkpoint(keras.Model):
    """The weights, optimizer state, random state and loss curve of one training.

    Keras keys each variable by its attribute path, which unlike a layer's generated name is the same in every process.
    """

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="checkpoint")
        self.model, self.built = model, True
        self.curve: Curve = []

    def write(self, directory: Path, name: str, curve: Curve) -> None:
        self.curve = curve
        with write_atomically(self._get_path(directory, name)) as path:
            self.save_weights(path)

    def restore(self, directory: Path, name: str) -> Curve:
        """Load the checkpoint into the model and return its curve, which is empty if there is no checkpoint."""
        if (path := self._get_path(directory, name)).exists():
            self.load_weights(path)
        return [dict(point) for point in self.curve]

    def save_own_variables(self, store: Any) -> None:
        store["curve"] = np.frombuffer(json.dumps(self.curve).encode(), np.uint8)
        store["seed_states"] = np.array([state.numpy() for state in self._list_seed_states()])

    def load_own_variables(self, store: Any) -> None:
        self.curve = json.loads(np.asarray(store["curve"]).tobytes())
        for state, value in zip(self._list_seed_states(), np.asarray(store["seed_states"]), strict=True):
            state.assign(value)

    def _list_seed_states(self) -> list[keras.Variable]:
        """Return the state of random layers such as dropout, which a weights file omits."""
        weight_ids = set(map(id, self.model.weights))
        return [variable for variable in self.model.variables if id(variable) not in weight_ids]

    def _get_path(self, directory: Path, name: str) -> Path:
        """The path has a digest of the variables' shapes, so the checkpoint of a different model is never loaded."""
        optimizers = self.model.optimizers if isinstance(self.model, CustomStepModel) else [self.model.optimizer]
        shapes = [[list(variable.shape) for variable in owner.variables] for owner in (self.model, *optimizers)]
        return directory / f"{name}-{hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}{CHECKPOINT_SUFFIX}"
