"""Pseudo-labels from FixBi, with its baseline trained first."""

import dataclasses
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data import augmentation
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.data.pipeline import StatelessRng, build_sampler
from middlegan_tf.labelling.base import BuiltInLabeller
from middlegan_tf.labelling.fixbi.models import DANN, FixBi
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inference import Network, Predictor, build_predictor
from middlegan_tf.models.resnet50 import RESNET_50
from middlegan_tf.profiling.cnn_probe import CnnProbe
from middlegan_tf.profiling.profile import DataProfile, create_profile
from middlegan_tf.settings import FixBiSettings, LabellerSettings
from middlegan_tf.training.trainer import Trainer
from middlegan_tf.utils import runtime


@dataclasses.dataclass(frozen=True)
class FixBiPredictor:
    """FixBi's predictor. A run also stores the predictions of a predictor's `baselines`."""

    predict: Predictor
    baselines: Mapping[str, Predictor]

    def __call__(self, domain: Domain) -> np.ndarray:
        return self.predict(domain)


class FixBiLabeller(BuiltInLabeller):
    """Trains DANN, then FixBi from it: on the source-only CNN for small images, and otherwise on ResNet-50."""

    name, settings_section, settings_class = "fixbi", "fixbi", FixBiSettings

    def _fit(self, source: LabelledDomain, target: Domain, profile: DataProfile, trainer: Trainer) -> Predictor:
        settings = self.settings
        network, preprocess = self._build_network(source, target, profile, trainer)
        image_size = network.input_shape[1]
        # Images of opposite polarity would cancel in a mixup.
        augmentation_config = dataclasses.replace(profile.augmentation_config, inversion=False)
        sample_source, sample_target = build_sampler(source, image_size), build_sampler(target, image_size)

        def make_batch(rng: StatelessRng) -> dict[str, tf.Tensor]:
            source_images, indices = sample_source(rng, settings.batch_size)
            target_images, _ = sample_target(rng, settings.batch_size)
            source_view, target_view = (
                preprocess(augmentation.augment_for_classifier(images, rng, augmentation_config))
                for images in (source_images, target_images)
            )
            return {"source": source_view, "labels": tf.gather(source.labels, indices), "target": target_view}

        def train(name: str, model: keras.Model, steps: int) -> Predictor:
            model.compile(keras.optimizers.SGD(settings.learning_rate, 0.9))
            trainer.train(name, model, make_batch, steps)
            return build_predictor(lambda images: model(preprocess(images), training=False), image_size)

        with runtime.seed_initializers(trainer.seed):
            dann = train("dann", DANN(network, settings.baseline_steps), settings.baseline_steps)
            # The warm-up is half of the steps, however few, so every run reaches the later phase.
            fixbi = train("fixbi", FixBi(network, settings.steps // 2), settings.steps)
        return FixBiPredictor(fixbi, {"dann": dann})

    def _build_network(
        self, source: LabelledDomain, target: Domain, profile: DataProfile, trainer: Trainer
    ) -> tuple[keras.Model, Network]:
        """The network, and its preprocessing of images in [-1, 1]."""
        is_small = profile.image_kind == "small"
        if self.settings.network == "resnet50" or (self.settings.network == "auto" and not is_small):
            with runtime.seed_initializers(trainer.seed):
                return build_resnet_50(len(source.class_names), self.settings.resnet_image_size), tf.identity
        if not is_small:
            profile = create_profile(source, target, LabellerSettings(name="small"), trainer)
        assert isinstance(profile.source_only, CnnProbe)
        probe = profile.source_only.clone()
        return probe.network, lambda images: augmentation.normalize_images(images, probe.augmentation_config)


def build_resnet_50(num_classes: int, image_size: int) -> keras.Model:
    """ResNet-50 with a new linear head, from images in [-1, 1] to logits."""
    features = Backbone(RESNET_50, 1).build_feature_model(image_size, runtime.get_precision())
    return keras.Model(features.input, keras.layers.Dense(num_classes, dtype="float32", name="logits")(features.output))
