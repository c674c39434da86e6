"""Domains: sets of images from one distribution. Only `LabelledDomain` exposes labels."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from middlegan_tf.data import pixels
from middlegan_tf.data.class_names import compute_class_key
from middlegan_tf.data.stores import ArrayStore, JoinedStore, Store
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress, runtime

PIXELS_PER_BATCH, IMAGES_PER_CHUNK = 2**19, 5000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Domain:
    """An index of images. Pixels are decoded once per size, into a cache on disk."""

    store: Store
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} images>"

    @property
    def names(self) -> list[str]:
        """Each image's path, or its index in the input array."""
        return self.store.names[self.rows].tolist()

    @property
    def absolute_names(self) -> list[str]:
        """`names`, with each path made independent of the working directory."""
        return [name if name.isdecimal() else str(Path(name).absolute()) for name in self.names]

    @property
    def digests(self) -> np.ndarray:
        """A uint64 content hash per image, equal for exact duplicates."""
        return self.store.digests[self.rows]

    @property
    def median_side(self) -> int:
        """The median of the images' longer sides, in pixels."""
        return int(np.median(self.store.sizes[self.rows].max(1)))

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()[:16]

    def subset(self, indices: npt.ArrayLike) -> Self:
        return dataclasses.replace(self, rows=self.rows[np.asarray(indices)])

    def split_into_chunks(self, max_size: int | None = None) -> list[Self]:
        """Consecutive subsets of at most `max_size` images, by default `IMAGES_PER_CHUNK`, which bound peak memory."""
        chunk_count = len(self) // (max_size or IMAGES_PER_CHUNK) + 1
        return [self.subset(indices) for indices in np.array_split(np.arange(len(self)), chunk_count)]

    def map_chunks(self, function: Callable[[Self], np.ndarray]) -> np.ndarray:
        """The outputs of `function` on each chunk, concatenated."""
        return np.concatenate([function(chunk) for chunk in self.split_into_chunks()])

    def with_decoding(self, decoding: pixels.DecodingConfig) -> Self:
        return dataclasses.replace(self, store=self.store.with_decoding(decoding))

    def build_reader(self, size: int) -> Callable[[tf.Tensor], tf.Tensor]:
        """A function, usable in tf.data, from indices to uint8 images of `size` by `size`."""
        cached = self.store.load_images(size)

        def read_images(indices: tf.Tensor) -> tf.Tensor:
            images = tf.numpy_function(lambda batch: cached[self.rows[batch]], [indices], tf.uint8, stateful=False)
            return pixels.resize(tf.ensure_shape(images, (indices.shape[0], *cached.shape[1:])), size)

        return read_images

    def iterate_batches(self, size: int, description: str) -> Iterator[tf.Tensor]:
        """Every image once, in order, as uint8, under a progress bar."""
        count = compute_batch_size(size)
        with progress.create_bar(description, len(self), unit="image") as bar:
            for batch in runtime.disable_autotuning(
                tf.data.Dataset.range(len(self)).batch(count).map(self.build_reader(size)).prefetch(2)
            ):
                yield batch
                bar.update(len(batch))

    def images(self, size: int) -> np.ndarray:
        """All the images in memory, as uint8. Take a `subset` of a large domain first."""
        return pixels.resize(self.store.load_images(size)[self.rows], size).numpy()

    def sample(self, count: int) -> Self:
        """At most `count` images, selected by digest and so independent of the domain's order."""
        return self.subset(np.argsort(self.digests, kind="stable")[:count])

    def create_holdout_mask(self, fraction: float, seed: int = 0) -> np.ndarray:
        """A boolean mask that selects about `fraction` of the images. Duplicates get the same value."""
        unique_digests, inverse = np.unique(self.digests, return_inverse=True)
        ranks = np.random.default_rng(seed).permutation(len(unique_digests))
        return ranks[inverse] < int(fraction * len(unique_digests))

    def is_grey(self, size: int) -> bool:
        images = self.sample(1000).images(size)
        return bool(np.ptp(images, axis=-1).max() <= 2)

    def unlabelled(self) -> "Domain":
        return Domain(self.store, self.rows)

    def with_labels(self, labels: npt.ArrayLike, class_names: Sequence[str]) -> "LabelledDomain":
        """These images with a class index each, in the order of `names`."""
        indices = np.asarray(labels)
        is_valid = indices.dtype.kind in "iu" and indices.shape == (len(self),)
        if not is_valid or ((indices < 0) | (indices >= len(class_names))).any():
            raise InputError(
                f"`labels` should be {len(self)} integers from 0 to {len(class_names) - 1}, one per image. "
                f"Received shape {indices.shape} and dtype {indices.dtype}."
            )
        return LabelledDomain(self.store, self.rows, indices.astype(np.int32), tuple(class_names))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LabelledDomain(Domain):
    labels: np.ndarray
    class_names: tuple[str, ...]

    @property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.class_names))

    def compute_fingerprint(self) -> str:
        content = self.digests.tobytes() + self.labels.tobytes() + ascii(self.class_names).encode()
        return hashlib.sha256(content).hexdigest()[:16]

    def subset(self, indices: npt.ArrayLike) -> Self:
        indices = np.asarray(indices)
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def sample(self, count: int) -> Self:
        # The label breaks ties between duplicates.
        return self.subset(np.lexsort((self.labels, self.digests))[:count])

    def select_class(self, label: int) -> Self:
        return self.subset(self.labels == label)

    def subsample_per_class(self, count: int | np.ndarray) -> Self:
        """At most `count` images per class, or `count[label]`, independent of order. More selects a superset."""
        limits = np.broadcast_to(count, len(self.class_names))
        return self.subset(compute_class_ranks(self.digests, self.labels) < limits[self.labels])

    def align_classes(self, class_names: Sequence[str]) -> "LabelledDomain":
        """The same labels as indices into `class_names`, matched by name: exactly, or else by class key."""
        by_name = {name: index for index, name in enumerate(class_names)}
        folded_names = [compute_class_key(name).casefold() for name in class_names]
        by_folded_name = {name: index for index, name in enumerate(folded_names) if folded_names.count(name) == 1}
        indices = np.array(
            [by_name.get(name, by_folded_name.get(compute_class_key(name).casefold(), -1)) for name in self.class_names]
        )
        if unknown := [self.class_names[index] for index in np.flatnonzero((indices < 0) & (self.class_counts > 0))]:
            example = self.subset(indices[self.labels] < 0).names[0]
            raise InputError(
                f"These classes are not the source's: {unknown}. Expected one of {list(class_names)}. "
                f"The first image with such a label is {example}."
            )
        return self.with_labels(indices[self.labels], class_names)


