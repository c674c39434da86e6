"""The labeller protocol, and what the built-in labellers share."""

import abc
from typing import Any, ClassVar, Protocol, runtime_checkable

import keras
import numpy as np

from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.readers import read_labelled, read_unlabelled
from middlegan_tf.models.inference import Predictor
from middlegan_tf.profiling.profile import DataProfile, create_profile
from middlegan_tf.settings import LabellerSettings, resolve_settings
from middlegan_tf.training.trainer import Trainer


@runtime_checkable
class Labeller(Protocol):
    def fit(self, source: LabelledDomain, target: Domain, trainer: Trainer) -> Predictor:
        """A function from a domain to class probabilities, adapted to `target`."""


@runtime_checkable
class ServablePredictor(Protocol):
    """A labeller's predictor that can also be served."""

    def build_classifier(self) -> keras.Model:
        """A float32 model from RGB images in [-1, 1] to probabilities, whose linear head is named "logits"."""

    def extract_head_features(self, domain: Domain) -> np.ndarray:
        """The input of that head, in the precision of training."""


class BuiltInLabeller(abc.ABC):
    """A labeller that `labeller.name` can select. Called on two domains, it returns the target's probabilities.

    Args:
        settings: Its section of the settings.
        profile: The data's profile. By default `fit` creates it.
    """

    name: ClassVar[str]
    settings_section: ClassVar[str] = "labeller"
    settings_class: ClassVar[type] = LabellerSettings

    def __init__(self, settings: Any = None, profile: DataProfile | None = None) -> None:
        self.settings, self.profile = settings or self.settings_class(), profile

    def __call__(self, source: Any, target: Any) -> np.ndarray:
        target = read_unlabelled(target)
        return self.fit(read_labelled(source), target, Trainer())(target)

    def export_settings(self) -> dict[str, Any]:
        """The settings of a run that select this labeller."""
        return {self.settings_section: self.settings.model_dump(exclude_unset=True), "labeller.name": self.name}

    def fit(self, source: LabelledDomain, target: Domain, trainer: Trainer) -> Predictor:
        # Training sees images in the order of their content. The order of a target's files could reveal its labels.
        source, target = source.sample(len(source)), target.sample(len(target))
        profile = self.profile or create_profile(
            source, target, resolve_settings(self.export_settings()).labeller, trainer
        )
        return self._fit(source, target, profile, trainer)

    @abc.abstractmethod
    def _fit(self, source: LabelledDomain, target: Domain, profile: DataProfile, trainer: Trainer) -> Predictor: ...
