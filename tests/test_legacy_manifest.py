"""Rows as release 0.3.1 wrote or accepted them."""

import json

import av
import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import encode_audio
from thinkomni.errors import DataError

FAKE_ROW = {"audio": "a.wav", "label": "fake", "duration": 2.0, "segments": [[0.0, 2.0]]}


def read_rows(directory, *rows):
    """Read `rows` as a manifest, and check that rewriting it preserves the clips."""
    (directory / "m.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    clips = manifest.read(directory / "m.jsonl")
    manifest.write(directory / "out.jsonl", clips)
    assert manifest.read(directory / "out.jsonl") == clips
    return clips


def encode_wav(channel_count=1):
    return encode_audio([np.zeros((channel_count, 32_000), np.int16)], "wav")


def write_late_audio(path):
    """Write a video whose audio covers 4 to 5 s and 7 to 8 s."""
    with av.open(path, "w") as container:
        video = container.add_stream("ffv1", rate=1, width=16, height=16)
        audio = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        container.mux(video.encode(av.VideoFrame(16, 16, "yuv420p")) + video.encode(None))
        for start_s in 4, 7:
            for offset in range(0, 16_000, 1_600):
                frame = av.AudioFrame.from_ndarray(np.zeros((1, 1_600), np.int16), "s16", "mono")
                frame.sample_rate, frame.pts = 16_000, start_s * 16_000 + offset
                container.mux(audio.encode(frame))


def test_read_converts_times_of_late_start_and_gap(tmp_path):
    write_late_audio(tmp_path / "a.mkv")
    row = FAKE_ROW | {"audio": "a.mkv"}
    clips = read_rows(tmp_path, row, row | {"label": "partial", "segments": [[0.5, 1.5]]})
    assert [(clip.duration, clip.segments) for clip in clips] == [(8, ((0, 8),)), (8, ((4.5, 5), (7, 7.5)))]
    with pytest.raises(DataError, match=r"duration is 2000 s, but .* lasts 8\.00 s"):
        read_rows(tmp_path, row | {"duration": 2000, "segments": []})


@pytest.mark.parametrize(("name", "legacy_duration"), [("a.wav", 2.0), ("a.ul", 32_000 / 44_100)])
def test_read_converts_duration_of_concatenated_or_raw_file(tmp_path, name, legacy_duration):
    (tmp_path / name).write_bytes(2 * encode_wav() if name == "a.wav" else b"\xff" * 32_000)
    [clip] = read_rows(
        tmp_path, {"audio": name, "label": "fake", "duration": legacy_duration, "segments": [[0, legacy_duration]]}
    )
    assert (clip.duration, clip.segments) == (4, ((0, 4),))


@pytest.mark.parametrize(
    ("channel_count", "values", "expected"),
    [
        (1, ["-1", "1+2", [0, 1]], [None] * 3),
        (1, ["1"], [None]),
        (2, ["1", "2"], [None] * 2),
        (2, [0, 1, 7], [0, 1, None]),
    ],
)
def test_read_keeps_unusable_channel_as_extra_key(tmp_path, channel_count, values, expected):
    (tmp_path / "a.wav").write_bytes(encode_wav(channel_count))
    clips = read_rows(tmp_path, *(FAKE_ROW | {"channel": value} for value in values))
    assert [clip.channel for clip in clips] == expected
    assert all(("channel" in clip.extra) == (clip.channel is None) and len(clip.read_samples()) for clip in clips)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"start": 1.38}, "start 1.38 is only one end of a span"),
        ({"start": "09:30", "end": "09:45"}, "segment 570-585"),
        ({"segment": 3}, "segments 3 are not a list"),
        ({"lang": ["en", "de"]}, "language ['en', 'de'] is not a string"),
    ],
)
def test_read_keeps_invalid_alias_as_extra_key(tmp_path, caplog, extra, message):
    (tmp_path / "m.jsonl").write_text(json.dumps({"audio": "a.wav", "label": "fake", "duration": 2} | extra))
    [clip] = manifest.read(tmp_path / "m.jsonl")
    assert (clip.segments, clip.extra) == (((0, 2),), extra)
    assert f"m.jsonl:1: {message}" in caplog.text


def test_read_interprets_segments_alias_of_fake_row(tmp_path):
    [clip] = read_rows(tmp_path, {"audio": "a.wav", "label": "fake", "duration": 2, "fake_periods": [[1, 1.5]]})
    assert (clip.label, clip.segments) == ("partial", ((1, 1.5),))
