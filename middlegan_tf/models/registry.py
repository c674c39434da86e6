"""The backbones that settings can name."""

from middlegan_tf.errors import InputError
from middlegan_tf.models.backbone import BackboneSpec
from middlegan_tf.models.dinov2 import DINOV2_BASE, DINOV2_SMALL, MIN_THUMBNAIL_SIDE
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.models.resnet50 import RESNET_50
from middlegan_tf.models.siglip import SIGLIP_BASE

_SPECS = {spec.name: spec for spec in (INCEPTION_V3, DINOV2_BASE, DINOV2_SMALL, RESNET_50, SIGLIP_BASE)}


def register_backbone(spec: BackboneSpec) -> None:
    """Make `spec.name` a valid value of `labeller.backbone` and `classifier.backbone`.

    Features are cached under the name and the weights, so give a changed architecture a new name.
    """
    _SPECS[spec.name] = spec


def get_backbone_spec(name: str, setting: str = "backbone") -> BackboneSpec:
    """The registered backbone `name`. An error names the `setting` that it came from."""
    if name not in _SPECS:
        raise InputError(f"`{setting}` should be one of {', '.join(sorted(_SPECS))}. Received {name!r}.")
    return _SPECS[name]


def get_labelling_specs(names: str, target_side: int = 0) -> list[BackboneSpec]:
    """The backbones of the setting `labeller.backbone`: `names` joined by "+", or "auto".

    For "auto" they follow the median `target_side` in pixels. SigLIP is always among them.
    """
    if names != "auto":
        return [get_backbone_spec(name.strip(), "labeller.backbone") for name in names.split("+")]
    # SigLIP alone is weak on coarse images. It reads them at a lower size, which saves the time for a second backbone.
    return [SIGLIP_BASE, DINOV2_SMALL] if target_side < MIN_THUMBNAIL_SIDE else [SIGLIP_BASE]
