"""One conditional GAN, against one GAN per class that trains until its fakes reach the same KID."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.preprocessing import normalize

import middlegan_tf as mg
from benchmarks.speed.harness import Result
from middlegan_tf import demo
from middlegan_tf.data import pixels
from middlegan_tf.evaluation.fake_metrics import compute_kid
from middlegan_tf.experiments import datasets
from middlegan_tf.models.backbone import Backbone
from middlegan_tf.models.inception_v3 import INCEPTION_V3
from middlegan_tf.models.optimization import build_inference_model
from middlegan_tf.settings import resolve_settings

GAN_SETTINGS = resolve_settings({"preset": "quick", "gan.generator": "noise"}).gan
EVALUATION_INTERVAL_STEPS, KID_SAMPLE_SIZE, TRAINED_CLASS_COUNT = 200, 128, 3


def run_benchmark(data_directory: Path | None) -> Iterator[Result]:
    size, feature_image_size = GAN_SETTINGS.image_size, INCEPTION_V3.min_image_size
    network = tf.function(build_inference_model(Backbone(INCEPTION_V3, 1).build_feature_model(feature_image_size)))

    def measure_kid(gan: mg.MiddleGAN, label: int, real: mg.Domain) -> float:
        fakes = pixels.unscale(gan.generate(labels=[label] * KID_SAMPLE_SIZE)[0])
        images = np.concatenate([pixels.resize(each, feature_image_size) for each in (fakes, real.images(size))])
        return compute_kid(*np.split(normalize(network(pixels.scale(images))), [KID_SAMPLE_SIZE])) or 0.0

    photographs = [datasets.load_dataset("amazon", "train", data_directory)] if data_directory else []
    for domain in [demo.digits()[1], *photographs]:
        class_count, mask = len(domain.class_names), domain.create_holdout_mask(0.5)
        halves = domain.subset(mask), domain.subset(~mask)
        shape = (size, size, 1 if domain.is_grey(size) else 3)
        *_, (conditional_gan, conditional_seconds) = _train_incrementally(class_count, shape, *halves)
        ratios, unconverged_count = [], 0
        for label in range(TRAINED_CLASS_COUNT):
            real = domain.select_class(label).sample(KID_SAMPLE_SIZE)
            reference_kid = measure_kid(conditional_gan, label, real)
            class_halves = (half.select_class(label).unlabelled() for half in halves)
            for gan, seconds in _train_incrementally(None, shape, *class_halves):
                ratio = class_count * seconds / conditional_seconds
                if measure_kid(gan, 0, real) <= reference_kid:
                    break
            else:
                unconverged_count += 1
            ratios.append(ratio)
        peer = (
            f"{np.median(ratios) * conditional_seconds:.0f} s, from {TRAINED_CLASS_COUNT} classes, "
            f"of which {unconverged_count} did not reach the KID"
        )
        yield Result("per_class", f"{class_count} classes", f"{conditional_seconds:.0f} s", peer, ratios)


def _train_incrementally(
    num_classes: int | None, shape: tuple[int, ...], source: mg.Domain, target: mg.Domain
) -> Iterator[tuple[mg.MiddleGAN, float]]:
    """Yield a GAN under `GAN_SETTINGS`, and its cumulative training seconds, every `EVALUATION_INTERVAL_STEPS`."""
    start_time, seconds, settings = time.perf_counter(), 0.0, GAN_SETTINGS
    gan = mg.MiddleGAN(num_classes, shape, width=settings.width, instance_noise=settings.instance_noise)
    gan.compile()
    batches = mg.by_class(
        source, target, batch_size=settings.batch_size, image_size=shape[0], steps_per_epoch=EVALUATION_INTERVAL_STEPS
    )
    for _ in range(settings.steps // EVALUATION_INTERVAL_STEPS):
        gan.fit(batches, shuffle=False, verbose=0)
        seconds += time.perf_counter() - start_time
        yield gan, seconds
        start_time = time.perf_counter()
