"""The paper's Table 1: MNIST against MNIST rotated by 180 degrees, and the control without fakes that it lacks.

A rotated 6 is an upright 9, so no labeller could classify the rotated digits without supervision. As the paper's
figures imply, the target keeps its true labels: a rotated 6 is a 6. The table is a test of the fakes, and not
of unsupervised adaptation.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from middlegan_tf.classifier.config import resolve_classifier_config
from middlegan_tf.classifier.inference import create_predictor
from middlegan_tf.classifier.mixture import MixtureComponent
from middlegan_tf.data.augmentation import AugmentationConfig
from middlegan_tf.data.domain import LabelledDomain
from middlegan_tf.data.readers import read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.experiments import datasets
from middlegan_tf.experiments.tables import format_markdown, format_percent
from middlegan_tf.gan.storage import SavedGans, TranslationConfig
from middlegan_tf.gan.training import train_gans
from middlegan_tf.pipeline import stages
from middlegan_tf.pipeline.fake_stages import SMALL_FAKE_COUNT
from middlegan_tf.pipeline.run_directory import RunDirectory, read_json, write_json
from middlegan_tf.settings import Settings, resolve_settings

PAPER_ACCURACIES = {"upright": "99.4 / 99.4", "rotated": "98.9 / 99.3", "none": "not given"}


def rotate_domain(domain: LabelledDomain) -> LabelledDomain:
    images = domain.images(domain.median_side)[:, ::-1, ::-1]
    return read_unlabelled(images).with_labels(domain.labels, domain.class_names)


def run_table_1(
    output_directory: Path, data_directory: Path | None, seeds: Sequence[int], overrides: Mapping[str, Any]
) -> str:
    train, test = (datasets.load_dataset("mnist", split, data_directory) for split in ("train", "test"))
    layers = ({"gan.generator": "noise"}, overrides)
    results = [
        _run_arms(train, test, resolve_settings(*layers, {"seed": seed}), output_directory / f"seed-{seed}")
        for seed in seeds
    ]
    rows = [
        [arm, *(format_percent([result[arm][index] for result in results]) for index in (0, 1)), paper_accuracy]
        for arm, paper_accuracy in PAPER_ACCURACIES.items()
    ]
    size = "full" if datasets.is_full("mnist", train, "train") else "subset"
    legend = f"Held-out, {size} MNIST. The rotated target keeps its true labels in training: a rotated 6 is a 6."
    legend += " The source, the target and the fakes have equal fractions of each batch."
    return format_markdown(["fakes", "source", "target", "paper"], rows) + "\n\n" + legend


def _run_arms(source: LabelledDomain, test: LabelledDomain, settings: Settings, path: Path) -> dict[str, list[float]]:
    """Accuracy on the upright and the rotated test images, for each kind of fakes."""
    if settings.fakes == 0:
        raise InputError("Table 1 compares fakes, so `fakes` can't be 0.")
    config, seed = resolve_classifier_config(settings.classifier, "small", source.median_side), settings.seed
    directory, results_path, class_count = RunDirectory(path), path / "table1.json", len(source.class_names)
    fingerprints = [source.compute_fingerprint(), test.compute_fingerprint()]
    with directory.acquire_lock({"settings": settings.model_dump(), "data": fingerprints}):
        results, target = read_json(results_path) if results_path.exists() else {}, rotate_domain(source)
        with directory.record_stage("MiddleGAN", seed) as trainer:
            gans = SavedGans(directory.gans)
            train_gans(source, target, settings.gan, trainer, gans)
            count, size = settings.fakes or SMALL_FAKE_COUNT, settings.gan.image_size
            upright_fakes = gans.generate_domain(count, source, TranslationConfig(size), seed)
        for arm, fakes in zip(PAPER_ACCURACIES, (upright_fakes, rotate_domain(upright_fakes), None), strict=True):
            if arm in results:
                continue
            domains = [domain for domain in (source, target, fakes) if domain]
            mixture = [MixtureComponent(domain, domain.labels, 1 / len(domains)) for domain in domains]
            arm_directory = RunDirectory(path / arm)
            classifier = stages.train_classifier(
                mixture, class_count, config, AugmentationConfig(), seed, arm_directory
            )
            predictor = create_predictor(classifier, config, seed)
            results[arm] = [
                float(np.mean(predictor(domain).argmax(1) == test.labels)) for domain in (test, rotate_domain(test))
            ]
            write_json(results_path, results)
    return results
