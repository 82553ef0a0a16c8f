"""The resume logic, output files and raw input options of `screen`, with a stub model."""

import codecs
import csv
import json
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from thinkomni.audio.io import write_audio
from thinkomni.cli import main
from thinkomni.errors import AnswerError, ModelError
from thinkomni.workflows import screen

OUTPUT = "--output=results.jsonl"


@pytest.fixture(autouse=True)
def run_screen(engine, make_speech, tmp_path, monkeypatch, capsys):
    """Return the records that `screen --json` prints, or its error. `calls/a.wav` is real and `calls/b.wav` is not."""
    (tmp_path / "project" / "calls").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    Path("model").mkdir()
    Path("model/bundle.json").write_text("{}")
    write_audio(Path("calls/a.wav"), make_speech(2))
    write_audio(Path("calls/b.wav"), make_speech(2, (1, 1.5)))

    def run_command(*argv):
        engine.encoders.run_count = 0
        status = main(["screen", "--json", "--bundle=model", *map(str, argv)])
        stdout, stderr = capsys.readouterr()
        return stderr if status and not stdout else [json.loads(line) for line in stdout.splitlines()]

    return run_command


def read_rows(path="results.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def get_labels(records):
    return [record.get("label", "error") for record in records]


def test_resume_screens_only_a_replaced_recording(run_screen, engine):
    assert get_labels(run_screen("calls", OUTPUT)) == ["real", "partial"]
    status = Path("calls/a.wav").stat()
    shutil.copyfile("calls/b.wav", "calls/a.wav")  # the size does not change
    os.utime("calls/a.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime("calls/b.wav", (0, 0))
    assert get_labels(run_screen("calls", OUTPUT)) == get_labels(read_rows()) == ["partial", "partial"]
    assert ([row["audio"] for row in read_rows()], engine.encoders.run_count) == (["calls/a.wav", "calls/b.wav"], 1)


def test_resume_matches_any_spelling_of_a_path(run_screen, engine, tmp_path, monkeypatch):
    expected, content = run_screen("calls", OUTPUT), Path("results.jsonl").read_bytes()
    Path("link").symlink_to("calls")
    for directory in Path("calls").absolute(), Path("model/../calls"), Path("link"):
        records = run_screen(directory, OUTPUT)
        assert records == [record | {"audio": str(directory / Path(record["audio"]).name)} for record in expected]
        assert (Path("results.jsonl").read_bytes(), engine.encoders.run_count) == (content, 0)
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved") / "calls")
    assert len(run_screen(".", "--output=../results.jsonl", "--bundle=../model")) == 2
    assert (Path("../results.jsonl").read_bytes(), engine.encoders.run_count) == (content, 0)


def test_resume_keeps_recordings_of_the_same_name_apart(run_screen, monkeypatch):
    shutil.copyfile("calls/b.wav", "a.wav")
    run_screen("a.wav", OUTPUT)
    monkeypatch.chdir("calls")
    assert get_labels(run_screen("a.wav", "--output=../results.jsonl", "--bundle=../model")) == ["real"]
    assert get_labels(read_rows("../results.jsonl")) == ["partial", "real"]


def test_resume_rejects_a_recalibrated_model(run_screen):
    run_screen("calls/a.wav", OUTPUT)
    shutil.copyfile("results.jsonl", "copy.jsonl")  # without its settings file
    Path("model/bundle.json").write_text("[]")
    for name in "results.jsonl", "copy.jsonl":
        assert "another model" in run_screen("calls", "--output", name)
        assert len(read_rows(name)) == 1


def test_resume_screens_again_after_an_upgrade(run_screen, engine, monkeypatch):
    run_screen("calls", OUTPUT)
    monkeypatch.setattr("thinkomni.utils.hashing._get_package_version", lambda: "99.0")
    assert (len(run_screen("calls", OUTPUT)), len(read_rows()), engine.encoders.run_count) == (2, 2, 2)


def test_resume_keeps_every_recording_of_a_0_3_1_file(run_screen):
    result = {"duration": 2.0, "label": "real", "score": 0.1, "segments": [], "rationale": []}
    rows = [{"audio": name} | result for name in ("calls/b.wav", "other.wav", "./other.wav", "deleted.wav")]
    Path("results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"bundle": str(Path("model").resolve()), "device": "cpu", "mode": None, "threshold": None}
    Path(".results.jsonl.settings").write_text(json.dumps(settings))
    assert "other settings" in run_screen("calls", OUTPUT, "--mode=scan")
    assert get_labels(run_screen("calls", "deleted.wav", OUTPUT)) == ["real", "partial", "error"]
    assert (get_labels(read_rows()), read_rows()[1:4]) == ([*["real"] * 5, "partial"], rows[1:])
    assert read_rows()[0] == rows[0]  # its name is relative to an unknown directory, and its result differs


def test_model_failure_fails_one_recording_and_is_retried(run_screen, engine):
    def fail_once():
        engine.before_thinker = lambda: None
        raise AnswerError("no valid answer")

    engine.before_thinker = fail_once
    failure, success = run_screen("calls", OUTPUT, "--mode=explain")
    assert failure["no_answer"] and failure["error"] == "calls/a.wav: the model failed: no valid answer"
    assert run_screen("calls", OUTPUT, "--mode=explain")[1] == success
    assert (get_labels(read_rows()), engine.encoders.run_count) == (["real", "partial"], 1)


def test_worker_reopens_a_replaced_model(engine, monkeypatch):
    opened = []
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *args: opened.append(args) or engine)
    config = screen.ScreeningConfig(str(Path("model").absolute()), "cpu", "scan", None)
    for metadata in "{}", "{}", "[]":
        Path("model/bundle.json").write_text(metadata)
        assert screen._screen_on_worker(config, None, None, Path("calls/a.wav"), "a.wav")["label"] == "real"
    assert len(opened) == 2
    with pytest.raises(ModelError, match="differs between a worker and the client"):
        screen._screen_on_worker(config, "another fingerprint", None, Path("calls/a.wav"), "a.wav")


def test_csv_has_a_byte_order_mark_and_replaces_one_of_0_3_1(run_screen):
    Path("r.csv").write_text("audio,duration,label,score,start,end,segment_score,channel,rationale,note\n")
    run_screen("calls", "--csv=r.csv")
    assert Path("r.csv").read_bytes().startswith(codecs.BOM_UTF8 + b"audio,duration,label,score,start,end,")


def test_no_temporary_file_exists_during_screening(run_screen, engine):
    listings = []
    engine.encoders.before_run = lambda: listings.append(list(Path("out").iterdir()))
    run_screen("calls", "--csv=out/r.csv", "--rttm=out/r.rttm", "--report=out/r.html")
    assert listings == [[], []]


@pytest.mark.parametrize("max_size", [0, 20])
@pytest.mark.parametrize(("option", "name"), [("--csv", "out/r.csv"), ("--output", "out/r.jsonl")])
def test_write_error_names_the_output_file(capsys, option, name, max_size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))  # writes fail as they do on a full disk
    try:
        status = main(["screen", "calls/a.wav", "--bundle=model", option, name])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, capsys.readouterr().err) == (1, f"thinkomni: {name}: File too large\n")
    assert not list(Path("out").glob(f".{os.getpid()}.*"))


