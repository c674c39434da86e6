"""The stages of one version of a run, in order."""

import numpy as np
import tensorflow as tf

from middlegan_tf.classifier.config import create_backbone, resolve_classifier_config
from middlegan_tf.classifier.inference import ClassifierPredictor, create_predictor
from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.labelling.registry import create_labeller
from middlegan_tf.pipeline import assessment, fake_stages, stages
from middlegan_tf.pipeline.durations import estimate_stage_seconds
from middlegan_tf.pipeline.job import Job
from middlegan_tf.pipeline.results import write_results
from middlegan_tf.pipeline.run_directory import RunDirectory, write_json
from middlegan_tf.pipeline.settings_checks import describe_ineffective_settings
from middlegan_tf.pipeline.training_data import PseudoLabels, prepare_data
from middlegan_tf.profiling.profile import DataProfile
from middlegan_tf.utils import progress, runtime

# The checkpoints that a finished version keeps, so that an update need not train the profile or the labeller again.
KEPT_CHECKPOINT_PREFIXES = ("probe_", "forward_", "reverse_", "source_only", "labeller")


def run_stages(job: Job, strategy: tf.distribute.Strategy, directory: RunDirectory) -> None:
    """Compute every result that `directory` does not hold yet."""
    with progress.track_run(estimate_stage_seconds(job.inputs, job.settings)) as clock:
        _run_tracked_stages(job, strategy, directory, clock)


def _run_tracked_stages(
    job: Job, strategy: tf.distribute.Strategy, directory: RunDirectory, clock: progress.RunClock
) -> None:
    settings, seed = job.settings, job.settings.seed
    data, backbone, fakes, selected_fakes = prepare_data(job.inputs, seed), None, None, None
    if job.custom_labeller and "labeller.backbone" not in job.explicit_keys:
        # Only validation needs features then. The classifier's backbone gives them without another download.
        backbone = create_backbone(settings.classifier, seed)
    progress.log_message(f"Device and precision: {runtime.describe_devices()}.")
    with strategy.scope():
        profile = stages.profile_data(data, settings, directory, backbone)
        clock.expected_seconds = estimate_stage_seconds(job.inputs, settings, profile.image_kind)
        built_in_labeller = create_labeller(settings, profile)
        warnings = _record_choices(job, "given" if job.custom_labeller else built_in_labeller.name, profile, directory)
        data = stages.detect_unknown(data, profile, settings, directory)
        labeller = job.custom_labeller or built_in_labeller
        pseudo_labels = stages.label_target(labeller, data, profile, seed, directory, settings.architecture)
        if settings.trains_gan:
            assessor = fake_stages.create_fake_assessor(pseudo_labels, profile, settings)
            needs_filtering = settings.architecture != "labeller" and not directory.classifier.exists()
            if needs_filtering and profile.image_kind == "photographs":
                fake_stages.extract_real_features(assessor, directory)
            fakes = fake_stages.generate_fakes(data.source, assessor, profile, settings, directory)
            if needs_filtering:
                selected_fakes = fake_stages.filter_fakes(fakes, assessor, profile, settings, directory)
        predictor, held_out_probabilities = _obtain_classifier(job, pseudo_labels, selected_fakes, profile, directory)
        assessed = assessment.assess_model(job, predictor, pseudo_labels, profile, directory)
        if not directory.classifier.exists():
            stages.finish_classifier(predictor, held_out_probabilities, assessed.estimate, pseudo_labels, directory)
    probabilities = stages.predict_target(predictor, data, seed, directory)
    write_results(job, predictor, probabilities, assessed, pseudo_labels, profile, fakes, warnings, directory)
    for path in directory.checkpoints.glob("*"):
        if path.suffix == ".npy" or not path.name.startswith(KEPT_CHECKPOINT_PREFIXES):
            path.unlink()


def _obtain_classifier(
    job: Job, pseudo_labels: PseudoLabels, fakes: LabelledDomain | None, profile: DataProfile, directory: RunDirectory
) -> tuple[ClassifierPredictor, np.ndarray | None]:
    """The model to serve. If it is trained now, also its held-out probabilities for the training target."""
    settings = job.settings
    if settings.architecture == "labeller":
        if not directory.classifier.exists():
            stages.store_held_out_labels(pseudo_labels, None, directory)
        return pseudo_labels.model or ClassifierPredictor(directory.load_model("labeller")), None
    if directory.classifier.exists():
        return create_predictor(
            directory.load_model("inception_v3"), directory.read_classifier_config(), settings.seed
        ), None
    previous = job.previous
    is_same_kind = previous and previous.read_settings()["chosen"].get("image_kind") == profile.image_kind
    previous_config = previous.read_classifier_config() if previous and is_same_kind else None
    trained = stages.select_classifier(pseudo_labels, fakes, profile, settings, previous_config, directory)
    directory.update_choices(classifier=trained.config.model_dump())
    stages.store_held_out_labels(pseudo_labels, trained.held_out_probabilities, directory)
    return trained.predictor, trained.held_out_probabilities


def _record_choices(job: Job, labeller_name: str, profile: DataProfile, directory: RunDirectory) -> list[str]:
    """Store and log what the profile decides. Returns a warning for each setting that it leaves without effect."""
    settings, kind = job.settings, profile.image_kind
    config = resolve_classifier_config(settings.classifier, kind, job.inputs.target.median_side)
    was_selected = labeller_name != "given" and settings.labeller.name == "auto"
    reason = profile.reason if was_selected else "it was requested"
    write_json(directory.settings, {**directory.read_settings(), "explicit_settings": job.explicit_keys})
    invariances = profile.augmentation_config.list_enabled()
    directory.update_choices(labeller=labeller_name, labeller_reason=reason, image_kind=kind, invariances=invariances)
    if not directory.classifier.exists():
        directory.update_choices(classifier=config.model_dump())
    warnings = describe_ineffective_settings(job.explicit_keys, settings, config, labeller_name, kind)
    progress.log_message("\n".join([f"Labeller: {labeller_name}, since {reason}.", *warnings]))
    return warnings
