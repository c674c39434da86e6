"""EXIF orientation as TensorFlow ops, so that a SavedModel applies it too."""

import tensorflow as tf

from middlegan_tf.data import headers

ORIENTATION_TAG = 0x0112


def apply_exif(image: tf.Tensor, exif: tf.Tensor) -> tf.Tensor:
    """`image` in the orientation that the EXIF block `exif` specifies. The block may be empty."""
    return tf.cond(exif == b"", lambda: image, lambda: apply_orientation(image, _read_orientation(exif)))


def apply_orientation(image: tf.Tensor, orientation: tf.Tensor | int) -> tf.Tensor:
    """`image` transposed and flipped for an `orientation` from 2 to 8. Other values leave it unchanged."""

    def is_one_of(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.cast(orientation, tf.int64) == tf.constant(values, tf.int64))

    transposed = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    return tf.reverse(transposed, tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0])


def _read_orientation(exif: tf.Tensor) -> tf.Tensor:
    """The orientation tag's value in the first image file directory (IFD) of `exif`, or 0."""
    data = tf.cast(tf.io.decode_raw(tf.strings.join([exif, b"\0"]), tf.uint8), tf.int64)
    is_little_endian = headers.slice_bytes(exif, 0, 2) == b"II"

    def read_integers(offsets: tf.Tensor, byte_count: int) -> tf.Tensor:
        # An out-of-range index is clamped to the zero appended above.
        indices = tf.minimum(offsets[..., None] + tf.range(byte_count, dtype=tf.int64), tf.size(data, tf.int64) - 1)
        weights = [256**power for power in range(byte_count)]
        ordered = tf.where(is_little_endian, tf.constant(weights, tf.int64), tf.constant(weights[::-1], tf.int64))
        return tf.reduce_sum(tf.gather(data, indices) * ordered, -1)

    ifd_offset = read_integers(tf.constant(4, tf.int64), 4)
    entry_offsets = ifd_offset + 2 + 12 * tf.range(read_integers(ifd_offset, 2))
    is_orientation = read_integers(entry_offsets, 2) == ORIENTATION_TAG
    return tf.reduce_sum(read_integers(entry_offsets + 8, 2) * tf.cast(is_orientation, tf.int64))
