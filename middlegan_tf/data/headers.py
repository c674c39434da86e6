"""JPEG segments and PNG chunks parsed with TensorFlow ops, so that a SavedModel reads them too."""

import tensorflow as tf

JPEG_SIGNATURE, PNG_SIGNATURE = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# The second byte of a marker (ITU-T T.81, table B.1).
JPEG_APP1, JPEG_START_OF_SCAN = 0xE1, 0xDA
EXIF_PREFIX = b"Exif\0\0"
MARKER_SEARCH_LENGTH = 256


def read_jpeg_exif(encoded: tf.Tensor) -> tf.Tensor:
    """The EXIF block of a JPEG file, or an empty string."""

    def read_segment() -> tf.Tensor:
        offset = find_jpeg_segment(encoded, JPEG_APP1, EXIF_PREFIX)
        is_found = read_integer(encoded, offset + 1, 1) == JPEG_APP1
        length = (read_integer(encoded, offset + 2, 2) - 8) * tf.cast(is_found, tf.int64)
        return slice_bytes(encoded, offset + 10, length)

    # Iterating over the segments takes longer than decoding a small image.
    return tf.cond(contains_bytes(encoded, EXIF_PREFIX), read_segment, lambda: tf.constant(b""))


def find_jpeg_segment(encoded: tf.Tensor, code: int, prefix: bytes = b"") -> tf.Tensor:
    """The offset of the first segment with marker `code` whose data starts with `prefix`.

    The search stops at the first scan or past the end of `encoded`, and returns that offset instead.
    """
    length = tf.cast(tf.strings.length(encoded), tf.int64)

    def should_continue(offset: tf.Tensor) -> tf.Tensor:
        marker = read_integer(encoded, offset, 2)
        is_match = (marker == 0xFF00 + code) & (slice_bytes(encoded, offset + 4, len(prefix)) == prefix)
        return (offset < length) & (marker != 0xFF00 + JPEG_START_OF_SCAN) & ~is_match

    def advance(offset: tf.Tensor) -> list[tf.Tensor]:
        # Like libjpeg, skip fill bytes, stray bytes and the markers that have no length field.
        window = slice_bytes(encoded, offset, MARKER_SEARCH_LENGTH + 1)
        data = tf.cast(tf.io.decode_raw(window, tf.uint8, fixed_length=MARKER_SEARCH_LENGTH + 1), tf.int32)
        codes = data[1:]
        is_segment = (data[:-1] == 0xFF) & (codes >= 0xC0) & (codes < 0xFF) & ((codes < 0xD0) | (codes > 0xD9))
        distance = tf.where(tf.concat([is_segment, [True]], 0))[0, 0]
        next_offset = offset + tf.where(distance == 0, 2 + read_integer(encoded, offset + 2, 2), distance)
        return [tf.ensure_shape(next_offset, ())]

    return tf.while_loop(should_continue, advance, [tf.constant(2, tf.int64)])[0]


def is_png(encoded: tf.Tensor) -> tf.Tensor:
    """Whether `encoded` starts with the PNG signature and the 13-byte IHDR chunk."""
    return tf.strings.substr(encoded, 0, 16) == PNG_SIGNATURE + b"\0\0\0\x0dIHDR"


def read_png_chunk(encoded: tf.Tensor, name: bytes) -> tf.Tensor:
    """The data of the chunk `name`, such as `eXIf`, if it precedes the pixels. Otherwise an empty string."""
    (offset,) = tf.while_loop(
        lambda offset: tf.reduce_all(slice_bytes(encoded, offset + 4, 4) != [name, b"IDAT", b""]),
        lambda offset: [offset + 12 + read_integer(encoded, offset, 4)],
        [tf.constant(len(PNG_SIGNATURE), tf.int64)],
    )
    is_found = slice_bytes(encoded, offset + 4, 4) == name
    return slice_bytes(encoded, offset + 8, read_integer(encoded, offset, 4) * tf.cast(is_found, tf.int64))


def contains_bytes(data: tf.Tensor, pattern: bytes) -> tf.Tensor:
    # TensorFlow's regular expressions only match valid UTF-8.
    return tf.size(tf.raw_ops.StringSplitV2(input=data[None], sep=pattern, maxsplit=1).values) > 1


def slice_bytes(data: tf.Tensor, offset: tf.Tensor | int, length: tf.Tensor | int) -> tf.Tensor:
    """Up to `length` bytes from `offset`, or all of them if `length` is -1. Empty past the end of `data`."""
    end = tf.cast(tf.strings.length(data), tf.int64)
    return tf.strings.substr(data, tf.minimum(tf.cast(offset, tf.int64), end), tf.cast(length, tf.int64))


def read_integer(data: tf.Tensor, offset: tf.Tensor | int, byte_count: int) -> tf.Tensor:
    """The big-endian unsigned integer at `offset`. Bytes past the end of `data` are 0."""
    digits = tf.io.decode_raw(slice_bytes(data, offset, byte_count), tf.uint8, fixed_length=byte_count)
    return tf.reduce_sum(tf.cast(digits, tf.int64) * [256**power for power in reversed(range(byte_count))])
