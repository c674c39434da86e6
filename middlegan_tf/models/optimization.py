"""Rewriting a convolutional model into a faster one with the same outputs.

On small images a network's late grids are 3x3 or 1x1, so the outer taps of many kernels only ever multiply
padding. The optimized model omits those taps, which removes a third of InceptionV3's weights at 75 pixels.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from middlegan_tf.models.convolutions import Conv2D, LineConvolution, PaddedConvolution
from middlegan_tf.models.inference_convolutions import select_inference_class
from middlegan_tf.models.layers import FusedBatchNormalization


def build_optimized_model(model: keras.Model, policy: str, frozen_layers: Sequence[keras.Layer] = ()) -> keras.Model:
    """A copy of `model` that computes in `policy`. Nested models are shared with it, not rewritten.

    Batch norm is fused, or folded into its convolution where both are among `frozen_layers`.
    """
    return _rewrite_model(model, policy, frozen_layers, is_final=False)


def build_inference_model(model: keras.Model, policy: str = "float32") -> keras.Model:
    """The optimized model with every layer frozen. In float32 it has `inference_convolutions`, and can't be saved."""
    return _rewrite_model(model, policy, model.layers, is_final=policy == "float32")


def _rewrite_model(
    model: keras.Model, policy: str, frozen_layers: Sequence[keras.Layer], is_final: bool
) -> keras.Model:
    frozen_names = {layer.name for layer in frozen_layers}
    norms_by_convolution = {
        convolution.name: norm
        for convolution, norm in _list_consecutive_layers(model, layers.Conv2D, layers.BatchNormalization)
        if {convolution.name, norm.name} <= frozen_names and convolution.activation is keras.activations.linear
    }
    # Both are linear, so the pooling can follow the convolution, which has fewer channels.
    poolings_by_convolution = {
        convolution.name: pooling
        for pooling, convolution in _list_consecutive_layers(model, layers.AveragePooling2D, layers.Conv2D)
        if is_final and _commutes_with_pooling(convolution, pooling)
    }
    folded_names = {norm.name for norm in norms_by_convolution.values()}
    # A model to train keeps every layer's name. Leaving layers out makes the others faster to build and trace.
    omitted_names = folded_names | {pooling.name for pooling in poolings_by_convolution.values()} if is_final else ()
    weights_by_clone = []

    def clone_layer(layer: keras.Operation) -> keras.Operation:
        if not _is_rewritten(layer) or layer.name in omitted_names:
            return layer
        layer_class, config = type(layer), {**layer.get_config(), "trainable": layer.name not in frozen_names}
        config["dtype"], weights = policy if len(layer.output.shape) == 4 else "float32", layer.get_weights()
        if layer.name in folded_names or (layer_class is layers.AveragePooling2D and layer.input.shape[1:3] == (1, 1)):
            return layers.Identity(name=layer.name, dtype=config["dtype"])
        if layer_class is layers.BatchNormalization:
            # Keras's momentum of 0.99 would lag behind a training of a few hundred steps.
            layer_class, config["momentum"] = FusedBatchNormalization, 0.9
        if layer.name in norms_by_convolution:
            weights, config["use_bias"] = _fold_batch_norm(weights, norms_by_convolution[layer.name]), True
        if layer_class is layers.Conv2D:
            weights[0] = weights[0][_find_effective_taps(layer)]
            if is_final and (inference_class := select_inference_class(layer, weights[0].shape)):
                return inference_class(layer, *weights)
            config.update(kernel_size=weights[0].shape[:2], kernel_initializer="zeros")
            layer_class = _select_convolution_class(layer, config["kernel_size"], policy, config["trainable"])
        weights_by_clone.append((clone := layer_class.from_config(config), weights))
        return clone

    def call_layer(layer: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        if layer.name in omitted_names:
            return args[0]
        outputs = layer(*args, **{key: value for key, value in kwargs.items() if key not in ("training", "mask")})
        if (pooling := poolings_by_convolution.get(layer.name)) and outputs.shape[1:3] != (1, 1):
            return type(pooling).from_config(pooling.get_config() | {"dtype": policy})(outputs)
        return outputs

    optimized = keras.models.clone_model(model, clone_function=clone_layer, call_function=call_layer)
    for clone, weights in weights_by_clone:
        clone.set_weights(weights)
    return optimized


def copy_trained_weights(optimized: keras.Model, model: keras.Model) -> None:
    """Copy the trainable layers of `optimized` into the `model` that it was built from."""
    for trained in optimized.layers:
        if trained.trainable_weights:
            layer, weights = model.get_layer(trained.name), trained.get_weights()
            if type(layer) is layers.Conv2D:
                kernel = layer.get_weights()[0]
                kernel[_find_effective_taps(layer)] = weights[0]
                weights[0] = kernel
            layer.set_weights(weights)


def bind_constant_weights(network: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    """`network` for a `tf.function`, with its current weights as constants in the graph.

    oneDNN reorders a constant kernel once, and a variable at every call. On one image that can take 100 times as long.
    The weights of `list_unbound_variables` stay variables.
    """
    unbound_ids = set(map(id, list_unbound_variables(network)))
    groups = [
        [variable.value if id(variable.value) in unbound_ids else variable.numpy() for variable in group]
        for group in (network.trainable_variables, network.non_trainable_variables)
    ]

    def call(inputs: tf.Tensor) -> tf.Tensor:
        tensors = [[tf.convert_to_tensor(weights) for weights in group] for group in groups]
        return network.stateless_call(*tensors, inputs, training=False)[0]

    return call


def list_unbound_variables(network: keras.Model) -> list[tf.Variable]:
    """The matrices. TensorFlow copies a graph's constants many times to save or load it."""
    return [variable.value for variable in network.weights if variable.ndim in (2, 3)]


def _list_consecutive_layers(
    model: keras.Model, first_class: type[keras.Layer], second_class: type[keras.Layer]
) -> list[tuple[keras.Layer, keras.Layer]]:
    """The pairs of layers of these classes in which the second is the only consumer of the first one's output."""
    tensors = keras.tree.flatten([model.outputs, [operation.input for operation in model.operations]])
    use_counts = collections.Counter(map(id, tensors))
    first_layers = {id(layer.output): layer for layer in model.layers if isinstance(layer, first_class)}
    return [
        (first_layers[id(layer.input)], layer)
        for layer in model.layers
        if isinstance(layer, second_class) and id(layer.input) in first_layers and use_counts[id(layer.input)] == 1
    ]


def _commutes_with_pooling(convolution: layers.Conv2D, pooling: layers.AveragePooling2D) -> bool:
    is_pointwise = convolution.kernel_size == convolution.strides == pooling.strides == (1, 1)
    return is_pointwise and pooling.padding == "same" and convolution.activation is keras.activations.linear


def _is_rewritten(operation: keras.Operation) -> bool:
    return isinstance(operation, keras.Layer) and not isinstance(operation, keras.Model)


def _select_convolution_class(
    convolution: layers.Conv2D, kernel_size: tuple[int, int], policy: str, trainable: bool
) -> type[layers.Conv2D]:
    if convolution.groups > 1 or convolution.dilation_rate != (1, 1):
        return layers.Conv2D
    if policy != "float32":
        return Conv2D
    if _spans_line(kernel_size, convolution):
        return LineConvolution
    if not trainable:
        # As in the export, whose kernels are constants that oneDNN reorders only once.
        return layers.Conv2D
    return PaddedConvolution if _is_centred(convolution) and kernel_size[0] > convolution.input.shape[1] else Conv2D


def _fold_batch_norm(weights: list[np.ndarray], norm: layers.BatchNormalization) -> list[np.ndarray]:
    kernel, bias = (*weights, 0)[:2]
    factor = (norm.gamma.numpy() if norm.scale else 1) / np.sqrt(norm.moving_variance.numpy() + norm.epsilon)
    return [kernel * factor, (bias - norm.moving_mean.numpy()) * factor + (norm.beta.numpy() if norm.center else 0)]


def _find_effective_taps(convolution: layers.Conv2D) -> tuple[slice, ...]:
    """The rows and columns of the kernel that can overlap a pixel."""
    taps = []
    for size, grid_side in zip(convolution.kernel_size, convolution.input.shape[1:3], strict=True):
        unused_count = max(0, size // 2 - (grid_side - 1)) if _is_centred(convolution) and size % 2 else 0
        taps.append(slice(unused_count, size - unused_count))
    return tuple(taps)


def _spans_line(kernel_size: tuple[int, int], convolution: layers.Conv2D) -> bool:
    height, width = convolution.input.shape[1:3]
    spanning_sizes = ((1, 2 * width - 1), (2 * height - 1, 1))
    return _is_centred(convolution) and kernel_size != (1, 1) and kernel_size in spanning_sizes


def _is_centred(convolution: layers.Conv2D) -> bool:
    return convolution.padding == "same" and convolution.strides == convolution.dilation_rate == (1, 1)
