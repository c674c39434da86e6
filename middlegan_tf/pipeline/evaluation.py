"""Scoring a finished model on labelled images, and replacing its estimated accuracy by the result."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.data.target_labels import read_target_labels, split_unknown
from middlegan_tf.errors import InputError
from middlegan_tf.evaluation import gallery
from middlegan_tf.evaluation.estimate import AccuracyEstimate, Basis, estimate_from_labels, revise_estimate
from middlegan_tf.evaluation.metrics import compute_metrics, compute_unknown_metrics
from middlegan_tf.evaluation.summary import apply_estimate
from middlegan_tf.pipeline import suggestions
from middlegan_tf.pipeline.held_out import NO_LABEL, HeldOutLabels
from middlegan_tf.pipeline.inference import ServedModel
from middlegan_tf.pipeline.predictions import Predictions
from middlegan_tf.pipeline.reports import edit_report_if_possible
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.versions import locate_version
from middlegan_tf.utils import progress

# Labelled images cover only some classes if they average this many a class, and miss this fraction of the target.
MIN_IMAGES_PER_CLASS, MAX_MISSING_FRACTION = 5, 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """The `predicted` labels of the images that have a class, and the digests and metrics of all the images."""

    digests: np.ndarray
    known: LabelledDomain
    predicted: np.ndarray
    metrics: dict[str, Any]
    image_size: int


def read_evaluation_set(
    specification: Any, class_names: Sequence[str], role: str = "The domain to evaluate on"
) -> LabelledDomain:
    """Labelled images, of which some but not all may be marked unknown."""
    domain = read_target_labels(specification, class_names, role)
    if not split_unknown(domain, class_names)[0]:
        raise InputError(f"{role}: every image is marked unknown. Add images of the source's classes.")
    return domain


def evaluate_model(model: ServedModel, domain: LabelledDomain) -> Evaluation:
    return evaluate_predictions(model.predict(domain), domain.with_decoding(model.decoding), model.image_size)


def evaluate_predictions(predictions: Predictions, domain: LabelledDomain, image_size: int) -> Evaluation:
    """Score the `predictions` for `domain` of a model whose input side is `image_size`."""
    unknown_mask = domain.labels == len(predictions.class_names)
    known = split_unknown(domain, predictions.class_names)[0]
    probabilities = predictions.probabilities[~unknown_mask]
    metrics = compute_metrics(known, probabilities)
    if unknown_mask.any():
        metrics["unknown"] = compute_unknown_metrics(unknown_mask, predictions.unknown_scores, predictions.unknown_mask)
    return Evaluation(suggestions.resolve_digests(domain), known, probabilities.argmax(1), metrics, image_size)


def estimate_on_new_images(
    directory: RunDirectory, domain: LabelledDomain, predicted: np.ndarray, basis: Basis
) -> AccuracyEstimate | None:
    correct_mask = _score_as_new_images(directory, domain, predicted)
    return estimate_from_labels(correct_mask, basis) if len(correct_mask) else None


def _score_as_new_images(directory: RunDirectory, domain: LabelledDomain, predicted: np.ndarray) -> np.ndarray:
    """Whether each of `predicted` is correct, with held-out labels for the images that the model trained on.

    A model repeats its pseudo-labels on those, so they would overstate its accuracy on new images.
    """
    labels = HeldOutLabels.read(directory.held_out).look_up(suggestions.resolve_digests(domain), predicted)
    return (labels == domain.labels)[labels != NO_LABEL]


def add_evaluation(
    directory: RunDirectory, summary: dict[str, Any], images: dict[str, Any], evaluation: Evaluation, basis: Basis
) -> None:
    """Add `evaluation` to a report's `summary` and `images`. It gives the estimate, as far as it is a random sample."""
    known, prior = evaluation.known, AccuracyEstimate(**summary["estimated_accuracy"])
    digests, predicted = evaluation.digests, evaluation.predicted
    estimate, cause = estimate_on_new_images(directory, known, predicted, basis), "the model trained on them"
    if suggestions.are_suggested(directory, digests, summary["images"]["target"]):
        mask = np.isin(suggestions.resolve_digests(known), digests[suggestions.find_random_sample(directory, digests)])
        correct_mask = _score_as_new_images(directory, known.subset(mask), predicted[mask])
        is_usable = prior.basis in ("validators", "random_labels") and len(correct_mask)
        estimate = revise_estimate(AccuracyEstimate(**summary["initial_accuracy"]), correct_mask) if is_usable else None
        cause = "most were suggested for being doubtful"
    elif basis == "evaluation" and _covers_few_classes(evaluation, summary["classes"]):
        estimate, cause = None, "they lack most of the target's classes"
    if not estimate:
        progress.log_message(f"These images leave the estimated accuracy as it is, since {cause}.")
    summary |= apply_estimate(summary, estimate or prior, summary["min_accuracy"]) | {"evaluation": evaluation.metrics}
    images["mistakes"] = gallery.collect_mistakes(known, evaluation.metrics, evaluation.image_size)


def record_evaluation(directory: RunDirectory, evaluation: Evaluation, min_accuracy: float | None) -> None:
    """Update the report of a finished run. One that can't be written to is left as it is."""
    directory = locate_version(directory)
    edit_report_if_possible(
        directory,
        min_accuracy,
        lambda summary, images: add_evaluation(directory, summary, images, evaluation, "evaluation"),
    )


def _covers_few_classes(evaluation: Evaluation, classes: Sequence[Mapping[str, Any]]) -> bool:
    """Whether classes without a labelled image are predicted far more often in the target than for these images."""
    absent_mask, counts = evaluation.known.class_counts == 0, np.array([row["adapted"] for row in classes])
    missing_fraction = counts[absent_mask].sum() / counts.sum() - absent_mask[evaluation.predicted].mean()
    is_large = len(evaluation.known) >= MIN_IMAGES_PER_CLASS * np.sum(~absent_mask)
    return bool(is_large and missing_fraction > MAX_MISSING_FRACTION)
