"""Comparing a run that an earlier release stored with the command that is to resume it."""

from collections.abc import Mapping
from typing import Any

from middlegan_tf.settings import Settings, flatten_settings, resolve_settings

FORMER_FAKE_FRACTION = 0.125
_FIRST_LABELLER = {"labeller.backbone": "dinov2-base", "labeller.steps": 1800}
# By preset, the defaults of 0.1.0 that have since changed. Its runs lack the setting `architecture`.
_FIRST_DEFAULTS: dict[str, dict[str, Any]] = {
    "default": _FIRST_LABELLER,
    "paper": _FIRST_LABELLER,
    "quick": {"labeller.steps": 400},
}


def migrate_settings(stored: Mapping[str, Any]) -> Settings:
    """The settings that a run stored. One from before `gan.generator` existed has the noise generator."""
    return Settings.model_validate({**stored, "gan": {"generator": "noise", **stored["gan"]}})


def migrate_identity(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """The `stored` identity, as this release would have written it for the same command. Both have dotted keys."""
    if "settings.preset" not in stored or "settings.gan.generator" in stored:
        return dict(stored)
    preset = stored["settings.preset"]
    defaults = flatten_settings(resolve_settings({"preset": preset}).model_dump(mode="json"), "settings.")
    # 0.1.0 stored no `value_range`. The target's fingerprint covers its effect on the pixels.
    migrated = {**defaults, "decoding.value_range": current.get("decoding.value_range"), **stored}
    migrated["settings.gan.generator"] = "noise"
    noise_settings = resolve_settings({"preset": preset, "gan.generator": "noise"}).gan.model_dump()
    former_defaults = flatten_settings(noise_settings, "gan.")
    former_defaults["classifier.fake_share"] = defaults["settings.classifier.fake_share"] or FORMER_FAKE_FRACTION
    if "settings.architecture" not in stored:
        former_defaults |= _FIRST_DEFAULTS[preset]
    for name, former_default in former_defaults.items():
        if migrated[key := f"settings.{name}"] == former_default and current.get(key) == defaults[key]:
            migrated[key] = defaults[key]
    return migrated
