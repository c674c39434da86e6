"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from collections.abc import Sequence

import keras
import tensorflow as tf


# A `.keras` file keys optimizer state by class name, so this keeps the name of the Keras class.
@keras.saving.register_keras_serializable(package="middlegan")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica if the gradients of any replica overflow.

    The Keras class checks the gradients before they are summed across replicas, and follows the first replica alone.
    """

    def check_finite(self, grads: Sequence[tf.Tensor | None]) -> tf.Tensor:
        values = [gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient for gradient in grads]
        has_overflow = tf.cast(~super().check_finite(values), tf.float32)
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", has_overflow), 0)


def wrap_loss_scaling(optimizer: keras.optimizers.Optimizer, enabled: bool) -> keras.optimizers.Optimizer:
    """Return `optimizer` inside a `LossScaleOptimizer` if `enabled` is true or it has the Keras wrapper already."""
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        return LossScaleOptimizer(optimizer.inner_optimizer, optimizer.initial_scale, optimizer.dynamic_growth_steps)
    if enabled and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return LossScaleOptimizer(optimizer)
    return optimizer


def uses_float16(layer: keras.Layer) -> bool:
    """Whether `layer` or a nested layer computes in float16. Keras looks at the outermost policy only."""
    return layer.compute_dtype == "float16" or any(map(uses_float16, getattr(layer, "layers", ())))


def get_loss_scale(optimizer: keras.optimizers.Optimizer) -> tf.Tensor:
    """Return the factor that `optimizer` expects in its gradients, which is 1 without loss scaling."""
    return tf.convert_to_tensor(optimizer.scale_loss(tf.constant(1.0)))
