import gc
import io
import shutil
import stat
import tarfile
import zipfile

import numpy as np
import pytest

import middlegan_tf as mg
import samples

IMAGES, LABELS = (part[:6] for part in samples.load_source())


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MIDDLEGAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_archive(tmp_path, archive_format="zip"):
    samples.write_class_directories(tmp_path / "data/train", IMAGES, LABELS, ["a", "b", "två"])
    return shutil.make_archive(tmp_path / "data", archive_format, tmp_path / "data")


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_an_archive_reads_as_its_directory_and_its_image_names_read_back(tmp_path, archive_format):
    archive = write_archive(tmp_path, archive_format)
    domain, expected = mg.read_labelled(archive), mg.read_labelled(tmp_path / "data")
    assert domain.compute_fingerprint() == expected.compute_fingerprint()
    assert domain.names == [name.replace(f"{tmp_path}/data", archive) for name in expected.names]
    assert len(mg.read_unlabelled(f"{archive}/train/a")) == 2
    predictions = mg.Predictions(domain.names, np.eye(3)[domain.labels], domain.class_names)
    (tmp_path / "predictions.csv").write_text(predictions.to_csv(), encoding="utf-8")
    assert mg.read_labelled(tmp_path / "predictions.csv").compute_fingerprint() == expected.compute_fingerprint()


def test_extracted_files_are_private_and_last_as_long_as_the_domain(tmp_path, cache_directory):
    stale_directory = cache_directory / f"extracted-{'0' * 32}"
    stale_directory.mkdir(parents=True)
    archive = write_archive(tmp_path)
    domain = mg.read_labelled(archive).subset([0])
    mg.read_unlabelled(archive)
    gc.collect()
    [directory] = [path for path in cache_directory.glob("extracted-*") if path.is_dir()]
    assert directory != stale_directory
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    np.testing.assert_array_equal(domain.images(16)[0, ..., 0], IMAGES[0])
    del domain
    gc.collect()
    assert not list(cache_directory.glob("extracted-*"))


@pytest.mark.parametrize("name", ["../../../outside.png", "..\\..\\..\\outside.png", "{}/outside.png"])
def test_a_member_outside_the_archive_is_refused(tmp_path, cache_directory, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo(name.format(tmp_path)), b"x")
    with pytest.raises(mg.InputError, match="outside the archive"):
        mg.read_unlabelled(tmp_path / "a.zip")
    assert not (tmp_path / "outside.png").exists()
    assert not list(cache_directory.iterdir())


def test_a_symbolic_link_is_refused(tmp_path):
    member = tarfile.TarInfo("cat")
    member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(member)
    with pytest.raises(mg.InputError, match="'cat' is a symbolic link"):
        mg.read_unlabelled(tmp_path / "a.tar.gz")


def test_an_archive_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("middlegan_tf.data.archives.MIN_BYTE_LIMIT", 10**6)
    member = tarfile.TarInfo("a.png")
    member.size = 2 * 10**6
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(member.size))
    for name in ("a.tgz", "a.zip"):
        with pytest.raises(mg.InputError, match="exceeds the limit of 1 MB"):
            mg.read_unlabelled(tmp_path / name)


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_a_truncated_archive_is_refused(tmp_path, archive_format):
    archive = tmp_path / write_archive(tmp_path, archive_format)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(mg.InputError, match="can't be extracted"):
        mg.read_unlabelled(archive)


def test_an_error_names_the_path_inside_the_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/empty.png", b"")
    with pytest.raises(mg.InputError, match=f"{tmp_path}/a.zip/cat/empty.png"):
        mg.read_unlabelled(tmp_path / "a.zip")
