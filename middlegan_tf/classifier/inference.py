"""Running a trained classifier over a domain, from the feature cache where that gives the same numbers."""

import functools
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.classifier.config import create_backbone, needs_gradient_steps
from middlegan_tf.data.domain import Domain
from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.models import optimization
from middlegan_tf.models.backbone import extract_feature_model
from middlegan_tf.models.feature_cache import CachedFeatures
from middlegan_tf.models.inference import Predictor, compile_network, map_batches
from middlegan_tf.settings import ClassifierSettings
from middlegan_tf.utils import runtime

LATENCY_BATCH_SIZE = 2

# The features of the first images stay in memory, since several stages read the same samples. That is about 100 MB.
MAX_ROW_COUNT = 3000


class ClassifierPredictor:
    """The probabilities of `classifier`, which ends in a linear head named "logits" and a softmax.

    Args:
        classifier: The model. Its head is read at every call, so it may still be changed.
        cached_features: Gives the head's input in the precision of training. It is used if that is `policy`.
        policy: The default is the export's. The precision of training may be faster.
        load_network: From an image size to the compiled network behind `cached_features`, which saves building another.
    """

    def __init__(
        self,
        classifier: keras.Model,
        cached_features: Predictor | None = None,
        policy: str = "float32",
        load_network: Callable[[int], Callable[[tf.Tensor], np.ndarray]] | None = None,
    ) -> None:
        self.classifier, self.image_size = classifier, classifier.input_shape[1]
        self._policy, self._cached_features = policy, cached_features if runtime.get_precision() == policy else None
        self._load_network = load_network
        self._rows: dict[tuple[int, DecodingConfig], np.ndarray] = {}

    @functools.cached_property
    def _run_batch(self) -> Callable[[tf.Tensor], np.ndarray]:
        if self._cached_features and self._load_network:
            return self._load_network(self.image_size)
        network = optimization.build_inference_model(extract_feature_model(self.classifier), self._policy)
        return compile_network(optimization.bind_constant_weights(network), self.image_size)

    def extract_features(self, domain: Domain) -> np.ndarray:
        if self._cached_features:
            return self._cached_features(domain)
        keys = [(digest, domain.store.decoding) for digest in domain.digests.tolist()]
        computed = {}
        if missing := {key: index for index, key in enumerate(keys) if key not in self._rows}:
            rows = map_batches(self._run_batch, domain.subset(list(missing.values())), self.image_size, "Predicting")
            computed = dict(zip(missing, rows, strict=True))
            self._rows |= {key: computed[key].copy() for key in list(missing)[: MAX_ROW_COUNT - len(self._rows)]}
        return np.array([computed[key] if key in computed else self._rows[key] for key in keys])

    def measure_latency(self) -> float:
        """The backbone's milliseconds per image on this machine, in a small batch, after one warm-up call."""
        images = tf.zeros((LATENCY_BATCH_SIZE, self.image_size, self.image_size, 3), tf.uint8)
        self._run_batch(images)
        start_time = time.perf_counter()
        self._run_batch(images)
        return round(1000 * (time.perf_counter() - start_time) / LATENCY_BATCH_SIZE, 2)

    def __call__(self, domain: Domain) -> np.ndarray:
        head = self.classifier.get_layer("logits")
        return domain.map_chunks(lambda chunk: tf.nn.softmax(head(self.extract_features(chunk))).numpy())


def create_predictor(
    classifier: keras.Model,
    config: ClassifierSettings,
    seed: int,
    policy: str = "float32",
    features: CachedFeatures | None = None,
) -> ClassifierPredictor:
    """The predictor of a classifier that was trained under `config` and `seed`. `features` are its backbone's."""
    if needs_gradient_steps(config):
        return ClassifierPredictor(classifier, policy=policy)
    features = features or CachedFeatures(create_backbone(config, seed), classifier)
    cached_features = functools.partial(features, image_size=classifier.input_shape[1])
    return ClassifierPredictor(classifier, cached_features, policy, features.load_network)
