"""A frozen backbone's features, computed once per image, whichever domain or run the image appears in."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.cache import RowCache
from middlegan_tf.data.domain import Domain
from middlegan_tf.errors import InputError
from middlegan_tf.models.backbone import Backbone, extract_feature_model
from middlegan_tf.models.inference import compile_network
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.training import distribution
from middlegan_tf.utils import runtime

BLURRED_CONTRAST = 0.7
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class View:
    """A deterministic augmentation: a centre crop, a horizontal flip, and blur with reduced contrast."""

    crop_fraction: float = 1.0
    flipped: bool = False
    blurred: bool = False

    def compute_margin(self, side: int) -> int:
        """The number of pixels that the crop removes from each edge."""
        return int((side - side * self.crop_fraction) / 2)

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        side = images.shape[1]
        if margin := self.compute_margin(side):
            images = pixels.resize(images[:, margin:-margin, margin:-margin], side)
        if self.blurred:
            blurred = pixels.resize(pixels.resize(images, side // 4), side)
            images = pixels.unscale(BLURRED_CONTRAST * pixels.scale(blurred))
        return images[:, :, ::-1] if self.flipped else images


class CachedFeatures:
    """The features of `backbone`, whose network is built only if a row is missing from the cache.

    A `classifier` that still has the backbone's initial weights saves building it.
    """

    def __init__(self, backbone: Backbone, classifier: keras.Model | None = None) -> None:
        self.backbone, self._classifier, self._policy = backbone, classifier, runtime.get_precision()
        self._name = f"{backbone.compute_cache_name()} {self._policy}"
        self._networks: dict[int, Callable[[tf.Tensor], np.ndarray]] = {}

    def __call__(self, domain: Domain, image_size: int, view: View = View()) -> np.ndarray:
        options = (image_size, *dataclasses.astuple(domain.store.decoding), *dataclasses.astuple(view))

        def compute_batches(indices: np.ndarray) -> Iterator[np.ndarray]:
            run_batch = self.load_network(image_size)
            for images in domain.subset(indices).iterate_batches(image_size, "Computing features"):
                yield run_batch(view(images))

        return _get_or_compute_rows(self._name, [f"{digest} {options}" for digest in domain.digests], compute_batches)

    def load_network(self, image_size: int) -> Callable[[tf.Tensor], np.ndarray]:
        if image_size not in self._networks:
            model = _call_outside_strategy(lambda: self._build_model(image_size))
            self._networks[image_size] = compile_network(model, image_size)
        return self._networks[image_size]

    def _build_model(self, image_size: int) -> keras.Model:
        if self._classifier:
            return build_inference_model(extract_feature_model(self._classifier), self._policy)
        return build_inference_model(self.backbone.build_feature_model(image_size, self._policy), self._policy)


def embed_prompts(backbone: Backbone, prompts: Sequence[str]) -> np.ndarray:
    """One row per prompt from `backbone`'s text encoder, which is loaded only if a row is missing from the cache."""
    load_text_encoder = backbone.spec.load_text_encoder
    assert load_text_encoder

    def compute_batches(indices: np.ndarray) -> Iterator[np.ndarray]:
        yield _call_outside_strategy(lambda: load_text_encoder()([prompts[index] for index in indices]))

    return _get_or_compute_rows(f"{backbone.compute_cache_name()} text", prompts, compute_batches)


def _get_or_compute_rows(
    cache_name: str, keys: Sequence[str], compute_batches: Callable[[np.ndarray], Iterator[np.ndarray]]
) -> np.ndarray:
    """A row per key. `compute_batches` takes the indices of missing keys, and yields their rows in batches.

    In the scope of a multi-worker strategy every worker must make the same call. The workers divide the rows that any
    of their caches lacks, and each stores them all.
    """
    strategy, index_by_key = tf.distribute.get_strategy(), {key: index for index, key in enumerate(keys)}
    if not distribution.is_equal_on_all_workers(strategy, repr((cache_name, keys))):
        raise InputError(
            f"The workers request different features from {cache_name!r}. "
            "Give them the same kind of processor and the same MIDDLEGAN_PRECISION."
        )
    with RowCache(cache_name) as cache:
        rows = {key: cache.get(key) for key in index_by_key}
        masks = distribution.gather_from_workers(strategy, np.array([row is None for row in rows.values()], np.int32))
        if masks.any():
            shard = distribution.select_worker_shard(strategy, np.array(list(index_by_key.values()))[masks.any(0)])
            pending_indices = iter(distribution.gather_from_workers(strategy, shard).T.ravel())
            for batch in compute_batches(shard):
                gathered = np.concatenate(distribution.gather_from_workers(strategy, batch).swapaxes(0, 1))
                computed = {keys[next(pending_indices)]: row for row in gathered}
                cache.put(computed)
                rows |= computed
    return np.array([rows[key] for key in keys])


def _call_outside_strategy(function: Callable[[], Result]) -> Result:
    """Call `function` in a new thread. In a strategy's scope, creating variables would wait for the other workers,
    and copy the weights from the chief."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()
