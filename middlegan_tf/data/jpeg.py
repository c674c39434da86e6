"""JPEG decoding as TensorFlow ops."""

import tensorflow as tf

from middlegan_tf.data import exif, headers

DOWNSCALE_RATIOS = (1, 2, 4, 8)
END_MARKER = b"\xff\xd9"
COEFFICIENTS_PER_BLOCK = 64
# Arbitrary entropy-coded bytes, repeated after each of the eight restart markers.
# The first bit is 1, because libjpeg pads with zeros.
PROBE_DATA = b"".join(bytes(range(219, 0, -7)) + bytes([0xFF, 0xD0 + index % 8]) for index in range(16))


def decode_jpeg(encoded: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """An upright uint8 RGB image. A large one is downscaled by libjpeg, to no less than twice `size`."""
    encoded = tf.cond(_lacks_end_marker(encoded), lambda: _append_end_marker(encoded), lambda: encoded)
    side = tf.reduce_min(tf.image.extract_jpeg_shape(encoded)[:2])
    ratio_index = tf.reduce_sum(tf.cast(side >= 2 * size * tf.constant(DOWNSCALE_RATIOS[1:]), tf.int32))
    decoders = [
        lambda ratio=ratio: tf.io.decode_jpeg(encoded, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")
        for ratio in DOWNSCALE_RATIOS
    ]
    return exif.apply_exif(tf.switch_case(ratio_index, decoders), headers.read_jpeg_exif(encoded))


def _lacks_end_marker(encoded: tf.Tensor) -> tf.Tensor:
    """False for a file that ends in zeros: a partial download into preallocated space, which must fail to decode."""
    last_bytes = tf.strings.substr(encoded, -4, 4)
    return tf.cond(
        (tf.strings.substr(last_bytes, 2, 2) == END_MARKER) | (last_bytes == bytes(4)),
        lambda: tf.constant(False),
        # Other data, such as the video of a motion photo, may follow the marker.
        lambda: ~headers.contains_bytes(_slice_scans(encoded), END_MARKER),
    )


def _append_end_marker(encoded: tf.Tensor) -> tf.Tensor:
    """`encoded` with its end marker. Raises InvalidArgumentError if image data is missing too.

    libjpeg silently pads a scan that ends early. It ignores bytes after a complete scan, and decodes them
    after an incomplete one, so the last scan is complete if appending `PROBE_DATA` changes no pixel.
    """
    length = tf.strings.length(encoded)
    ends_inside_marker = headers.slice_bytes(encoded, length - 1, 1) == b"\xff"
    body = headers.slice_bytes(encoded, 0, length - tf.cast(ends_inside_marker, tf.int32))
    repaired, probed = (tf.strings.join([body, padding + END_MARKER]) for padding in (b"", PROBE_DATA))
    is_last_scan_complete = tf.reduce_all(tf.io.decode_jpeg(repaired, 3) == tf.io.decode_jpeg(probed, 3))
    check = tf.debugging.Assert(is_last_scan_complete & _has_all_scans(repaired), ["The JPEG file is truncated."])
    with tf.control_dependencies([check]):
        return tf.identity(repaired)


def _has_all_scans(encoded: tf.Tensor) -> tf.Tensor:
    """Whether the scan headers cover every coefficient at full precision. A progressive file has several scans."""
    data = tf.cast(tf.io.decode_raw(_slice_scans(encoded), tf.uint8), tf.int32)
    offsets = tf.cast(tf.where((data[:-1] == 0xFF) & (data[1:] == headers.JPEG_START_OF_SCAN))[:, 0], tf.int32)
    component_counts = tf.gather(data, offsets + 4)
    first, last, precision = (tf.gather(data, offsets + 2 * component_counts + field) for field in (5, 6, 7))
    coefficient_count = tf.reduce_sum(component_counts * (last - first + 1) * tf.cast(precision % 16 == 0, tf.int32))
    return coefficient_count >= COEFFICIENTS_PER_BLOCK * tf.image.extract_jpeg_shape(encoded)[2]


def _slice_scans(encoded: tf.Tensor) -> tf.Tensor:
    """The bytes from the first scan on, which excludes the markers of an embedded thumbnail."""
    return headers.slice_bytes(encoded, headers.find_jpeg_segment(encoded, headers.JPEG_START_OF_SCAN), -1)
