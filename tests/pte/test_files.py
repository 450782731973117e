"""Saving is all or nothing, and a file of the wrong kind is named for what it is."""

import errno
import os
import pickle
import stat
import zipfile

import pytest

from ptec import files
from ptec.errors import BadFileError
from ptec.pte import reader
from tests.pte.samples import accumulator, encode

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def save(path, error=None):
    with files.atomic_write(path) as file:
        file.write(b"new")
        if error:
            raise error


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), BadFileError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, error, raised):
    path = tmp_path / "model.pte"
    path.write_bytes(b"old")
    with pytest.raises(raised):
        save(path, error)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


@posix
def test_saving_keeps_links_and_permissions(tmp_path):
    real, link, fresh, plain = (tmp_path / name for name in ("mon modèle.pte", "link", "n" * 250, "plain"))
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    plain.touch()
    save(link)
    save(fresh)
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o640)
    assert fresh.stat().st_mode == plain.stat().st_mode


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    assert files.describe(path) == "a device or pipe"
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as other_end:
        save(path)
        assert other_end.read() == b"new"


@pytest.mark.parametrize(("name", "cause"), [("no/model.pte", "folder does not exist"), ("new/", "a file's name")])
def test_a_bad_destination_is_named(tmp_path, name, cause):
    with pytest.raises(BadFileError, match=f"Cannot write .*{name}.*{cause}"):
        save(f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())


def assert_refused(path, cause):
    with pytest.raises(BadFileError, match=cause) as caught:
        reader.read(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (pickle.dumps({"weight": 1}), "state dict"),
        (b"\x08\x0a\x12\x07pytorch", "ONNX"),
        (b"\x10\0\0\0\0\0\0\0{}", "safetensors"),
        (b"\0\0\0\0FT01" + bytes(64), "weights"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"import torch\n", "text file"),
        (bytes(5000), "unfinished download"),
        (b"PK\x03\x04\0\0", "zip archive that is cut short"),
        (b"\xff\x00\x01", "unknown format"),
        (encode(accumulator())[:-200], r"cut short.*bytes of the [\d,]+ that"),
        (encode(accumulator())[:9], "cut short"),
        (encode(accumulator()).replace(b"ET12", b"ET11"), "format is ET11"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, contents, cause):
    path = tmp_path / "mon modèle.pte"
    path.write_bytes(contents)
    assert_refused(path, cause)


def test_what_is_not_a_file_is_named(tmp_path):
    assert_refused(tmp_path, "a folder")
    assert_refused(tmp_path / "absent.pte", "missing")


def test_pytorchs_archives_are_told_apart(tmp_path):
    import torch

    model = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), tmp_path / "weights")
    torch.export.save(torch.export.export(model, (torch.ones(2),)), tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "other", "w") as archive:
        archive.writestr("notes.txt", "")
    assert_refused(tmp_path / "weights", "state dict")
    assert_refused(tmp_path / "model.pt2", "torch.export archive.*ptec compile")
    assert_refused(tmp_path / "other", "a zip archive")
