"""Conversion of 16-bit and floating-point samples to uint8.

An image's scale is a function of that image and a `DecodingConfig`, never of the other images in its batch.
A batch is shaped (count, height, width, channels). With 2 or 4 channels, the last is alpha.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from middlegan_tf.settings import Aspect

ValueRange = Literal["[0, 1]", "[-1, 1]", "[0, 255]"]
VALUE_RANGES: dict[ValueRange, tuple[int, int]] = {"[0, 1]": (0, 1), "[-1, 1]": (-1, 1), "[0, 255]": (0, 255)}
UNIT_RANGE, SIGNED_RANGE, BYTE_RANGE, UNKNOWN_RANGE = 0, 1, 2, -1
# Sensors of fewer bits store their values in 16-bit files unscaled.
WHITE_LEVELS = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
# The fraction of an image's samples that may exceed its white level, as hot pixels do.
MAX_CLIPPED_FRACTION = 0.01
# The fraction of a domain's images that may exceed its scale, as saturated files do.
MAX_OUTLIER_FRACTION = 0.1
# Bicubic and Lanczos resampling overshoot the value range. Both limits are fractions of that range.
MAX_OVERSHOOT, MAX_MEAN_OVERSHOOT = 0.45, 0.08
# Standardized images reach about 4, and counts such as scikit-learn's digits reach 16.
MAX_STANDARDIZED_VALUE, MAX_AMBIGUOUS_VALUE = 4, 32
# With fewer distinct values, an image can match a quantization grid by chance.
MIN_DISTINCT_VALUE_COUNT = 8


@dataclasses.dataclass(frozen=True)
class DecodingConfig:
    """Everything apart from an image's own content that determines its decoded pixels.

    Attributes:
        aspect: How an image is made square.
        white: The lowest white level of a 16-bit image.
        value_range: The range of a floating-point image, if its values fit.
    """

    aspect: Aspect = "stretch"
    white: int | None = None
    value_range: ValueRange | None = None


class ScaleEstimates(NamedTuple):
    """The white level of each 16-bit image of a domain, and the range index of each floating-point image."""

    white_levels: Sequence[int] = ()
    range_indices: Sequence[int] = ()


def estimate_scales(images: np.ndarray) -> ScaleEstimates:
    """The scale that each image of a batch has without a `DecodingConfig`."""
    if images.dtype == np.uint8:
        return ScaleEstimates()
    if images.dtype == np.uint16:
        return ScaleEstimates(white_levels=select_white_levels(images).numpy().tolist())
    indices = select_value_ranges(images, None)
    is_ambiguous = (indices == BYTE_RANGE) & (images.max((1, 2, 3)) <= MAX_AMBIGUOUS_VALUE)
    return ScaleEstimates(range_indices=np.where(is_ambiguous, UNKNOWN_RANGE, indices).tolist())


def merge_estimates(estimates: Sequence[ScaleEstimates]) -> ScaleEstimates:
    return ScaleEstimates(
        [level for estimate in estimates for level in estimate.white_levels],
        [index for estimate in estimates for index in estimate.range_indices],
    )


def infer_decoding(estimates: ScaleEstimates, aspect: Aspect = "stretch") -> DecodingConfig:
    """The configuration of a domain: the smallest scale that holds all of its images apart from outliers."""
    range_index = _compute_robust_maximum([index for index in estimates.range_indices if index != UNKNOWN_RANGE])
    value_range = None if range_index is None else list(VALUE_RANGES)[range_index]
    return DecodingConfig(aspect, _compute_robust_maximum(estimates.white_levels), value_range)


def convert_to_uint8(images: np.ndarray, decoding: DecodingConfig) -> tuple[np.ndarray, dict[int, str]]:
    """The converted batch, and by index an error message for each image whose value range is unknown."""
    if images.dtype == np.uint8:
        return images, {}
    if images.dtype == np.uint16:
        return convert_uint16(images, decoding.white or 0).numpy(), {}
    indices = select_value_ranges(images, decoding.value_range)
    black, white = np.array(list(VALUE_RANGES.values()), np.float32)[indices].T[..., None, None, None]
    scaled = np.nan_to_num(images.astype(np.float32) - black) * (255 / (white - black))
    errors = {int(index): describe_unknown_range(images[index]) for index in np.flatnonzero(indices == UNKNOWN_RANGE)}
    return scaled.round().clip(0, 255).astype(np.uint8), errors


def describe_unknown_range(values: np.ndarray) -> str:
    return (
        f"pixel values run from {values.min():g} to {values.max():g}, so black and white are unclear. "
        "Expected uint8, uint16, or values that span [0, 1], [-1, 1] or [0, 255]"
    )


def convert_uint16(images: tf.Tensor, min_white_level: tf.Tensor | int) -> tf.Tensor:
    """A uint16 batch as uint8. Alpha always spans 16 bits."""
    is_colour = np.arange(images.shape[-1]) < _count_colour_channels(images)
    white_levels = tf.where(is_colour, select_white_levels(images, min_white_level)[:, None], WHITE_LEVELS[-1])
    factors = 255 / tf.cast(white_levels, tf.float32)[:, None, None]
    return tf.saturate_cast(tf.cast(images, tf.float32) * factors + 0.5, tf.uint8)


def select_white_levels(images: tf.Tensor, min_white_level: tf.Tensor | int = 0) -> tf.Tensor:
    """For each uint16 image, the lowest of `WHITE_LEVELS` from `min_white_level` up that clips only hot pixels."""
    channel_count = _count_colour_channels(images)
    values = tf.cast(images[..., :channel_count], tf.int32)
    if channel_count < images.shape[-1]:
        # The colour stored in a transparent pixel is arbitrary.
        values *= tf.cast(tf.cast(images[..., -1:], tf.bool), tf.int32)
    axes = (1, 2, 3)
    pixel_count = tf.cast(tf.reduce_prod(tf.shape(values)[1:3]), tf.float32)
    max_clipped_count = channel_count * tf.cast(tf.math.ceil(MAX_CLIPPED_FRACTION * pixel_count), tf.int64)
    # In an image of a few pixels, one bright pixel is content.
    max_clipped_count *= tf.cast(pixel_count > 16, tf.int64)
    is_exceeded = [tf.math.count_nonzero(values > level, axes) > max_clipped_count for level in WHITE_LEVELS[:-1]]
    white_levels = tf.gather(WHITE_LEVELS, tf.math.count_nonzero(is_exceeded, 0))
    # Editors widen 8-bit samples by multiplying them by 257, so such an image spans 16 bits however dark it is.
    is_widened = tf.reduce_all(values % 257 == 0, axes) & tf.reduce_any(values > 0, axes)
    return tf.maximum(tf.where(is_widened, WHITE_LEVELS[-1], white_levels), min_white_level)


def select_value_ranges(images: np.ndarray, preferred_range: ValueRange | None) -> np.ndarray:
    """For each image, an index into `VALUE_RANGES`, or `UNKNOWN_RANGE`. `preferred_range` decides where several fit."""
    values = images.reshape(len(images), -1).astype(np.float32)
    values[~np.isfinite(values).all(1)] = np.nan
    low, high = values.min(1), values.max(1)

    def check_fit(black: float, white: np.ndarray | float) -> np.ndarray:
        overshoot = np.abs(values - values.clip(black, np.reshape(white, (-1, 1))))
        span = white - black
        return (overshoot.max(1) <= MAX_OVERSHOOT * span) & (overshoot.mean(1) <= MAX_MEAN_OVERSHOOT * span)

    is_integer = (values == values.round()).all(1) & (low >= 0)
    fits_unit = check_fit(0, 1)
    fits_signed = check_fit(-1, 1) & (fits_unit | (low < 0))
    # Undershoot is relative to the image's own maximum, which excludes standardized images.
    fits_byte = check_fit(0, high.clip(0, 255))
    is_signed = fits_signed & ~fits_unit
    for index in np.flatnonzero(fits_signed & fits_unit & (preferred_range is None)):
        is_signed[index] = _is_on_signed_grid(values[index])
    rules = [
        (fits_unit & (preferred_range == "[0, 1]"), UNIT_RANGE),
        (fits_signed & (preferred_range == "[-1, 1]"), SIGNED_RANGE),
        # Fractional values up to 1 are far more often a rescaled image than a black one.
        (fits_byte & (is_integer | ~(fits_unit | fits_signed)) & (preferred_range == "[0, 255]"), BYTE_RANGE),
        (is_signed, SIGNED_RANGE),
        (fits_unit, UNIT_RANGE),
        (fits_byte & (is_integer | (high > MAX_STANDARDIZED_VALUE)), BYTE_RANGE),
    ]
    return np.select([condition for condition, _ in rules], [index for _, index in rules], UNKNOWN_RANGE)


def _is_on_signed_grid(values: np.ndarray) -> bool:
    """Whether `values` are 8-bit samples rescaled to [-1, 1], which identifies a bright image with no negative one."""
    samples = (values + 1) * 127.5
    return bool(np.abs(samples - samples.round()).max() < 0.01) and len(np.unique(values)) >= MIN_DISTINCT_VALUE_COUNT


def _count_colour_channels(images: tf.Tensor) -> int:
    return 3 if images.shape[-1] >= 3 else 1


def _compute_robust_maximum(values: Sequence[int]) -> int | None:
    """The maximum without the highest `MAX_OUTLIER_FRACTION` of `values`: at least one of three or more."""
    outlier_count = math.ceil(MAX_OUTLIER_FRACTION * max(len(values) - 2, 0))
    return sorted(values)[-1 - outlier_count] if values else None
