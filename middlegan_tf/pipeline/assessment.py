"""The stage that estimates the served model's accuracy on new target images."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler, normalize

from middlegan_tf.classifier.config import needs_gradient_steps
from middlegan_tf.classifier.head import MIN_IMAGES_PER_CLASS
from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.data.target_labels import split_unknown
from middlegan_tf.evaluation import accuracy_model
from middlegan_tf.evaluation.estimate import AccuracyEstimate, revise_estimate
from middlegan_tf.evaluation.validators import ValidationData, predict_calibrated
from middlegan_tf.labelling.blank_frames import detect_blank_target_frames
from middlegan_tf.labelling.correction import LabelCorrection
from middlegan_tf.models.ridge import fit_ridge_probe
from middlegan_tf.pipeline.evaluation import estimate_on_new_images
from middlegan_tf.pipeline.held_out import NO_LABEL, HeldOutLabels
from middlegan_tf.pipeline.job import Job
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.training_data import PseudoLabels
from middlegan_tf.profiling.profile import DataProfile

MAX_SOURCE_IMAGE_COUNT, MIN_TARGET_IMAGE_COUNT, IMAGES_PER_CLASS = 2000, 1000, 4


@dataclasses.dataclass(frozen=True, eq=False)
class Assessment:
    """
    Attributes:
        estimate: The served model's accuracy.
        source_only_estimate: The source-only model's accuracy.
        scores: The validators' scores of the labeller, by name.
        image_count: The number of target images that they rest on.
        agrees: For each held-out image, whether the served model predicts the labeller's class.
    """

    estimate: AccuracyEstimate
    source_only_estimate: AccuracyEstimate
    scores: dict[str, float]
    image_count: int
    agrees: np.ndarray

    def describe(self) -> dict[str, Any]:
        """Its keys in report.json, apart from those that follow from `estimate`."""
        agreement = {"value": float(self.agrees.mean()), "images": len(self.agrees)} if len(self.agrees) else None
        validators = [
            {"name": each.name, "description": each.description, "good": each.good}
            | {"value": self.scores[each.name], "images": self.image_count}
            for each in accuracy_model.VALIDATORS
        ]
        return {
            "initial_accuracy": dataclasses.asdict(self.estimate),
            "source_only_accuracy": dataclasses.asdict(self.source_only_estimate),
            "labeller_agreement": agreement,
            "validators": validators,
        }


def assess_model(
    job: Job, predictor: ClassifierPredictor, pseudo_labels: PseudoLabels, profile: DataProfile, directory: RunDirectory
) -> Assessment:
    """Estimate the accuracy from the validators, and then from any labels that are a random sample."""
    with directory.record_stage("Estimating the accuracy"):
        target = pseudo_labels.train_target
        held_out = HeldOutLabels.read(directory.held_out).look_up(target.digests, np.full(len(target), NO_LABEL))
        agrees = (held_out == target.labels)[held_out != NO_LABEL]
        validation_data = collect_validation_data(pseudo_labels, profile)
        scores, image_count = accuracy_model.compute_scores(validation_data), len(validation_data.target_labels)
        model = accuracy_model.select_model(profile.image_kind)
        labeller_estimate = accuracy_model.estimate_labeller_accuracy(model, scores, image_count)
        source, sample = pseudo_labels.data.source.sample(MAX_SOURCE_IMAGE_COUNT), target.sample(MIN_TARGET_IMAGE_COUNT)
        # Blank frames stay unmasked only in a target without other images. They have no class, yet models can agree.
        if detect_blank_target_frames(source, sample, job.settings.labeller.image_size).all():
            labeller_estimate = dataclasses.replace(labeller_estimate, value=0.0, lower=0.0, upper=0.0)
        labeller_estimate = revise_estimate(labeller_estimate, _list_random_outcomes(job, directory))
        estimate = accuracy_model.estimate_relative_accuracy(labeller_estimate, agrees, is_distilled=True)
        source_only_agrees = _compare_source_only(job, predictor, pseudo_labels, profile, directory)
        source_only_estimate = accuracy_model.estimate_relative_accuracy(labeller_estimate, source_only_agrees)
        if job.validation:
            known = split_unknown(job.validation, target.class_names)[0]
            estimate = estimate_on_new_images(directory, known, predictor(known).argmax(1), "validation") or estimate
    return Assessment(estimate, source_only_estimate, scores, image_count, agrees)


def _compare_source_only(
    job: Job, predictor: ClassifierPredictor, pseudo_labels: PseudoLabels, profile: DataProfile, directory: RunDirectory
) -> np.ndarray:
    """For some target images, whether a model without adaptation predicts the labeller's class.

    On a frozen backbone that model is the served one with a head from the source alone. Otherwise it is the profile's.
    """
    data, target = pseudo_labels.data, pseudo_labels.train_target
    if job.settings.architecture == "labeller" or needs_gradient_steps(directory.read_classifier_config()):
        return pseudo_labels.source_only[data.training_mask].argmax(1) == target.labels
    source = profile.feature_extractor.subsample_source(data.source)
    source = source.subsample_per_class(MIN_IMAGES_PER_CLASS).sample(MAX_SOURCE_IMAGE_COUNT)
    target = target.sample(MIN_TARGET_IMAGE_COUNT)
    source_features, features = map(predictor.extract_features, (source, target))
    scaler = StandardScaler().fit(np.concatenate([source_features, features]))
    probe = fit_ridge_probe(normalize(scaler.transform(source_features)), source.labels, len(source.class_names))
    return probe(normalize(scaler.transform(features))).argmax(1) == target.labels


def _list_random_outcomes(job: Job, directory: RunDirectory) -> np.ndarray:
    """For each randomly chosen labelled image, whether the labeller is right when its label is held out."""
    if not job.inputs.labelled_target:
        return np.zeros(0, bool)
    correct_mask = directory.read_history()["target_labelled"].get("correct_mask", [])
    labels = [job.record.labels.get(digest) for digest in job.inputs.labelled_target.digests.tolist()]
    pairs = zip(labels, correct_mask, strict=False)
    return np.array([is_correct for label, is_correct in pairs if label and label.is_random], bool)


def collect_validation_data(pseudo_labels: PseudoLabels, profile: DataProfile) -> ValidationData:
    """Samples of the source and of the known target images."""
    data, extractor = pseudo_labels.data, profile.feature_extractor
    class_count, labelled = len(data.source.class_names), data.inputs.labelled_target
    source = extractor.subsample_source(data.source).sample(max(MAX_SOURCE_IMAGE_COUNT, IMAGES_PER_CLASS * class_count))
    # Without copies, which would put one image in several folds.
    source = source.subset(np.unique(source.digests, return_index=True)[1])
    target = pseudo_labels.train_target
    target = target.subset(np.unique(target.digests, return_index=True)[1])
    target = target.sample(max(MIN_TARGET_IMAGE_COUNT, IMAGES_PER_CLASS * class_count))
    source_features, features = map(extractor.extract_features, (source, target))
    if labelled:
        features = np.concatenate([features, extractor.extract_features(labelled)])
    reference = predict_calibrated(source_features, source.labels, features, class_count)
    if labelled:
        # Otherwise every mistake of the source that the user's labels mend would count against the model.
        reference = LabelCorrection(reference, features).correct(np.arange(len(target), len(features)), labelled.labels)
    return ValidationData(
        source_features, source.labels, features[: len(target)], target.labels, reference[: len(target)]
    )
