"""The base class and helpers of models that define their own `train_step`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from middlegan_tf.errors import InputError
from middlegan_tf.training.loss_scaling import get_loss_scale
from middlegan_tf.training.optimizer_setup import OptimizerSetupMixin


class CustomStepModel(OptimizerSetupMixin, keras.Model):
    """A model that defines its own `train_step`, with one mean metric for each of `loss_names`."""

    def __init__(self, loss_names: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.trackers = [keras.metrics.Mean(name=name) for name in loss_names]
        self.built = True

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return list(self.trackers)

    @property
    def optimizers(self) -> list[keras.optimizers.Optimizer]:
        return [self.optimizer]

    def update_metrics(self, *losses: tf.Tensor) -> dict[str, tf.Tensor]:
        for tracker, loss in zip(self.trackers, losses, strict=True):
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def apply_gradients(self, tape: tf.GradientTape, loss: tf.Tensor) -> None:
        """Take one optimizer step on `loss`, the mean over this replica's batch."""
        weights = self.trainable_variables
        gradients = tape.gradient(loss, weights, get_loss_scale(self.optimizer) * get_replica_weight())
        self.optimizer.apply(gradients, weights)


def sum_regularization_losses(network: keras.Layer) -> tf.Tensor:
    """Sum the weight regularizers of `network`, and the activity regularizers and `add_loss` terms of its last call."""
    return sum((tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in network.losses), tf.constant(0.0))


def unpack_paired_batch(data: Any) -> Mapping[str, tf.Tensor]:
    """Return a step's dictionary of tensors, which `train_on_batch` wraps in a tuple."""
    batch = keras.utils.unpack_x_y_sample_weight(data)[0]
    if not isinstance(batch, Mapping) or not {"source", "target"} <= batch.keys():
        received = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise InputError(
            "Each batch should be a dictionary with the keys 'source' and 'target', as `by_class` returns. "
            f"Received {received}."
        )
    return batch


def get_replica_weight() -> float:
    """Return the weight of one replica's mean loss. Optimizers sum the gradients of all replicas."""
    return 1 / tf.distribute.get_strategy().num_replicas_in_sync
