"""The small CNN with its preprocessing, and its training on one labelled domain."""

from collections.abc import Callable
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data import augmentation
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import StatelessRng, build_sampler, compute_balancing_weights
from middlegan_tf.models.backbone import extract_feature_model
from middlegan_tf.models.inference import Predictor, build_predictor
from middlegan_tf.models.ridge import LinearProbe
from middlegan_tf.models.small_cnn import build_small_cnn
from middlegan_tf.training.muon import ConvolutionMuon
from middlegan_tf.training.trainer import Trainer

BATCH_SIZE = 64
Augmentation = Callable[[tf.Tensor, StatelessRng, AugmentationConfig], tf.Tensor]


def create_cnn_optimizer(steps: int) -> keras.optimizers.Optimizer:
    schedule = keras.optimizers.schedules.CosineDecay(3e-3, steps)
    return ConvolutionMuon(schedule, weight_decay=0.05)


class CnnProbe:
    """The small CNN, behind the normalization of `augmentation_config`. Called on a domain, it gives probabilities."""

    def __init__(self, image_size: int, augmentation_config: AugmentationConfig, num_classes: int, seed: int) -> None:
        self.image_size, self.augmentation_config = image_size, augmentation_config
        self.network = build_small_cnn(image_size, 1 if augmentation_config.grey else 3, num_classes, seed)
        self._extractors: dict[bool, Predictor] = {}

    def fit(self, name: str, domain: LabelledDomain, augment: Augmentation, steps: int, trainer: Trainer) -> Self:
        """Train on `domain` alone, with class-balanced batches."""
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
        self.network.compile(create_cnn_optimizer(steps), loss)
        sample = build_sampler(domain, self.image_size, compute_balancing_weights(domain.labels))

        def make_batch(rng: StatelessRng) -> tuple[tf.Tensor, tf.Tensor]:
            images, indices = sample(rng, BATCH_SIZE)
            return augment(images, rng, self.augmentation_config), tf.gather(domain.labels, indices)

        trainer.train(name, self.network, make_batch, steps)
        return self

    def clone(self) -> "CnnProbe":
        clone = CnnProbe(self.image_size, self.augmentation_config, self.network.output_shape[-1], seed=0)
        clone.network.set_weights(self.network.get_weights())
        return clone

    def __call__(self, domain: Domain) -> np.ndarray:
        return self._classify_features(self.extract_head_features(domain))

    def predict_flipped(self, domain: Domain) -> np.ndarray:
        return self._classify_features(self._extract_features(domain, flipped=True))

    def extract_head_features(self, domain: Domain) -> np.ndarray:
        """Return the inputs of the "logits" layer."""
        return self._extract_features(domain, flipped=False)

    def build_classifier(self) -> keras.Model:
        """Return a float32 copy that takes RGB images in [-1, 1] and gives probabilities."""
        channel_count, class_count = self.network.input_shape[-1], self.network.output_shape[-1]
        network = build_small_cnn(self.image_size, channel_count, class_count, seed=0, policy="float32")
        network.set_weights(self.network.get_weights())
        images = keras.Input((self.image_size, self.image_size, 3))
        head = keras.layers.Dense(class_count, dtype="float32", name="logits")
        logits = head(self._compute_features(extract_feature_model(network), images))
        head.set_weights(network.get_layer("logits").get_weights())
        return keras.Model(images, keras.layers.Softmax(dtype="float32")(logits))

    def _classify_features(self, features: np.ndarray) -> np.ndarray:
        return LinearProbe(*self.network.get_layer("logits").get_weights())(features)

    def _extract_features(self, domain: Domain, flipped: bool) -> np.ndarray:
        if flipped not in self._extractors:
            backbone = extract_feature_model(self.network)
            self._extractors[flipped] = build_predictor(
                lambda images: self._compute_features(backbone, images[:, :, ::-1] if flipped else images),
                self.image_size,
            )
        return self._extractors[flipped](domain)

    def _compute_features(self, backbone: keras.Model, images: tf.Tensor) -> tf.Tensor:
        """Return the features of the normalized `images`, averaged over both polarities if inversion is admissible."""
        images = augmentation.normalize_images(images, self.augmentation_config)
        return (backbone(images) + backbone(-images)) / 2 if self.augmentation_config.inversion else backbone(images)