def test_raw_options_apply_to_files_without_a_container(run_screen, make_speech):
    stereo = [make_speech(2), make_speech(2, (1, 1.5), offset_s=5)]
    Path("calls/c.raw").write_bytes(np.stack(stereo, axis=1).astype("<f4").tobytes())
    options = "--encoding=f32le", "--rate=16000"
    records = run_screen("calls", *options, "--channels=2", "--report=r.html")
    assert get_labels(records) == ["real", "partial", "partial"] and records[2]["segments"][0]["channel"] == 1
    assert Path("r.html").read_text().count("<audio ") == 3
    for channel_count, expected_s in (1, 4), (2, 2):
        records = run_screen("calls", *options, "--channels", channel_count, OUTPUT)
        assert [record["duration"] for record in records] == [2, 2, expected_s]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--encoding=s16le"], "--encoding and --rate must be passed together"),
        (["--channels=2"], "--channels requires both"),
        (["--encoding=s16le", "--rate=8"], "got 8"),
    ],
)
def test_invalid_raw_options_are_rejected(run_screen, options, expected):
    assert expected in run_screen("calls", *options)


def test_directory_ends_with_a_summary_on_stderr(capsys):
    assert main(["screen", "calls", "--bundle=model", "--json", "--summary-csv=s.csv"]) == 0
    stdout, stderr = capsys.readouterr()
    assert stderr.splitlines()[0] == "2 recordings, 0:04.00 of audio: 1 real, 1 partly fake"
    assert get_labels(map(json.loads, stdout.splitlines())) == read_summary_labels() == ["real", "partial"]