def compute_batch_size(size: int) -> int:
    """The number of images of `size` by `size` in an inference batch."""
    return int(np.clip(PIXELS_PER_BATCH // size**2, 8, 256))


def compute_class_ranks(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each image's rank within its class, ordered by digest."""
    order = np.lexsort((digests, labels))
    return (np.arange(len(order)) - np.searchsorted(labels[order], labels[order]))[np.argsort(order)]


def select_round_robin(digests: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The indices of at most `count` images, taken from the classes in turn and independent of their order."""
    return np.lexsort((digests, compute_class_ranks(digests, labels)))[:count]


def concatenate_domains(*domains: Domain) -> Domain:
    """The images of `domains`, in order."""
    offsets = np.cumsum([0, *(len(domain.store.names) for domain in domains[:-1])])
    rows = np.concatenate([domain.rows + offset for domain, offset in zip(domains, offsets, strict=True)])
    return Domain(JoinedStore(*(domain.store for domain in domains)), rows)


def collect_batches(batches: Iterable[tuple[np.ndarray, np.ndarray]], class_names: Sequence[str]) -> LabelledDomain:
    """Batches of generated images and their labels as a domain, spooled to disk."""
    label_batches = []

    def iterate_images() -> Iterator[np.ndarray]:
        for images, labels in batches:
            label_batches.append(labels)
            yield images

    store = ArrayStore(iterate_images(), "The fakes")
    return Domain(store, np.arange(len(store.names))).with_labels(np.concatenate(label_batches), class_names)
