"""Trains every kind of model on one and on two logical CPU devices, and prints the results as JSON.

It is a script because logical devices must be configured before TensorFlow initializes.
"""

import json
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

import middlegan_tf as mg  # noqa: E402
from middlegan_tf.gan.training import train_gan  # noqa: E402
from middlegan_tf.labelling.objectives import FixMatch  # noqa: E402
from middlegan_tf.settings import GanSettings  # noqa: E402
from middlegan_tf.training.muon import ConvolutionMuon  # noqa: E402
from middlegan_tf.training.optimizers import FusedAdam  # noqa: E402
from middlegan_tf.training.trainer import Trainer  # noqa: E402

ONE_REPLICA, TWO_REPLICAS = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
BATCH_SIZE = 8


@tf.custom_gradient
def overflow_on_second_replica(values):
    def compute_gradient(upstream):
        is_second = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 1)
        return upstream * tf.cast(tf.where(is_second, np.inf, 1.0), upstream.dtype)

    return tf.identity(values), compute_gradient


class OverflowLayer(keras.layers.Identity):
    def call(self, inputs):
        return overflow_on_second_replica(inputs)


def build_network(input_dim, output_dim, overflow):
    inputs = keras.Input((input_dim,))
    options = {"kernel_regularizer": "l2", "kernel_constraint": keras.constraints.MaxNorm(1.0)}
    hidden = keras.layers.Dense(4, "tanh", **({"dtype": "mixed_float16"} if overflow else options))(inputs)
    if overflow:
        hidden = OverflowLayer()(hidden)
    return keras.Model(inputs, keras.layers.Dense(output_dim)(hidden))


def make_paired_batch(rng):
    names = ("source", "target", "weak", "strong")
    images = {name: rng.normal((BATCH_SIZE, 2)) + offset for offset, name in enumerate(names)}
    return {**images, "labels": rng.uniform([BATCH_SIZE], 0, 3, tf.int32)}


def make_labelled_batch(rng):
    batch = make_paired_batch(rng)
    return batch["source"], batch["labels"]


def build_model(kind, overflow=False):
    keras.utils.set_random_seed(0)
    network = build_network(2, 3, overflow)
    if kind == "classifier":
        network.compile(FusedAdam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return network, make_labelled_batch
    if kind == "muon":
        model = keras.Sequential([keras.Input((1, 1, 4)), keras.layers.Conv2D(2, 1), keras.layers.Flatten(), network])
        model.compile(ConvolutionMuon(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model, lambda rng: (rng.normal((BATCH_SIZE, 1, 1, 4)), make_paired_batch(rng)["labels"])
    if kind == "gan":
        model = mg.MiddleGAN(
            generator=build_network(100, 2, overflow),
            source_discriminator=build_network(2, 1, overflow),
            target_discriminator=build_network(2, 1, overflow),
        )
        model.compile()
        return model, make_paired_batch
    model = {
        "fixmatch": lambda: FixMatch(network, 10),
        "dann": lambda: mg.DANN(network, 10),
        "fixbi": lambda: mg.FixBi(network, 0),
    }[kind]()
    model.compile(keras.optimizers.SGD(0.1))
    return model, make_paired_batch


def flatten_weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.trainable_weights])


def compute_update(kind, strategy):
    with strategy.scope():
        model, make_batch = build_model(kind)
        initial_weights = flatten_weights(model)
        Trainer().train("model", model, make_batch, 10)
    return flatten_weights(model) - initial_weights


def compare_updates(kind):
    single, distributed = (compute_update(kind, strategy) for strategy in (ONE_REPLICA, TWO_REPLICAS))
    return {"update": float(np.abs(single).max()), "difference": float(np.abs(single - distributed).max())}


def take_overflowing_step(kind):
    with TWO_REPLICAS.scope():
        model, make_batch = build_model(kind, overflow=True)
        initial_weights = flatten_weights(model)
        Trainer().train("model", model, make_batch, 1)
    scales = TWO_REPLICAS.experimental_local_results(model.optimizer.dynamic_scale.value)
    return {
        "is_skipped": np.array_equal(flatten_weights(model), initial_weights),
        "scale_ratios": [float(scale) / model.optimizer.initial_scale for scale in scales],
    }


def generate_after_training(trainer):
    domain = mg.read_labelled((np.random.default_rng(0).integers(0, 256, (8, 8, 8), np.uint8), np.arange(8) % 2))
    settings = GanSettings(generator="noise", image_size=8, width=4, steps=20, batch_size=BATCH_SIZE)
    with TWO_REPLICAS.scope():
        return train_gan("gan", domain, domain, settings, trainer).generate(2)[0].ravel().tolist()


if __name__ == "__main__":
    kinds = ["classifier", "gan", "fixmatch", "muon", "dann"]
    with tempfile.TemporaryDirectory() as directory:
        results = {
            "updates": {kind: compare_updates(kind) for kind in kinds},
            # FixBi's confidence threshold is per replica, so its updates depend on the replica count.
            "overflows": {kind: take_overflowing_step(kind) for kind in [*kinds, "fixbi"]},
            "fakes": [generate_after_training(Trainer(checkpoints=Path(directory))) for _ in range(2)],
        }
    print(json.dumps(results))
