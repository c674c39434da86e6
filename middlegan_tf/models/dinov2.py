"""DINOv2 (Oquab et al., 2023), read at its class token."""

from pathlib import Path

import keras

from middlegan_tf.models.backbone import IMAGENET_NORMALIZATION, BackboneSpec
from middlegan_tf.models.hub import load_hub_backbone
from middlegan_tf.models.pretrained import Pretrained

PATCH_SIZE = 14
# The cost grows with the square of the side, and above this the accuracy hardly does.
IMAGE_SIZE = 182
# Images of about this side need no more. Coarser ones do, or the network takes their pixels for a texture.
THUMBNAIL_SIZE, MIN_THUMBNAIL_SIDE = 112, 80


def _build(images: keras.KerasTensor, weights_file: Path | None, dtype: str) -> keras.KerasTensor:
    tokens = load_hub_backbone(images, weights_file, dtype)({"images": images})
    return keras.layers.Identity(name="class_token")(tokens[:, 0])


def _select_low_resolution_size(side: int) -> int | None:
    if side < MIN_THUMBNAIL_SIDE:
        return side
    return THUMBNAIL_SIZE if side <= THUMBNAIL_SIZE else None


def _create_spec(name: str, width: int, revision: str) -> BackboneSpec:
    return BackboneSpec(
        name=name,
        build=_build,
        feature_layers={"class_token": width},
        image_size=IMAGE_SIZE,
        weights=Pretrained(f"facebook/{name}", revision),
        normalization=IMAGENET_NORMALIZATION,
        min_image_size=6 * PATCH_SIZE,
        select_low_resolution_size=_select_low_resolution_size,
        select_network_size=lambda side: IMAGE_SIZE if side < MIN_THUMBNAIL_SIDE else side,
    )


DINOV2_SMALL = _create_spec("dinov2-small", 384, "ed25f3a31f01632728cabb09d1542f84ab7b0056")
DINOV2_BASE = _create_spec("dinov2-base", 768, "f9e44c814b77203eaa57a6bdbbd535f21ede1415")
