"""Exporting a user's own classifier as a SavedModel."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from middlegan_tf.data.pixels import DecodingConfig
from middlegan_tf.errors import InputError
from middlegan_tf.serving.saved_models import write_version
from middlegan_tf.serving.signatures import Servable


def export(classifier: keras.Model, class_names: Sequence[str], to: str | Path) -> Path:
    """Write a custom classifier, with both signatures, as the next SavedModel version under `to`.

    It takes square RGB images in [-1, 1], of one size, and returns a probability per class.
    """
    shape = getattr(classifier, "input_shape", None)
    if not (isinstance(shape, tuple) and len(shape) == 4 and shape[1] and shape[1:] == (shape[2], shape[1], 3)):
        raise InputError(f"`classifier` should have the input shape (None, size, size, 3). Received {shape}.")
    network = _clone_in_float32(classifier)
    outputs = np.asarray(network(np.linspace(-1, 1, 6 * shape[1] ** 2).reshape(2, *shape[1:]), training=False))
    if outputs.shape != (2, len(class_names)) or outputs.min() < 0 or not np.allclose(outputs.sum(1), 1, atol=1e-3):
        raise InputError(
            f"`classifier` should end in a softmax over the {len(class_names)} classes. "
            f"For one image it gave {outputs[0]}."
        )
    return write_version(
        Servable(network, [str(name) for name in class_names], DecodingConfig()), Path(to).expanduser()
    )


def _clone_in_float32(model: keras.Model) -> keras.Model:
    def clone_layer(layer: keras.Layer) -> keras.Layer:
        return type(layer).from_config({**layer.get_config(), "dtype": "float32"})

    clone = keras.models.clone_model(model, clone_function=clone_layer, recursive=True)
    clone.dtype_policy = "float32"
    clone.set_weights(model.get_weights())
    return clone
