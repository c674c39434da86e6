"""The graph that is converted for edge devices: from uint8 images to probabilities."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain
from middlegan_tf.models import optimization
from middlegan_tf.models.convolutions import LineConvolution

INPUT_NAME, OUTPUT_NAME = "images", "probabilities"
# A network may enlarge thumbnails, and a batch of the usual size for them would then take gigabytes.
MAX_BATCH_SIZE = 16


def build_edge_network(model: keras.Model) -> keras.Model:
    """The optimized model, frozen, with stock convolutions: a `LineConvolution` would store repeated taps."""

    def clone_layer(layer: keras.Operation) -> keras.Operation:
        if not isinstance(layer, LineConvolution):
            return layer
        convolution = keras.layers.Conv2D.from_config(layer.get_config())
        convolution.build(layer.input.shape)
        convolution.set_weights(layer.get_weights())
        return convolution

    optimized = optimization.build_optimized_model(model, "float32", frozen_layers=model.layers)
    return keras.models.clone_model(optimized, clone_function=clone_layer)


def list_variables(network: keras.Model) -> list[keras.Variable]:
    """The variables of `network`, in the order that every list of weights in this package follows."""
    return [*network.trainable_variables, *network.non_trainable_variables]


def create_input_spec(network: keras.Model) -> tf.TensorSpec:
    return tf.TensorSpec(network.input_shape, tf.uint8, INPUT_NAME)


def iterate_small_batches(images: Domain, size: int, description: str) -> Iterator[np.ndarray]:
    for batch in images.iterate_batches(size, description):
        yield from np.split(batch.numpy(), range(MAX_BATCH_SIZE, len(batch), MAX_BATCH_SIZE))


def apply_network(network: keras.Model, weights: Sequence[tf.Tensor], images: tf.Tensor) -> tf.Tensor:
    """The probabilities for uint8 `images`, with `weights` in place of variables that the caller's model may share."""
    count = len(network.trainable_variables)
    return network.stateless_call(weights[:count], weights[count:], pixels.scale(images), training=False)[0]
