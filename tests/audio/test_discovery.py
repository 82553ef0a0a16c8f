"""Recursive search for audio files."""

from pathlib import Path

import pytest

from thinkomni.audio.discovery import PathIndex
from thinkomni.edge.batch import expand_inputs


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_relative_paths(directory):
    return [Path(path).relative_to(directory).as_posix() for path in expand_inputs([str(directory)])]


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ({"loop": "."}, ["z.wav", "fake/b.wav", "real/a.wav"]),
        ({"real/up": "..", "real/other": "../fake", "fake/other": "../real"}, ["z.wav", "fake/b.wav", "real/a.wav"]),
        ({"alias": "real", "self": "self"}, ["z.wav", "fake/b.wav", "real/a.wav"]),
        ({"more": "../external", "more2": "../external"}, ["z.wav", "fake/b.wav", "more/c.wav", "real/a.wav"]),
    ],
)
def test_search_visits_each_directory_once_under_its_own_name(tmp_path, links, expected):
    create_files(tmp_path, "in/z.wav", "in/real/a.wav", "in/fake/b.wav", "external/c.wav")
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert list_relative_paths(tmp_path / "in") == expected


def test_search_logs_the_count_of_skipped_files_by_suffix(tmp_path, caplog):
    create_files(tmp_path, "a.SPH", ".DS_Store")
    assert (list_relative_paths(tmp_path), caplog.messages) == (["a.SPH"], [])
    create_files(tmp_path, "b.raw", "sub/c.RAW", "a.txt")
    assert list_relative_paths(tmp_path) == ["a.SPH"]
    expected = f"warning: {tmp_path}: skipped 3 of 4 files, which have no audio or video suffix: 2 '.raw', 1 '.txt'"
    assert caplog.messages == [expected]


def test_path_index_ignores_every_audio_suffix():
    assert PathIndex(["corpus/a.sph"]).find("a.caf") == "corpus/a.sph"
