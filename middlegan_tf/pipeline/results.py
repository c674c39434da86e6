"""The results of a version: predictions, suggestions, the SavedModel and the report."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from middlegan_tf.classifier.inference import ClassifierPredictor
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.image_files import SERVED_FORMATS
from middlegan_tf.evaluation import gallery
from middlegan_tf.evaluation.estimate import DEFAULT_MIN_ACCURACY, AccuracyEstimate
from middlegan_tf.evaluation.summary import apply_estimate, describe_unserved_formats, summarize_predictions
from middlegan_tf.gan.storage import SavedGans
from middlegan_tf.labelling.active_learning import rank_images
from middlegan_tf.models.unknown_scorer import UnknownScorer
from middlegan_tf.pipeline import suggestions
from middlegan_tf.pipeline.assessment import Assessment
from middlegan_tf.pipeline.evaluation import add_evaluation, evaluate_predictions
from middlegan_tf.pipeline.held_out import NO_LABEL, HeldOutLabels
from middlegan_tf.pipeline.inference import ServedModel, publish_model
from middlegan_tf.pipeline.job import Job
from middlegan_tf.pipeline.predictions import Predictions
from middlegan_tf.pipeline.reports import write_report
from middlegan_tf.pipeline.run_directory import RunDirectory, read_json
from middlegan_tf.pipeline.training_data import PseudoLabels
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.utils import progress
from middlegan_tf.utils.files import write_text

MAX_CANDIDATE_COUNT = 3000


def write_results(
    job: Job,
    predictor: ClassifierPredictor,
    probabilities: np.ndarray,
    assessment: Assessment,
    pseudo_labels: PseudoLabels,
    profile: DataProfile,
    fakes: LabelledDomain | None,
    warnings: list[str],
    directory: RunDirectory,
) -> None:
    """Write every result, and publish the model unless the verdict is a failure. `probabilities` are the target's."""
    data, architecture = pseudo_labels.data, job.settings.architecture
    source, target, input_target = data.source, data.target, data.inputs.target
    predictions = Predictions(input_target.absolute_names, probabilities[data.input_indices], source.class_names)
    write_text(directory.predictions, predictions.to_csv())
    directory.write_pseudo_labels(target, source.class_names, directory.read_pseudo_labels())
    if unserved_formats := sorted(input_target.store.formats - SERVED_FORMATS):
        warnings = [*warnings, describe_unserved_formats(unserved_formats)]

    with directory.record_stage("Writing the report"):
        summary = summarize_predictions(
            source, target, pseudo_labels.source_only, probabilities, data.unknown_mask, data.unknown_scores
        )
        summary["warnings"] += warnings
        summary |= assessment.describe() | _describe_version(job, directory)
        summary["suggestions"] = _suggest_images(probabilities, pseudo_labels, profile, directory)
        summary |= {"latency_ms": {}, "fakes": None, "target_labelled": None, **directory.read_history()}
        min_accuracy = DEFAULT_MIN_ACCURACY if job.record.min_accuracy is None else job.record.min_accuracy
        summary = apply_estimate(summary, assessment.estimate, min_accuracy)
        features, image_size = predictor.extract_features, predictor.image_size
        sweep_size = job.settings.gan.image_size if profile.image_kind == "small" else image_size
        sweep = SavedGans(directory.gans).render_sweep(source, sweep_size)
        images = gallery.collect_images(summary, source, target, probabilities, fakes, features, image_size, sweep)
        if job.validation:
            validated = _predict_validation(predictor, job.validation, source.class_names, directory)
            evaluation = evaluate_predictions(validated, job.validation, image_size)
            add_evaluation(directory, summary, images, evaluation, "validation")
        elif directory.report_json.exists() and (earlier := read_json(directory.report_json)).get("evaluation"):
            # The target's files were renamed. The model is the same, and so is what labels have shown of it.
            summary = apply_estimate(summary, AccuracyEstimate(**earlier["estimated_accuracy"]), min_accuracy)
            summary["evaluation"] = earlier["evaluation"]
            images["mistakes"] = read_json(directory.report_images)["mistakes"]
    if summary["verdict"] != "failure" and not directory.is_published():
        with directory.record_stage("Exporting"):
            publish_model(ServedModel(directory, architecture, predictor.classifier), directory)
    write_report(directory, summary | directory.read_history(), images)
    directory.mark_results_for(input_target)
    estimate = summary["estimated_accuracy"]
    headline = "Estimated accuracy: {value:.1%} ({lower:.1%} to {upper:.1%}).".format(**estimate)
    progress.log_message("\n".join([f"{headline} Verdict: {summary['verdict']}.", *summary["warnings"]]))


