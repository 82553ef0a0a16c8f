import csv
import io

import numpy as np
import pytest
from PIL import Image

from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.edge.output.html_report import render_error, render_section
from thinkomni.edge.output.preview import build_preview
from thinkomni.edge.output.writers import (
    INCOMPLETE_NOTE,
    OUTPUT_FORMATS,
    UNCHECKED_NOTE,
    format_for_terminal,
    write_audacity,
    write_csv,
    write_rttm,
)
from thinkomni.result import Result, Segment

RECORD = {
    "audio": "=SUM(A1) \x1b[2J\n\udcff.wav",
    "duration": 4800.0,
    "label": "partial",
    "score": 0.9,
    "segments": [
        {"start": 1.5, "end": 2.0, "score": 0.8},
        {"start": 3659.999, "end": 3800, "score": 0.9, "channel": 1},
    ],
    "rationale": [{"dimension": "@Texture", "text": 'a, "b"\nc'}],
    "rationale_checked": False,
}


def write_to_string(write, *records):
    write(file := io.StringIO(), records)
    return file.getvalue().encode().decode()


def test_writers_escape_names_and_rationales():
    csv_text = write_to_string(write_csv, RECORD, {"audio": "-", "error": "bad"})
    first_row, second_row, error_row = csv.DictReader(io.StringIO(csv_text))
    assert (first_row["audio"], first_row["rationale"]) == (r"'=SUM(A1) \x1b[2J\n\udcff.wav", '\'@Texture: a, "b"\\nc')
    assert (first_row["start"], second_row["channel"]) == ("1.5", "1")
    assert (first_row["note"], error_row["note"]) == (UNCHECKED_NOTE, "bad")
    assert write_to_string(write_rttm, RECORD).splitlines()[1] == (
        "SPEAKER %3DSUM%28A1%29%20%1B%5B2J%0A%FF 2 3659.999 140.001 <NA> <NA> forged 0.900 <NA>"
    )
    assert write_to_string(write_audacity, RECORD).splitlines()[0] == "1.500000\t2.000000\tforged, score 0.80"
    assert format_for_terminal(RECORD).splitlines() == [
        r"=SUM(A1) \x1b[2J\n\udcff.wav: partly fake, score 0.90",
        f"  [#{'.' * 35}##{'.' * 10}] 1:20:00.00",
        "  0:01.50 to 0:02.00  forged, score 0.80",
        "  1:01:00.00 to 1:03:20.00  forged on channel 1, score 0.90",
        f"  {UNCHECKED_NOTE}:",
        '  - @Texture: a, "b"\\nc',
    ]


@pytest.mark.parametrize("character", ["\u202f", "\u3000", "\xa0", "\u200c", "\u200d", "\u200e", "\u202a", "\uf022"])
def test_outputs_show_names_as_typed(character):
    result = Result(name := f"9.41{character}AM.wav", 0.1, "too_short", None)
    outputs = format_for_terminal(result.to_dict()), write_to_string(write_csv, result.to_dict())
    assert all(name in text for text in (*outputs, render_section(result, b""), render_error(name)))


def test_terminal_escapes_bidirectional_override_and_line_separator():
    assert format_for_terminal(RECORD | {"audio": "a\u202eb\u2028\x9b"}).startswith(r"a\u202eb\u2028\x9b: ")


def test_rttm_gives_each_recording_a_unique_file_id():
    names = ["a/x.wav", "a/x.mp3", "a/x.wav.flac", "a/y.wav", "a/z", "a/z.wav"]
    text = write_to_string(write_rttm, *(RECORD | {"audio": name} for name in names))
    expected = ["a/x.wav", "a/x.mp3", "a/x.wav.flac", "a/y", "a/z", "a/z.wav"]
    assert [line.split()[1] for line in text.splitlines()[::2]] == expected


def test_csv_has_three_decimals():
    result = Result("a.wav", 10 / 3, "partial", 2 / 3, (Segment(0.1 + 0.2, 1, 1e-7),))
    (row,) = csv.DictReader(io.StringIO(write_to_string(write_csv, result.to_dict())))
    assert [row[key] for key in ("duration", "score", "start", "segment_score")] == ["3.333", "0.667", "0.3", "0.000"]


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize(("label", "score"), [("real", 0.1), ("no_speech", None)])
def test_outputs_show_unexamined_audio_beside_the_label(label, score, complete):
    result = Result("a.wav", 1.0, label, score, complete=complete)
    _, row = csv.reader(io.StringIO(write_to_string(write_csv, result.to_dict())))
    header = render_section(result, encode_as(np.zeros(16_000, np.float32), "wav")).partition("<h2>")[0]
    first_line = format_for_terminal(result.to_dict()).splitlines()[0]
    assert [row[2], row[10]] == [label, "" if complete else INCOMPLETE_NOTE]
    assert (INCOMPLETE_NOTE in header, INCOMPLETE_NOTE in first_line) == (not complete, not complete)


def test_outputs_name_the_track_and_match_their_formats(tmp_path):
    result = Result("a.mkv", 1.0, "partial", 0.9, (Segment(0, 1, 0.9, channel=1, track=0),))
    assert "forged on track 0 on channel 1" in format_for_terminal(result.to_dict())
    assert "track 0, channel 1" in render_section(result, encode_as(np.zeros(16_000, np.float32), "wav"))
    writers = {"csv": write_csv, "labels": write_audacity, "rttm": write_rttm}
    for (kind, write), expected in zip(
        writers.items(), ("0.900,1,,,,0,", "on track 0", " forged_track0 "), strict=True
    ):
        (path := tmp_path / kind).write_text(text := write_to_string(write, result.to_dict()))
        assert expected in text and OUTPUT_FORMATS[kind].matches(path)


def test_format_for_terminal_notes_threshold_for_high_scoring_real_result():
    lines = [format_for_terminal(RECORD | {"label": "real", "score": score}).splitlines()[0] for score in (0.4, 0.6)]
    assert lines[0].endswith("real, score 0.40") and lines[1].endswith("0.60, which is under the threshold")


def test_build_preview_plots_tone_at_its_time_and_frequency():
    samples = np.zeros((1, 16_000 * 20), np.float32)
    samples[0, 240_000:] = np.sin(2 * np.pi * 2000 * np.arange(80_000) / 16_000)
    preview = build_preview(np.array_split(samples, 77, axis=1), 20)
    assert np.flatnonzero(preview.peaks[0])[0] == pytest.approx(900, abs=1)
    levels = np.asarray(Image.open(io.BytesIO(preview.png)))
    assert levels[:, 1000].argmax() == 192 and not levels[:, :895].any()
