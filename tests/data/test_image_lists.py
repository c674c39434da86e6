import json

import numpy as np
import pytest

import middlegan_tf as mg
import samples

EXPECTED = {"in/a.png": "007", "in/b, é.png": "none"}


@pytest.fixture
def read_list(tmp_path):
    """A function that writes a list beside the images, and returns each image's label by its relative path."""
    for index, name in enumerate(("in/a.png", "in/b, é.png", "in/c.png", "in/d.png")):
        write_image(tmp_path / name, index)

    def read(content, name="list.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        domain = mg.read_labelled(tmp_path / name)
        names = [name.removeprefix(f"{tmp_path}/") for name in domain.names]
        return dict(zip(names, (domain.class_names[label] for label in domain.labels), strict=True))

    return read


def write_image(path, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples.create_scene(8 + index, 8).save(path)


@pytest.mark.parametrize(
    "content",
    [
        'path,label\nin/a.png,007\n"in/b, é.png",none\n',
        'in/a.png,007\n"in/b, é.png",none',
        "\ufeffClass;File Name;Note\r\n007;in\\a.png;\r\nnone;in\\b, é.png;x\r\n;;\r\n",
        "My photos\n\nimage\tlabel\nin/a.png\t007\nin/b, é.png\tnone\n",
        "My photos\nin/a.png\t007\nin/b, é.png\tnone\n",
        ',in/a.png , 007 ,\r, "in/b, é.png" , none,\r',
        "sep=;\npath;label\nin/a.png;007\npath;label\nin/b, e\u0301.png;\u00a0none\u200b\n",
        'path,label,note\nin/a.png,007,"two\nlines"\n"in/b, é.png",none,\n',
        "path;label\nin/a.png;007\nin/b, é.png;none\n".encode("cp1252"),
        "path\tlabel\r\nin/a.png\t007\r\nin/b, é.png\tnone\r\n".encode("utf-16"),
        "in/a.png 007\nin/b, é.png   none\n",
        '007 in/a.png\nnone "in/b, é.png"\n',
        "id_code;diagnosis\na;007\nb, é;none\n",
        "id;kind;url\na;007;https://example.org/1.jpg\nb, é;none;https://example.org/2.jpg\n",
        "file;007;none;Remarks\na.png;1;;\nb, é.png;;1;blurred\n",
        "in/a.png;\x1b[32m007\x1b[0m\nin/b, é.png;none\n",
        "Bild;Art\na.png;007\nb, é.png;none\n",
        ";photo;species;split\n0;in/a;007;train\n1;in/b, é;none;train\n",
        "path;label;class_name\nin/a.png;1;007\nin/b, é.png;0;none\n",
        'filename, none, 007, Unlabeled\na.png, 0, 1, 0\n"b, é.png", 1, 0, 0\n',
        "annotation_id,annotator,choice,id,image,lead_time\n1,1,007,3,/data/upload/1/0a1b2c3d-a.png,2.5\n"
        "2,1,none,4,/data/upload/1/ffffffff-b%2C%20%C3%A9.png,1.5\n",
        "choice,image\n007,/data/local-files/?d=in/a.png\nnone,/data/local-files/?d=in/b%2C%20%C3%A9.png\n",
    ],
)
def test_each_list_format_gives_the_same_domain(read_list, content):
    assert read_list(content) == EXPECTED


def test_json_records_and_label_studio_tasks_are_lists(read_list):
    records = [json.dumps({"file_name": name, "label": label}) for name, label in EXPECTED.items()]
    assert read_list("\n".join(records), "list.jsonl") == EXPECTED
    tasks = [
        {"id": 1, "data": {"image": name}, "annotations": [{"result": [{"value": {"choices": [label]}}]}]}
        for name, label in EXPECTED.items()
    ]
    assert read_list(json.dumps(tasks), "export.json") == EXPECTED
    with pytest.raises(mg.InputError, match="contains no images"):
        read_list("", "list.jsonl")


def test_a_text_list_may_be_in_a_subdirectory_of_the_root(read_list):
    assert read_list("in/a.png 007\nin/b, é.png none\n", "image_list/amazon.txt") == EXPECTED


def test_a_class_named_as_a_heading_is_not_a_header(read_list):
    assert list(read_list("in/a.png,saw\nin/c.png,file\nin/d.png,label\n").values()) == ["saw", "file", "label"]


def test_numeric_identifiers_resolve_in_the_directory_named_as_the_list(read_list, tmp_path):
    for index, name in enumerate(f"{split}/{number}.png" for split in ("train_images", "test") for number in range(3)):
        write_image(tmp_path / name, index)
    expected = {"train_images/2.png": "0", "train_images/0.png": "1", "train_images/1.png": "1"}
    assert read_list("name,kind\n2,0\n0,1\n1,1\n", "trainLabels.csv") == expected
    with pytest.raises(mg.InputError, match=r"could be .*test/2\.png or .*train_images/2\.png"):
        read_list("name,kind\n2,0\n0,1\n1,1\n")
    with pytest.raises(mg.InputError, match="line 1: there is no file '7'"):
        read_list("7,x\n0,x\n1,y\n", "train.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nin/a.png,x\nin/z.png,y\n", "line 3: there is no file"),
        ("in/z.png,x\nin/a.png,y\n", "line 1: there is no file"),
        ("path,label\nin/a.png,x\nother/c.png,y\n", "line 3: there is no file"),
        ("path,label\nin/a.png,x\n,y\n", "line 3: the path is missing"),
        ("path,label\n", "contains no images"),
        ("", "contains no images"),
        ("x,y\nin/a.png,in/c.png\n", "columns 1 and 2 both name files"),
    ],
)
def test_invalid_paths_are_refused_with_their_line(read_list, content, message):
    with pytest.raises(mg.InputError, match=message):
        read_list(content)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *[((missing, "x", "y"), "line 2: .* missing") for missing in ("", "NA", "nan", "None", "#N/A", "NULL")],
        (("cat", "Cat", "dog"), "line 3: 'Cat' differs from 'cat'"),
        (("cat", "cat.", "dog"), "line 3: 'cat.' differs from 'cat'"),
        (("0", "1", "0.0"), "line 4: '0.0' differs from '0'"),
        (("desk lamp", "desk_lamp", "x"), "line 3: 'desk_lamp' differs"),
        (("cat", 'cat"', "x"), "line 3: 'cat\"' differs"),
        (("chair, office", "chair, garden", "desk"), "line 2: expected 2 cells"),
        (("bolt", '"3 inch', "nut"), "line 3: a quote is unbalanced"),
        (('"3 inch', "bolt", '4"'), "line 2: a quote is unbalanced"),
        (('"3" nail', "bolt", "nut"), "line 2: a quote is unbalanced"),
        (("1", "0 2", "0"), "line 3: expected one label"),
    ],
)
def test_invalid_labels_are_refused_in_a_source_and_ignored_in_a_target(read_list, tmp_path, labels, message):
    rows = [f"in/{name}.png,{label}" for name, label in zip("acd", labels, strict=True)]
    with pytest.raises(mg.InputError, match=message):
        read_list("\n".join(["path,label", *rows]))
    assert mg.read_unlabelled(tmp_path / "list.csv").names == [f"{tmp_path}/in/{name}.png" for name in "acd"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("in/a.png,x,y\n", "one column of labels"),
        ("path,split\nin/a.png,train\nin/c.png,test\n", "one column of labels"),
        ("path,kind,colour\nin/a.png,x,r\nin/c.png,x,g\nin/d.png,y,g\n", r"\['kind', 'colour'\]"),
        ("path,x,y\nin/a.png,1,1\nin/c.png,0,1\n", "line 2: expected one label"),
        ("path,label,note\nin/a.png,chair, office,\nin/c.png,desk,\n", "line 2: expected 3 cells"),
        ("in/a.png,é\n".encode() + "in/c.png,é\n".encode("cp1252"), "mixed encoding"),
    ],
)
def test_ambiguous_label_columns_are_refused(read_list, content, message):
    with pytest.raises(mg.InputError, match=message):
        read_list(content)


def test_spellings_that_differ_invisibly_are_one_class(read_list):
    labels = read_list("in/a.png,th\u00e9 vert\nin/c.png,the\u0301\u00a0vert\nin/d.png,th\u00e9  vert\n")
    assert set(labels.values()) == {"th\u00e9 vert"}


def test_predictions_read_back_with_their_labels(read_list, tmp_path):
    write_image(tmp_path / "=e.png", 9)
    images, class_names = ["=e.png", f"{tmp_path}/in/b, é.png", "in/c.png", "in/d.png"], ["=1+0", "-1", '3", x', "'=y"]
    content = mg.Predictions(images, np.eye(4), class_names).to_csv()
    assert list(read_list(content).values()) == class_names


def test_the_list_parser_does_not_import_tensorflow():
    script = "import sys, middlegan_tf.data.image_lists; print('tensorflow' in sys.modules)"
    assert samples.run_python(script).strip() == "False"
