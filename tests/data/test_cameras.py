"""High bit depths, floating-point ranges, phone formats and non-square images."""

import io

import imagecodecs
import keras
import numpy as np
import pytest
from PIL import Image

import middlegan_tf as mg
import samples
from middlegan_tf.data import pixels
from middlegan_tf.data.domain import concatenate_domains
from middlegan_tf.data.inputs import Inputs
from middlegan_tf.data.pixels import DecodingConfig

BRIGHT = np.asarray(samples.create_scene(16, 16))
# On its own, the dark image would be read with 2 bits fewer.
IMAGES = {"colour": np.stack([BRIGHT, BRIGHT // 8]), "grey": np.stack([BRIGHT, BRIGHT // 8])[..., 1]}
DIGITS = samples.load_source()[0][:12]


def encode_tiff(image, **options):
    return imagecodecs.tiff_encode(image, **{"photometric": "rgb" if image.ndim == 3 else "minisblack"} | options)


def encode_ppm(image, max_value=65535):
    return f"P{image.ndim + 3} 16 16 {max_value}\n".encode() + image.astype(">u2").tobytes()


def encode_jpeg2000(image, bit_depth=16):
    return imagecodecs.jpeg2k_encode(image, level=0, reversible=True, bitspersample=bit_depth)


ENCODERS = {
    "png": imagecodecs.png_encode,
    "tif": lambda image: encode_tiff(image, compression="lzw"),
    "ppm": encode_ppm,
    "jp2": encode_jpeg2000,
}


def widen_images(images, bit_depth):
    return np.round(images * ((2**bit_depth - 1) / 255)).astype(np.uint16)


def write_files(directory, files, extension="png"):
    for index, encoded in enumerate(files):
        (directory / f"{index:02}.{extension}").write_bytes(encoded)
    return directory


def read_images(images, decoding=None):
    domain = mg.read_unlabelled(images, validate=decoding is None)
    return (domain.with_decoding(decoding) if decoding else domain).images(16)


@pytest.mark.parametrize("bit_depth", [12, 16])
@pytest.mark.parametrize("kind", IMAGES)
@pytest.mark.parametrize("form", [*ENCODERS, "array"])
def test_16_bit_images_share_their_domains_scale(tmp_path, form, kind, bit_depth):
    images = widen_images(IMAGES[kind], bit_depth)
    domain = mg.read_unlabelled(
        write_files(tmp_path, map(ENCODERS[form], images), form) if form in ENCODERS else images
    )
    assert domain.store.decoding.white == 2**bit_depth - 1
    np.testing.assert_array_equal(domain.images(16), read_images(IMAGES[kind]))


@pytest.mark.parametrize("kind", IMAGES)
def test_a_declared_bit_depth_or_float_range_overrides_the_runs_white_level(tmp_path, kind):
    image = IMAGES[kind][1]
    values = widen_images(image, 12)
    plain_ppm = f"P{image.ndim} 16 16 4095\n{' '.join(map(str, values.ravel()))}".encode()
    floats = [encode_tiff((image / 255).astype(dtype)) for dtype in (np.float16, np.float32, np.float64)]
    write_files(tmp_path, [encode_ppm(values, 4095), plain_ppm, encode_jpeg2000(values, 12), *floats])
    np.testing.assert_array_equal(
        read_images(tmp_path, DecodingConfig(white=65535)), read_images(np.stack([image] * 6))
    )


@pytest.mark.parametrize(("bit_depth", "black_level"), [(16, 65535), (12, 4095), (12, 65535)])
def test_a_white_is_zero_tiff_is_inverted(tmp_path, bit_depth, black_level):
    files = [encode_tiff(black_level - image, photometric="miniswhite") for image in widen_images(DIGITS, bit_depth)]
    loaded = [Image.open(io.BytesIO(encoded)) for encoded in files]
    for image in loaded:
        image.load()
    for images in (write_files(tmp_path, files), loaded):
        np.testing.assert_array_equal(read_images(images), read_images(DIGITS))


def test_a_16_bit_tiff_follows_its_orientation_tag(tmp_path):
    rotated = Image.fromarray(widen_images(np.rot90(DIGITS[0]), 12))
    rotated.save(tmp_path / "a.tif", exif=samples.create_orientation_exif(6))
    np.testing.assert_array_equal(read_images(tmp_path), read_images(DIGITS[:1]))


def test_a_dark_image_takes_the_runs_scale_in_predict_and_in_serving(tmp_path):
    dark, decoding = IMAGES["colour"][1], DecodingConfig(white=4095)
    encoded = imagecodecs.png_encode(widen_images(dark, 12))
    for images in (write_files(tmp_path, [encoded]), widen_images(dark, 12)[None]):
        assert read_images(images).max() > 2 * dark.max()
        np.testing.assert_array_equal(read_images(images, decoding)[0], dark)
    np.testing.assert_array_equal(pixels.decode_image(encoded, 16, decoding), dark)


@pytest.mark.parametrize("decoding", [None, DecodingConfig(), DecodingConfig(white=4095)], ids=str)
def test_hot_pixels_and_a_saturated_file_change_no_other_pixel(tmp_path, decoding):
    images, expected = widen_images(DIGITS, 12), DIGITS.copy()
    images[:, 0, 0], expected[:, 0, 0] = 65535, 255
    images[0], expected[0] = 65535, 255
    files = [imagecodecs.png_encode(image) for image in images]
    for domain in (images, write_files(tmp_path, files)):
        np.testing.assert_array_equal(read_images(domain, decoding), read_images(expected))
    served = [pixels.decode_image(encoded, 16, decoding or DecodingConfig()) for encoded in files[:2]]
    np.testing.assert_array_equal(served, read_images(expected[:2]))


def test_a_dark_image_widened_from_8_bits_stays_dark():
    dark = IMAGES["colour"][1]
    np.testing.assert_array_equal(pixels.decode_image(imagecodecs.png_encode(widen_images(dark, 16)), 16), dark)


def test_joined_domains_share_one_scale():
    bright, dark = (mg.read_unlabelled(image[None]) for image in widen_images(IMAGES["colour"], 12))
    np.testing.assert_array_equal(concatenate_domains(dark, bright).images(16), IMAGES["colour"][::-1])


SCALINGS = {"[0, 1]": lambda x: x / 255, "[-1, 1]": lambda x: x / 127.5 - 1, "[0, 255]": lambda x: x * 1.0}


@pytest.mark.parametrize("value_range", SCALINGS)
@pytest.mark.parametrize("is_range_stored", [False, True])
def test_a_float_image_decodes_alike_alone_and_in_a_batch(value_range, is_range_stored):
    expected = np.stack([BRIGHT, BRIGHT // 16, 255 - BRIGHT // 4])
    images, decoding = (
        SCALINGS[value_range](expected),
        DecodingConfig(value_range=value_range if is_range_stored else None),
    )
    assert mg.read_unlabelled(images).store.decoding.value_range == value_range
    np.testing.assert_array_equal(read_images(images, decoding), expected)
    np.testing.assert_array_equal([read_images(image[None], decoding)[0] for image in images], expected)


@pytest.mark.parametrize(
    ("value_range", "value", "expected"),
    [(None, 0.2, 51), ("[-1, 1]", 0.2, 153), ("[0, 255]", 0.2, 51), ("[0, 255]", 1, 1), ("[0, 1]", 200, 200)],
)
def test_an_ambiguous_float_image_takes_the_runs_range(value_range, value, expected):
    assert (read_images(np.full((1, 16, 16), float(value)), DecodingConfig(value_range=value_range)) == expected).all()


@pytest.mark.parametrize("value_range", SCALINGS)
@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos5"])
def test_resampling_overshoot_is_clipped(tmp_path, interpolation, value_range):
    samples.write_class_directories(tmp_path, np.uint8(255) * (DIGITS[:, ::2, ::2] > 99), [0] * 12, "a")
    dataset = keras.utils.image_dataset_from_directory(
        tmp_path, None, image_size=(16, 16), interpolation=interpolation, shuffle=False
    )
    values = next(iter(dataset)).numpy()
    assert values.min() < -20
    np.testing.assert_allclose(read_images(dataset.map(SCALINGS[value_range])), values.clip(0, 255), atol=0.51)


@pytest.mark.parametrize(
    "images",
    [(DIGITS / 255 - 0.13) / 0.31, DIGITS - 120.0, DIGITS / 16, np.where(DIGITS > 230, np.nan, DIGITS)],
    ids=["standardized", "mean subtracted", "0 to 16", "NaN"],
)
def test_floats_of_an_unknown_range_are_refused(images):
    with pytest.raises(mg.InputError, match="black and white are unclear"):
        mg.read_unlabelled(images)


def test_a_heic_file_is_read_upright(tmp_path):
    samples.create_scene(96, 64).save(tmp_path / "a.png")
    rotated = samples.create_scene(96, 64).transpose(Image.Transpose.ROTATE_90)
    rotated.save(tmp_path / "b.HEIC", "HEIF", quality=95, exif=samples.create_orientation_exif(6).tobytes())
    expected, actual = mg.read_unlabelled(tmp_path).images(16).astype(int)
    assert np.abs(expected - actual).max() <= 8


@pytest.mark.parametrize(
    ("aspect", "row", "column"),
    [
        ("stretch", [0, 0, 255, 255, 255, 255, 0, 0], [255] * 8),
        ("crop", [255] * 8, [255] * 8),
        ("pad", [0, 0, 255, 255, 255, 255, 0, 0], [128, 128, 255, 255, 255, 255, 128, 128]),
    ],
)
def test_a_wide_image_is_made_square_according_to_aspect(tmp_path, aspect, row, column):
    wide = np.pad(np.full((40, 40), 255, np.uint8), ((0, 0), (20, 20)))
    Image.fromarray(wide).save(tmp_path / "wide.png")
    for images in (tmp_path, wide[None]):
        image = mg.read_unlabelled(images).with_decoding(DecodingConfig(aspect)).images(8)[0, ..., 0]
        np.testing.assert_allclose([image[4], image[:, 4]], [row, column], atol=33)


def test_the_targets_scale_is_stored_and_applies_to_labelled_target_images():
    dark = widen_images(IMAGES["colour"][1:], 12)
    source = (DIGITS / 127.5 - 1, np.arange(12) % 2)
    inputs = Inputs.read(source, widen_images(IMAGES["colour"], 12), (dark, [0]), aspect="pad")
    assert inputs.source.store.decoding == DecodingConfig("pad", value_range="[-1, 1]")
    assert inputs.target.store.decoding == DecodingConfig("pad", white=4095)
    assert inputs.labelled_target.digests[0] == inputs.target.digests[1]
