"""The training step of the labeller for small images."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from middlegan_tf.training.custom_step import CustomStepModel, get_replica_weight

CONFIDENCE_THRESHOLD = 0.7
# The target loss's weight rises from 0 over this fraction of the steps. Early pseudo-labels can merge two classes.
TARGET_WEIGHT, RAMP_UP_FRACTION = 2.0, 0.5
MARGINAL_MOMENTUM = 0.98
# Added to each class's marginal, as a multiple of the uniform one. It bounds the bonus of an absent class.
MARGINAL_SMOOTHING = 0.1
# Between these fractions of the steps, the strength of distribution alignment falls from 1 to 0.
ALIGNMENT_DECAY_INTERVAL = (0.25, 0.5)


class FixMatch(CustomStepModel):
    """Source cross-entropy, plus cross-entropy on strong target views against confident labels of weak views.

    Distribution alignment divides the weak view's probabilities by their running mean, which recovers classes that
    the shift has nearly hidden. It ends halfway, so a skewed target is not left with uniform classes.

    Args:
        network: A model from images to logits.
        steps: The length of the training.
    """

    def __init__(self, network: keras.Model, steps: int) -> None:
        super().__init__(["source_loss", "target_loss"], dtype="float32")
        self.network, self.steps = network, steps
        self.target_marginal = self.add_weight(
            network.output_shape[1:], "zeros", trainable=False, aggregation="mean", name="target_marginal"
        )

    def train_step(self, data: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            # Separate passes let batch norm remove each domain's offset and scale.
            source_logits = self.network(data["source"], training=True)
            source_loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(data["labels"], source_logits))
            target_logits = self.network(tf.concat([data["weak"], data["strong"]], 0), training=True)
            target_loss = self.compute_target_loss(*tf.split(target_logits, 2))
            loss = source_loss + target_loss
        self.apply_gradients(tape, loss)
        return self.update_metrics(source_loss, target_loss)

    def compute_target_loss(self, weak_logits: tf.Tensor, strong_logits: tf.Tensor) -> tf.Tensor:
        """Return the pseudo-label loss, to which an image below `CONFIDENCE_THRESHOLD` adds nothing."""
        step = tf.cast(self.optimizer.iterations, tf.float32)
        probabilities = self._align_distribution(tf.stop_gradient(weak_logits), step)
        is_confident = tf.cast(tf.reduce_max(probabilities, 1) > CONFIDENCE_THRESHOLD, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmax(probabilities, 1), strong_logits)
        weight = TARGET_WEIGHT * tf.minimum(step / (RAMP_UP_FRACTION * self.steps), 1.0)
        return weight * tf.reduce_mean(is_confident * losses)

    def _align_distribution(self, logits: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """Update `target_marginal` with `logits`, and return their aligned probabilities."""
        replica_marginal = tf.reduce_mean(tf.nn.softmax(logits), 0) * get_replica_weight()
        batch_marginal = tf.distribute.get_replica_context().all_reduce("SUM", replica_marginal)
        rate = tf.maximum(1 / (step + 1), 1 - MARGINAL_MOMENTUM)
        marginal = (1 - rate) * self.target_marginal + rate * batch_marginal
        self.target_marginal.assign(marginal)
        start, end = ALIGNMENT_DECAY_INTERVAL
        strength = tf.clip_by_value((end - step / self.steps) / (end - start), 0, 1)
        return tf.nn.softmax(logits - strength * tf.math.log(marginal + MARGINAL_SMOOTHING / logits.shape[1]))
