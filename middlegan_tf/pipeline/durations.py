"""The expected duration of each stage, for the progress display: roughly as on 2 AVX2 cores, from an empty cache."""

from middlegan_tf.classifier.config import needs_gradient_steps, resolve_classifier_config
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.profiling.image_kind import MIN_DETAILED_SIDE, ImageKind
from middlegan_tf.profiling.source_sample import MAX_TARGET_IMAGE_COUNT, compute_initial_limit
from middlegan_tf.settings import Settings

# Per image.
LABELLER_FEATURE_SECONDS, CLASSIFIER_FEATURE_SECONDS, SMALL_PREDICTION_SECONDS = 0.2, 0.045, 0.003
# Per training step.
PROBE_STEP_SECONDS, LABELLER_STEP_SECONDS, GAN_STEP_SECONDS, CLASSIFIER_STEP_SECONDS = 0.05, 0.12, 0.04, 0.45
# The typical size of the converged source sample, relative to the first one.
SOURCE_GROWTH = 1.8


def estimate_stage_seconds(inputs: Inputs, settings: Settings, kind: ImageKind | None = None) -> dict[str, float]:
    """By the name of each stage that the run may reach, in order. An unknown `kind` is guessed from the image size."""
    source, target_count, labeller = inputs.source, len(inputs.target), settings.labeller
    is_small = labeller.name == "small" or (labeller.name == "auto" and source.median_side < MIN_DETAILED_SIDE)
    kind = kind or ("small" if is_small else "photographs")
    first_count = len(source.subsample_per_class(compute_initial_limit(len(source.class_names))))
    source_count = min(len(source), SOURCE_GROWTH * first_count)
    if kind == "small":
        profiling = PROBE_STEP_SECONDS * (2 * labeller.probe_steps + labeller.steps / 3)
        detection, labelling = 0.0, LABELLER_STEP_SECONDS * labeller.steps
    else:
        # The profile reads the target only to sample a large source.
        profiled_count = min(target_count, MAX_TARGET_IMAGE_COUNT) if first_count < len(source) else 0
        profiling = LABELLER_FEATURE_SECONDS * (source_count + profiled_count)
        detection, labelling = LABELLER_FEATURE_SECONDS * (target_count - profiled_count), 15
    seconds = {"Profiling the data": 3 + profiling, "Detecting unknown images": 3 + detection}
    seconds["Pseudo-labelling"] = 3 + labelling
    classifier_features = CLASSIFIER_FEATURE_SECONDS * (source_count + target_count)
    if settings.trains_gan:
        if kind == "photographs" and settings.architecture != "labeller":
            seconds["Extracting features"], classifier_features = classifier_features, 0.0
        gan_count = len(source.class_names) if settings.gan.per_class else 1
        seconds |= {"MiddleGAN": GAN_STEP_SECONDS * settings.gan.steps * gan_count, "Filtering the fakes": 10}
    prediction = 0.0
    if settings.architecture != "labeller":
        config = resolve_classifier_config(settings.classifier, kind, inputs.target.median_side)
        training = classifier_features
        if needs_gradient_steps(config):
            training = CLASSIFIER_STEP_SECONDS * config.steps
            prediction = (SMALL_PREDICTION_SECONDS if kind == "small" else CLASSIFIER_FEATURE_SECONDS) * target_count
        seconds["Training the classifier"] = 5 + training
    seconds |= {"Estimating the accuracy": 1, "Calibrating": 5, "Predicting": prediction}
    return seconds | {"Writing the report": 3, "Exporting": 6}
