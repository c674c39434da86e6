"""Storage of a domain's images: encoded files, or arrays spooled to disk."""

import abc
import contextlib
import copy
import dataclasses
import functools
import hashlib
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from PIL import Image

from middlegan_tf.data import image_files, levels, pixels, transcoding
from middlegan_tf.data.cache import ArraySpool, DiskArray, get_or_compute_array
from middlegan_tf.data.levels import DecodingConfig, ScaleEstimates
from middlegan_tf.errors import InputError
from middlegan_tf.utils import progress, runtime

FILES_PER_BATCH, VALUES_PER_BATCH = 64, 2**22
# Building the parallel pipeline takes longer than decoding this many files one by one.
MAX_EAGER_FILE_COUNT = 16
# Rows of a store, and their uint8 RGB images.
Batches = Iterator[tuple[np.ndarray, np.ndarray]]


class Store(abc.ABC):
    """A list of images, each with a name, a content digest, and a height and width.

    A digest and `decoding` together determine an image's pixels, so they are a valid cache key.
    """

    names: np.ndarray
    sizes: np.ndarray
    scales: ScaleEstimates
    decoding: DecodingConfig
    formats: frozenset[str] = frozenset()

    @property
    @abc.abstractmethod
    def digests(self) -> np.ndarray:
        """A uint64 per image."""

    @abc.abstractmethod
    def validate(self) -> None:
        """Raise InputError if listing the images found any that can't be read."""

    @abc.abstractmethod
    def decode_rows(self, rows: np.ndarray, size: int, errors: dict[int, str], verify: bool = False) -> Batches:
        """The images at the ascending indices `rows`, at `size` by `size`, without using the cache.

        An unreadable image is skipped, and the cause is stored in `errors` under its row.
        With `verify`, so is an image that no longer matches its digest.
        """

    def with_decoding(self, decoding: DecodingConfig) -> Self:
        """The same images under `decoding`, whatever scale they would have had as a domain."""
        store = copy.copy(self)
        store.decoding = decoding
        return store

    def load_images(self, size: int) -> DiskArray:
        """Cached uint8 images that `pixels.resize` takes to `size`. Small square images of one size keep it."""
        is_uniform = bool((self.sizes == self.sizes[0, 0]).all())
        side = min(size, int(self.sizes[0, 0])) if is_uniform else size
        if (side, self.decoding) not in self._open_arrays:
            key = f"{type(self).__name__} {self.decoding}".encode() + self.digests.tobytes()
            self._open_arrays[side, self.decoding] = get_or_compute_array(
                key, (len(self.names), side, side, 3), np.uint8, functools.partial(self._decode_all, side)
            )
        return self._open_arrays[side, self.decoding]

    @functools.cached_property
    def _open_arrays(self) -> dict[tuple[int, DecodingConfig], DiskArray]:
        """An open entry survives eviction, so a run that exceeds the cache's size limit decodes only once."""
        return {}

    def _decode_all(self, size: int, start: int = 0) -> Iterator[np.ndarray]:
        """Every image from row `start` on. Raises one error that names all the unreadable ones."""
        errors: dict[int, str] = {}
        next_row = start
        with progress.create_bar("Decoding images", len(self.names), initial=start) as bar:
            for rows, images in self.decode_rows(np.arange(start, len(self.names)), size, errors, verify=True):
                bar.update(len(rows))
                # After a skipped row, the following images would be cached at the wrong index.
                if rows[-1] == next_row + len(rows) - 1:
                    next_row += len(rows)
                    yield images
        if errors:
            named_errors = [(self.names[row], errors[row]) for row in sorted(errors)]
            raise InputError(describe_unreadable_images(named_errors, len(self.names)))


