"""Running a network over a domain. Every pass of predictions or features goes through here."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain

# From a batch of images to one row per image.
Network = Callable[[tf.Tensor], tf.Tensor]
# From a domain to one row per image: class probabilities, unless stated otherwise.
Predictor = Callable[[Domain], np.ndarray]


def compile_network(network: Network, image_size: int) -> Callable[[tf.Tensor], np.ndarray]:
    """`network`, which takes images in [-1, 1], traced once for uint8 batches of any length."""
    signature = [tf.TensorSpec((None, image_size, image_size, 3), tf.uint8)]
    function = tf.function(lambda x: tf.cast(network(pixels.scale(x)), tf.float32), signature, autograph=False)
    concrete = function.get_concrete_function()

    def run_batch(images: tf.Tensor) -> np.ndarray:
        # On AVX2, oneDNN takes hundreds of times as long for one image as for two.
        padded = tf.concat([images, images], 0) if len(images) == 1 else images
        return concrete(padded).numpy()[: len(images)]

    return run_batch


def map_batches(
    run_batch: Callable[[tf.Tensor], np.ndarray], domain: Domain, image_size: int, description: str
) -> np.ndarray:
    """A compiled network's rows for `domain`. `description` labels the progress bar."""
    return np.concatenate([run_batch(batch) for batch in domain.iterate_batches(image_size, description)])


def build_predictor(network: Network, image_size: int) -> Predictor:
    """`network`'s rows for any domain."""
    run_batch = compile_network(network, image_size)
    return lambda domain: map_batches(run_batch, domain, image_size, "Labelling")
