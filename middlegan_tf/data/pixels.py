"""The one path from encoded bytes to a network's input, shared by training, `predict` and serving."""

import tensorflow as tf

from middlegan_tf.data import headers, jpeg, png
from middlegan_tf.data.levels import DecodingConfig as DecodingConfig
from middlegan_tf.settings import Aspect

# The size at which Pillow, too, refuses an image as a decompression bomb.
MAX_PIXEL_COUNT = 178_956_970


def decode_image(encoded: tf.Tensor, size: int, decoding: DecodingConfig = DecodingConfig()) -> tf.Tensor:
    """One JPEG or PNG file as an upright uint8 RGB image of `size` by `size`.

    Raises InvalidArgumentError for another format, a damaged file, or more than `MAX_PIXEL_COUNT` pixels.
    """
    # Eager execution runs only the branches that this file needs, and saves the second that tracing all of them takes.
    decode_file = _decode_file.python_function if tf.executing_eagerly() else _decode_file
    image = decode_file(*map(tf.convert_to_tensor, (encoded, size, decoding.white or 0)))
    return make_square(image[None], size, decoding.aspect)[0]


def make_square(images: tf.Tensor, size: int, aspect: Aspect) -> tf.Tensor:
    """As `resize`, with a non-square batch stretched, centre-cropped or padded with grey according to `aspect`."""
    if aspect == "crop":
        side = tf.reduce_min(tf.shape(images)[1:3])
        images = tf.image.resize_with_crop_or_pad(images, side, side)
    elif aspect == "pad":
        # Resize before padding, to bound the memory for an extreme aspect ratio.
        shape = tf.shape(images)[1:3]
        content_shape = tf.maximum(1, tf.cast(tf.round(shape * size / tf.reduce_max(shape)), tf.int32))
        centred = tf.image.resize(images, content_shape, antialias=True) - 128
        images = tf.saturate_cast(tf.image.resize_with_crop_or_pad(centred, size, size) + 128.5, tf.uint8)
    return resize(images, size)


def resize(images: tf.Tensor, size: int) -> tf.Tensor:
    """A uint8 batch, grey or RGB, as uint8 RGB of `size` by `size`. Rounding makes a cached copy exact."""
    images = tf.convert_to_tensor(images)
    if images.shape[1:3] != (size, size):
        shape = tf.shape(images)
        # Antialiasing only changes the result when downscaling, and its op is slower.
        resized = tf.cond(
            tf.reduce_any(shape[1:3] > size),
            lambda: tf.image.resize(images, (size, size), antialias=True),
            lambda: tf.image.resize(images, (size, size)),
        )
        images = tf.saturate_cast(resized + 0.5, tf.uint8)
    if images.shape[-1] == 1:
        images = tf.concat([images] * 3, -1)
    return tf.ensure_shape(images, (None, size, size, 3))


def scale(images: tf.Tensor) -> tf.Tensor:
    """uint8 to float32 in [-1, 1], the input range of every network in this package."""
    return tf.cast(images, tf.float32) / 127.5 - 1


def unscale(images: tf.Tensor) -> tf.Tensor:
    """The inverse of `scale`."""
    return tf.saturate_cast(tf.cast(images, tf.float32) * 127.5 + 128, tf.uint8)


@tf.function(input_signature=[tf.TensorSpec((), dtype) for dtype in (tf.string, tf.int32, tf.int32)], autograph=False)
def _decode_file(encoded: tf.Tensor, size: tf.Tensor, min_white_level: tf.Tensor) -> tf.Tensor:
    """All the arguments are tensors, so that a process traces this once."""
    encoded = _validate_header(encoded)
    image = tf.cond(
        tf.io.is_jpeg(encoded),
        lambda: jpeg.decode_jpeg(encoded, size),
        lambda: png.decode_png(encoded, min_white_level),
    )
    return tf.ensure_shape(image, (None, None, 3))


def _validate_header(encoded: tf.Tensor) -> tf.Tensor:
    """`encoded`, with a dependency on the checks so that no decoder runs before them."""
    is_jpeg = tf.io.is_jpeg(encoded)
    message = (
        "`image_bytes` should hold a JPEG or PNG file. "
        "Decode any other format in the client, and send it to the `pixels` signature."
    )
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_jpeg | headers.is_png(encoded), data=[message])]):
        shape = tf.cond(
            is_jpeg, lambda: tf.image.extract_jpeg_shape(encoded, tf.int64)[:2], lambda: png.read_png_shape(encoded)
        )
    # The product of two 32-bit sides can overflow int64.
    is_within_limit = tf.reduce_prod(tf.cast(shape, tf.float64)) <= MAX_PIXEL_COUNT
    message = f"The image exceeds the limit of {MAX_PIXEL_COUNT} pixels. Its height and width are"
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_within_limit, data=[message, shape])]):
        return tf.identity(encoded)
