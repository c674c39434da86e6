"""InceptionV3 on MNIST digits. Arguments: "stock", "fit" or "adapt", and the number of steps."""

import sys
import time

import keras
import numpy as np
import tensorflow as tf

import middlegan_tf as mg
from benchmarks.speed.contenders import timing
from middlegan_tf import demo
from middlegan_tf.classifier.config import build_classifier, resolve_classifier_config
from middlegan_tf.classifier.fine_tuning import fit_classifier
from middlegan_tf.classifier.mixture import MixtureComponent, build_mixture_batch_function
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.pipeline import build_dataset
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.models.inference import build_predictor
from middlegan_tf.settings import ClassifierSettings
from middlegan_tf.training.trainer import Trainer

IMAGE_SIZE, CLASS_COUNT, BATCH_SIZE = 75, 10, 64
mode, steps = sys.argv[1], int(sys.argv[2])
digits = demo.digits()[1]
test_mask = digits.create_holdout_mask(0.2)
train, test = digits.subset(~test_mask), digits.subset(test_mask)
mixture = [MixtureComponent(train, train.labels, 1.0)]

start_time = time.perf_counter()
if mode == "adapt":
    config = resolve_classifier_config(ClassifierSettings(steps=steps), "small", IMAGE_SIZE)
    model = build_classifier(CLASS_COUNT, config, seed=0)
    fit_classifier(model, mixture, config, AugmentationConfig(), Trainer())
else:
    model = (mg.inception_v3 if mode == "fit" else Backbone(INCEPTION_V3, 1).build_classifier)(CLASS_COUNT, IMAGE_SIZE)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9  # or its moving statistics would lag behind so short a training
    schedule = keras.optimizers.schedules.CosineDecay(1e-4, steps, warmup_target=1e-3, warmup_steps=steps // 20)
    model.compile(keras.optimizers.Adam(schedule), "categorical_crossentropy")
    make_batch = build_mixture_batch_function(mixture, IMAGE_SIZE, CLASS_COUNT, BATCH_SIZE, AugmentationConfig())
    model.fit(build_dataset(make_batch, 0, tf.data.Dataset.range(steps)), shuffle=False, verbose=0)
seconds = time.perf_counter() - start_time
predicted = build_predictor(model, IMAGE_SIZE)(test).argmax(1)
timing.report_measurement(seconds=seconds, accuracy=float(np.mean(predicted == test.labels)))
