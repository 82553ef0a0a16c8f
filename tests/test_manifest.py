import json

import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import encode_audio, write_audio
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.text.answer import Reason

ROW = {"audio": "a.wav", "label": "partial", "duration": 2, "segments": [[0.5, 1]]}


def read_manifest_text(directory, text):
    (directory / "m.jsonl").write_bytes(text.encode())
    return manifest.read(directory / "m.jsonl")


def test_write_and_read_round_trip_with_relative_paths(tmp_path):
    reasons = (Reason("Vocal Texture", "flat"),)
    clip = Clip(tmp_path / "é a.wav", "partial", 2.0, ((0.5, 1.0),), transcript="a\u2028b", rationale=reasons)
    clips = [clip, Clip(tmp_path / "out/b.wav", "real", np.float32(1), extra={"Room": [1]})]
    manifest.write(tmp_path / "out/m.jsonl", clips)
    assert manifest.read(tmp_path / "out/m.jsonl") == clips
    assert '"../é a.wav"' in (tmp_path / "out/m.jsonl").read_text("utf-8")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + json.dumps(ROW) + "\r\n\r\n",
        json.dumps([ROW], indent=2),
        '{"Audio": ".\\\\a.wav", "LABEL": " Partial", "duration": "2", "segments": [{"start": 0.5, "end": 1}]}',
        json.dumps(ROW | {"segments": [[0.7, 1], [0.5, 0.8]], "speaker": None, "split": ""}),
    ],
)
def test_read_accepts_equivalent_row_formats(tmp_path, text):
    assert read_manifest_text(tmp_path, text) == [Clip(tmp_path / "a.wav", "partial", 2.0, ((0.5, 1.0),))]


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_read_gets_missing_duration_from_audio_file(tmp_path, name):
    write_audio(tmp_path / name, np.zeros(12_000))
    [clip] = read_manifest_text(tmp_path, json.dumps({"audio": name, "label": "spoof", "split": "Dev", "speaker": 7}))
    assert (clip.duration, clip.segments, clip.split, clip.speaker) == (0.75, ((0, 0.75),), "validation", "7")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"label": 1}, "label 1 is not one of"),
        ({"label": None}, "has no 'label'"),
        ({"label": "real"}, "real clip cannot"),
        ({"label": "fake"}, "label it partial"),
        ({"segments": []}, "requires at least one forged segment"),
        ({"segments": [[500, 1000]]}, r"end <= duration \(2 s\)"),
        ({"segments": [[1, 0.5]]}, "0 <= start <= end"),
        ({"segments": [0.5, 1]}, "not a list of"),
        ({"duration": float("nan")}, "not a number"),
        ({"duration": 0}, "must be positive, got 0"),
        ({"duration": None}, "a.wav: cannot be read"),
        ({"audio": ["a.wav"]}, "not a string"),
        ({"rationale": "flat"}, "rationale is not"),
    ],
)
def test_read_reports_location_of_invalid_row(tmp_path, overrides, message):
    with pytest.raises(DataError, match=f"m.jsonl:3: .*{message}"):
        read_manifest_text(tmp_path, f"{json.dumps(ROW)}\n\n{json.dumps(ROW | overrides)}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no clips"), (f'{json.dumps(ROW)}\n{{"audio": ', ":2: is not valid JSON"), ("3", "not a JSON object")],
)
def test_read_rejects_invalid_file(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_manifest_text(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "field", "expected"),
    [
        ({"speaker": 4.0}, "speaker", "4"),
        ({"speaker": float("nan")}, "speaker", None),
        ({"speaker": "NA"}, "speaker", None),
        ({"speaker": "Nan"}, "speaker", "Nan"),
        ({"Speaker ID": "s4"}, "speaker", "s4"),
        ({"speaker_id": "s4", "speaker": "Ann"}, "extra", {"speaker_id": "s4"}),
        ({"duration": float("nan")}, "duration", 2),
        ({"label": "real", "segments": float("nan")}, "segments", ()),
        ({"channel": 1.0}, "channel", 1),
        ({"channel": -1}, "extra", {"channel": -1}),
        ({"label": "fake", "segments": [[0, 2]], "from": "1", "to": "2"}, "segments", ((0, 2),)),
        ({"channel": "Left"}, "channel", 0),
        ({"channel": "telephone"}, "extra", {"channel": "telephone"}),
        ({"label": "fake", "segments": None, "start": 1.38, "end": 1.9}, "segments", ((1.38, 1.9),)),
        ({"label": "fake", "segments": [[0, 2]], "start": "1.38", "end": "1.9"}, "segments", ((1.38, 1.9),)),
        ({"label": "fake", "segments": [[0, 2]], "start": "noon", "end": "9"}, "segments", ((0, 2),)),
        ({"label": "fake", "segments": None, "start": 60, "end": 62}, "segments", ((0, 2),)),
    ],
)
def test_read_interprets_exported_values_and_write_preserves_them(tmp_path, overrides, field, expected):
    (tmp_path / "a.wav").write_bytes(encode_audio([np.zeros((2, 32_000), np.int16)], "wav"))
    [clip] = read_manifest_text(tmp_path, json.dumps(ROW | overrides))
    assert getattr(clip, field) == expected
    manifest.write(tmp_path / "out.jsonl", [clip])
    assert manifest.read(tmp_path / "out.jsonl") == [clip]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"duration": 6200}, r"duration is 6200 s, but .*a\.wav lasts 6\.20 s"),
        ({"duration": 3.1}, r"duration is 3\.1 s, but .*a\.wav lasts 6\.20 s"),
        ({"Label": "real"}, "duplicate column 'label'"),
    ],
)
def test_read_reports_one_inconsistent_row_among_many(tmp_path, overrides, message):
    write_audio(tmp_path / "a.wav", np.zeros(99_200))
    rows = [ROW | {"duration": 6.2}] * 300
    rows[150] = rows[150] | overrides
    with pytest.raises(DataError, match=f"m.jsonl:151: {message}"):
        read_manifest_text(tmp_path, "\n".join(map(json.dumps, rows)))


def test_read_finds_file_with_decomposed_name(tmp_path):
    write_audio(tmp_path / "Zoe\u0308.wav", np.zeros(32_000))
    assert read_manifest_text(tmp_path, json.dumps(ROW | {"audio": "Zo\u00eb.wav"}))[0].audio.exists()
