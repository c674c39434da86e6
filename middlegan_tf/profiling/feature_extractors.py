"""Feature extractors that never train on the target. Labellers, validators and the metrics of fakes use them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Protocol

import keras
import numpy as np
from sklearn.preprocessing import normalize

from middlegan_tf.data import augmentation
from middlegan_tf.data.domain import Domain, LabelledDomain
from middlegan_tf.models import inception_v3
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.feature_cache import CachedFeatures, View
from middlegan_tf.models.inference import Predictor
from middlegan_tf.models.ridge import fit_ridge_probe
from middlegan_tf.profiling.cnn_probe import CnnProbe
from middlegan_tf.training.trainer import Trainer

# More source images than this add little to a linear probe.
PROBE_IMAGES_PER_CLASS, MIN_PROBE_IMAGE_COUNT, MAX_PROBE_IMAGE_COUNT = 48, 1500, 20_000


class FeatureExtractor(Protocol):
    def extract_features(self, domain: Domain) -> np.ndarray:
        """One unit-length row per image."""

    def subsample_source(self, source: LabelledDomain) -> LabelledDomain:
        """The images that suffice to train a probe."""

    def fit_probe(self, name: str, domain: LabelledDomain, trainer: Trainer) -> Predictor:
        """A classifier of this extractor's kind, trained on `domain` alone."""


@dataclasses.dataclass(frozen=True)
class CnnFeatureExtractor:
    """The penultimate layer of a small CNN that was trained on the source for `steps` steps."""

    source_probe: CnnProbe
    steps: int

    def extract_features(self, domain: Domain) -> np.ndarray:
        return normalize(self.source_probe.extract_head_features(domain))

    def subsample_source(self, source: LabelledDomain) -> LabelledDomain:
        return source

    def fit_probe(self, name: str, domain: LabelledDomain, trainer: Trainer) -> Predictor:
        image_size, augmentation_config = self.source_probe.image_size, self.source_probe.augmentation_config
        probe = CnnProbe(image_size, augmentation_config, len(domain.class_names), trainer.seed)
        return probe.fit(name, domain, augmentation.augment_strongly, self.steps, trainer)


class BackboneFeatureExtractor:
    """The concatenated layers of frozen `backbones`, each layer normalized to the same length.

    Args:
        backbones: They all receive the same images.
        layers: Which of each backbone's feature layers are read. By default, those that its spec names for labelling.
        training_views: Probes train on each of these views.

    Attributes:
        class_limits: The number of source images that suffices for each class, once the profile has determined it.
    """

    def __init__(
        self, backbones: Sequence[Backbone], layers: slice | None = None, training_views: tuple[View, ...] = (View(),)
    ) -> None:
        self.backbones, self.training_views = backbones, training_views
        self._layers = {each: layers or slice(-each.spec.labelling_layer_count, None) for each in backbones}
        self.class_limits: np.ndarray | None = None
        self._features = [CachedFeatures(backbone) for backbone in backbones]

    @property
    def layer_widths(self) -> list[int]:
        return [width for backbone in self.backbones for width in self.list_layer_widths(backbone)]

    def list_layer_widths(self, backbone: Backbone) -> list[int]:
        return list(backbone.feature_layers.values())[self._layers[backbone]]

    def select_image_size(self, domain: Domain) -> int:
        """The side that `domain` is decoded at. It follows the whole store, so that subsets share cached features."""
        side, specs = int(np.median(domain.store.sizes.max(1))), [backbone.spec for backbone in self.backbones]
        return max(spec.image_size if spec.labels_at_one_size else spec.select_image_size(side) for spec in specs)

    def extract_features(self, domain: Domain, view: View = View()) -> np.ndarray:
        image_size, layers = self.select_image_size(domain), []
        for backbone, features in zip(self.backbones, self._features, strict=True):
            layers += backbone.split_features(features(domain, image_size, view))[self._layers[backbone]]
        return normalize(np.concatenate([normalize(layer) for layer in layers], 1))

    def apply_networks(self, images: keras.KerasTensor) -> keras.KerasTensor:
        """`extract_features` as float32 Keras layers, for symbolic `images` in [-1, 1]."""
        layers = []
        for backbone in self.backbones:
            features = backbone.build_feature_model(images.shape[1])(images)
            bounds = list(itertools.pairwise(np.cumsum([0, *backbone.feature_layers.values()]).tolist()))
            for start, stop in bounds[self._layers[backbone]]:
                layers.append(keras.layers.UnitNormalization(dtype="float32")(features[:, start:stop]))
        concatenated = keras.layers.Concatenate(dtype="float32")(layers)
        return keras.layers.UnitNormalization(dtype="float32")(concatenated)

    def subsample_source(self, source: LabelledDomain) -> LabelledDomain:
        class_count = len(source.class_names)
        count = max(PROBE_IMAGES_PER_CLASS, MIN_PROBE_IMAGE_COUNT // class_count)
        count = min(count, MAX_PROBE_IMAGE_COUNT // class_count)
        return source.subsample_per_class(count if self.class_limits is None else np.minimum(count, self.class_limits))

    def extract_training_set(self, domain: LabelledDomain) -> tuple[np.ndarray, np.ndarray]:
        """The features and labels that a probe is fitted to."""
        sample = self.subsample_source(domain)
        features = [self.extract_features(sample, view) for view in self.training_views]
        return np.concatenate(features), np.tile(sample.labels, len(features))

    def fit_probe(self, name: str, domain: LabelledDomain, trainer: Trainer) -> Predictor:
        probe = fit_ridge_probe(*self.extract_training_set(domain), len(domain.class_names))
        return lambda other: other.map_chunks(lambda chunk: probe(self.extract_features(chunk)))


def create_mark_extractor() -> BackboneFeatureExtractor:
    """For classes that differ by a small mark, which shows only in the highest responses of early layers."""
    backbone = Backbone(inception_v3.INCEPTION_V3, len(inception_v3.MODULE_WIDTHS), pooling="max")
    # Blur lowers every maximum, so without a blurred view a softer target would all be classified as unmarked.
    return BackboneFeatureExtractor([backbone], inception_v3.EARLY_MODULES, (View(), View(blurred=True)))
