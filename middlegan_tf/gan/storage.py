"""A run's GANs, one for all classes or one for each, and their fakes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from middlegan_tf.data import pixels
from middlegan_tf.data.domain import Domain, LabelledDomain, collect_batches, compute_batch_size, select_round_robin
from middlegan_tf.data.readers import read_unlabelled
from middlegan_tf.errors import InputError
from middlegan_tf.gan.model import MiddleGAN
from middlegan_tf.utils.files import write_atomically

SOURCE_FILE_NAME = "source_sample.npz"
CHUNK_SIZE = 1024
# The stored source images have about this many pixels in all, and at least one image per class.
SOURCE_PIXEL_BUDGET = 2**22
SWEEP_IMAGE_COUNT = 4


class TranslationConfig(NamedTuple):
    """The side of the translation generator's fakes, and the range that their interpolation is drawn from."""

    image_size: int
    interpolation_range: tuple[float, float] = (0.5, 1.0)


class SavedGans:
    """The GANs in a directory. Each is loaded on access, since one per class may not fit in memory together."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._source_path = directory, directory / SOURCE_FILE_NAME

    @property
    def paths(self) -> list[Path]:
        return sorted(self.directory.glob("*.keras"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> MiddleGAN:
        return keras.saving.load_model(self.paths[index])

    def write_source_sample(self, source: LabelledDomain, config: TranslationConfig) -> None:
        """Store images for the translation generator, so that the run can generate without the source's files."""
        if self._source_path.exists():
            return
        count = max(SOURCE_PIXEL_BUDGET // config.image_size**2, len(source.class_names))
        sample = _sample_classes_in_turn(source, count)
        images = sample.images(config.image_size)
        with write_atomically(self._source_path) as path:
            np.savez_compressed(
                path, images=images, labels=sample.labels, interpolation_range=config.interpolation_range
            )

    def generate(self, count: int, class_names: Sequence[str], seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `count` class-balanced uint8 RGB fakes with their labels, in chunks, without the source's files."""
        if not self._source_path.exists():
            return self._generate(np.resize(np.arange(len(class_names)), count), seed, None, None)
        with np.load(self._source_path) as stored:
            sample = read_unlabelled(stored["images"]).with_labels(stored["labels"], class_names)
            config = TranslationConfig(sample.median_side, tuple(stored["interpolation_range"]))
        return self._generate(np.resize(np.unique(sample.labels), count), seed, sample, config)

    def generate_domain(
        self, count: int, source: LabelledDomain, config: TranslationConfig, seed: int
    ) -> LabelledDomain:
        """Return `count` class-balanced fakes as a domain. The translation generator starts from all of `source`."""
        labels = np.resize(np.unique(source.labels), count)
        return collect_batches(self._generate(labels, seed, source, config), source.class_names)

    def _generate(
        self, labels: np.ndarray, seed: int, source: LabelledDomain | None, config: TranslationConfig | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for index in range(len(self)):
            if (gan := self[index]).num_classes:
                yield from generate_chunks(gan, labels, [seed, index], source, config)
            else:
                class_source = source and source.select_class(index)
                yield from generate_chunks(gan, labels[labels == index], [seed, index], class_source, config)

    def render_sweep(self, source: LabelledDomain, image_size: int) -> Domain | None:
        """`MiddleGAN.sweep` of a few images of `source`, if there is a generator that translates."""
        if not (self._source_path.exists() and len(self) and (gan := self[0]).translates):
            return None
        images = _sample_classes_in_turn(source if gan.num_classes else source.select_class(0), SWEEP_IMAGE_COUNT)
        return read_unlabelled(pixels.unscale(gan.sweep(images, image_size=image_size)).numpy())


def _sample_classes_in_turn(domain: LabelledDomain, count: int) -> LabelledDomain:
    return domain.subset(select_round_robin(domain.digests, domain.labels, count))


def generate_chunks(
    gan: MiddleGAN, labels: np.ndarray, seeds: list[int], source: Domain | None, config: TranslationConfig | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a uint8 RGB fake for each of `labels`. Only the translation generator reads `source` and `config`."""
    config = config if gan.translates else None
    if gan.translates and not config:
        raise InputError(f"The run's GAN translates source images, and its {SOURCE_FILE_NAME} is missing.")
    chunk_size = 4 * compute_batch_size(config.image_size) if config else CHUNK_SIZE
    for start in range(0, len(labels), chunk_size):
        chunk = labels[start : start + chunk_size]
        seed = int(np.random.SeedSequence([*seeds, start]).generate_state(1)[0])
        options: dict[str, Any] = {}
        if config:
            interpolation = np.random.default_rng(seed).uniform(*config.interpolation_range, len(chunk))
            options = {"source": source, "interpolation": interpolation, "image_size": config.image_size}
        images, _ = gan.generate(labels=chunk if gan.num_classes else np.zeros_like(chunk), seed=seed, **options)
        yield pixels.resize(pixels.unscale(images), images.shape[1]).numpy(), chunk
