"""Recognizing image files, and reading their headers."""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pillow_heif
import tensorflow as tf
from PIL import ExifTags, Image, TiffImagePlugin

from middlegan_tf.data import headers, png
from middlegan_tf.data.pixels import MAX_PIXEL_COUNT

# Pillow reports a JPEG with a second embedded image, as phones save them, as MPO.
SERVED_FORMATS = frozenset({"JPEG", "MPO", "PNG"})
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000")
# An unreadable file with one of these extensions is an error. Any other unreadable file is skipped.
SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"}).union(
    {".ppm", ".pgm", ".jp2", ".heic", ".heif", ".jxl"}
)
# libheif and imagecodecs raise RuntimeError, and imagecodecs raises IndexError for a TIFF without a valid IFD.
READ_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    IndexError,
    struct.error,
    Image.DecompressionBombError,
    tf.errors.OpError,
)

pillow_heif.register_heif_opener()


class ImageHeader(NamedTuple):
    format: str
    height: int
    width: int


def is_image_file(path: Path) -> bool:
    """Whether `path` has an image's extension, or is a regular file with an image's header."""
    return path.suffix.lower() in SUFFIXES or (path.is_file() and _has_image_header(path))


def read_header(file: IO[bytes]) -> ImageHeader:
    """Raises one of `READ_ERRORS` if `file` is not an image, or has more than `MAX_PIXEL_COUNT` pixels."""
    prefix = file.read(png.BIT_DEPTH_OFFSET + 1)
    file.seek(0)
    # Pillow refuses a PNG with over 1 MB of metadata, and a TIFF of floating-point colour.
    if prefix.startswith(headers.PNG_SIGNATURE):
        width, height, _ = struct.unpack_from(">IIB", prefix, png.WIDTH_OFFSET)
        header = ImageHeader("PNG", height, width)
    elif prefix.startswith(tuple(TiffImagePlugin.PREFIXES)):
        tags = read_tiff_tags(file)
        header = ImageHeader("TIFF", tags.get(ExifTags.Base.ImageLength, 0), tags.get(ExifTags.Base.ImageWidth, 0))
    else:
        with open_image(file) as image:
            header = ImageHeader(str(image.format), image.height, image.width)
    if not (pixel_count := header.height * header.width):
        raise ValueError("truncated or damaged")
    if pixel_count > MAX_PIXEL_COUNT:
        raise Image.DecompressionBombError(
            f"Image size ({pixel_count} pixels) exceeds limit of {MAX_PIXEL_COUNT} pixels"
        )
    return header


def read_tiff_tags(file: IO[bytes]) -> TiffImagePlugin.ImageFileDirectory_v2:
    """The tags of a TIFF file's first image."""
    prefix = file.read(16)
    is_big_tiff = 43 in prefix[2:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix if is_big_tiff else prefix[:8])
    file.seek(tags.next)
    with warnings.catch_warnings(action="ignore"):
        tags.load(file)
    return tags


@contextlib.contextmanager
def open_image(file: IO[bytes]) -> Iterator[Image.Image]:
    """`file` opened by Pillow as one of `FORMATS`, without decoding its pixels."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(file, formats=FORMATS)
    with image:
        yield image


def describe_error(error: Exception) -> str:
    """The cause of one of `READ_ERRORS`, without the file's name."""
    if isinstance(error, Image.UnidentifiedImageError):
        return f"damaged, or not one of {', '.join(FORMATS)}"
    if isinstance(error, tf.errors.OpError | struct.error | IndexError):
        return "truncated or damaged"
    return getattr(error, "strerror", None) or str(error)


def _has_image_header(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            read_header(file)
    except READ_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
