"""Lets Keras load this package's classes from `.keras` files after a plain `import middlegan_tf`.

That import is lazy and defines none of them, and Keras imports no third-party module that a file names.
"""

import dataclasses
import importlib
from typing import Any

import wrapt

# Stored files hold these class names, so they never change. The modules may.
MODULES_BY_STORED_CLASS = {
    "AttentionPooling": "models.transformer",
    "Conv2D": "models.convolutions",
    "Conv2DTranspose": "models.convolutions",
    "EncoderBlock": "models.transformer",
    "FusedAdam": "training.optimizers",
    "FusedBatchNormalization": "models.layers",
    "LeakyReLU": "models.layers",
    "LineConvolution": "models.convolutions",
    "LossScaleOptimizer": "training.loss_scaling",
    "MiddleGAN": "gan.model",
    "PaddedConvolution": "models.convolutions",
    "PositionEmbedding": "models.transformer",
    "TracedOnce": "training.traced_once",
}


@dataclasses.dataclass(frozen=True)
class _LazyClass:
    """A class's entry in the Keras registry until its module is imported and registers the class itself."""

    name: str

    def from_config(self, config: dict[str, Any]) -> Any:
        module = importlib.import_module(f"middlegan_tf.{MODULES_BY_STORED_CLASS[self.name]}")
        return getattr(module, self.name).from_config(config)


def register_stored_classes() -> None:
    """Add the classes to the Keras registry: now if Keras has been imported, and otherwise as soon as it is."""

    def register(keras: Any) -> None:
        for name in MODULES_BY_STORED_CLASS:
            keras.saving.get_custom_objects().setdefault(f"middlegan>{name}", _LazyClass(name))

    wrapt.register_post_import_hook(register, "keras")
