"""Selecting the served classifier by its agreement with the labeller on held-out target images."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.classifier.config import (
    build_classifier,
    create_backbone,
    needs_gradient_steps,
    resolve_classifier_config,
)
from middlegan_tf.classifier.fine_tuning import fit_classifier
from middlegan_tf.classifier.head import fit_linear_head
from middlegan_tf.classifier.inference import ClassifierPredictor, create_predictor
from middlegan_tf.classifier.mixture import MixtureComponent
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.models.feature_cache import CachedFeatures
from middlegan_tf.profiling.image_kind import ImageKind
from middlegan_tf.settings import ClassifierSettings
from middlegan_tf.training.trainer import Trainer
from middlegan_tf.utils import progress

# Multiples of the default ridge penalty. A tie goes to the lowest, which reproduces the pseudo-labels best.
PENALTY_FACTORS = (1, 3, 10)
# The pseudo-labelled images that fine-tuning does not train on.
HELD_OUT_FRACTION, MAX_HELD_OUT_IMAGE_COUNT = 0.1, 1000


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedClassifier:
    """
    Attributes:
        config: The resolved settings that it was trained under.
        predictor: Runs it, from the feature cache where that gives the export's numbers.
        held_out_probabilities: For each pseudo-labelled image, the uncalibrated probabilities of a model that trained
            on no copy of that image, or NaN if there is no such model.
    """

    config: ClassifierSettings
    predictor: ClassifierPredictor
    held_out_probabilities: np.ndarray

    @property
    def classifier(self) -> keras.Model:
        return self.predictor.classifier


def train_best_classifier(
    mixture: Sequence[MixtureComponent],
    class_count: int,
    settings: ClassifierSettings,
    image_kind: ImageKind,
    augmentation_config: AugmentationConfig,
    trainer: Trainer,
    previous_config: ClassifierSettings | None = None,
) -> TrainedClassifier:
    """Train the candidates that `settings` leaves open, and return the one that agrees best with the pseudo-labels.

    For photographs these are closed-form heads under several penalties and, on a GPU, the fully fine-tuned network.

    Args:
        mixture: The training data. Exactly one component is pseudo-labelled.
        class_count: The number of classes.
        settings: The user's settings, unresolved. Only values that are `None` are selected here.
        image_kind: Decides the candidates.
        augmentation_config: The augmentations that preserve the classes.
        trainer: Provides the seed, checkpoints and logs.
        previous_config: The `config` of an earlier result. It is used as it is, and nothing is selected.
    """
    target, settings = _get_target(mixture), previous_config or settings
    config = resolve_classifier_config(settings, image_kind, target.domain.median_side)
    if needs_gradient_steps(config):
        return _train_by_gradient_steps(mixture, class_count, config, augmentation_config, trainer)
    assert config.ridge
    penalties = [round(factor * config.ridge, 6) for factor in PENALTY_FACTORS]
    frozen = _train_in_closed_form(
        mixture, class_count, config, [settings.ridge] if settings.ridge else penalties, trainer
    )
    # In the minutes that a CPU can spare, fine-tuning does not overtake the closed-form head.
    if settings.frozen_blocks is not None or not has_gpu():
        return frozen
    mask = _create_held_out_mask(mixture, trainer.seed)
    if not mask.any():
        return frozen
    fine_tuning_config = frozen.config.model_copy(update={"frozen_blocks": 0})
    fine_tuned = _train_by_gradient_steps(mixture, class_count, fine_tuning_config, augmentation_config, trainer)
    frozen_agreement, fine_tuned_agreement = (
        _compute_agreement(each.held_out_probabilities[mask], target.labels[mask]) for each in (frozen, fine_tuned)
    )
    progress.log_message(
        f"Agreement with the labeller on {mask.sum()} held-out images: "
        f"{frozen_agreement:.1%} with a frozen backbone, {fine_tuned_agreement:.1%} fine-tuned."
    )
    return fine_tuned if fine_tuned_agreement > frozen_agreement else frozen


def may_fine_tune(settings: ClassifierSettings) -> bool:
    """Whether `train_best_classifier` may take gradient steps on photographs, under the unresolved `settings`."""
    config = resolve_classifier_config(settings, "photographs", side=0)
    return needs_gradient_steps(config) or (settings.frozen_blocks is None and has_gpu())


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _get_target(mixture: Sequence[MixtureComponent]) -> MixtureComponent:
    (target,) = (component for component in mixture if component.is_pseudo_labelled)
    return target


def _compute_agreement(probabilities: np.ndarray, pseudo_labels: np.ndarray) -> float:
    return float(np.mean(probabilities.argmax(1) == pseudo_labels))


def _train_in_closed_form(
    mixture: Sequence[MixtureComponent],
    class_count: int,
    config: ClassifierSettings,
    penalties: Sequence[float],
    trainer: Trainer,
) -> TrainedClassifier:
    """The head under that of `penalties` whose leave-one-out predictions agree best with the pseudo-labels."""
    classifier, target = build_classifier(class_count, config, trainer.seed), _get_target(mixture)
    features = CachedFeatures(create_backbone(config, trainer.seed), classifier)
    head = fit_linear_head(classifier, mixture, config, trainer.seed, features)
    fitted_mask = np.isin(target.domain.digests, head.digests)
    fitted, held_out = target.subset(fitted_mask), {}
    for penalty in penalties:
        head.set_penalty(penalty)
        held_out[penalty] = head.predict_held_out(fitted.domain.digests)
    best_penalty = max(penalties, key=lambda penalty: _compute_agreement(held_out[penalty], fitted.labels))
    head.set_penalty(best_penalty)
    head.copy_weights(classifier)
    predictor = create_predictor(classifier, config, trainer.seed, features=features)
    probabilities = np.empty((len(fitted_mask), class_count), np.float32)
    probabilities[fitted_mask] = held_out[best_penalty]
    if not fitted_mask.all():
        probabilities[~fitted_mask] = trainer.predict("held_out", predictor, target.domain.subset(~fitted_mask))
    return TrainedClassifier(config.model_copy(update={"ridge": best_penalty}), predictor, probabilities)


def _train_by_gradient_steps(
    mixture: Sequence[MixtureComponent],
    class_count: int,
    config: ClassifierSettings,
    augmentation_config: AugmentationConfig,
    trainer: Trainer,
) -> TrainedClassifier:
    classifier, target = build_classifier(class_count, config, trainer.seed), _get_target(mixture)
    mask = _create_held_out_mask(mixture, trainer.seed)
    training_mixture = [target.subset(~mask) if each is target else each for each in mixture]
    fit_classifier(classifier, training_mixture, config, augmentation_config, trainer)
    predictor = create_predictor(classifier, config, trainer.seed)
    probabilities = np.full((len(mask), class_count), np.nan, np.float32)
    if mask.any():
        probabilities[mask] = predictor(target.domain.subset(mask))
    return TrainedClassifier(config, predictor, probabilities)


def _create_held_out_mask(mixture: Sequence[MixtureComponent], seed: int) -> np.ndarray:
    """Rows of the pseudo-labelled component whose images are in no other component."""
    target = _get_target(mixture).domain
    mask = target.create_holdout_mask(min(HELD_OUT_FRACTION, MAX_HELD_OUT_IMAGE_COUNT / len(target)), seed)
    for component in mixture:
        if not component.is_pseudo_labelled:
            mask &= ~np.isin(target.digests, component.domain.digests)
    return mask
