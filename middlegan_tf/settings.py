"""Every option of a run, and the presets."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from middlegan_tf.errors import InputError

BatchSize = Annotated[int, Field(ge=4, le=4096)]
Aspect = Literal["stretch", "pad", "crop"]
Generator = Literal["translation", "noise"]
Architecture = Literal["inception_v3", "labeller"]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LabellerSettings(_Section):
    name: Literal["auto", "small", "features", "marks", "fixbi"] = "auto"
    steps: PositiveInt = 2100
    probe_steps: PositiveInt = 300
    image_size: int = Field(default=28, ge=16, le=128)
    backbone: str = "auto"
    class_descriptions: tuple[tuple[str, str], ...] | None = None


class FixBiSettings(_Section):
    network: Literal["auto", "small", "resnet50"] = "auto"
    resnet_image_size: int = Field(default=224, ge=32, le=1024)
    baseline_steps: PositiveInt = 2000
    steps: int = Field(default=2000, ge=2)
    batch_size: BatchSize = 32
    learning_rate: PositiveFloat = 1e-3


_NOISE_GENERATOR_DEFAULTS = {
    "width": 32,
    "instance_noise": 0.8,
    "equalise": True,
    "steps": 2000,
    "batch_size": 32,
    "discriminator_learning_rate": 5e-4,
}


class GanSettings(_Section):
    """The defaults are those of the translation generator. The noise generator replaces some."""

    generator: Generator = "translation"
    per_class: bool = False
    image_size: int = Field(default=32, ge=8, le=512, multiple_of=2)
    width: PositiveInt = 16
    batch_norm: bool = False
    instance_noise: NonNegativeFloat = 0.1
    equalise: bool = False
    simplify: bool = True
    augment: bool | None = None
    average: bool = True
    steps: PositiveInt = 600
    batch_size: BatchSize = 16
    generator_learning_rate: PositiveFloat = 1e-3
    discriminator_learning_rate: PositiveFloat = 2e-3
    beta_1: float = Field(default=0.0, ge=0, lt=1)
    beta_2: float = Field(default=0.9, ge=0, lt=1)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _apply_generator_defaults(cls, values: Any) -> Any:
        is_noise = isinstance(values, dict) and values.get("generator") == "noise"
        return _NOISE_GENERATOR_DEFAULTS | values if is_noise else values


class ClassifierSettings(_Section):
    """`None` leaves a value to be resolved from the data and the backbone."""

    backbone: str = "inception-v3"
    weights: str = "imagenet"
    image_size: int | None = Field(default=None, ge=8, le=1024)
    frozen_blocks: int | None = Field(default=None, ge=0)
    head_blocks: PositiveInt = 11
    pooling: Literal["avg", "max"] | None = None
    ridge: NonNegativeFloat | None = None
    steps: PositiveInt = 420
    batch_size: BatchSize | None = None
    learning_rate: PositiveFloat | None = None
    schedule: Literal["cosine", "constant"] = "cosine"
    fake_share: float | None = Field(default=None, gt=0, le=0.5)
    augment: bool = True


class Settings(_Section):
    preset: str = "default"
    seed: int = Field(default=0, ge=0, lt=2**32)
    fakes: NonNegativeInt | None = Field(default=None, le=1_000_000)
    aspect: Aspect = "stretch"
    architecture: Architecture = "inception_v3"
    labeller: LabellerSettings = LabellerSettings()
    fixbi: FixBiSettings = FixBiSettings()
    gan: GanSettings = GanSettings()
    classifier: ClassifierSettings = ClassifierSettings()

    @property
    def trains_gan(self) -> bool:
        """The labeller's network trains on no fakes, so for it a GAN is trained only on request."""
        return bool(self.fakes) or (self.fakes is None and self.architecture != "labeller")


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "quick": {
        "labeller": {"steps": 500, "probe_steps": 120, "backbone": "dinov2-small"},
        "fixbi": {"baseline_steps": 500, "steps": 400},
        "gan": {"steps": 300},
        "classifier": {"steps": 140},
    },
    "paper": {
        "fakes": 10_000,
        "labeller": {"name": "fixbi"},
        "gan": {
            "generator": "noise",
            "per_class": True,
            "image_size": 64,
            "width": 64,
            "batch_norm": True,
            "equalise": False,
            "simplify": False,
            "augment": False,
            "average": False,
            "batch_size": 64,
            "generator_learning_rate": 2e-4,
            "discriminator_learning_rate": 2e-4,
            "beta_1": 0.5,
            "beta_2": 0.999,
        },
        "classifier": {
            "frozen_blocks": 0,
            "head_blocks": 1,
            "ridge": 0,
            "steps": 5000,
            "learning_rate": 2e-4,
            "schedule": "constant",
            "fake_share": 1 / 3,
            "augment": False,
        },
    },
}


# What a preset changes for the noise generator, which needs more steps.
NOISE_PRESETS: dict[str, dict[str, Any]] = {"quick": {"gan.steps": 1400, "gan.width": 16, "gan.instance_noise": 0.5}}

SettingsSource = Mapping[str, Any] | str | Path | None


def merge_settings(*layers: SettingsSource) -> dict[str, Any]:
    """Mappings or TOML files as one mapping with dotted keys. Later ones win, and `None` changes nothing."""
    overrides: dict[str, Any] = {}
    for layer in layers:
        flat = flatten_settings(_read_toml(Path(layer)) if isinstance(layer, str | Path) else layer or {})
        overrides |= {key: value for key, value in flat.items() if value is not None}
    return overrides


def resolve_settings(*layers: SettingsSource) -> Settings:
    """The merged `layers` over the preset that they name."""
    overrides = merge_settings(*layers)
    preset = overrides.get("preset", "default")
    if not isinstance(preset, str) or preset not in PRESETS:
        raise InputError(f"`preset` should be one of {', '.join(PRESETS)}. Received {preset!r}.")
    preset_values = flatten_settings(PRESETS[preset])
    if overrides.get("gan.generator") == "noise":
        preset_values |= NOISE_PRESETS.get(preset, {})
    nested: dict[str, Any] = {}
    for key, value in (preset_values | overrides).items():
        section, _, option = key.partition(".")
        if not option:
            nested[section] = value
        elif isinstance(nested.setdefault(section, {}), dict):
            nested[section][option] = value
    try:
        return Settings.model_validate(nested)
    except pydantic.ValidationError as error:
        messages = [
            f"`{'.'.join(map(str, detail['loc']))}`"
            + (
                " is not a setting."
                if detail["type"] == "extra_forbidden"
                else f": {detail['msg']}. Received {detail['input']!r}."
            )
            for detail in error.errors()
        ]
        raise InputError(" ".join(messages)) from None


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten_settings(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as a UTF-8 TOML file of settings: {error}") from error
