"""PNG decoding as TensorFlow ops."""

import tensorflow as tf

from middlegan_tf.data import exif, headers, levels

# Offsets of the IHDR chunk's fields in the file.
WIDTH_OFFSET, BIT_DEPTH_OFFSET = 16, 24
# Content whose opaque pixels are all at least this bright would be nearly invisible on white.
MIN_LIGHT_LEVEL = 192
# The alpha, relative to the image's highest, from which a pixel counts as opaque.
MIN_OPAQUE_FRACTION = 0.9


def read_png_shape(encoded: tf.Tensor) -> tf.Tensor:
    """The height and the width."""
    fields = tf.strings.substr(encoded, WIDTH_OFFSET, 8)
    return tf.cast(tf.io.decode_raw(fields, tf.int32, little_endian=False, fixed_length=8), tf.int64)[::-1] % 2**32


def decode_png(encoded: tf.Tensor, min_white_level: tf.Tensor) -> tf.Tensor:
    """An upright uint8 RGB image without transparency. `min_white_level` applies to 16-bit files."""

    def decode_16_bit() -> tf.Tensor:
        return levels.convert_uint16(tf.io.decode_png(encoded, channels=4, dtype=tf.uint16)[None], min_white_level)[0]

    bit_depth = headers.read_integer(encoded, BIT_DEPTH_OFFSET, 1)
    rgba = tf.cond(bit_depth == 16, decode_16_bit, lambda: tf.io.decode_png(encoded, channels=4))
    colour, alpha = rgba[..., :3], rgba[..., 3:]
    # To an opaque image of under 8 bits TensorFlow adds an alpha of 1, 3 or 15, not 255.
    is_opaque = tf.cond(
        tf.reduce_min(alpha) == 255,
        lambda: tf.constant(True),
        lambda: (bit_depth < 8) & (headers.read_png_chunk(encoded, b"tRNS") == b""),
    )
    image = tf.cond(is_opaque, lambda: colour, lambda: _composite_alpha(colour, alpha))
    return exif.apply_exif(image, headers.read_png_chunk(encoded, b"eXIf"))


def _composite_alpha(colour: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """`colour` over a white background, or over a black one if its opaque pixels are all light."""
    opacity = tf.cast(alpha, tf.float32) / 255
    # On a transparent canvas, the antialiased edge of a light stroke may be darker than its core.
    is_edge = (opacity < MIN_OPAQUE_FRACTION * tf.reduce_max(opacity)) & (tf.reduce_min(opacity) == 0)
    is_light = tf.reduce_all(is_edge | (colour >= MIN_LIGHT_LEVEL)) & (tf.reduce_max(opacity) > 0)
    background = tf.where(is_light, 0.0, 255.0)
    return tf.cast(background + 0.5 - (background - tf.cast(colour, tf.float32)) * opacity, tf.uint8)
