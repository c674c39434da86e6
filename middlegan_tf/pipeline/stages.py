"""The stages of an adaptation. Each is a function of explicit inputs, and stores its result in a run directory."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from middlegan_tf.classifier.calibration import calibrate_temperature
from middlegan_tf.classifier.config import build_classifier
from middlegan_tf.classifier.fine_tuning import fit_classifier
from middlegan_tf.classifier.head import refit_linear_head
from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.classifier.mixture import MixtureComponent
from middlegan_tf.classifier.selection import TrainedClassifier, may_fine_tune, train_best_classifier
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.data.labels import encode_one_hot
from middlegan_tf.evaluation.estimate import AccuracyEstimate
from middlegan_tf.labelling.base import BuiltInLabeller, Labeller, ServablePredictor
from middlegan_tf.labelling.correction import LabelCorrection
from middlegan_tf.labelling.features import FeaturePredictor
from middlegan_tf.labelling.unknown import detect_unknown_images
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inference import Predictor
from middlegan_tf.models.unknown_scorer import fit_unknown_scorer
from middlegan_tf.pipeline.held_out import NO_LABEL, HeldOutLabels
from middlegan_tf.pipeline.run_directory import RunDirectory
from middlegan_tf.pipeline.training_data import PseudoLabels, TrainingData
from middlegan_tf.profiling.profile import DataProfile, create_profile
from middlegan_tf.settings import Architecture, ClassifierSettings, Settings
from middlegan_tf.utils.files import write_atomically

CALIBRATION_IMAGE_COUNT = 1000


def profile_data(
    data: TrainingData, settings: Settings, directory: RunDirectory, backbone: Backbone | None = None
) -> DataProfile:
    """Select the image kind and the augmentations, and train the source-only model."""
    # Only gradient steps use flips.
    test_flips = settings.labeller.name == "fixbi" or may_fine_tune(settings.classifier)
    with directory.record_stage("Profiling the data", settings.seed) as trainer:
        return create_profile(data.source, data.target, settings.labeller, trainer, backbone, test_flips)


def detect_unknown(
    data: TrainingData, profile: DataProfile, settings: Settings, directory: RunDirectory
) -> TrainingData:
    """`data` with the target images that belong to no class masked. The user's labels override the detector."""
    with directory.record_stage("Detecting unknown images"):
        scores, detected_mask = detect_unknown_images(data.source, data.target, profile, settings.labeller)
    mask = data.unknown_mask | (detected_mask & ~data.labelled_mask)
    if mask[data.input_indices].all():
        mask = data.unknown_mask
    return dataclasses.replace(data, unknown_mask=mask, unknown_scores=scores)


def label_target(
    labeller: Labeller,
    data: TrainingData,
    profile: DataProfile,
    seed: int,
    directory: RunDirectory,
    architecture: Architecture | None = None,
) -> PseudoLabels:
    """Pseudo-label the target, unless `directory` holds the result already.

    Given the `architecture` that the run will serve, it also builds the labeller's own network, if there is one.
    One that is not served is stored now. One that is served is stored as the classifier, and until then is refitted.
    """
    model = logits = None
    if not directory.pseudo_labels.exists() or (architecture == "labeller" and not directory.classifier.exists()):
        with directory.record_stage("Pseudo-labelling", seed) as trainer:
            source_only = trainer.predict("source_only", profile.source_only, data.target)
            target = data.inputs.target
            # A user's labeller may hold a row for each image of the whole target.
            if isinstance(labeller, BuiltInLabeller):
                target = target.subset(~data.unknown_mask[data.input_indices])
            predictor = labeller.fit(data.inputs.source, target, trainer)
            baselines = {
                name: trainer.predict(name, baseline, data.target)
                for name, baseline in getattr(predictor, "baselines", {}).items()
            }
            if isinstance(predictor, FeaturePredictor):
                logits = trainer.predict("labeller_logits", predictor.compute_logits, data.target)
                probabilities = predictor.convert_logits(logits, data.target)
            else:
                probabilities = trainer.predict("labeller", predictor, data.target)
            # A user's function has no prediction for a labelled image from outside the target.
            probabilities = np.where(np.isnan(probabilities), source_only, probabilities)
            if data.inputs.labelled_target:
                baselines["before_labels"] = probabilities
                probabilities = _apply_target_labels(probabilities, data, profile, directory)
            if architecture and isinstance(predictor, ServablePredictor):
                pseudo_labels = PseudoLabels(data, probabilities, source_only)
                model = _build_labeller(predictor, pseudo_labels, profile)
                if architecture != "labeller":
                    _store_model(model, directory.labeller, "labeller", pseudo_labels, directory)
            arrays = {"source_only": source_only, **baselines, "pseudo_labels": probabilities}
            if logits is not None:
                with write_atomically(directory.labeller_logits) as path:
                    np.save(path, logits)
            directory.write_pseudo_labels(data.target, data.source.class_names, arrays)
    stored = directory.read_pseudo_labels()
    logits = np.load(directory.labeller_logits) if directory.labeller_logits.exists() else None
    model = model if architecture == "labeller" else None
    return PseudoLabels(data, stored["pseudo_labels"], stored["source_only"], logits, model)


def _build_labeller(
    predictor: ServablePredictor, pseudo_labels: PseudoLabels, profile: DataProfile
) -> ClassifierPredictor:
    model = ClassifierPredictor(predictor.build_classifier(), predictor.extract_head_features)
    if pseudo_labels.data.inputs.labelled_target:
        # The labeller itself never saw the user's target labels.
        refit_linear_head(model, pseudo_labels.subsample_source(profile.feature_extractor).build_mixture(None, 0))
    return model


