"""A task's images, divided into those to adapt to and those to score on."""

from pathlib import Path

import numpy as np

from middlegan_tf.experiments import datasets
from middlegan_tf.experiments.scenarios import SCENARIOS, Splits
from middlegan_tf.experiments.tasks import Task

HELD_OUT_FRACTION = 0.3


def load_splits(task: Task, data_directory: Path | None, held_out: bool, seed: int = 0) -> Splits:
    """A target with no test split is its own test set, unless a part of it is `held_out`.

    A task with a scenario is always held out, and `seed` fixes the scenario's random choices.
    """
    source, target = (datasets.load_dataset(name, "train", data_directory) for name in (task.source, task.target))
    is_full = datasets.is_full(task.source, source, "train") and datasets.is_full(task.target, target, "train")
    test = target = target.align_classes(source.class_names)
    if datasets.has_test_split(task.target):
        test = datasets.load_dataset(task.target, "test", data_directory).align_classes(source.class_names)
        is_full &= datasets.is_full(task.target, test, "test")
        target = target.subset(~np.isin(target.digests, test.digests))
    elif held_out or task.scenario:
        test_mask = target.create_holdout_mask(HELD_OUT_FRACTION)
        target, test = target.subset(~test_mask), target.subset(test_mask)
    if (task.source, task.target) == ("mnist", "mnistm"):
        # MNIST-M's digits are MNIST's own, in the same order, so the source is the other half of them.
        half_count = len(source) // 2
        source, target = (
            source.subset(np.arange(half_count, len(source))),
            target.subset(np.arange(len(target))[:half_count]),
        )
    splits = Splits(source, target, test, is_full)
    return SCENARIOS[task.scenario](splits, np.random.default_rng(seed)) if task.scenario else splits
