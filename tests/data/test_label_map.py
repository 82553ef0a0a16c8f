import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import encode_audio
from thinkomni.cli import main


@pytest.fixture
def import_calls(tmp_path, capsys):
    """Import the rows of `text` for a stereo `x.wav`, and return the clips or the error."""

    def run_command(text, *options, format_name="csv"):
        (tmp_path / "x.wav").write_bytes(encode_audio([np.zeros((2, 32_000), np.int16)], "wav"))
        (tmp_path / "s.csv").write_text(text, "utf-8")
        status = main(["data", "import", format_name, str(tmp_path / "s.csv"), f"--out={tmp_path}/m.jsonl", *options])
        return capsys.readouterr().err if status else manifest.read(tmp_path / "m.jsonl")

    return run_command


@pytest.mark.parametrize(
    ("real_cell", "fake_cell", "label_map"),
    [
        ("Legit", "Fraud", "Fraud=fake,Legit=real"),
        (" LEGIT", "fraud ", "Fraud = Spoof, Legit = real,"),
        ("0.0", "1.0", "1=fake,0=real"),
        ("real", '"Fraud, confirmed"', "Fraud, confirmed=fake"),
        ("fake", "real", "fake=real,real=fake"),
    ],
)
def test_label_map_translates_each_channel_row(import_calls, real_cell, fake_cell, label_map):
    text = f"file,channel,label,notes\nx.wav,left,{real_cell},Fraud\nx.wav,right,{fake_cell},Fraud"
    clips = import_calls(text, "--label-map", label_map)
    assert [(clip.channel, clip.label) for clip in clips] == [(0, "real"), (1, "fake")]
    assert [clip.extra for clip in clips] == [{"notes": "Fraud"}] * 2


def test_label_map_applies_before_spans_are_read(import_calls):
    [clip] = import_calls(
        "file,label,start,end\nx.wav,Fraud,0.5,1\nx.wav,Legit,1,2", "--label-map=Fraud=fake,Legit=real"
    )
    assert (clip.label, clip.segments) == ("partial", ((0.5, 1.0),))


@pytest.mark.parametrize(
    ("label_map", "expected"),
    [
        ("Legit=real", "s.csv:2: label 'Fraud' is not one of real, fake, partial; translate it with --label-map"),
        ("Fraud=bad", "--label-map: label 'bad' is not one of"),
        ("Fraud=fake,fraud=real", "'fraud' is mapped to two labels"),
        *((text, "must have the form") for text in ("", "Fraud", "Fraud=fake,Legit", "=fake", "a=fake;b=real")),
    ],
)
def test_invalid_or_incomplete_label_map_is_rejected(import_calls, label_map, expected):
    assert expected in import_calls("file,label\nx.wav,Fraud", f"--label-map={label_map}")


def test_label_map_requires_a_spreadsheet(import_calls):
    assert "requires the format 'csv'" in import_calls("", "--label-map=Fraud=fake", format_name="folders")
