import itertools
import shutil

import pytest

import middlegan_tf as mg
import samples


def write_tree(root, directories):
    """Two distinct images in each of the space-separated `directories`."""
    for index, (directory, number) in enumerate(itertools.product(directories.split(), range(2))):
        (root / directory).mkdir(parents=True, exist_ok=True)
        samples.create_scene(8 + index, 8).save(root / directory / f"{index}-{number}.png")
    return root


@pytest.mark.parametrize(
    "directories",
    [
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_test/seg_test/dog seg_pred",
        "lernen/0 lernen/1 prüfen/0 prüfen/1",
        "fold1/class_0 fold1/class_1 fold2/class_0 fold2/class_1",
        "data/a/images/cat data/a/images/dog data/b/images/cat data/b/images/dog",
        "2023/cat/p1 2023/dog/p2 2024/Cat/p3 2024/Dog/p4",
        "large/cat large/dog large/cow small/cat",
        "train/cat train/dog test",
        "training_set test_set",
        "cat dog copy/cat copy/dog",
        "cat/data/cat cat/data/dog cat dog cow",
    ],
)
def test_splits_and_copies_are_refused_as_a_source_and_read_as_a_target(tmp_path, directories):
    write_tree(tmp_path, directories)
    with pytest.raises(mg.InputError, match=r"not (classes|a class)"):
        mg.read_labelled(tmp_path)
    assert len(mg.read_unlabelled(tmp_path)) == 2 * len(directories.split())


@pytest.mark.parametrize(
    "directories",
    [
        "cat/cam1 cat/cam2 dog/cam1 dog/cam2",
        "cat/camera_a cat/camera_b dog/camera_a dog/camera_b",
        "cat/2024-01-05 cat/2024-02-01 dog/2024-01-05 dog/2024-02-01",
        "cat/2024/01 cat/2024/02 dog/2024/01 dog/2024/02",
        "cat/siamese cat/tabby dog/pug dog/collie",
        "cat/raw dog/raw",
        "cat/train cat/test dog/train dog/test",
        "images/cat/cat images/dog/dog",
        "bus train",
        "freight_train passenger_train",
        "none rock",
        "A a",
    ],
)
def test_class_directories_may_have_subdirectories(tmp_path, directories):
    expected = sorted({name.removeprefix("images/").split("/")[0] for name in directories.split()})
    assert list(mg.read_labelled(write_tree(tmp_path, directories)).class_names) == expected


def test_the_suffix_in_the_refusal_declares_ambiguous_directories_to_be_classes(tmp_path):
    write_tree(tmp_path, "cat/front cat/side dog/front dog/side")
    with pytest.raises(mg.InputError, match=f"{tmp_path}:classes"):
        mg.read_labelled(tmp_path)
    assert mg.read_labelled(f"{tmp_path}:classes").class_names == ("cat", "dog")


@pytest.mark.parametrize("directories", ["Cat cat dog", "0 0.0 1", "cat dog nan"])
def test_phantom_class_directories_are_refused(tmp_path, directories):
    with pytest.raises(mg.InputError, match=r"differs from|missing value"):
        mg.read_labelled(write_tree(tmp_path, directories))


def test_a_class_directory_without_images_is_refused(tmp_path):
    (write_tree(tmp_path, "cat dog") / "scans").mkdir()
    (tmp_path / "scans/1.dcm").write_bytes(b"DICM")
    with pytest.raises(mg.InputError, match="scans contains no image"):
        mg.read_labelled(tmp_path)
    assert len(mg.read_unlabelled(tmp_path)) == 4


@pytest.mark.parametrize("name", ["cow", "cat/more", "cat/1.png"])
def test_a_dangling_link_is_refused(tmp_path, name):
    (write_tree(tmp_path, "cat dog") / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(mg.InputError, match=name):
        mg.read_labelled(tmp_path)


def test_isolated_label_conflicts_are_reported_and_a_copied_class_is_refused(tmp_path, capsys):
    write_tree(tmp_path, "cat dog")
    shutil.copy(tmp_path / "cat/0-0.png", tmp_path / "dog/copy.png")
    assert len(mg.read_labelled(tmp_path)) == 5
    assert f"{tmp_path}/cat/0-0.png (cat) and {tmp_path}/dog/copy.png (dog)" in capsys.readouterr().err
    shutil.copytree(tmp_path / "cat", tmp_path / "backup")
    with pytest.raises(mg.InputError, match="2 of 4 distinct images have more than one label"):
        mg.read_labelled(tmp_path)


def test_metadata_csv_labels_the_images_of_its_directory(tmp_path):
    rows = ["file_name,label", "part1/0-0.png,cat", "part1/1-1.png,dog", "part2/2-0.png,dog", "part2/3-1.png,cat"]
    (write_tree(tmp_path, "part1 part2") / "metadata.csv").write_text("\n".join(rows))
    domain = mg.read_labelled(tmp_path)
    assert (domain.class_names, domain.labels.tolist()) == (("cat", "dog"), [0, 1, 1, 0])
    (tmp_path / "metadata.csv").write_text("\n".join(rows[:-1]))
    with pytest.raises(mg.InputError, match=r"no label for 1 images, such as .*3-1\.png"):
        mg.read_labelled(tmp_path)
    assert len(mg.read_unlabelled(tmp_path)) == 4


@pytest.mark.parametrize("content", ["class,description\ncat,meows\n", "file_name,label\ncat/0-0.png,7\n"])
def test_class_directories_outrank_metadata_that_does_not_contradict_them(tmp_path, content):
    (write_tree(tmp_path, "cat dog") / "metadata.csv").write_text(content)
    assert mg.read_labelled(tmp_path).class_names == ("cat", "dog")


def test_a_kaggle_directory_is_labelled_by_the_list_named_as_its_subdirectory(tmp_path):
    (write_tree(tmp_path, "train") / "train.csv").write_text("id,breed\n1-1,pug\n0-0,collie\n")
    domain = mg.read_labelled(tmp_path)
    assert (domain.class_names, domain.labels.tolist()) == (("collie", "pug"), [0, 1])
    with pytest.raises(mg.InputError, match=f"such as {tmp_path}/train.csv"):
        mg.read_labelled(write_tree(tmp_path, "test"))


def test_the_splits_of_a_roboflow_export_are_read_one_by_one_or_merged(tmp_path):
    write_tree(tmp_path, "first second")
    (tmp_path / "first/_classes.csv").write_text("filename, dog, cat\n0-0.png, 1, 0\n1-1.png, 0, 1\n")
    (tmp_path / "second/_classes.csv").write_text("filename, cow, dog\n2-0.png, 0, 1\n3-1.png, 1, 0\n")
    with pytest.raises(mg.InputError, match="splits, not classes"):
        mg.read_labelled(tmp_path)
    domain = mg.read_labelled([tmp_path / "first", tmp_path / "second"])
    assert (domain.class_names, domain.labels.tolist()) == (("cat", "cow", "dog"), [2, 0, 2, 1])
