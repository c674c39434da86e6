import os

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import middlegan_tf as mg
import samples

IMAGES, LABELS = (part[:12] for part in samples.load_source())
CHANNELS_FIRST, CHANNELS_LAST = np.stack([IMAGES] * 3, 1), np.stack([IMAGES] * 3, -1)


def list_examples(domain):
    """Each image with its class name, sorted so that order is irrelevant."""
    names = [domain.class_names[label] for label in domain.labels]
    return sorted(zip((image.tobytes() for image in domain.images(16)), names, strict=True))


def list_expected_examples():
    return list_examples(mg.read_labelled((IMAGES, LABELS)))


def create_dataset():
    return tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))


FORMS = {
    "floats": lambda: (IMAGES / 255, LABELS),
    "signed": lambda: (IMAGES / 127.5 - 1, LABELS.astype(float)),
    "colour": lambda: (np.stack([IMAGES] * 3, -1), LABELS[:, None]),
    "one-hot": lambda: (IMAGES[..., None], np.eye(3)[LABELS]),
    "strings": lambda: (list(IMAGES), [str(label) for label in LABELS]),
    "dataset": create_dataset,
    "reshuffling batches": lambda: create_dataset().shuffle(12).batch(5),
    "batches of three": lambda: create_dataset().batch(3),
    "unknown cardinality": lambda: create_dataset().filter(lambda image, label: True),
    "pairs": lambda: list(zip(IMAGES, LABELS, strict=True)),
    "PIL pairs": lambda: [(Image.fromarray(image), str(label)) for image, label in zip(IMAGES, LABELS, strict=True)],
    "one-hot pairs": lambda: list(zip(IMAGES, np.eye(3)[LABELS], strict=True)),
    "list of two": lambda: [IMAGES, LABELS],
    "channels first": lambda: (CHANNELS_FIRST, LABELS),
    "channels-first pairs": lambda: list(zip(CHANNELS_FIRST, LABELS, strict=True)),
    "channels-first dataset": lambda: tf.data.Dataset.from_tensor_slices((CHANNELS_FIRST, LABELS)),
    "channels-first batches": lambda: tf.data.Dataset.from_tensor_slices((CHANNELS_FIRST, LABELS)).batch(5),
    "list of domains": lambda: [(IMAGES[:3], LABELS[:3]), create_dataset().skip(3)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_arrays_gives_the_same_domain(form):
    assert list_examples(mg.read_labelled(FORMS[form]())) == list_expected_examples()


def test_an_npz_gives_the_requested_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES[:2], y_train=LABELS[:2], x_test=IMAGES, y_test=LABELS)
    assert len(mg.read_labelled(tmp_path / "a.npz")) == 2
    assert list_examples(mg.read_labelled(f"{tmp_path}/a.npz:test")) == list_expected_examples()


def test_a_wrapper_directory_and_non_image_files_are_ignored(tmp_path):
    directory = samples.write_class_directories(tmp_path / "images", IMAGES, LABELS, "012")
    for name in (".DS_Store", "0/._1.png", "0/Thumbs.db", "notes.txt", "__MACOSX/0/a.png", ".ipynb_checkpoints/a.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("no image")
    assert list_examples(mg.read_labelled(tmp_path)) == list_expected_examples()


def test_a_targets_labels_are_never_read(tmp_path):
    # Reading these would raise, since they need unpickling.
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=np.array([None] * 12))
    for specification in (tmp_path / "a.npz", create_dataset(), mg.read_labelled(create_dataset())):
        assert not hasattr(mg.read_unlabelled(specification), "labels")
    with pytest.raises(mg.InputError, match="pickle"):
        mg.read_labelled(tmp_path / "a.npz")


def test_one_message_names_every_damaged_file(tmp_path):
    encoded = samples.encode_image(samples.create_scene(400, 300), "JPEG")
    for name, data in {"good.jpg": encoded, "truncated.jpg": encoded[: len(encoded) // 2], "empty.png": b""}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(mg.InputError, match=r"(?s)2 of 3 images.*empty\.png.*truncated\.jpg"):
        mg.read_unlabelled(tmp_path)


def test_a_changed_file_is_not_read_from_the_cache(tmp_path):
    for level in (10, 200):
        samples.write_class_directories(tmp_path, np.full((1, 8, 8), level, np.uint8), [0], "a")
        assert mg.read_unlabelled(tmp_path).images(8).max() == level


@pytest.mark.parametrize(
    ("specification", "message"),
    [
        ((IMAGES * 9.0, LABELS), "black and white are unclear"),
        ((IMAGES, LABELS[1:]), "one label each"),
        ((IMAGES.reshape(12, -1), LABELS), r"shape \(12, 256\)"),
        ((IMAGES[:3], ["a", "b", None]), "index 2: the label 'None' denotes a missing value"),
        ((IMAGES[:3], ["a", np.nan, "b"]), "index 1: the label 'nan' denotes a missing value"),
        ((IMAGES[:3], [0, np.nan, 1]), "index 1: nan is missing"),
        ((IMAGES[:3], np.ma.masked_equal([0, 9, 1], 9)), "masked labels"),
        ((IMAGES[:3], ["cat", "dog", "Cat"]), "index 2: 'Cat' differs from 'cat'"),
        ((IMAGES[:3], [[0], [0, 1], [1]]), "one label per image"),
        ((np.concatenate([IMAGES] * 2), [*LABELS, *[9] * 12]), "12 of 12 distinct images have more than one label"),
        ((IMAGES, IMAGES), "tuple of arrays"),
        (CHANNELS_FIRST[0], "one channels-first image or three grey images"),
        (create_dataset().repeat(), "infinite dataset"),
        (create_dataset().batch(12).repeat().filter(lambda *_: True), "12 distinct images among its first 2004"),
        (create_dataset().repeat(10**14), "GB is free"),
    ],
)
def test_ambiguous_arrays_are_refused_with_the_cause(specification, message):
    with pytest.raises(mg.InputError, match=message):
        mg.read_labelled(specification)


def test_a_locally_built_tfds_data_set_is_read_by_name():
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(shape=(16, 16, 1)), "label": tfds.features.ClassLabel(names=list("012"))}
    splits = {
        split: [(index, {"image": IMAGES[index, ..., None], "label": LABELS[index]}) for index in range(count)]
        for split, count in (("train", 4), ("test", 12))
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "few_digits",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        splits,
        data_dir=os.environ["TFDS_DATA_DIR"],
        disable_shuffling=True,
    )
    assert len(mg.read_labelled("tfds:few_digits")) == 4
    assert list_examples(mg.read_labelled("tfds:few_digits:test")) == list_expected_examples()


def test_duplicates_get_the_same_holdout_value():
    mask = mg.read_unlabelled(np.concatenate([IMAGES, IMAGES])).create_holdout_mask(0.5)
    assert mask.sum() == 12
    np.testing.assert_array_equal(mask[:12], mask[12:])


@pytest.mark.parametrize(
    ("specification", "image_count"),
    [
        (CHANNELS_LAST[0], 1),
        (IMAGES[0, ..., None], 1),
        (Image.fromarray(IMAGES[0]), 1),
        ((CHANNELS_LAST[0], "zero"), 1),
        ((CHANNELS_LAST[0], CHANNELS_LAST[1]), 2),
        ((IMAGES[0], IMAGES[1]), 2),
        ((CHANNELS_LAST[0], IMAGES[1]), 2),
        ((CHANNELS_FIRST[0], CHANNELS_FIRST[1]), 2),
        (IMAGES[:3], 3),
        ((IMAGES[:3], np.eye(3)), 3),
        ((IMAGES[:3], [None, "NA"]), 3),
        (IMAGES.tolist(), 12),
        (list(CHANNELS_FIRST), 12),
        (tf.data.Dataset.from_tensor_slices(CHANNELS_FIRST), 12),
        (tf.data.Dataset.from_tensor_slices(IMAGES).batch(3), 12),
        ([IMAGES[:4], IMAGES[4:8]], 8),
        (np.split(CHANNELS_LAST, 12), 12),
        ([IMAGES[:5], CHANNELS_LAST[5:]], 12),
    ],
)
def test_each_layout_gives_its_images(specification, image_count):
    np.testing.assert_array_equal(mg.read_unlabelled(specification).images(16), CHANNELS_LAST[:image_count])


def test_a_dataset_of_unknown_cardinality_is_refused_past_the_limit(monkeypatch):
    monkeypatch.setattr("middlegan_tf.data.dataset_readers.MAX_UNKNOWN_IMAGE_COUNT", 50)
    with pytest.raises(mg.InputError, match="limit of 50 images"):
        mg.read_unlabelled(create_dataset().repeat().filter(lambda image, label: True))


def test_small_square_images_are_not_channels():
    assert len(mg.read_unlabelled(IMAGES[:, :4, :4])) == 12


def test_an_npy_file_is_an_array(tmp_path):
    np.save(tmp_path / "a.npy", IMAGES)
    assert list_examples(mg.read_labelled((tmp_path / "a.npy", LABELS))) == list_expected_examples()
    np.save(tmp_path / "objects.npy", np.array([None]))
    with pytest.raises(mg.InputError, match=r"objects\.npy can't be read"):
        mg.read_unlabelled(tmp_path / "objects.npy")


def test_paths_take_labels_as_pairs_or_as_a_second_sequence(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(12)]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    for specification in (list(zip(paths, LABELS, strict=True)), (paths, LABELS), (np.array(paths), LABELS)):
        assert list_examples(mg.read_labelled(specification)) == list_expected_examples()
    assert mg.read_labelled((paths[:2], ["x", "y"])).class_names == ("x", "y")
    assert mg.read_unlabelled(tuple(paths[:2])).names == paths[:2]


def test_domains_of_any_form_are_merged_by_class_name(tmp_path):
    is_first = (LABELS > 0) & (np.arange(12) < 6)
    directory = samples.write_class_directories(tmp_path / "a", IMAGES[is_first], LABELS[is_first], "012")
    np.savez(tmp_path / "b.npz", x_train=IMAGES[~is_first], y_train=LABELS[~is_first])
    for specifications in ([directory, f"{tmp_path}/b.npz"], [f"{tmp_path}/b.npz", mg.read_labelled([directory])]):
        domain = mg.read_labelled(specifications)
        assert (domain.class_names, list_examples(domain)) == (("0", "1", "2"), list_expected_examples())
        assert len(mg.read_unlabelled(specifications)) == 12
    with pytest.raises(mg.InputError, match=f"no labels for {directory}/1"):
        mg.read_labelled([directory, directory / "1"])


def test_merging_matches_spellings_of_a_class_name():
    domain = mg.read_labelled([(IMAGES[:2], ["desk lamp", "cat"]), (IMAGES[2:4], ["Desk_Lamp", "dog"])])
    assert (domain.class_names, domain.labels.tolist()) == (("Desk_Lamp", "cat", "dog"), [0, 1, 0, 2])


@pytest.mark.parametrize("option", ["--source", "--target", "--target-labelled"])
def test_a_repeated_domain_option_keeps_its_first_value(tmp_path, option):
    directory = samples.write_class_directories(tmp_path / "images", IMAGES, LABELS, "012")
    domains = ("--source", directory, "--target", directory, "--target-labelled", directory)
    result = samples.invoke_cli("adapt", option, tmp_path / "absent", *domains, "--out", tmp_path / "run")
    assert (result.exit_code, f"{tmp_path}/absent does not exist" in result.output) == (2, True)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, list])
def test_the_rows_of_one_image_are_one_image(convert):
    image = np.asarray(samples.create_scene(16, 16))
    np.testing.assert_array_equal(mg.read_unlabelled(convert(image)).images(16), image[None])
