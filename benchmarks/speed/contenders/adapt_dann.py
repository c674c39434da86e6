"""ADAPT's DANN, on the networks of `torch_networks`. Arguments: those of `timing.parse_peer_arguments`."""

import keras
import numpy as np
from adapt.feature_based import DANN
from keras import layers

from benchmarks.speed.contenders import timing

arguments = timing.parse_peer_arguments()
task = dict(np.load(arguments.task))
class_count = int(task["labels"].max()) + 1
keras.utils.set_random_seed(0)
stack = [keras.Input(task["source"].shape[1:])]
if task["source"].ndim == 4:
    stack += [layers.RandomZoom((-0.2, 0.4), fill_mode="nearest"), layers.GroupNormalization(1)]
    for filters, kernel, stride in ((32, 5, 2), (64, 3, 1), (64, 3, 2), (128, 3, 1), (128, 3, 2)):
        stack += [layers.Conv2D(filters, kernel, stride, "same", use_bias=False)]
        stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    stack += [layers.GlobalAveragePooling2D()]
backbone = keras.Sequential([*stack, layers.Dense(256), layers.BatchNormalization(momentum=0.9), layers.ReLU()])
head = keras.Sequential([layers.Dense(class_count, "softmax")])
discriminator = keras.Sequential([layers.Dense(256, "relu"), layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.Adam(timing.LEARNING_RATE)
networks = (backbone, head, discriminator)
model = DANN(*networks, lambda_=arguments.weight, loss="categorical_crossentropy", optimizer=optimizer, verbose=0)


def compute_accuracy() -> float:
    return float(np.mean(model.predict(task["test"], verbose=0).argmax(1) == task["test_labels"]))


def set_learning_rate(learning_rate: float) -> None:
    for each in (model.optimizer, model.optimizer_enc, model.optimizer_disc):
        each.learning_rate.assign(learning_rate)


curve = timing.AccuracyCurve(arguments.interval, compute_accuracy, set_learning_rate)
callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: curve.on_step_end())
labels = np.eye(class_count, dtype=np.float32)[task["labels"]]
model.fit(task["source"], labels, task["target"], epochs=10**6, batch_size=64, callbacks=[callback])
