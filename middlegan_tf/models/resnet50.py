"""ResNet-50 with ImageNet weights, which FixBi trains on photographs."""

from pathlib import Path

import keras

from middlegan_tf.models.backbone import IMAGENET_NORMALIZATION, BackboneSpec
from middlegan_tf.models.hub import load_hub_backbone
from middlegan_tf.models.pretrained import Pretrained


def _build(images: keras.KerasTensor, weights_file: Path | None, dtype: str) -> keras.KerasTensor:
    return keras.layers.Identity(name="last_stage")(load_hub_backbone(images, weights_file, dtype)(images))


RESNET_50 = BackboneSpec(
    name="resnet50",
    build=_build,
    feature_layers={"last_stage": 2048},
    image_size=224,
    min_image_size=32,
    weights=Pretrained("timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
    normalization=IMAGENET_NORMALIZATION,
)