class FileStore(Store):
    """Encoded images: files on disk, or PIL images, which are named by their index."""

    def __init__(self, files: Sequence[Path | Image.Image]) -> None:
        self._files: list[Path | bytes] = []
        self._listing_errors: dict[int, str] = {}
        self._digests, self.sizes = np.zeros(len(files), np.uint64), np.ones((len(files), 2), int)
        scales, formats = [], set()
        for row, file in enumerate(files):
            self._files.append(file if isinstance(file, Path) else b"")
            try:
                if isinstance(file, Image.Image):
                    self._files[row] = transcoding.encode_pil_image(file)
                encoded = self._read_bytes(row)
                header = image_files.read_header(io.BytesIO(encoded))
                scales.append(transcoding.estimate_scale(encoded, header.format))
            except image_files.READ_ERRORS as error:
                self._listing_errors[row] = image_files.describe_error(error)
            else:
                self._digests[row], self.sizes[row] = _compute_digest(encoded), (header.height, header.width)
                formats.add(header.format)
        self.names = np.array([str(file if isinstance(file, Path) else row) for row, file in enumerate(files)], object)
        self.formats, self.scales = frozenset(formats), levels.merge_estimates(scales)
        self.decoding = levels.infer_decoding(self.scales)

    @property
    def digests(self) -> np.ndarray:
        return self._digests

    def validate(self) -> None:
        if self._listing_errors:
            # Decode the other files too, so that one message names every unreadable file.
            for _ in self._decode_all(size=8):
                pass

    def decode_rows(self, rows: np.ndarray, size: int, errors: dict[int, str], verify: bool = False) -> Batches:
        causes = dict(self._listing_errors)

        def read_file(row: int) -> bytes:
            """Empty for an unreadable file, which then fails to decode."""
            if row in causes:
                return b""
            try:
                encoded = self._read_bytes(row)
                if verify and _compute_digest(encoded) != int(self._digests[row]):
                    raise ValueError("the file changed after it was listed")
                return transcoding.transcode_image(encoded, self.decoding)
            except image_files.READ_ERRORS as error:
                causes[row] = image_files.describe_error(error)
                return b""

        decode = functools.partial(pixels.decode_image, size=size, decoding=self.decoding)
        decode_files = _decode_eagerly if len(rows) <= MAX_EAGER_FILE_COUNT else _decode_in_parallel
        is_decoded = np.zeros(len(self.names), bool)
        for decoded_rows, images in decode_files(rows, read_file, decode):
            is_decoded[decoded_rows] = True
            yield decoded_rows, images
        errors.update({row: causes.get(row, "truncated or damaged") for row in rows[~is_decoded[rows]].tolist()})

    def _read_bytes(self, row: int) -> bytes:
        file = self._files[row]
        return file.read_bytes() if isinstance(file, Path) else file


