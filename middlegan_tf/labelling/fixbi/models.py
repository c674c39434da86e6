"""FixBi, and the DANN baseline that it starts from.

Both train on dictionaries of `source` images, their `labels` and `target` images. Their networks return logits.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from middlegan_tf.training.custom_step import CustomStepModel, sum_regularization_losses, unpack_paired_batch

# PyTorch's SGD adds weight decay to the gradient. Keras's `weight_decay` is decoupled, so this is a loss term.
L2_COEFFICIENT = 5e-4
SOURCE_RATIOS = (0.7, 0.3)
INITIAL_TEMPERATURE = 5.0


class DANN(CustomStepModel):
    """Learns the source's classes on features from which a critic cannot predict the domain (Ganin et al., 2016).

    The features are the input of `network`'s last layer. The weight of the reversed gradient ramps up over `steps`.
    """

    def __init__(self, network: keras.Model, steps: int) -> None:
        super().__init__(["class_loss", "domain_loss"], dtype="float32")
        self.steps = steps
        self.network = keras.Model(network.input, [network.layers[-1].input, network.output])
        features = keras.Input(self.network.output_shape[0][1:])
        hidden = layers.Dense(256, "relu", dtype="float32")(layers.Dense(256, "relu", dtype="float32")(features))
        self.critic = keras.Model(features, layers.Dense(1, dtype="float32")(hidden), name="critic")
        self.critic.dtype_policy = "float32"

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.nn.softmax(tf.cast(self.network(images, training=training)[1], tf.float32))

    def train_step(self, data: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        data = unpack_paired_batch(data)
        reversal_weight = tf.tanh(5 * tf.cast(self.optimizer.iterations, tf.float32) / self.steps)
        with tf.GradientTape() as tape:
            outputs = self.network(tf.concat([data["source"], data["target"]], 0), training=True)
            regularization_loss = sum_regularization_losses(self.network) + _compute_l2_loss(self.network)
            features, logits = (tf.cast(output, tf.float32) for output in outputs)
            class_loss = tf.reduce_mean(_compute_cross_entropy(data["labels"], tf.split(logits, 2)[0]))
            # Gradient reversal: the value of `features`, with the gradient of `-reversal_weight * features`.
            reversed_features = tf.stop_gradient((1 + reversal_weight) * features) - reversal_weight * features
            source_logits, target_logits = tf.split(self.critic(reversed_features), 2)
            domain_loss = tf.reduce_mean(tf.nn.softplus(-source_logits) + tf.nn.softplus(target_logits)) / 2
            loss = class_loss + domain_loss + regularization_loss
        self.apply_gradients(tape, loss)
        return self.update_metrics(class_loss, domain_loss)


class FixBi(CustomStepModel):
    """A source-dominant and a target-dominant copy of `baseline` (Na et al., 2021).

    After `warm_up_steps`, each also trains on the other's confident pseudo-labels.
    """

    def __init__(self, baseline: keras.Model, warm_up_steps: int, **kwargs: Any) -> None:
        super().__init__(["mixup_loss", "penalty_loss", "matching_loss", "consistency_loss"], dtype="float32", **kwargs)
        self.warm_up_steps = warm_up_steps
        self.networks = [keras.models.clone_model(baseline) for _ in SOURCE_RATIOS]
        for network in self.networks:
            network.set_weights(baseline.get_weights())
        self.temperatures = self.add_weight((2,), keras.initializers.Constant(INITIAL_TEMPERATURE), name="temperatures")

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Return the mean of the two networks' probabilities."""
        logits = [tf.cast(network(images, training=training), tf.float32) for network in self.networks]
        return tf.reduce_mean(tf.nn.softmax(logits), 0)

    def train_step(self, data: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        data = unpack_paired_batch(data)
        after_warm_up = tf.cast(self.optimizer.iterations >= self.warm_up_steps, tf.float32)
        regularization_losses = []

        def compute_logits(network: keras.Model, source_ratio: float) -> tf.Tensor:
            images = source_ratio * data["source"] + (1 - source_ratio) * data["target"]
            logits = network(images if source_ratio else data["target"], training=True)
            regularization_losses.append(sum_regularization_losses(network))
            return tf.cast(logits, tf.float32)

        with tf.GradientTape() as tape:
            target_logits = [compute_logits(network, 0) for network in self.networks]
            target_statistics = [tf.identity(variable) for variable in self.non_trainable_weights]
            pseudo_labels, is_confident = zip(*map(assign_pseudo_labels, target_logits), strict=True)
            mixup = penalty = matching = 0.0
            for index, (network, ratio) in enumerate(zip(self.networks, SOURCE_RATIOS, strict=True)):
                mixup_logits = compute_logits(network, ratio)
                mixup += tf.reduce_mean(
                    ratio * _compute_cross_entropy(data["labels"], mixup_logits)
                    + (1 - ratio) * _compute_cross_entropy(pseudo_labels[index], mixup_logits)
                )
                # Self-penalization: -log(1 - p) of this network's unconfident pseudo-labels.
                softened = tf.nn.softmax(target_logits[index] / self.temperatures[index])
                top_probability = tf.reduce_sum(softened * tf.one_hot(pseudo_labels[index], softened.shape[-1]), 1)
                penalty += _compute_masked_mean(-tf.math.log(1 - top_probability + 1e-6), ~is_confident[index])
                # Bidirectional matching: the other network's confident pseudo-labels.
                cross_entropy = _compute_cross_entropy(pseudo_labels[1 - index], target_logits[index])
                matching += after_warm_up * _compute_masked_mean(cross_entropy, is_confident[1 - index])
            first, second = (tf.nn.softmax(compute_logits(network, 0.5)) for network in self.networks)
            consistency = after_warm_up * tf.reduce_mean(tf.reduce_sum(tf.square(first - second), 1))
            # Each network's regularization counts once: it is the mean over that network's forward passes.
            regularization = len(self.networks) * tf.reduce_mean(regularization_losses)
            loss = mixup + penalty + matching + consistency + regularization + sum(map(_compute_l2_loss, self.networks))
        # Predictions are for the target, so batch norm discards the statistics of mixed images, of lower contrast.
        for variable, value in zip(self.non_trainable_weights, target_statistics, strict=True):
            variable.assign(value)
        self.apply_gradients(tape, loss)
        return self.update_metrics(mixup, penalty, matching, consistency)


def assign_pseudo_labels(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each row's top class, and whether its confidence reaches the batch mean minus two standard deviations."""
    confidence = tf.reduce_max(tf.nn.softmax(tf.stop_gradient(logits)), 1)
    threshold = tf.reduce_mean(confidence) - 2 * tf.math.reduce_std(confidence)
    return tf.argmax(logits, 1, tf.int32), confidence >= threshold


def _compute_cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _compute_masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    weights = tf.cast(mask, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def _compute_l2_loss(network: keras.Model) -> tf.Tensor:
    return L2_COEFFICIENT * tf.add_n([tf.nn.l2_loss(weight) for weight in network.trainable_variables])