def read_summary_labels():
    text = Path("s.csv").read_text("utf-8-sig") if Path("s.csv").exists() else ""
    return [row["label"] for row in csv.DictReader(text.splitlines())]


@pytest.fixture
def run_watch(run_screen):
    """Run `screen --watch` while `action` runs in a thread, then send `signal_number`. Return the printed records."""

    def run_command(action, signal_number=signal.SIGTERM):
        def run_action_and_stop():
            try:
                action()
            finally:
                os.kill(os.getpid(), signal_number)

        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(run_action_and_stop)
            records = run_screen("calls", "--watch", "--settle=0.1", OUTPUT, "--summary-csv=s.csv")
        future.result()
        return [(Path(record["audio"]).name, record["label"]) for record in records]

    return run_command


def test_watch_screens_new_and_replaced_recordings_and_resumes(run_watch, engine, wait_until):
    def add_and_replace_recordings():
        wait_until(lambda: read_summary_labels() == ["real", "partial"])
        shutil.copyfile("calls/a.wav", "calls/c.wav")
        wait_until(lambda: len(read_summary_labels()) == 3)
        shutil.copyfile("calls/b.wav", "calls/a.wav")
        wait_until(lambda: read_summary_labels() == ["partial", "partial", "real"])

    expected = [("a.wav", "real"), ("b.wav", "partial"), ("c.wav", "real"), ("a.wav", "partial")]
    assert run_watch(add_and_replace_recordings) == expected
    assert get_labels(read_rows()) == ["partial", "partial", "real"]
    shutil.copyfile("calls/c.wav", "calls/d.wav")
    assert run_watch(lambda: wait_until(lambda: len(read_summary_labels()) == 4), signal.SIGINT) == [("d.wav", "real")]
    assert engine.encoders.run_count == 1


def test_watch_that_is_stopped_during_a_recording_writes_the_finished_ones(run_watch, engine, wait_until):
    is_stalled = threading.Event()

    def stall_on_second_recording():
        if engine.encoders.run_count:
            is_stalled.set()
            wait_until(lambda: False)

    engine.encoders.before_run = stall_on_second_recording
    assert run_watch(lambda: wait_until(is_stalled.is_set)) == [("a.wav", "real")]
    assert get_labels(read_rows()) == read_summary_labels() == ["real"]


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["calls/a.wav", "--watch"], "--watch requires directories, got calls/a.wav"),
        (["calls", "--watch", "--settle=0"], "--settle must be a positive number of seconds, got 0"),
        (["calls", "--watch", "--report=r.html"], "cannot be combined with --report"),
        (["calls", "--settle=1"], "--settle requires --watch"),
        (["calls", "--csv=r.csv", "--summary-csv=./r.csv"], "must be different files"),
    ],
)
def test_invalid_batch_options_are_rejected(run_screen, argv, expected):
    assert expected in run_screen(*argv)
