"""The axis layout of image arrays: one image or a batch, with channels first, last or absent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from middlegan_tf.errors import InputError

CHANNEL_COUNTS = (1, 3, 4)
# The gradients of an image's colour channels are strongly correlated, and those of different images are not.
MIN_CHANNEL_CORRELATION = 0.75


def is_single_image(value: Any, allows_channels_first: bool = True) -> bool:
    """Whether `value` is a PIL image, or an array whose shape is that of one image."""
    shape = tuple(getattr(value, "shape", ()))
    has_channels = len(shape) == 3 and (shape[-1] in CHANNEL_COUNTS or (allows_channels_first and shape[0] in (1, 3)))
    return isinstance(value, Image.Image) or len(shape) == 2 or has_channels


def are_pixel_rows(items: Sequence[Any]) -> bool:
    """Whether `items` are the rows of one image with channels, as `image.tolist()` gives, and not grey images."""
    if any(isinstance(item, Image.Image) for item in items):
        return False
    shape = np.shape(items[0])
    return len(shape) == 2 and shape[1] in CHANNEL_COUNTS and all(np.shape(item) == shape for item in items)


def convert_single_image(image: Any) -> np.ndarray:
    """One image as a channels-last batch."""
    image = np.asarray(image)
    return image[None] if image.ndim == 2 else convert_batch(image[None])


def convert_batch(images: np.ndarray) -> np.ndarray:
    """A batch, with its channels last."""
    if images.ndim == 4 and images.shape[1] in CHANNEL_COUNTS and images.shape[-1] not in CHANNEL_COUNTS:
        return np.moveaxis(images, 1, -1)
    return images


def convert_array(array: np.ndarray, role: str, has_labels: bool = False) -> np.ndarray:
    """An array that may be one image or a batch, as a channels-last batch."""
    # `(count, 4, 4)` is a batch of small square images, not one image of width 4.
    if array.ndim == 3 and array.shape[-1] in CHANNEL_COUNTS and array.shape[1] != array.shape[2]:
        return array[None]
    if array.ndim == 3 and len(array) == 3 and not has_labels and _has_correlated_planes(array):
        raise InputError(
            f"{role}: an array of shape {array.shape} could be one channels-first image or three grey images. Pass "
            "`array[None]` for one image, or `array[..., None]` for three."
        )
    return convert_batch(array)


def _has_correlated_planes(array: np.ndarray) -> bool:
    if array.dtype.kind not in "uif":
        return False
    gradients = np.diff(array.astype(np.float64), axis=-1).reshape(len(array), -1)
    # A constant plane gives NaN, which compares as false.
    with np.errstate(all="ignore"):
        gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
        return bool((gradients @ gradients.T).min() > MIN_CHANNEL_CORRELATION)