def _predict_validation(
    predictor: ClassifierPredictor, domain: Domain, class_names: Sequence[str], directory: RunDirectory
) -> Predictions:
    """What the served model gives for `domain`, from the features that estimating the accuracy has computed."""
    architecture = directory.get_architecture()
    # A model of release 0.1.0 has no scorer.
    if not (scorer_path := directory.get_unknown_scorer_path(architecture)).exists():
        return ServedModel(directory, architecture, predictor.classifier).predict(domain)
    scorer = UnknownScorer.load(scorer_path)
    scores = domain.map_chunks(lambda chunk: scorer(predictor.extract_features(chunk)))
    return Predictions(domain.names, predictor(domain), class_names, scores, scores > scorer.threshold)


def _suggest_images(
    probabilities: np.ndarray, pseudo_labels: PseudoLabels, profile: DataProfile, directory: RunDirectory
) -> list[dict[str, Any]]:
    """Store the ranking of the images to label, and return its start for the report."""
    data = pseudo_labels.data
    # The target is sorted by digest, so its start is a random sample.
    first_indices = np.unique(data.target.digests, return_index=True)[1]
    indices = first_indices[~(data.labelled_mask | data.unknown_mask)[first_indices]][:MAX_CANDIDATE_COUNT]
    candidates, fitted_labels = data.target.subset(indices), probabilities[indices].argmax(1)
    labels = HeldOutLabels.read(directory.held_out).look_up(candidates.digests, fitted_labels)
    labels = np.where(labels == NO_LABEL, fitted_labels, labels)
    order, random_mask = np.zeros(0, int), np.zeros(0, bool)
    if candidates:
        opinions = [rows[indices] for rows in (pseudo_labels.probabilities, pseudo_labels.source_only, probabilities)]
        features = profile.feature_extractor.extract_features(candidates)
        order, random_mask = rank_images(features, opinions, suggestions.MAX_SUGGESTION_COUNT)
    ranked, class_names = candidates.subset(order), data.source.class_names
    predicted = ranked.with_labels(labels[order], class_names)
    confidences = probabilities[indices[order], labels[order]]
    return [
        {**dataclasses.asdict(each), "index": int(np.searchsorted(data.target.digests, np.uint64(each.digest)))}
        for each in suggestions.store_suggestions(directory, predicted, confidences, random_mask)
    ]


def _describe_version(job: Job, directory: RunDirectory) -> dict[str, Any]:
    """The keys that identify this version, and compare it with the earlier ones."""
    inputs, stored, versions, changed_fraction = job.inputs, directory.read_settings(), [], None
    if job.previous:
        report = read_json(job.previous.report_json)
        first = {"version": 1, "verdict": report["verdict"], "target_images": report["images"]["target"]}
        labelled_count = job.previous.read_settings()["target_labelled"]["images"]
        first |= {"estimated_accuracy": None, "labelled_images": labelled_count, "changed_fraction": None}
        versions = report.get("versions", [first])
        before, after = _read_predicted_labels(job.previous), _read_predicted_labels(directory)
        if shared := before.keys() & after.keys():
            changed_fraction = float(np.mean([before[image] != after[image] for image in shared]))
    version = {
        "version": len(versions) + 1,
        "target_images": len(inputs.target),
        "labelled_images": len(inputs.labelled_target or ()) + len(inputs.unknown_target or ()),
        "changed_fraction": changed_fraction,
    }
    return {
        "version": version["version"],
        "versions": [*versions, version],
        "run_id": f"{stored['source']['fingerprint']}-{stored['target']['fingerprint']}-{version['version']}",
        "chosen": stored["chosen"],
        "architecture": job.settings.architecture,
        "evaluation": None,
    }


def _read_predicted_labels(directory: RunDirectory) -> dict[str, str]:
    rows = csv.DictReader(io.StringIO(directory.predictions.read_text(encoding="utf-8")))
    return {row["image"]: row["label"] for row in rows}
