"""The domains as the stages see them, and the target's pseudo-labels."""

import dataclasses

import numpy as np

from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.classifier.mixture import MixtureComponent, build_mixture
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.profiling.feature_extractors import FeatureExtractor

MAX_VALIDATION_IMAGE_COUNT = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingData:
    """`source` and `target` are sorted by content, since the order of a target's files could reveal its labels.

    Attributes:
        inputs: The domains in the user's order.
        source: The source.
        target: The target, and the labelled target images that it lacks.
        input_indices: The index in `target` of each image of `inputs.target`.
        validation_mask: The images of `target` that are held out, to compare settings on.
        unknown_mask: The images of `target` that belong to no class.
        unknown_scores: How unlike every class each image of `target` is.
    """

    inputs: Inputs
    source: LabelledDomain
    target: Domain
    input_indices: np.ndarray
    validation_mask: np.ndarray
    unknown_mask: np.ndarray
    unknown_scores: np.ndarray

    @property
    def labelled_mask(self) -> np.ndarray:
        """The images of `target` that the user has given a class."""
        return _find_images(self.target, self.inputs.labelled_target)

    @property
    def training_mask(self) -> np.ndarray:
        return ~(self.validation_mask | self.unknown_mask)


def _find_images(domain: Domain, images: Domain | None) -> np.ndarray:
    return np.isin(domain.digests, images.digests) if images else np.zeros(len(domain), bool)


def prepare_data(inputs: Inputs, seed: int, validation_fraction: float = 0) -> TrainingData:
    merged_target = inputs.merge_labelled_target().target
    order = np.argsort(merged_target.digests, kind="stable")
    target = merged_target.subset(order)
    mask = target.create_holdout_mask(min(validation_fraction, MAX_VALIDATION_IMAGE_COUNT / len(target)), seed)
    mask &= ~_find_images(target, inputs.labelled_target)
    source, input_indices = inputs.source.sample(len(inputs.source)), np.argsort(order)[: len(inputs.target)]
    unknown_mask = _find_images(target, inputs.unknown_target)
    return TrainingData(inputs, source, target, input_indices, mask, unknown_mask, np.zeros(len(target)))


@dataclasses.dataclass(frozen=True, eq=False)
class PseudoLabels:
    """The labeller's and the source-only model's probabilities for `data.target`.

    `logits` are those of the labeller's linear probe, if it has one.
    `model` is the labeller's own network, if it was built by this process and is to be served.
    """

    data: TrainingData
    probabilities: np.ndarray
    source_only: np.ndarray
    logits: np.ndarray | None = None
    model: ClassifierPredictor | None = None

    @property
    def train_target(self) -> LabelledDomain:
        """The target images to train on, with their most probable classes."""
        target = self.data.target.with_labels(self.probabilities.argmax(1), self.data.source.class_names)
        return target.subset(self.data.training_mask)

    def subsample_source(self, extractor: FeatureExtractor) -> "PseudoLabels":
        """These pseudo-labels, with only the source images that a linear head needs."""
        data = dataclasses.replace(self.data, source=extractor.subsample_source(self.data.source))
        return dataclasses.replace(self, data=data)

    def build_mixture(self, fakes: LabelledDomain | None, fake_fraction: float | None) -> list[MixtureComponent]:
        """The classifier's training data."""
        data, probabilities = self.data, self.probabilities[self.data.training_mask]
        labelled, logits = data.inputs.labelled_target, None if self.logits is None else self.logits[data.training_mask]
        return build_mixture(data.source, self.train_target, probabilities, fakes, fake_fraction, labelled, logits)
