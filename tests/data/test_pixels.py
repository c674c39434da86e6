import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import middlegan_tf as mg
import samples
from middlegan_tf.data import pixels, stores

SIZE = 24


def decode_with_pillow(encoded):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BILINEAR), float)


def compute_max_error(encoded):
    return np.abs(pixels.decode_image(encoded, SIZE).numpy() - decode_with_pillow(encoded)).max()


@pytest.mark.parametrize("name", samples.create_image_files())
def test_every_kind_of_file_decodes_as_in_pillow(name):
    assert compute_max_error(samples.create_image_files()[name]) <= 4


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("file_format", "byte_order"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_exif_orientation_is_applied(file_format, byte_order, orientation):
    exif = samples.create_orientation_exif(orientation)
    exif.endian = byte_order
    exif[0x010F] = "A maker's name, in the entry before the orientation"
    assert compute_max_error(samples.encode_image(samples.create_scene(), file_format, exif=exif)) <= 4


@given(st.integers(0, 25))
def test_a_truncated_exif_block_still_decodes(length):
    block = samples.create_orientation_exif(1).tobytes()[: 6 + length]
    with_block, without = (samples.encode_image(samples.create_scene(), "JPEG", exif=exif) for exif in (block, b""))
    np.testing.assert_array_equal(pixels.decode_image(with_block, SIZE), pixels.decode_image(without, SIZE))


@pytest.mark.parametrize(("file_format", "options"), [("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_formats_that_tensorflow_lacks_give_the_same_pixels(tmp_path, file_format, options):
    samples.create_scene().save(tmp_path / "a.png")
    samples.create_scene().save(tmp_path / "b.wrong", file_format, **options)
    first, second = mg.read_unlabelled(tmp_path).images(SIZE)
    np.testing.assert_array_equal(first, second)


def test_unscale_inverts_scale_exactly():
    levels = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(pixels.unscale(pixels.scale(levels)), levels)


def read_file(tmp_path, encoded):
    (tmp_path / "image.png").write_bytes(encoded)
    return mg.read_unlabelled(tmp_path / "image.png").images(SIZE)[0]


@pytest.mark.parametrize("padding", [b"\xff", b"\xff" * 3000, b"\0\0"], ids=["fill", "long fill", "stray"])
def test_padding_between_jpeg_segments_keeps_the_orientation(padding):
    encoded = samples.encode_image(samples.create_scene(), "JPEG", exif=samples.create_orientation_exif(6))
    padded = encoded.replace(b"\xff\xe1", padding + b"\xff\xe1", 1)
    np.testing.assert_array_equal(pixels.decode_image(padded, SIZE), pixels.decode_image(encoded, SIZE))


JPEG_OPTIONS = [{}, {"progressive": True}, {"optimize": True, "restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_not_image_data(options):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))
    # The thumbnail's own end marker must not count.
    encoded = samples.encode_image(noise, "JPEG", comment=samples.encode_image(noise.resize((1, 1)), "JPEG"), **options)
    prefixes = tf.data.Dataset.range(len(encoded) + 1).map(
        lambda length: (length, pixels.decode_image(tf.strings.substr(encoded, 0, tf.cast(length, tf.int32)), SIZE))
    )
    decoded = dict(prefixes.ignore_errors().as_numpy_iterator())
    assert {len(encoded) - 2, len(encoded) - 1} <= decoded.keys()
    # A cut inside the last block, which takes under 32 bytes here, can be undetectable.
    assert min(decoded) >= len(encoded) - 32
    np.testing.assert_array_equal(decoded[len(encoded) - 2], decoded[len(encoded)])


def test_a_truncated_jpeg_padded_with_zeros_is_an_error(tmp_path):
    encoded = samples.encode_image(samples.create_scene(400, 300), "JPEG")
    np.testing.assert_array_equal(read_file(tmp_path, encoded + b"trailer"), read_file(tmp_path, encoded))
    with pytest.raises(mg.InputError, match="truncated"):
        read_file(tmp_path, encoded[:2000] + bytes(10**5))


def test_png_metadata_of_any_size_is_ignored(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("compressed", "a" * 10**7, zip=True)
    text.add_text("workflow", "a" * 10**7)
    expected = read_file(tmp_path, samples.encode_image(samples.create_scene(), "PNG"))
    for options in ({"pnginfo": text}, {"icc_profile": bytes(2 * 10**6)}):
        encoded = samples.encode_image(samples.create_scene(), "PNG", **options)
        np.testing.assert_array_equal(read_file(tmp_path, encoded), expected)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_an_icc_profile_changes_no_pixel(tmp_path, file_format):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Exchanging the red and green primaries makes a valid profile that is far from sRGB.
    profile = profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    tagged, plain = (
        samples.encode_image(samples.create_scene(), file_format, **options)
        for options in ({"icc_profile": profile}, {})
    )
    assert tagged != plain
    np.testing.assert_array_equal(read_file(tmp_path, tagged), read_file(tmp_path, plain))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("stroke_level", "background_level"), [(255, 0), (220, 0), (0, 255), (150, 255)])
def test_strokes_on_transparency_get_a_contrasting_background(tmp_path, file_format, stroke_level, background_level):
    alpha = np.pad(samples.load_source()[0][0], 4)
    strokes = Image.fromarray(np.dstack([np.full_like(alpha, stroke_level), alpha]))
    expected = background_level + (stroke_level - background_level) * (alpha / 255)
    np.testing.assert_allclose(
        read_file(tmp_path, samples.encode_image(strokes, file_format))[..., 0], expected, atol=1
    )


def test_a_pil_image_decodes_as_its_file(tmp_path):
    for name, encoded in samples.create_image_files().items():
        (tmp_path / name).write_bytes(encoded)
    paths = sorted(tmp_path.iterdir())
    expected, images = mg.read_unlabelled(paths).images(SIZE), [Image.open(path) for path in paths]
    np.testing.assert_array_equal(mg.read_unlabelled(images).images(SIZE), expected)
    # A copy has loaded pixels and no file.
    copies = mg.read_unlabelled([image.copy() for image in images]).images(SIZE)
    for path, actual, expected_image in zip(paths, copies.astype(int), expected, strict=True):
        np.testing.assert_allclose(actual, expected_image, atol=2 if path.suffix == ".jpg" else 0, err_msg=path.name)


def test_a_pil_image_of_every_mode_is_read():
    grey = samples.create_scene(SIZE, SIZE).convert("L").point(lambda level: 255 * (level > 128))
    intermediate_modes = {"La": "LA", "RGBa": "RGBA", "PA": "P", "LAB": "RGB", "I;16N": "I;16"}
    images = [grey.convert(intermediate_modes.get(mode, "L")).convert(mode) for mode in Image.MODES]
    domain = mg.read_unlabelled([*images, np.asarray(grey)])
    assert domain.names[-1] == str(len(images))
    for mode, image in zip([*Image.MODES, "array"], domain.images(SIZE), strict=True):
        np.testing.assert_allclose(image[..., 0].astype(int), grey, atol=2, err_msg=mode)


def test_an_edited_pil_image_is_read_from_its_pixels():
    image = Image.open(io.BytesIO(samples.create_image_files()["colour.png"]))
    image.paste((9, 9, 9), (0, 0, *image.size))
    assert (mg.read_unlabelled([image]).images(SIZE) == 9).all()


def test_a_pil_image_closed_before_loading_is_named(tmp_path):
    samples.create_scene().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(mg.InputError, match="1: the PIL image's file was closed"):
        mg.read_unlabelled([samples.create_scene(), image])


def test_eager_and_parallel_decoding_give_the_same_images_and_errors(tmp_path, monkeypatch):
    files = samples.create_image_files()
    files |= {f"truncated-{name}": files[name][:-50] for name in ("colour.jpg", "phone.jpg")} | {"empty.png": b""}
    for name, encoded in (files | {"unterminated.jpg": files["phone.jpg"][:-2]}).items():
        (tmp_path / name).write_bytes(encoded)
    store, results = stores.FileStore(sorted(tmp_path.iterdir())), []
    for max_count in (0, len(store.names)):
        monkeypatch.setattr(stores, "MAX_EAGER_FILE_COUNT", max_count)
        errors = {}
        results.append((list(store.decode_rows(np.arange(len(store.names)), SIZE, errors)), errors))
    np.testing.assert_equal(*results)
    assert len(errors) == 3
