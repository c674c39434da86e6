"""Loss scaling and early optimizer construction, for this package's models."""

from typing import Any

import keras

from middlegan_tf.training.loss_scaling import uses_float16, wrap_loss_scaling


class OptimizerSetupMixin:
    """For a `keras.Model`. It is a mixin because Keras rewrites the base classes of a functional subclass."""

    optimizer: Any
    distribute_strategy: Any
    trainable_weights: Any

    def compile(self, optimizer: Any = "rmsprop", *args: Any, auto_scale_loss: bool = True, **kwargs: Any) -> None:
        """As `keras.Model.compile`, but `auto_scale_loss` applies whenever a layer computes in float16."""
        if optimizer is not None:
            optimizer = wrap_loss_scaling(keras.optimizers.get(optimizer), auto_scale_loss and uses_float16(self))
        super().compile(optimizer, *args, auto_scale_loss=False, **kwargs)  # type: ignore[misc]

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras restores no optimizer for a model that overrides `compile`, unless it overrides this too."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer:
            self.build_optimizers()

    def make_train_function(self, force: bool = False) -> None:
        # An optimizer that creates its variables during tracing makes TensorFlow trace the step again.
        self.build_optimizers()
        super().make_train_function(force)  # type: ignore[misc]

    def build_optimizers(self) -> None:
        if not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_weights)
