import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from thinkomni.audio import directory_watcher
from thinkomni.audio.directory_watcher import STALLED_TIMEOUT_S, DirectoryWatcher
from thinkomni.audio.io import RawFormat, encode_audio

SAMPLES = np.random.default_rng(0).normal(0, 0.1, (1, 32_000)).astype(np.float32)
WAV = encode_audio([SAMPLES], "wav")
SETTLE_S = 5


@pytest.fixture
def poll(tmp_path, monkeypatch):
    """`poll(seconds)` advances the watcher's clock, and returns the names of the files that became complete."""
    clock = SimpleNamespace(offset_s=0.0)
    clock.monotonic, clock.time = lambda: clock.offset_s, lambda: time.time() + clock.offset_s
    monkeypatch.setattr(directory_watcher, "time", clock)
    watcher = DirectoryWatcher([tmp_path], SETTLE_S)

    def advance_and_poll(seconds=0):
        clock.offset_s += seconds
        return [Path(name).name for name in watcher.iter_complete_files(watcher.find_settled_files())]

    return advance_and_poll


def test_growing_file_is_reported_once_after_it_settles(poll, tmp_path):
    (tmp_path / "day").mkdir()
    for size in 8_000, 16_000, 24_000:
        (tmp_path / "day" / "a.ulaw").write_bytes(bytes(size))
        assert poll(SETTLE_S) == []
    assert [poll(SETTLE_S - 1), poll(1), poll(STALLED_TIMEOUT_S)] == [[], ["a.ulaw"], []]


@pytest.mark.parametrize("size", [0, len(WAV) // 2])
def test_stalled_upload_is_reported_when_it_completes_or_times_out(poll, tmp_path, size):
    for name in "resumed.wav", "abandoned.wav":
        (tmp_path / name).write_bytes(WAV[:size])
    assert [poll(), poll(2 * SETTLE_S)] == [[], []]
    (tmp_path / "resumed.wav").write_bytes(WAV)
    assert [poll(), poll(SETTLE_S), poll(STALLED_TIMEOUT_S)] == [[], ["resumed.wav"], ["abandoned.wav"]]


def test_replacement_with_the_same_size_and_time_is_reported(poll, tmp_path):
    for _ in range(2):
        (temporary_path := tmp_path / ".a.wav").write_bytes(WAV)
        os.utime(temporary_path, (0, 0))
        temporary_path.replace(tmp_path / "a.wav")
        assert [poll(), poll(SETTLE_S)] == [[], ["a.wav"]]


def test_only_regular_audio_files_are_reported(poll, tmp_path):
    for name in ".hidden.wav", "a.wav.part", "b.raw":
        (tmp_path / name).write_bytes(bytes(16_000))
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "link.wav").symlink_to("missing.wav")
    assert [poll(), poll(STALLED_TIMEOUT_S)] == [[], []]
    watcher = DirectoryWatcher([tmp_path], 0, RawFormat("s16le", 8_000, 1))
    assert list(watcher.iter_complete_files(watcher.find_settled_files())) == [str(tmp_path / "b.raw")]


def test_file_that_changes_while_it_is_queued_is_not_reported(tmp_path):
    for name in "a.wav", "b.wav", "c.wav":
        (tmp_path / name).write_bytes(WAV)
    watcher = DirectoryWatcher([tmp_path], 0)
    names = watcher.iter_complete_files(watcher.find_settled_files())
    assert next(names) == str(tmp_path / "a.wav")
    (tmp_path / "b.wav").write_bytes(WAV + WAV)
    (tmp_path / "c.wav").unlink()
    assert list(names) == []


def test_missing_directory_gives_one_warning(tmp_path, caplog):
    watcher = DirectoryWatcher([tmp_path / "share"], 0)
    assert (watcher.find_settled_files(), watcher.find_settled_files(), len(caplog.records)) == ([], [], 1)