class ArrayStore(Store):
    """Batches of arrays, spooled to disk as they arrive. A digest is of the image after conversion to uint8."""

    def __init__(self, batches: Iterable[Any], description: str) -> None:
        self._description, spool = description, ArraySpool()
        validated = (_validate_batch(np.asarray(batch), description) for batch in batches)
        self._arrays = [spool.append(batch) for batch in validated if batch.size]
        if not self._arrays:
            raise InputError(f"{description} holds no images.")
        self.sizes = np.concatenate([np.tile(array.shape[1:3], (len(array), 1)) for array in self._arrays])
        self.names = np.array([str(row) for row in range(len(self.sizes))], object)
        self._is_uint8 = all(array.dtype == np.uint8 for array in self._arrays)
        all_batches = () if self._is_uint8 else self._read_rows(np.arange(len(self.names)))
        self.scales = levels.merge_estimates([levels.estimate_scales(images) for _, images in all_batches])
        self.decoding = levels.infer_decoding(self.scales)
        self._scan_results: dict[DecodingConfig, tuple[np.ndarray, dict[int, str]]] = {}

    @property
    def digests(self) -> np.ndarray:
        return self._scan_images()[0]

    def validate(self) -> None:
        if self.scales.range_indices and self.decoding.value_range is None:
            extremes = [(images.min(), images.max()) for _, images in self._read_rows(np.arange(len(self.names)))]
            raise InputError(f"{self._description}: {levels.describe_unknown_range(np.array(extremes))}.")
        if errors := self._scan_images()[1]:
            row = min(errors)
            raise InputError(
                f"{self._description}: {len(errors)} of {len(self.names)} images can't be read. "
                f"At index {row}, {errors[row]}."
            )

    def decode_rows(self, rows: np.ndarray, size: int, errors: dict[int, str], verify: bool = False) -> Batches:
        for batch_rows, images in self._convert_rows(rows, errors, size):
            if images.shape[1:3] != (size, size):
                images = pixels.make_square(images, size, self.decoding.aspect).numpy()
            yield batch_rows, images

    def _scan_images(self) -> tuple[np.ndarray, dict[int, str]]:
        """The digests, and the conversion errors by row, under `decoding`."""
        key = DecodingConfig() if self._is_uint8 else dataclasses.replace(self.decoding, aspect="stretch")
        if key not in self._scan_results:
            digests, errors = np.zeros(len(self.names), np.uint64), dict[int, str]()
            for rows, images in self._convert_rows(np.arange(len(self.names)), errors):
                for row, image in zip(rows, images, strict=True):
                    digests[row] = _compute_digest(repr(image.shape).encode() + image.tobytes())
            self._scan_results[key] = digests, errors
        return self._scan_results[key]

    def _convert_rows(self, rows: np.ndarray, errors: dict[int, str], size: int = 0) -> Batches:
        for batch_rows, values in self._read_rows(rows, size):
            images, causes = levels.convert_to_uint8(values, self.decoding)
            if causes:
                errors.update({int(batch_rows[index]): cause for index, cause in causes.items()})
                batch_rows, images = (np.delete(array, list(causes), 0) for array in (batch_rows, images))
            if len(images):
                yield batch_rows, np.repeat(images, 3, -1) if images.shape[-1] == 1 else images

    def _read_rows(self, rows: np.ndarray, size: int = 0) -> Batches:
        """The spooled values, in batches of a few megabytes even after they are resized to `size`."""
        for array, offset, array_rows in _partition_rows(rows, self._arrays, map(len, self._arrays)):
            batch_size = max(1, VALUES_PER_BATCH // max(math.prod(array.shape[1:]), 3 * size**2))
            for start in range(0, len(array_rows), batch_size):
                batch_rows = array_rows[start : start + batch_size]
                yield batch_rows + offset, array[batch_rows]


class JoinedStore(Store):
    """The images of several stores in sequence, under one `DecodingConfig`."""

    def __init__(self, *parts: Store) -> None:
        self._parts = parts
        self.names, self.sizes = (np.concatenate([getattr(part, key) for part in parts]) for key in ("names", "sizes"))
        self.formats = frozenset().union(*(part.formats for part in parts))
        self.scales = levels.merge_estimates([part.scales for part in parts])
        self.decoding = parts[0].decoding
        if any(part.decoding != self.decoding for part in parts):
            self.decoding = levels.infer_decoding(self.scales, self.decoding.aspect)

    @property
    def parts(self) -> list[Store]:
        return [part.with_decoding(self.decoding) for part in self._parts]

    @property
    def digests(self) -> np.ndarray:
        return np.concatenate([part.digests for part in self.parts])

    def validate(self) -> None:
        for part in self.parts:
            part.validate()

    def decode_rows(self, rows: np.ndarray, size: int, errors: dict[int, str], verify: bool = False) -> Batches:
        for part, offset, part_rows in _partition_rows(rows, self.parts, (len(part.names) for part in self._parts)):
            causes: dict[int, str] = {}
            for batch_rows, images in part.decode_rows(part_rows, size, causes, verify):
                yield batch_rows + offset, images
            errors.update({row + offset: cause for row, cause in causes.items()})


def describe_unreadable_images(errors: Sequence[tuple[str, str]], image_count: int) -> str:
    """One message for `errors`, which holds the name of each unreadable image and the cause."""
    lines = "".join(f"\n  {name}: {cause}" for name, cause in errors)
    return f"{len(errors)} of {image_count} images can't be read. Repair or remove them:{lines}"


def rebatch(batches: Batches, batch_size: int) -> Batches:
    """The same rows and images, in batches of `batch_size` apart from the last."""
    pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
    while chunk := list(itertools.islice(pairs, batch_size)):
        rows, images = zip(*chunk, strict=True)
        yield np.array(rows), np.stack(images)


def _decode_eagerly(
    rows: np.ndarray, read_file: Callable[[int], bytes], decode: Callable[[tf.Tensor], tf.Tensor]
) -> Batches:
    """One batch of the `rows` that `decode` accepts."""
    images = {}
    for row in rows:
        with contextlib.suppress(tf.errors.OpError):
            images[row] = decode(read_file(row))
    if images:
        yield np.array(list(images)), np.stack(list(images.values()))


def _decode_in_parallel(
    rows: np.ndarray, read_file: Callable[[int], bytes], decode: Callable[[tf.Tensor], tf.Tensor]
) -> Batches:
    """Batches of the `rows` that `decode` accepts."""

    # AutoGraph would spend seconds on converting functions that have no Python control flow on tensors.
    @tf.autograph.experimental.do_not_convert
    def read_row(row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return row, tf.ensure_shape(tf.numpy_function(read_file, [row], tf.string), ())

    @tf.autograph.experimental.do_not_convert
    def decode_row(row: tf.Tensor, encoded: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return row, decode(encoded)

    dataset = (
        tf.data.Dataset.from_tensor_slices(rows)
        .map(read_row)
        .map(decode_row, os.cpu_count())
        .ignore_errors()
        .batch(FILES_PER_BATCH)
        .prefetch(1)
    )
    return runtime.disable_autotuning(dataset).as_numpy_iterator()


def _partition_rows(
    rows: np.ndarray, parts: Iterable[Any], lengths: Iterable[int]
) -> Iterator[tuple[Any, int, np.ndarray]]:
    """Each of the consecutive `parts` that holds any of the ascending `rows`, its offset, and its local rows."""
    offset = 0
    for part, length in zip(parts, lengths, strict=True):
        start, stop = np.searchsorted(rows, (offset, offset + length))
        if start < stop:
            yield part, offset, rows[start:stop] - offset
        offset += length


def _validate_batch(batch: np.ndarray, description: str) -> np.ndarray:
    """`batch` with a channel axis, in native byte order."""
    if batch.ndim == 3:
        batch = batch[..., None]
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3) or batch.dtype.kind not in "uifb":
        raise InputError(
            f"{description}: expected numeric images shaped (count, height, width) or (count, height, width, "
            f"1 or 3). Received shape {batch.shape} and dtype {batch.dtype}."
        )
    return batch.astype(batch.dtype.newbyteorder("="), copy=False)


def _compute_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")
