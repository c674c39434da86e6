"""The description of a backbone, and the feature models and classifiers that are built on one."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.errors import InputError
from middlegan_tf.models.pretrained import Pretrained
from middlegan_tf.utils import runtime

POOLING_LAYERS = {"avg": keras.layers.GlobalAveragePooling2D, "max": keras.layers.GlobalMaxPooling2D}
# Per-channel mean and standard deviation of pixel values in [0, 1].
Normalization = tuple[tuple[float, float, float], tuple[float, float, float]]
IMAGENET_NORMALIZATION: Normalization = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclasses.dataclass(frozen=True, eq=False)
class BackboneSpec:
    """A network whose features can label a target, or feed the served classifier.

    Args:
        name: The value of the settings `labeller.backbone` and `classifier.backbone` that selects it.
        build: Applies the network to a symbolic batch of images and returns its output. It also receives the weights
            file, or `None` for random weights, and a dtype policy. Only nested models need to be given that policy.
        feature_layers: The name and channel count of each block's last layer, from first to last. An output is a
            feature map, which is pooled, or a vector.
        image_size: The default input side in pixels.
        weights: The pinned pretrained weights, if there are any.
        normalization: The mean and standard deviation that the network expects. With `None` it receives [-1, 1].
        min_image_size: The smallest input side.
        select_low_resolution_size: From the side of a domain's images to a smaller input side that suffices, or `None`.
        select_network_size: From an input's side to the side that it is resized to by bicubic interpolation.
        labelling_layer_count: How many of the last feature layers a labeller reads.
        labels_at_one_size: Whether a labeller uses `image_size` for every domain, since features change with the size.
        load_text_encoder: Returns a function that embeds prompts in the space of the pinned weights' features.
    """

    name: str
    build: Callable[[keras.KerasTensor, Path | None, str], keras.KerasTensor]
    feature_layers: Mapping[str, int]
    image_size: int
    weights: Pretrained | None = None
    normalization: Normalization | None = None
    min_image_size: int = 8
    select_low_resolution_size: Callable[[int], int | None] = lambda side: None
    select_network_size: Callable[[int], int] = lambda side: side
    labelling_layer_count: int = 1
    labels_at_one_size: bool = False
    load_text_encoder: Callable[[], Callable[[Sequence[str]], np.ndarray]] | None = None

    def select_image_size(self, side: int) -> int:
        """The input side for images whose longer side is typically `side` pixels."""
        return self.select_low_resolution_size(side) or self.image_size


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A backbone with its initial weights, and the features that are read from it.

    Args:
        spec: The architecture.
        layer_count: How many of the last feature layers are read, if it has that many.
        pooling: "avg" or "max".
        weights: "imagenet" for the pinned weights, "random", or the path of a file.
        seed: Fixes random weights.
    """

    spec: BackboneSpec
    layer_count: int
    pooling: str = "avg"
    weights: str | Path = "imagenet"
    seed: int = 0

    @property
    def feature_layers(self) -> dict[str, int]:
        return dict(list(self.spec.feature_layers.items())[-self.layer_count :])

    @property
    def has_text_encoder(self) -> bool:
        return self.spec.load_text_encoder is not None and self.weights == "imagenet"

    def fetch_weights_file(self) -> Path | None:
        """The file of initial weights, downloaded if necessary, or `None` for random weights."""
        if self.weights == "random":
            return None
        if self.weights == "imagenet":
            return self.spec.weights.get_directory() / "model.safetensors" if self.spec.weights else None
        if not (file := Path(self.weights)).is_file():
            raise InputError(f"The weights file {file} does not exist.")
        return file

    def compute_weights_digest(self) -> str | None:
        file = self.fetch_weights_file()
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file else None

    def compute_cache_name(self) -> str:
        """A string that differs between backbones that give different features. It downloads nothing."""
        pinned = self.spec.weights if self.weights == "imagenet" else None
        weights_id = pinned.revision if pinned else self.compute_weights_digest() or self.seed
        return f"{self.spec.name} {weights_id} {len(self.feature_layers)} {self.pooling}"

    def split_features(self, features: np.ndarray) -> list[np.ndarray]:
        """Views of `features`, one per feature layer."""
        return np.split(features, np.cumsum(list(self.feature_layers.values()))[:-1], -1)

    def build_feature_model(self, image_size: int, dtype: str = "float32") -> keras.Model:
        """A model from RGB images in [-1, 1] to the concatenated, pooled feature layers."""
        images = keras.Input((image_size, image_size, 3), dtype="float32")
        with runtime.seed_initializers(self.seed):
            output = self.spec.build(self._preprocess(images), self.fetch_weights_file(), dtype)
        network = keras.Model(images, output)
        pooled = [self._pool(network.get_layer(name).output) for name in self.feature_layers]
        model = keras.Model(images, keras.layers.Concatenate()(pooled) if len(pooled) > 1 else pooled[0])
        for index, layer in enumerate(model.layers[1:], 1):
            if not isinstance(layer, keras.Model):
                # Layers follow the global policy by default, and a stored model must not.
                layer.dtype_policy = "float32"
            # TensorFlow sums the gradients of branches in the order of their names, and Keras numbers names through
            # the whole process. So a resumed run, which has created fewer layers by now, would round differently.
            if layer.name not in self.spec.feature_layers:
                layer.name = f"{type(layer).__name__.lower()}_{index}"
        return model

    def build_classifier(self, num_classes: int, image_size: int) -> keras.Model:
        """The float32 feature model, with a linear head named "logits" that starts at zero, and a softmax."""
        feature_model = self.build_feature_model(image_size)
        head = keras.layers.Dense(num_classes, kernel_initializer="zeros", dtype="float32", name="logits")
        probabilities = keras.layers.Softmax(dtype="float32", name="probabilities")(head(feature_model.output))
        return keras.Model(feature_model.input, probabilities, name=self.spec.name.replace("-", "_"))

    def _preprocess(self, images: keras.KerasTensor) -> keras.KerasTensor:
        images = resize_bicubic(images, self.spec.select_network_size(images.shape[1]))
        if self.spec.normalization:
            mean, deviation = map(np.array, self.spec.normalization)
            scale, offset = 0.5 / deviation, (0.5 - mean) / deviation
            images = keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(images)
        return images

    def _pool(self, features: keras.KerasTensor) -> keras.KerasTensor:
        return POOLING_LAYERS[self.pooling]()(features) if len(features.shape) == 4 else features


def resize_bicubic(images: keras.KerasTensor, size: int) -> keras.KerasTensor:
    """Square `images` in [-1, 1] at `size`, by two matrix products, since LiteRT has no bicubic operation."""
    side = images.shape[1]
    if side == size:
        return images
    matrix = tf.image.resize(np.eye(side)[..., None], (side, size), "bicubic", antialias=True).numpy()[..., 0]
    for equation, shape in (("bhwc,hi->biwc", (size, side, 3)), ("bhwc,wj->bhjc", (size, size, 3))):
        layer = keras.layers.EinsumDense(equation, shape, trainable=False, dtype="float32")
        images = layer(images)
        layer.set_weights([matrix])
    return keras.ops.clip(images, -1, 1)


def extract_feature_model(classifier: keras.Model) -> keras.Model:
    """The part of a classifier from its images to the input of its linear head."""
    return keras.Model(classifier.input, classifier.get_layer("logits").input)
