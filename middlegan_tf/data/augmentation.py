"""Random transforms of batches of float images, and the normalization that the small CNN's inputs get."""

import dataclasses
from typing import Literal

import numpy as np
import tensorflow as tf
from keras import ops

from middlegan_tf.data.pipeline import StatelessRng

# At strength 1. Rotation is in radians, shifts are fractions of the side, and positive logarithms shrink the content.
AFFINE_RANGES = {
    "rotation": (-0.25, 0.25),
    "log_scale": (-0.3, 0.45),
    "log_aspect_ratio": (-0.2, 0.45),
    "shear": (-0.25, 0.25),
    "horizontal_shift": (-0.1, 0.1),
    "vertical_shift": (-0.1, 0.1),
}


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The transforms that preserve an image's class, as `profiling.augmentation_selection` finds them.

    Attributes:
        grey: Convert every image to one channel.
        lighting: Standardize each image, and randomize its tone curve and shading.
        inversion: Negate images at random.
        flips: Mirror images horizontally at random.
        colour: Keep three channels and mix them at random. It replaces `grey` where that would hide the target.
    """

    grey: bool = False
    lighting: bool = False
    inversion: bool = False
    flips: bool = False
    colour: bool = False

    @property
    def ignores_colour(self) -> bool:
        return self.grey or self.colour

    def list_enabled(self) -> list[str]:
        return [name for name, enabled in dataclasses.asdict(self).items() if enabled]


def normalize_images(images: tf.Tensor, config: AugmentationConfig) -> tf.Tensor:
    """Return the small CNN's input for RGB `images` in [-1, 1], which may be a symbolic Keras tensor."""
    images = _standardize_images(images, config)
    if not (config.colour and config.lighting):
        return images
    # Most variance is in luminance. Scaling chroma separately reveals a shape that differs only in hue.
    luminance = ops.mean(images, -1, keepdims=True)
    return _scale_to_unit_variance(luminance, 0.03) + _scale_to_unit_variance(images - luminance, 0.03)


def augment_weakly(images: tf.Tensor, rng: StatelessRng, config: AugmentationConfig) -> tf.Tensor:
    """Return a normalized view under a small affine transform."""
    return normalize_images(apply_random_affine(_standardize_images(images, config), rng, 0.3, "reflect"), config)


