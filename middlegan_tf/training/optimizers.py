"""Adam with one fused op per variable."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

EPSILON = 1e-7


@keras.saving.register_keras_serializable(package="middlegan")
class FusedAdam(keras.optimizers.Optimizer):
    """The update of `keras.optimizers.Adam` in one pass over memory.

    Constraints, gradient clipping, weight decay and `use_ema` are those of `keras.optimizers.Optimizer`.
    """

    def __init__(self, learning_rate: Any = 1e-3, beta_1: float = 0.9, beta_2: float = 0.999, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **{"name": "fused_adam", **kwargs})
        self.beta_1, self.beta_2 = beta_1, beta_2

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self.momentums, self.velocities = self.add_optimizer_variables(variables, ["momentum", "velocity"])

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        # The Keras guide to subclassing `Optimizer` looks up slot variables with this method.
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.momentums[index].value.handle,
            v=self.velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.convert_to_tensor(learning_rate, tf.float32),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=EPSILON,
            grad=tf.convert_to_tensor(gradient),
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "beta_1": self.beta_1, "beta_2": self.beta_2}