def _store_model(
    predictor: ClassifierPredictor, path: Path, name: str, pseudo_labels: PseudoLabels, directory: RunDirectory
) -> None:
    """Store the model of the architecture `name`, after its latency and its scorer of unknown images."""
    data, scorer_path = pseudo_labels.data, directory.get_unknown_scorer_path(name)
    if not scorer_path.exists():
        unknown_target = data.target.subset(data.unknown_mask) or None
        scores = np.where(data.labelled_mask, -np.inf, data.unknown_scores)[data.training_mask]
        domains = (data.source, pseudo_labels.train_target, unknown_target)
        fit_unknown_scorer(predictor.extract_features, *domains, scores).save(scorer_path)
    latencies = directory.read_history().get("latency_ms", {})
    if name not in latencies:
        directory.update_history("latency_ms", {**latencies, name: predictor.measure_latency()})
    with write_atomically(path) as temporary_path:
        predictor.classifier.save(temporary_path)


def _apply_target_labels(
    probabilities: np.ndarray, data: TrainingData, profile: DataProfile, directory: RunDirectory
) -> np.ndarray:
    labelled, digests = data.inputs.labelled_target, data.target.digests
    assert labelled
    correction = LabelCorrection(probabilities, profile.feature_extractor.extract_features(data.target))
    indices = np.searchsorted(digests, labelled.digests)
    directory.update_history("target_labelled", dataclasses.asdict(correction.cross_validate(indices, labelled.labels)))
    corrected = correction.correct(indices, labelled.labels)
    labelled_mask = data.labelled_mask
    labels = labelled.labels[np.searchsorted(labelled.digests, digests[labelled_mask])]
    corrected[labelled_mask] = encode_one_hot(labels, corrected.shape[1])
    return corrected


def train_classifier(
    mixture: Sequence[MixtureComponent],
    class_count: int,
    config: ClassifierSettings,
    augmentation_config: AugmentationConfig,
    seed: int,
    directory: RunDirectory,
    classifier: keras.Model | None = None,
) -> keras.Model:
    """Train `classifier`, by default a new one, on `mixture`."""
    with directory.record_stage("Training the classifier", seed) as trainer:
        classifier = classifier or build_classifier(class_count, config, seed)
        fit_classifier(classifier, mixture, config, augmentation_config, trainer)
    return classifier


def select_classifier(
    pseudo_labels: PseudoLabels,
    fakes: LabelledDomain | None,
    profile: DataProfile,
    settings: Settings,
    previous_config: ClassifierSettings | None,
    directory: RunDirectory,
) -> TrainedClassifier:
    """Train the classifier that agrees best with the labeller, or else the one of `previous_config`."""
    if not may_fine_tune(previous_config or settings.classifier):
        pseudo_labels = pseudo_labels.subsample_source(profile.feature_extractor)
    mixture, config = pseudo_labels.build_mixture(fakes, settings.classifier.fake_share), settings.classifier
    class_count = pseudo_labels.probabilities.shape[1]
    with directory.record_stage("Training the classifier", settings.seed) as trainer:
        return train_best_classifier(
            mixture, class_count, config, profile.image_kind, profile.augmentation_config, trainer, previous_config
        )


def store_held_out_labels(
    pseudo_labels: PseudoLabels, held_out_probabilities: np.ndarray | None, directory: RunDirectory
) -> None:
    """`held_out_probabilities` has a row per image of the training target. The labeller's network needs none."""
    data = pseudo_labels.data
    digests, labels = data.target.digests[:0], np.zeros(0, int)
    if held_out_probabilities is not None:
        digests = data.target.digests[data.training_mask]
        labels = np.where(np.isnan(held_out_probabilities[:, 0]), NO_LABEL, held_out_probabilities.argmax(1))
    # A later entry replaces an earlier one of the same image.
    source_digests, labelled_digests = data.source.digests, data.target.digests[data.labelled_mask]
    HeldOutLabels(
        np.concatenate([digests, source_digests, labelled_digests]),
        np.concatenate([labels, np.full(len(source_digests) + len(labelled_digests), NO_LABEL)]),
    ).write(directory.held_out)


def finish_classifier(
    predictor: ClassifierPredictor,
    held_out_probabilities: np.ndarray | None,
    estimate: AccuracyEstimate,
    pseudo_labels: PseudoLabels,
    directory: RunDirectory,
) -> None:
    """Calibrate the served model's confidence on new images to `estimate`, and store it."""
    with directory.record_stage("Calibrating"):
        probabilities = held_out_probabilities
        if probabilities is None or np.isnan(probabilities).all():
            probabilities = predictor(pseudo_labels.train_target.sample(CALIBRATION_IMAGE_COUNT))
        # The centre of a Wilson interval, since a few labels that are all correct do not justify certainty.
        accuracy = (estimate.lower + estimate.upper) / 2 if estimate.basis == "validation" else estimate.value
        calibrate_temperature(predictor.classifier, probabilities[~np.isnan(probabilities[:, 0])], accuracy)
        _store_model(predictor, directory.classifier, directory.get_architecture(), pseudo_labels, directory)


def predict_target(predictor: Predictor, data: TrainingData, seed: int, directory: RunDirectory) -> np.ndarray:
    """The classifier's probabilities for `data.target`."""
    with directory.record_stage("Predicting", seed) as trainer:
        return trainer.predict("classifier", predictor, data.target)
