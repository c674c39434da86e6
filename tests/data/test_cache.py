import resource
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import middlegan_tf as mg
import samples
from middlegan_tf.data.cache import RowCache, get_or_compute_array
from middlegan_tf.data.domain import concatenate_domains


def test_the_cache_evicts_only_its_own_oldest_entries_past_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path))
    monkeypatch.setenv("MIDDLEGAN_CACHE_GB", "0.00025")
    (tmp_path / "unrelated.sqlite").write_bytes(bytes(10**6))
    with RowCache("old") as rows:
        rows.put({"a": np.zeros(25_000)})
    for key in (b"first", b"second"):
        get_or_compute_array(key, (10**5,), np.uint8, lambda _: [np.zeros(10**5)])
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".array", ".array", ".sqlite"]
    assert (tmp_path / "unrelated.sqlite").exists()


@pytest.mark.parametrize("form", ["files", "arrays", "joined"])
def test_decoding_resumes_at_the_first_missing_row(form, tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path / "cache"))
    images, labels = (array[:30] for array in samples.load_source())
    directory = samples.write_class_directories(tmp_path / "images", images, labels, "abc")
    read_domain = {
        "files": lambda: mg.read_unlabelled(directory),
        "arrays": lambda: mg.read_unlabelled(tf.data.Dataset.from_tensor_slices(images).batch(7)),
        "joined": lambda: concatenate_domains(mg.read_unlabelled(images[:7]), mg.read_unlabelled(images[7:])),
    }[form]
    expected = read_domain().images(8)
    entry = max((tmp_path / "cache").iterdir(), key=lambda path: path.stat().st_size)
    # Ten and a half rows, zeroed so that decoding them again would show.
    entry.write_bytes(bytes(expected[:10].nbytes + 96))
    expected[:10] = 0
    np.testing.assert_array_equal(read_domain().images(8), expected)


def test_a_damaged_image_is_named_again_and_never_replaced_by_the_next(tmp_path):
    samples.write_class_directories(tmp_path, *(array[:150] for array in samples.load_source()), "abc")
    damaged = sorted(tmp_path.rglob("*.png"))[70]
    damaged.write_bytes(damaged.read_bytes()[:60])
    for _ in range(3):
        with pytest.raises(mg.InputError, match=damaged.name):
            mg.read_unlabelled(tmp_path).images(8)


def test_a_cache_that_cannot_fit_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path))
    with pytest.raises(mg.InputError, match=r"needs 1000000\.0 GB more"):
        get_or_compute_array(b"oversized", (10**15,), np.uint8, pytest.fail)


def test_images_in_use_survive_eviction_and_stay_unmapped(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path))
    monkeypatch.setenv("MIDDLEGAN_CACHE_GB", "0")
    first, second = (mg.read_unlabelled(load()) for load in (samples.load_source, samples.load_target))
    before = first.images(16)
    second.images(16)
    (remaining_entry,) = tmp_path.iterdir()
    np.testing.assert_array_equal(first.images(16), before)
    assert list(tmp_path.iterdir()) == [remaining_entry]
    assert all(str(tmp_path) not in maps.read_text() for maps in Path("/proc/self").glob("maps"))


def test_a_file_replaced_after_listing_is_never_cached_under_the_old_digest(tmp_path):
    path = tmp_path / "latest.png"
    Image.new("L", (8, 8), 71).save(path)
    listed = mg.read_unlabelled(path)
    Image.new("L", (8, 8), 22).save(path)
    with pytest.raises(mg.InputError, match=r"latest\.png: the file changed"):
        listed.images(8)
    Image.new("L", (8, 8), 71).save(path)
    assert (mg.read_unlabelled(path).images(8) == 71).all()


def test_entries_of_an_earlier_cache_version_are_not_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("middlegan_tf.data.cache.CACHE_VERSION", 1)
        get_or_compute_array(b"versioned", (1,), np.uint8, lambda _: [np.array([1])])
        with RowCache("versioned") as rows:
            rows.put({"a": np.ones(1)})
    assert get_or_compute_array(b"versioned", (1,), np.uint8, lambda _: [np.array([2])])[:] == [2]
    with RowCache("versioned") as rows:
        assert rows.get("a") is None


def write_row():
    with RowCache("features") as rows:
        rows.put({"a": np.zeros(10**5)})


CACHE_WRITERS = {
    "spool": lambda: mg.read_unlabelled(samples.load_source()),
    "array": lambda: get_or_compute_array(b"key", (10**5,), np.uint8, lambda _: [np.zeros(10**5)]),
    "rows": write_row,
}


@pytest.mark.parametrize("writer", CACHE_WRITERS)
@pytest.mark.parametrize("relative_path", ["file", "file/cache"])
def test_a_cache_directory_that_cannot_be_created_names_the_variable(tmp_path, monkeypatch, writer, relative_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path / relative_path))
    with pytest.raises(OSError, match=f"{relative_path}.*MIDDLEGAN_CACHE"):
        CACHE_WRITERS[writer]()


@pytest.mark.parametrize("writer", CACHE_WRITERS)
def test_a_failed_cache_write_names_the_variable(tmp_path, monkeypatch, writer):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="MIDDLEGAN_CACHE"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            CACHE_WRITERS[writer]()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_corrupt_database_names_its_file_and_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path))
    write_row()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(b"corrupt" * 1000)
    with pytest.raises(OSError, match=f"{entry.name}.*MIDDLEGAN_CACHE"):
        write_row()