def augment_strongly(
    images: tf.Tensor, rng: StatelessRng, config: AugmentationConfig, add_texture: bool = True
) -> tf.Tensor:
    """Return a normalized view under clutter, an affine transform, blur, noise and all that `config` enables.

    `add_texture` adds a random background to the images whose channels are mixed, if `config.lighting` is set.
    """
    images = _paste_neighbours(_standardize_images(images, config), rng)
    # The other domain's margins may be cluttered or empty, so half of the batch gets each fill.
    cluttered, empty = images[: images.shape[0] // 2], images[images.shape[0] // 2 :]
    images = tf.concat(
        [apply_random_affine(cluttered, rng, 1.0, "reflect"), apply_random_affine(empty, rng, 1.0, "border_mean")], 0
    )
    blurred = tf.nn.avg_pool2d(tf.nn.avg_pool2d(images, 3, 1, "SAME"), 3, 1, "SAME")
    images += (blurred - images) * tf.nn.relu(_sample_per_image(images, rng, -0.5, 1))
    if config.lighting:
        images = _standardize_images(images, config)
        # A tone curve around a random level also changes the width of strokes.
        curved = tf.tanh(2 * (images + _sample_per_image(images, rng, -0.8, 0.8)))
        images += (curved - images) * tf.nn.relu(_sample_per_image(images, rng, -1, 1))
        images = _standardize_images(images, config)
    if config.colour:
        mixed = _standardize_images(_mix_channels(images, rng, allow_negative=config.inversion), config)
        if add_texture and config.lighting:
            mixed += _sample_texture(images, rng)
        images = tf.where(_sample_per_image(images, rng) < 0.5, mixed, images)
    if config.lighting:
        images += _sample_smooth_noise(images, rng, grid_size=3) * _sample_per_image(images, rng, 0, 0.7)
    noise_scale = _sample_per_image(images, rng, 0, 0.15 if config.lighting else 0.05)
    images += rng.normal((*images.shape[:3], 1)) * noise_scale
    return normalize_images(apply_random_flips(images, rng, config), config)


def augment_for_classifier(images: tf.Tensor, rng: StatelessRng, config: AugmentationConfig) -> tf.Tensor:
    """Return a mild view that is still an RGB image in [-1, 1]."""
    images = apply_random_affine(images, rng, 0.5, "reflect")
    images = apply_random_flips(images, rng, dataclasses.replace(config, inversion=False))
    if config.lighting:
        mean = tf.reduce_mean(images, (1, 2, 3), keepdims=True)
        contrast = tf.exp(_sample_per_image(images, rng, -0.3, 0.3))
        images = (images - mean) * contrast + mean + _sample_per_image(images, rng, -0.15, 0.15)
    return tf.clip_by_value(images, -1, 1)


def apply_random_flips(images: tf.Tensor, rng: StatelessRng, config: AugmentationConfig) -> tf.Tensor:
    """Mirror half of the images if `config.flips` is set, and negate half if `config.inversion` is."""
    if config.flips:
        images = tf.where(_sample_per_image(images, rng) < 0.5, tf.reverse(images, [2]), images)
    return images * tf.where(_sample_per_image(images, rng) < 0.5, -1.0, 1.0) if config.inversion else images


def apply_random_affine(
    images: tf.Tensor, rng: StatelessRng, strength: float, fill: Literal["reflect", "border_mean"]
) -> tf.Tensor:
    """Transform each image with parameters from `AFFINE_RANGES`, multiplied by `strength`.

    The fill "border_mean" gives a tightly cropped object a margin, where "reflect" would surround it with copies.
    """
    count, side = images.shape[:2]
    angle, log_scale, log_aspect_ratio, shear, x_shift, y_shift = (
        strength * rng.uniform([count], *bounds) for bounds in AFFINE_RANGES.values()
    )
    x_scale, y_scale, center = tf.exp(log_scale + log_aspect_ratio), tf.exp(log_scale), (side - 1) / 2
    xx, xy = x_scale * tf.cos(angle), x_scale * (shear - tf.sin(angle))
    yx, yy = y_scale * tf.sin(angle), y_scale * tf.cos(angle)
    x0, y0 = center * (1 - xx - xy) + x_shift * side, center * (1 - yx - yy) + y_shift * side
    background = _compute_border_mean(images) if fill == "border_mean" else 0.0
    transformed = tf.raw_ops.ImageProjectiveTransformV3(
        images=images - background,
        transforms=tf.stack([xx, xy, x0, yx, yy, y0, 0 * angle, 0 * angle], 1),
        output_shape=[side, side],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="CONSTANT" if fill == "border_mean" else "REFLECT",
    )
    return tf.ensure_shape(transformed, images.shape) + background


def apply_diff_augment(images: tf.Tensor, normals: tf.Tensor) -> tf.Tensor:
    """Differentiably translate images by up to an eighth of their side, and zero a square of half their side.

    `normals` holds four standard normal numbers per image, which determine both positions.
    """
    offsets = tf.math.erf(normals / 2**0.5)
    shift_matrices, keep_masks = [], []
    for axis, side in enumerate(images.shape[1:3]):
        coordinates = tf.range(side, dtype=tf.float32)
        shifted = tf.cast(coordinates + tf.round(offsets[:, axis, None] * side / 8), tf.int32)
        shift_matrices.append(tf.one_hot(shifted, side))
        keep_masks.append(tf.abs(coordinates - (1 + offsets[:, 2 + axis, None]) * side / 2) >= side / 4)
    # As matrix products, whose gradients are much faster than a gather's.
    translated = tf.einsum("bxw,bywc->byxc", shift_matrices[1], tf.einsum("byh,bhwc->bywc", shift_matrices[0], images))
    return translated * tf.cast(keep_masks[0][:, :, None] | keep_masks[1][:, None], tf.float32)[..., None]


def _standardize_images(images: tf.Tensor, config: AugmentationConfig) -> tf.Tensor:
    """Remove the colour, brightness and contrast of each image, as far as `config` enables it."""
    if config.grey:
        images = ops.mean(images, -1, keepdims=True)
    if not config.lighting:
        return images
    mean = ops.mean(images, (1, 2) if config.colour else (1, 2, 3), keepdims=True)
    return _scale_to_unit_variance(images - mean, 1e-3)


def _scale_to_unit_variance(centered: tf.Tensor, epsilon: float) -> tf.Tensor:
    return centered * ops.rsqrt(ops.mean(ops.square(centered), (1, 2, 3), keepdims=True) + epsilon)


def _mix_channels(images: tf.Tensor, rng: StatelessRng, allow_negative: bool) -> tf.Tensor:
    """Multiply each image's channels by a random matrix, scaled so that no output exceeds the range of the inputs."""
    matrices = rng.normal((images.shape[0], 3, 3))
    matrices = matrices if allow_negative else tf.abs(matrices)
    matrices /= tf.reduce_max(tf.reduce_sum(tf.abs(matrices), 1, keepdims=True), 2, keepdims=True)
    return tf.reshape(tf.reshape(images, (images.shape[0], -1, 3)) @ matrices, images.shape)


def _sample_texture(images: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
    """Return a fine luminance texture plus a coarser one in a random colour, for standardized `images`."""
    luminance = _sample_smooth_noise(images, rng, grid_size=12) * _sample_per_image(images, rng, 0, 1.5)
    colours = rng.normal((images.shape[0], 1, 1, 3)) * _sample_per_image(images, rng, 0, 0.6)
    return luminance + _sample_smooth_noise(images, rng, grid_size=6) * colours


def _paste_neighbours(images: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
    """Replace the left and right margins, each with probability 0.5, by parts of other images, as in a loose crop."""
    side = images.shape[2]
    columns, margin = tf.range(side)[:, None], side // 5
    shift = rng.uniform([], int(side * 0.45), int(side * 0.7), tf.int32)
    pasted = images
    for margin_mask, direction in ((columns < margin, -1), (columns >= side - margin, 1)):
        neighbours = tf.roll(images, [direction, direction * shift], [0, 2])
        pasted = tf.where(margin_mask & (_sample_per_image(images, rng) < 0.5), neighbours, pasted)
    return pasted


def _compute_border_mean(images: tf.Tensor) -> tf.Tensor:
    border_mask = np.ones((*images.shape[1:3], 1), np.float32)
    border_mask[1:-1, 1:-1] = 0
    return tf.reduce_sum(images * (border_mask / border_mask.sum()), (1, 2), keepdims=True)


def _sample_smooth_noise(images: tf.Tensor, rng: StatelessRng, grid_size: int) -> tf.Tensor:
    """Return one channel of standard normal noise on a square grid, interpolated to the size of `images`."""
    return tf.image.resize(rng.normal((images.shape[0], grid_size, grid_size, 1)), images.shape[1:3])


def _sample_per_image(images: tf.Tensor, rng: StatelessRng, low: float = 0, high: float = 1) -> tf.Tensor:
    """Return one uniform number per image, in a shape that broadcasts over `images`."""
    return rng.uniform((images.shape[0], 1, 1, 1), low, high)
