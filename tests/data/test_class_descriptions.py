import pytest

import middlegan_tf as mg
from middlegan_tf.data.class_descriptions import group_descriptions, read_class_descriptions

EXPECTED = (("cat", "a small, furry pet"), ("dog", "a puppy"), ("dog", "un chien âgé"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('dog,a puppy\ncat,"a small, furry pet"\ndog,un chien âgé\n', "utf-8"),
        ('Class,Description,\r\ncat,"a small, furry pet",\r\n\r\ndog, un chien âgé ,\r\ndog,a puppy,\r\n', "utf-8-sig"),
        ("class;description\ncat;a small, furry pet\ndog;un chien âgé\ndog;a puppy\nbird;\n", "windows-1252"),
        ("cat\ta small, furry pet\ndog\tun chien âgé\ndog\ta puppy\ndog\ta puppy", "utf-16"),
    ],
)
def test_files_as_spreadsheets_save_them_give_the_same_descriptions(tmp_path, text, encoding):
    (tmp_path / "classes.csv").write_bytes(text.encode(encoding))
    assert read_class_descriptions(tmp_path / "classes.csv") == EXPECTED


def test_a_mapping_gives_one_description_or_several():
    assert read_class_descriptions({"dog": ["un chien âgé", "a puppy"], "cat": "a small, furry pet"}) == EXPECTED
    with pytest.raises(mg.InputError, match="description of 'cat' should be a string"):
        read_class_descriptions({"cat": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog,a puppy\ncat,a small, furry pet\n", "line 2: expected a class and a description"),
        ("cat\ndog\n", "line 1: expected a class and a description"),
        ("class,description\n", "Received 0"),
        (None, "can't be read"),
    ],
)
def test_an_ambiguous_or_missing_file_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "classes.csv").write_text(text)
    with pytest.raises(mg.InputError, match=message):
        read_class_descriptions(tmp_path / "classes.csv")


def test_descriptions_are_matched_to_classes_by_key():
    assert group_descriptions([("Desk Lamp", "a light")], ["mug", "desk_lamp"]) == [[], ["a light"]]
    with pytest.raises(mg.InputError, match="name 'lamp'"):
        group_descriptions([("lamp", "a light")], ["mug", "desk_lamp"])
