"""Checks of settings that need the registries or the data's profile."""

from collections.abc import Iterable

from middlegan_tf.classifier.config import check_classifier_settings, needs_gradient_steps
from middlegan_tf.models.registry import get_labelling_specs
from middlegan_tf.profiling.image_kind import ImageKind
from middlegan_tf.settings import ClassifierSettings, Settings


def check_settings(settings: Settings) -> None:
    """Refuse unknown backbones, and values outside a backbone's range."""
    get_labelling_specs(settings.labeller.backbone)
    check_classifier_settings(settings.classifier)


def describe_ineffective_settings(
    keys: Iterable[str], settings: Settings, config: ClassifierSettings, labeller_name: str, image_kind: ImageKind
) -> list[str]:
    """A warning for each cause that leaves some of the dotted `keys` without effect in this run."""
    uses_resnet = settings.fixbi.network == "resnet50" or (settings.fixbi.network == "auto" and image_kind != "small")
    serves_labeller = settings.architecture == "labeller"
    has_text_encoder = any(spec.load_text_encoder for spec in get_labelling_specs(settings.labeller.backbone))
    rules = [
        (settings.fakes == 0, ("gan.", "classifier.fake_share"), "`fakes` is 0"),
        (serves_labeller, ("classifier.",) + ("gan.",) * (settings.fakes is None), "`architecture` is 'labeller'"),
        (settings.gan.generator != "noise", ("gan.simplify",), "`gan.generator` is not 'noise'"),
        (labeller_name != "fixbi", ("fixbi.",), "the labeller is not `fixbi`"),
        (labeller_name == "fixbi" and not uses_resnet, ("fixbi.resnet_image_size",), "FixBi uses the small network"),
        (
            image_kind != "small",
            ("labeller.steps", "labeller.probe_steps", "labeller.image_size"),
            "these images are labelled from a frozen backbone's features",
        ),
        (image_kind != "photographs", ("labeller.backbone",), "these images are not labelled by `features`"),
        (
            labeller_name != "features" or not has_text_encoder,
            ("labeller.class_descriptions",),
            "only the labeller `features` reads text, with a `labeller.backbone` that includes siglip-base",
        ),
        (
            not serves_labeller and not needs_gradient_steps(config),
            (
                "classifier.steps",
                "classifier.learning_rate",
                "classifier.schedule",
                "classifier.batch_size",
                "classifier.augment",
            ),
            "the backbone is frozen and the head is closed-form; lower `classifier.frozen_blocks` to fine-tune",
        ),
    ]
    return [
        f"No effect: {', '.join(names)}, since {cause}."
        for applies, prefixes, cause in rules
        if applies and (names := [f"`{key}`" for key in keys if key.startswith(prefixes)])
    ]
