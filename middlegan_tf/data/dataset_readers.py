"""Domains from `tf.data.Dataset` objects and from tensorflow-datasets."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from middlegan_tf.data.array_layout import CHANNEL_COUNTS, convert_array, convert_batch, convert_single_image
from middlegan_tf.data.class_names import validate_labels
from middlegan_tf.data.domain_part import DomainPart
from middlegan_tf.data.stores import ArrayStore
from middlegan_tf.errors import InputError
from middlegan_tf.utils import runtime

# A dataset of unknown cardinality that exceeds one of these limits is assumed to be infinite.
MAX_UNKNOWN_IMAGE_COUNT, MAX_UNKNOWN_BYTE_COUNT = 100_000, 4 * 10**9
# The mean number of copies per distinct image, checked from `MIN_REPEAT_CHECK_COUNT` images on.
MAX_REPEAT_COUNT, MIN_REPEAT_CHECK_COUNT = 10, 2000


def load_tfds(name: str, role: str) -> tuple[tf.data.Dataset, Sequence[str] | None]:
    """The data set `NAME` or `NAME:SPLIT`, and its class names."""
    import tensorflow_datasets as tfds  # the import takes seconds, and most runs don't need it

    name, split = re.fullmatch(r"(.*?)(?::([a-z]\w*(?:\[.*\])?))?", name, re.DOTALL).groups()  # type: ignore[union-attr]
    try:
        dataset, info = tfds.load(name, split=split or "train", with_info=True, try_gcs=False)
    except Exception as error:  # its downloaders and builders have no common exception class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{role}: tfds:{name} can't be loaded ({cause}). Pass a local copy instead.") from error
    label = info.features["label"] if "label" in info.features else None  # noqa: SIM401
    return dataset, getattr(label, "names", None)


def open_dataset(dataset: tf.data.Dataset, role: str, class_names: Sequence[str] | None = None) -> DomainPart:
    """Reads images and labels in one pass, since a dataset may reshuffle on the next."""
    directory_names = getattr(dataset, "class_names", None)
    cardinality = int(dataset.cardinality())
    if cardinality == tf.data.INFINITE_CARDINALITY:
        raise InputError(f"{role} is an infinite dataset. Remove `repeat()`, or add `take(count)`.")
    dataset = _convert_to_tuples(dataset, role)
    labels: list[Any] = []

    def iterate_batches() -> Iterator[np.ndarray]:
        image_count, byte_count, image_hashes = 0, 0, set[int]()
        static_shape = dataset.element_spec[0].shape
        for image, *label in runtime.disable_autotuning(dataset).as_numpy_iterator():
            image = np.asarray(image)
            label_shape = np.shape(label[0]) if label else None
            is_single = _is_single_image(image, static_shape, label_shape, role)
            if is_single:
                batch = convert_single_image(image)
            elif static_shape.rank is None:
                batch = convert_array(image, role, has_labels=bool(label))
            else:
                batch = convert_batch(image)
            labels.extend(label if is_single or not label_shape else label[0])
            if not image_count:
                _validate_free_space(cardinality * batch.nbytes, role)
            # An empty batch counts too, or an infinite sequence of them would never reach the limit.
            image_count, byte_count = image_count + max(1, len(np.atleast_1d(batch))), byte_count + batch.nbytes
            if cardinality == tf.data.UNKNOWN_CARDINALITY:
                image_hashes.update(hash(np.asarray(item).tobytes()) for item in np.atleast_1d(batch))
                _validate_unknown_size(image_count, len(image_hashes), byte_count, role)
            yield batch

    def read_labels() -> list[Any] | None:
        # `image_dataset_from_directory` names the classes after directories, which need the same checks.
        validate_labels(directory_names or (), lambda index: f"{role}, class {index}")
        return labels or None

    return DomainPart("a dataset", ArrayStore(iterate_batches(), role), read_labels, class_names or directory_names)


def _convert_to_tuples(dataset: tf.data.Dataset, role: str) -> tf.data.Dataset:
    """`dataset`, with elements of `(image,)` or `(image, label)`."""
    spec = dataset.element_spec
    if isinstance(spec, Mapping):
        if "image" not in spec:
            raise InputError(f"{role}: a dataset of dictionaries needs the key 'image'. It has {sorted(spec)}.")
        dataset = dataset.map(lambda item: tuple(item[key] for key in ("image", "label") if key in item))
    else:
        dataset = dataset.map(lambda *item: item[:2])
    image_spec, *label_spec = dataset.element_spec
    if not isinstance(image_spec, tf.TensorSpec):
        raise InputError(f"{role}: expected a dataset of images or of (image, label). Received elements of {spec}.")
    # Nested or ragged labels are not class labels.
    return (
        dataset.map(lambda image, _: (image,)) if label_spec and type(label_spec[0]) is not tf.TensorSpec else dataset
    )


def _is_single_image(
    image: np.ndarray, static_shape: tf.TensorShape, label_shape: tuple[int, ...] | None, role: str
) -> bool:
    """Whether an element is one image and not a batch. `batch()` leaves the size of its axis unknown statically."""
    if image.ndim != 3:
        return image.ndim == 2
    if image.shape[-1] in CHANNEL_COUNTS:
        return True
    if len(image) not in CHANNEL_COUNTS:
        return False
    if label_shape is not None and label_shape[:1] != (len(image),):
        return True
    if static_shape.rank is None or static_shape[0] is None or len(label_shape or ()) > 1 or len(image) != 3:
        return False
    if label_shape is not None:
        raise InputError(
            f"{role}: an element of shape {image.shape} with labels of shape {label_shape} could be one "
            "channels-first image or three grey images. Put a channel axis last."
        )
    return True


def _validate_free_space(byte_count: int, role: str) -> None:
    if byte_count > (free_byte_count := shutil.disk_usage(runtime.get_cache_directory()).free):
        raise InputError(
            f"{role} is a dataset of about {byte_count / 1e9:.1f} GB, and {free_byte_count / 1e9:.1f} GB is free in "
            "the cache directory. Remove any `repeat`, or set MIDDLEGAN_CACHE to a directory on a larger disk."
        )


def _validate_unknown_size(image_count: int, distinct_count: int, byte_count: int, role: str) -> None:
    if image_count > max(MIN_REPEAT_CHECK_COUNT, MAX_REPEAT_COUNT * distinct_count):
        cause = f"has {distinct_count} distinct images among its first {image_count}"
    elif image_count > MAX_UNKNOWN_IMAGE_COUNT or byte_count > MAX_UNKNOWN_BYTE_COUNT:
        cause = f"exceeds the limit of {MAX_UNKNOWN_IMAGE_COUNT} images or {MAX_UNKNOWN_BYTE_COUNT / 1e9:g} GB"
    else:
        return
    raise InputError(
        f"{role} is a dataset of unknown cardinality that {cause}, so it may be infinite. Remove `repeat()`. If it is "
        "finite, add `apply(tf.data.experimental.assert_cardinality(count))`."
    )
