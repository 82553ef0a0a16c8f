"""Commands overwrite their own earlier output, and no other file."""

import json
import os
import shutil
from pathlib import Path

import pytest

from thinkomni import manifest
from thinkomni.audio.io import write_audio
from thinkomni.benchmarks.harness import report
from thinkomni.cli import main
from thinkomni.result import Result
from thinkomni.utils.outputs import check_output_directory, check_output_file

MANIFEST_ROW = '{"audio": "a.wav", "label": "real", "duration": 1}'


@pytest.fixture(autouse=True)
def working_directory(packaged_clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: pytest.fail("the model was opened"))
    manifest.write(Path("clips.jsonl"), packaged_clips)
    Path("out").mkdir()


def assert_refused(command, path, expected_message, capsys):
    content, paths = path.read_bytes(), set(Path().rglob("*"))
    assert main(command.split()) == 1
    assert capsys.readouterr() == ("", f"thinkomni: {path}: {expected_message}; pass a different output path\n")
    assert (path.read_bytes(), set(Path().rglob("*"))) == (content, paths)


@pytest.mark.parametrize(
    ("command", "name", "description"),
    [
        ("data import folders . --out out/a.flac", "a.flac", "a manifest"),
        ("data split clips.jsonl --out out/a.flac", "a.flac", "a manifest"),
        ("data annotate clips.jsonl --out out/a.flac", "a.flac", "a manifest"),
        ("data filter clips.jsonl --out out/a.flac", "a.flac", "a manifest"),
        ("data forge clips.jsonl --out out", "manifest.jsonl", "a manifest"),
        ("screen a.wav --report out/a.html", "a.html", "a screening report"),
        ("evaluate clips.jsonl --plots out", "det.png", "a Matplotlib plot"),
        ("evaluate clips.jsonl --scores out", "keys.tsv", "a table of cm-label values"),
        ("probe clips.jsonl --out out", "report.html", "a layer study's report"),
        ("bench --out out", "frontier.csv", "a benchmark table"),
        ("pipeline clips.jsonl --out out", "pipeline.json", "the settings file of a pipeline"),
        ("pipeline clips.jsonl --out out", "report/frontier.html", "a benchmark report"),
    ],
)
def test_command_refuses_to_overwrite_a_recording(packaged_clips, capsys, command, name, description):
    (path := Path("out", name)).parent.mkdir(exist_ok=True)
    shutil.copyfile(packaged_clips[0].audio, path)
    assert_refused(command, path, f"exists and is not {description}", capsys)


@pytest.mark.parametrize(
    ("command", "text", "description"),
    [
        ("screen a.wav --csv a.csv", "audio,label\na.wav,real\n", "a CSV file of screening results"),
        ("screen a.wav --labels a.txt", "1\t2\tforged, score 0.9\n3\t4\tcough\n", "a label track of screening results"),
        ("screen a.wav --rttm a.rttm", "SPEAKER a 1 0 1 <NA> <NA> ann <NA> <NA>", "an RTTM file of screening results"),
        ("data split clips.jsonl --out a.jsonl", json.dumps(Result("a.wav", 1, "real", 0.1).to_dict()), "a manifest"),
        ("data split clips.jsonl --out a.jsonl", MANIFEST_ROW + "\nnotes", "a manifest"),
        ("data split clips.jsonl --out a.json", '[{"file": "a.mp4", "n_fakes": 0}]', "a manifest"),
    ],
)
def test_command_refuses_to_overwrite_a_similar_text_file(capsys, command, text, description):
    (path := Path(command.split()[-1])).write_text(text)
    assert_refused(command, path, f"exists and is not {description}", capsys)


@pytest.mark.parametrize(
    "command",
    [
        "probe clips.jsonl --out .",
        "data import facot clips.jsonl --out clips.jsonl",
        "data filter other.jsonl --seeds clips.jsonl --out clips.jsonl",
    ],
)
def test_command_refuses_to_overwrite_its_input(capsys, command):
    assert_refused(command, Path("clips.jsonl"), "is an input and would be overwritten", capsys)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("out", "exists and is not a manifest"), ("pipe", "exists and is not a manifest"), ("clips.jsonl/a", "directory")],
)
def test_split_refuses_an_output_that_cannot_be_a_regular_file(capsys, name, expected):
    os.mkfifo("pipe")
    assert main(["data", "split", "clips.jsonl", "--out", name]) == 1
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", MANIFEST_ROW, '\ufeff[{"Label": "real", "Audio": "missing.wav"}]'])
def test_split_overwrites_a_manifest_or_an_empty_file(text):
    Path("a.jsonl").write_text(text, "utf-8")
    for input_name in "clips.jsonl", "a.jsonl":
        assert main(["data", "split", input_name, "--out", "a.jsonl"]) == 0
        assert len(manifest.read(Path("a.jsonl"))) == 36


def test_manifest_with_an_extra_score_key_can_be_overwritten():
    manifest.write(Path("a.jsonl"), [manifest.Clip(Path("a.wav").absolute(), "real", 1, extra={"score": 4})])
    check_output_file(Path("a.jsonl"), manifest.OUTPUT_FORMAT)


def test_screen_and_evaluate_overwrite_their_own_output(engine, make_speech, monkeypatch):
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    write_audio(Path("a.wav"), make_speech(3, (1, 2)))
    screen = "screen a.wav --report out/a.html --csv out/a.csv --labels out/a.txt --rttm out/a.rttm"
    evaluate = "evaluate clips.jsonl --limit 3 --bootstrap 0 --plots out --scores out"
    assert [main(command.split()) for command in (screen, evaluate) * 2] == [0] * 4
    assert [path.stat().st_size > 0 for path in Path("out").iterdir()] == [True] * 12


def test_benchmark_report_matches_its_output_formats():
    row = {"name": "bundle", "mode": "scan", "profile": "tiny", "weights": "random", "hardware": "CPU"}
    report.write_report([row | {"latency_p50_s": 1.0, "peak_memory_gib": 1.0}], Path("out"))
    assert {path.name for path in Path("out").iterdir()} == set(report.OUTPUT_FORMATS)
    check_output_directory(Path("out"), report.OUTPUT_FORMATS)


def test_screen_output_preserves_a_manifest_without_a_final_newline(engine, monkeypatch, capsys):
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    Path("a.jsonl").write_text(MANIFEST_ROW)
    assert main(["screen", "a.wav", "--output", "a.jsonl"]) == 1
    assert "is not a result row of this command" in capsys.readouterr().err
    assert Path("a.jsonl").read_text() == MANIFEST_ROW
