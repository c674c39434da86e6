"""Loading a Hugging Face checkpoint through keras-hub."""

from pathlib import Path

import keras

from middlegan_tf.errors import InputError


def load_hub_backbone(images: keras.KerasTensor, weights_file: Path | None, dtype: str) -> keras.Model:
    """The network for `images` that `weights_file` and the `config.json` beside it describe."""
    import keras_hub  # takes seconds, and small images don't need it

    if not weights_file or weights_file.name != "model.safetensors":
        raise InputError(
            "This backbone's weights should be its pinned ones, or a model.safetensors beside its config.json. "
            f"Received {weights_file or 'random weights'}."
        )
    return keras_hub.models.Backbone.from_preset(str(weights_file.parent), image_shape=images.shape[1:], dtype=dtype)
