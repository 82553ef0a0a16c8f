import errno
import os
from pathlib import Path

import pytest

from thinkomni.utils.files import check_writable, write_atomically


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_write_atomically_names_the_destination_and_removes_the_temporary_file(tmp_path, code):
    (path := tmp_path / "r.csv").write_text("earlier output")
    with pytest.raises(OSError, match=r"/r\.csv") as raised, write_atomically(path) as temporary_path:
        temporary_path.write_text("partial output")
        raise OSError(code, os.strerror(code), None if code == errno.ENOSPC else str(temporary_path))
    assert (raised.value.filename, list(tmp_path.iterdir()), path.read_text()) == (str(path), [path], "earlier output")


def test_write_atomically_names_a_file_inside_the_destination_directory(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, write_atomically(tmp_path / "bundle") as temporary_path:
        (temporary_path / "bundle.json").write_text("{}")
    assert raised.value.filename == str(tmp_path / "bundle" / "bundle.json")


def test_write_atomically_keeps_the_name_of_an_input(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, write_atomically(tmp_path / "r.csv"):
        (tmp_path / "missing.wav").read_bytes()
    assert Path(raised.value.filename).name == "missing.wav"


def test_check_writable_names_the_destination(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"file/r\.csv"):
        check_writable(tmp_path / "file" / "r.csv")
