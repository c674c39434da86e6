"""Converting the formats that TensorFlow can't decode, and PIL images, to files that it can."""

import io
from typing import NamedTuple

import imagecodecs
import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, ImageFile, ImageOps

from middlegan_tf.data import exif, headers, image_files, levels, png
from middlegan_tf.data.levels import DecodingConfig, ScaleEstimates

# Values of TIFF tags.
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, SEPARATE_PLANES = 0, 1, 2, 2
ALPHA_SAMPLE_TYPES = (1, 2)
# A JPEG 2000 codestream's first two markers, and the offset from them to the first component's bit depth.
JPEG2000_START, JPEG2000_BIT_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 42
MAX_UINT16 = 2**16 - 1


class Samples(NamedTuple):
    """An upright image shaped (height, width, channels). With 2 or 4 channels, the last is alpha."""

    values: np.ndarray
    is_inverted: bool = False


def transcode_image(encoded: bytes, decoding: DecodingConfig) -> bytes:
    """`encoded` itself if it is JPEG or PNG, and otherwise its first frame as an 8-bit PNG."""
    if encoded.startswith((headers.JPEG_SIGNATURE, headers.PNG_SIGNATURE)):
        return encoded
    samples = _read_high_depth_samples(encoded, image_files.read_header(io.BytesIO(encoded)).format)
    if samples is None:
        with image_files.open_image(io.BytesIO(encoded)) as image:
            samples = Samples(_convert_to_array(image))
    (converted,), errors = levels.convert_to_uint8(samples.values[None], decoding)
    if errors:
        raise ValueError(errors[0])
    if samples.is_inverted:
        converted = np.dstack([255 - converted[..., 0], converted[..., 1:]])
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(converted), level=0))


def estimate_scale(encoded: bytes, file_format: str) -> ScaleEstimates:
    """The scale of one file. A file of 8 bits a sample has none, and is not decoded."""
    if file_format == "PNG" and encoded[png.BIT_DEPTH_OFFSET] == 16:
        return levels.estimate_scales(tf.io.decode_png(encoded, channels=4, dtype=tf.uint16).numpy()[None])
    samples = _read_high_depth_samples(encoded, file_format)
    return ScaleEstimates() if samples is None else levels.estimate_scales(samples.values[None])


def encode_pil_image(image: Image.Image) -> bytes:
    """The file that `image` was opened from, unless its pixels are loaded and may differ. Otherwise a lossless file."""
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        if image.fp is None or getattr(image.fp, "closed", False):
            raise ValueError("the PIL image's file was closed before its pixels were loaded")
        if image.tell() == 0 and image.format in image_files.FORMATS:
            position = image.fp.tell()
            image.fp.seek(0)
            encoded = image.fp.read()
            image.fp.seek(position)
            return encoded
    values = _convert_to_array(image)
    if values.dtype == np.uint8:
        return bytes(imagecodecs.png_encode(values, level=1))
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    return bytes(imagecodecs.tiff_encode(values[..., 0], photometric=WHITE_IS_ZERO if is_inverted else BLACK_IS_ZERO))


def _convert_to_array(image: Image.Image) -> np.ndarray:
    """Upright uint8 RGBA, or one channel for the modes that Pillow would clip to 8 bits."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        return _narrow_integers(np.asarray(image))[..., None]
    return np.asarray((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))


def _read_high_depth_samples(encoded: bytes, file_format: str) -> Samples | None:
    """The samples of a file with over 8 bits each, or None. Pillow keeps only the upper 8 bits of colour."""
    read = {"TIFF": _read_tiff_samples, "PPM": _read_ppm_samples, "JPEG2000": _read_jpeg2000_samples}.get(file_format)
    return read(encoded) if read else None


def _read_tiff_samples(encoded: bytes) -> Samples | None:
    tags = image_files.read_tiff_tags(io.BytesIO(encoded))
    bit_depth = int(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)))
    photometric = tags.get(ExifTags.Base.PhotometricInterpretation, BLACK_IS_ZERO)
    if bit_depth <= 8 or photometric not in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB):
        return None
    values = _narrow_integers(imagecodecs.tiff_decode(encoded))
    if values.ndim == 3 and tags.get(ExifTags.Base.PlanarConfiguration) == SEPARATE_PLANES:
        values = np.moveaxis(values, 0, -1)
    values, colour_count = np.atleast_3d(values), 3 if photometric == RGB else 1
    has_alpha = np.ravel(tags.get(ExifTags.Base.ExtraSamples, 0))[0] in ALPHA_SAMPLE_TYPES
    if photometric != RGB and values.shape[-1] > 1 + has_alpha:
        raise ValueError(f"a greyscale TIFF with {values.shape[-1]} bands, where 1 band or RGB is expected")
    values = values[..., : colour_count + has_alpha]
    values = exif.apply_orientation(values, tags.get(ExifTags.Base.Orientation, 1)).numpy()
    if bit_depth < 16:
        values = _scale_declared_range(values, 2**bit_depth - 1)
    is_inverted = photometric == WHITE_IS_ZERO
    if is_inverted and values.dtype == np.uint16 and levels.select_white_levels(values[None])[0] == MAX_UINT16:
        # Inverted within 16 bits, so the data's own bit depth shows only after inverting it back.
        return Samples(np.dstack([MAX_UINT16 - values[..., 0], values[..., 1:]]))
    return Samples(values, is_inverted)


def _read_ppm_samples(encoded: bytes) -> Samples | None:
    with image_files.open_image(io.BytesIO(encoded)) as image:
        if image.mode == "F":
            return Samples(_convert_to_array(image))
        decoder, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
        shape = (image.height, image.width, len(image.getbands()))
        max_value = arguments[-1] if isinstance(arguments, tuple) else MAX_UINT16 if image.mode == "I" else 255
    if max_value <= 255:
        return None
    data, count = encoded[offset:], int(np.prod(shape))
    values = np.array(data.split()[:count], int) if decoder == "ppm_plain" else np.frombuffer(data, ">u2", count)
    return Samples(_scale_declared_range(values.reshape(shape), max_value))


def _read_jpeg2000_samples(encoded: bytes) -> Samples | None:
    bit_depth = (encoded[encoded.index(JPEG2000_START) + JPEG2000_BIT_DEPTH_OFFSET] & 0x7F) + 1
    if bit_depth <= 8:
        return None
    values = np.atleast_3d(_narrow_integers(imagecodecs.jpeg2k_decode(encoded)))
    return Samples(_scale_declared_range(values[..., :4], 2**bit_depth - 1))


def _scale_declared_range(values: np.ndarray, max_value: int) -> np.ndarray:
    """uint8 if the file declares its white level. 65535 is only the container's limit, so those stay uint16."""
    if max_value == MAX_UINT16:
        return values.astype(np.uint16)
    return (values * np.float32(255 / max_value)).round().clip(0, 255).astype(np.uint8)


def _narrow_integers(values: np.ndarray) -> np.ndarray:
    """Integer samples of any width and byte order as uint16, and floating-point samples as float32."""
    if values.dtype.kind == "f":
        return values.astype(np.float32)
    if values.min() < 0 or values.max() > MAX_UINT16:
        raise ValueError(f"integer pixel values run from {values.min()} to {values.max()}, outside [0, {MAX_UINT16}]")
    return values.astype(np.uint16)
