import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from thinkomni import manifest
from thinkomni.audio.io import encode_audio, read_audio, write_audio
from thinkomni.cli import main
from thinkomni.errors import AnswerError
from thinkomni.manifest import Clip
from thinkomni.result import Result, Segment
from thinkomni.utils.intervals import find_runs
from thinkomni.workflows.evaluate import select_clips
from thinkomni.workflows.evaluate_report import ClipMetrics, EvaluationReport, GroupReport
from thinkomni.workflows.evaluate_score import NO_ANSWER_RESULT, compare_results, score
from thinkomni.workflows.evaluate_tables import format_report

GROUND_TRUTH = [
    ("real", ()),
    ("real", ()),
    ("fake", ((0.0, 2.0),)),
    ("partial", ((0.5, 1.5),)),
    ("partial", ((0.0, 1.0),)),
]
RESULTS = [
    Result("0.wav", 2, "real", 0.1, claims=(True, True)),
    Result("1.wav", 2, "partial", 0.6, (Segment(0, 1, 0.6),), claims=(True, False)),
    Result("2.wav", 2, "fake", 0.9),
    Result("3.wav", 2, "partial", 0.8, (Segment(0.5, 1.2, 0.8),)),
    Result("4.wav", 2, "no_speech", None),
]


class ToneDetector:
    """A stub `Detector` that classifies frames with a high-amplitude tone as forged."""

    def __init__(self):
        self.inputs = []

    def screen(self, source, sample_rate, mode, judge):
        samples = source if isinstance(source, np.ndarray) else read_audio(source)
        self.inputs.append(samples)
        frames = np.abs(samples).reshape(-1, 320).max(axis=1)
        segments = tuple(Segment(start / 50, end / 50, 0.5) for start, end in find_runs(frames > 0.4))
        label = "fake" if all(frames > 0.4) else "partial" if segments else "real"
        return Result("", 2.0, label, float(frames.max()), segments, frames=frames[:-1], claims=(True, False))


@pytest.fixture
def clips(tmp_path):
    generated_clips = [
        Clip(tmp_path / f"{index}.wav", label, 2.0, spans, source="ab"[index % 2], generator="g" if spans else None)
        for index, (label, spans) in enumerate(GROUND_TRUTH)
    ]
    for clip in generated_clips:
        time = np.arange(32_000) / 16_000
        is_forged = sum((start <= time) & (time < end) for start, end in clip.segments)
        write_audio(clip.audio, np.sin(6000 * time) * (0.01 + 0.6 * is_forged))
    manifest.write(tmp_path / "m.jsonl", generated_clips)
    return generated_clips


@pytest.fixture
def run_evaluate(clips, tmp_path, capsys):
    def run_command(*options):
        status = main(["evaluate", str(tmp_path / "m.jsonl"), "--json", "--bootstrap", "0", *map(str, options)])
        stdout, stderr = capsys.readouterr()
        return stderr if status else json.loads(stdout)

    return run_command


@pytest.fixture
def detector(monkeypatch):
    stub = ToneDetector()
    monkeypatch.setattr("thinkomni.workflows.evaluate.Detector", lambda *_: stub)
    return stub


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_score_matches_manual_calculation(clips):
    report = score(clips, RESULTS, rounds=50)
    expected = {
        **{"accuracy": 60, "f1": 60, "paper_map": 83.33, "strict_map": 50, "strict_map_partial": 25},
        **{"false_alarm": 50, "miss": 33.33, "eer_fake": 0, "eer_partial": 50, "faithfulness": 75, "ap@0.5": 66.67},
        "unjudged": {"no_speech": 1, "too_short": 0, "failed": 0},
    }
    assert {key: report[key] for key in expected} == expected
    assert report["confusion"]["partial"] == {"real": 1, "fake": 0, "partial": 1}
    assert report["intervals"]["accuracy"][0] < 60 < report["intervals"]["accuracy"][1]
    assert report["by_source"]["b"]["accuracy"] == 50
    generator = report["by_generator"]["g"]
    assert [generator[key] for key in ("clips", "accuracy", "eer")] == [3, 66.67, report["eer"]]


def test_report_has_exactly_the_keys_of_its_typed_dicts(clips):
    report = score(clips, RESULTS, rounds=0)
    assert set(report) == set(EvaluationReport.__annotations__) - {"difference", "systems"}
    assert set(report["by_source"]["a"]) == GroupReport.__required_keys__
    assert set(compare_results(clips, RESULTS, RESULTS, rounds=0)) == ClipMetrics.__required_keys__


def test_compare_results_uses_a_paired_bootstrap(clips):
    assert compare_results(clips, RESULTS, RESULTS, rounds=20)["intervals"]["strict_map"] == [0, 0]
    assert compare_results(clips, RESULTS, [None] * 5, rounds=0)["accuracy"] == 20


def test_select_clips_is_class_balanced_and_seeded():
    labels = ["real"] * 50 + ["fake"] * 20 + ["partial"] * 2
    clips = [Clip(Path(f"{index}"), label, 1.0, split="validation") for index, label in enumerate(labels)]
    assert Counter(clip.label for clip in select_clips(clips, "dev", 12)) == {"real": 5, "fake": 5, "partial": 2}
    assert select_clips(clips, limit=12) == select_clips(clips, limit=12) != select_clips(clips, limit=12, seed=1)


def test_evaluate_reads_unordered_screen_output_with_failures(run_evaluate, tmp_path):
    rows = [*(result.to_dict() for result in RESULTS[:1:-1]), {"audio": "1.wav", "error": "damaged"}]
    report = run_evaluate("--predictions", write_rows(tmp_path / "p.jsonl", rows))
    assert (report["clips"], report["accuracy"], report["unjudged"]["failed"]) == (5, 80, 2)


def test_evaluate_matches_authors_predictions_by_path_suffix(run_evaluate, tmp_path):
    answers = ["0\nLocalization Result: None", "?", "1\nLocalization Result: 0.0-2.0"]
    answers += ["2\nLocalization Result: 1.0-1.5, 0.5-1.2", "0"]
    rows = [
        {"audios": [f"/d/{index}.flac"], "response": f"Detection Result: {text}"} for index, text in enumerate(answers)
    ]
    report = run_evaluate("--predictions", write_rows(tmp_path / "p.jsonl", rows))
    assert [report[key] for key in ("accuracy", "paper_map", "strict_map", "eer", "cllr")] == [80, 100, 80, None, None]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"audio": "x.wav", "label": "real"}], "no prediction matches"),
        ([{"audio": "0.wav", "label": "real"}] * 2, "p.jsonl:2: 0.wav already has"),
        ([{"audio": "0.wav", "label": "real", "score": 97}], "p.jsonl:1: score 97 is not a probability"),
        ([{"audio": f"/{directory}/0.wav", "label": "real"} for directory in "xy"], "could be"),
    ],
)
def test_evaluate_rejects_invalid_predictions(run_evaluate, tmp_path, rows, message):
    assert message in run_evaluate("--predictions", write_rows(tmp_path / "p.jsonl", rows))


def test_evaluate_resumes_from_a_truncated_save_file(run_evaluate, detector, tmp_path):
    journal_path = tmp_path / "run.jsonl"
    report = run_evaluate("--save", journal_path)
    assert [report[key] for key in ("strict_map", "frame_eer_20ms", "faithfulness")] == [100, 0, 50]
    journal_path.write_bytes(journal_path.read_bytes()[:-40])
    assert run_evaluate("--save", journal_path) == run_evaluate("--predictions", journal_path) == report
    assert len(detector.inputs) == 6
    assert "pass a different path" in run_evaluate("--save", journal_path, "--judge", "frames")
    assert "pass a different path" in run_evaluate("--save", tmp_path / "m.jsonl")


def test_evaluate_screens_a_replaced_clip_again(run_evaluate, detector, clips, tmp_path):
    assert run_evaluate("--save", journal_path := tmp_path / "run.jsonl")["miss"] == 0
    status = clips[2].audio.stat()
    clips[2].audio.write_bytes(clips[0].audio.read_bytes())
    os.utime(clips[2].audio, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert clips[2].audio.stat().st_size == status.st_size
    assert run_evaluate("--save", journal_path)["miss"] == run_evaluate("--predictions", journal_path)["miss"] == 33.33
    assert (len(detector.inputs), len(journal_path.read_text().splitlines())) == (6, 1 + 5)


def test_evaluate_identifies_the_model_by_content(run_evaluate, detector, tmp_path):
    for name in "first", "copy":
        (tmp_path / name).mkdir()
        (tmp_path / name / "bundle.json").write_text("{}")
        assert run_evaluate("--save", tmp_path / "run.jsonl", "--bundle", tmp_path / name)["accuracy"] == 100
    assert len(detector.inputs) == 5
    (tmp_path / "copy" / "bundle.json").write_text("[]")
    assert "pass a different path" in run_evaluate("--save", tmp_path / "run.jsonl", "--bundle", tmp_path / "copy")


def test_evaluate_opens_a_save_file_of_0_3_1(run_evaluate, detector, clips, tmp_path):
    (metadata_path := tmp_path / "bundle.json").write_text("{}")
    settings = {"model": f"{tmp_path} {metadata_path.stat().st_mtime_ns}", "device": "cpu", "mode": None}
    header = {"settings": settings | {"judge": "both", "channel": None, "seed": 0}}
    rows = [{"audio": name, "label": "real", "score": 0.1} for name in ("/other.wav", str(clips[2].audio))]
    (path := tmp_path / "run.jsonl").write_text("".join(json.dumps(row) + "\n" for row in (header, *rows)))
    assert [run_evaluate("--save", path, "--bundle", tmp_path)["miss"] for _ in range(2)] == [0, 0]
    saved_rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert (saved_rows[:2], len(saved_rows), len(detector.inputs)) == ([header, rows[0]], 2 + 5, 5)


def test_evaluate_counts_a_model_failure_apart_and_retries_it(run_evaluate, detector, clips, tmp_path):
    screen, journal_path = detector.screen, tmp_path / "run.jsonl"

    def fail_on_two_clips(source, **options):
        if source in (clips[0].audio, clips[2].audio):
            raise AnswerError("no valid answer")
        return screen(source, **options)

    detector.screen = fail_on_two_clips
    report = run_evaluate("--save", journal_path, "--scores", tmp_path)
    assert report["unjudged"] == {"no_speech": 0, "too_short": 0, "failed": 0, "no_answer": 2}
    assert [report[key] for key in ("accuracy", "miss", "false_alarm", "eer", "frame_eer_20ms")] == [60, 0, 0, 0, 0]
    assert [row["real"] for row in report["confusion"].values()] == [1, 0, 0]
    assert len((tmp_path / "scores.tsv").read_text().splitlines()) == 1 + 3
    assert run_evaluate("--predictions", journal_path) == report and "2 no_answer" in format_report(report)
    detector.screen = screen
    assert (run_evaluate("--save", journal_path)["accuracy"], len(detector.inputs)) == (100, 5)


def test_score_accepts_a_model_that_never_answers(clips):
    report = score(clips, [NO_ANSWER_RESULT] * 5, rounds=5)
    assert [report[key] for key in ("accuracy", "miss", "eer", "frame_eer_20ms")] == [0, None, None, None]


def test_evaluate_screens_only_the_labelled_channel(run_evaluate, detector, clips, tmp_path):
    samples = np.stack([read_audio(clips[0].audio), read_audio(clips[2].audio)])
    (path := tmp_path / "call.wav").write_bytes(encode_audio([samples], "wav"))
    channel_clips = [replace(clip, audio=path, channel=index) for index, clip in enumerate([clips[0], clips[2]])]
    manifest.write(tmp_path / "m.jsonl", channel_clips)
    for _ in range(2):
        assert run_evaluate("--save", tmp_path / "run.jsonl", "--scores", tmp_path)["accuracy"] == 100
    np.testing.assert_allclose(detector.inputs, samples, atol=1e-4)
    for name in "run.jsonl", "scores.tsv":
        assert run_evaluate("--predictions", tmp_path / name)["accuracy"] == 100
    whole_recording = write_rows(tmp_path / "p.jsonl", [{"audio": "call.wav", "label": "partial"}])
    assert 'no prediction with "channel": 0' in run_evaluate("--predictions", whole_recording)


def test_threshold_is_passed_to_the_model_and_saved(run_evaluate, engine, make_speech, clips, tmp_path, monkeypatch):
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    write_audio(clips[0].audio, make_speech(2))
    manifest.write(tmp_path / "m.jsonl", clips[:1])
    options = "--mode=scan", "--bundle", tmp_path, "--save", tmp_path / "run.jsonl"
    (tmp_path / "bundle.json").write_text("{}")
    assert run_evaluate(*options[:3])["false_alarm"] == 0
    assert run_evaluate(*options, "--threshold=0")["false_alarm"] == 100
    assert "pass a different path" in run_evaluate(*options)


def test_error_free_classes_get_binomial_intervals(clips):
    report = score([clips[0]] * 18 + [clips[2]] * 10, [RESULTS[0]] * 18 + [RESULTS[2]] * 10, rounds=20)
    expected = {"false_alarm": [0, 17.59], "miss": [0, 27.75], "eer": [0, 27.75], "accuracy": [87.94, 100]}
    assert {name: report["intervals"][name] for name in expected} == expected
    for group in report, report["by_source"]["a"], report["by_generator"]["g"]:
        assert all(lower < upper for lower, upper in group["intervals"].values())


def test_text_report_starts_with_the_misses(clips):
    report = score([clips[0]] * 18 + [clips[2]] * 20, [RESULTS[0]] * 37 + [RESULTS[2]], rounds=0)
    lines = format_report(report).splitlines()
    assert lines[0] == "38 clips: missed 19 of 20 forged; false alarms on 0 of 18 real"
    assert [line.split() for line in lines[4:6]] == [["miss", "95.00"], ["false_alarm", "0.00"]]


def test_evaluate_counts_a_corrupt_clip_as_failed(run_evaluate, detector, clips):
    clips[2].audio.write_text("not audio")
    report = run_evaluate()
    assert (report["unjudged"]["failed"], report["miss"]) == (1, 33.33)


def test_channel_degrades_audio_deterministically(run_evaluate, detector, clips):
    assert run_evaluate("--channel", "noise") == run_evaluate("--channel", "noise")
    assert not np.allclose(detector.inputs[0], read_audio(clips[0].audio), atol=1e-4)
    assert "choose from" in run_evaluate("--channel", "radio")


def test_evaluate_writes_score_files_and_plots(run_evaluate, detector, tmp_path):
    report = run_evaluate("--scores", tmp_path, "--plots", tmp_path)
    header, first, *_, last = (line.split("\t") for line in (tmp_path / "scores.tsv").read_text().splitlines())
    assert header == ["filename", "cm-score"] and first[0] == "0" and float(first[1]) > 0 > float(last[1])
    assert "0\tbonafide\n" in (tmp_path / "keys.tsv").read_text()
    assert run_evaluate("--predictions", tmp_path / "scores.tsv")["cllr"] == report["cllr"]
    for name in "det.png", "reliability.png":
        with Image.open(tmp_path / name) as image:
            assert np.asarray(image).std() > 0


def test_text_report_does_not_import_training_dependencies(clips, tmp_path):
    file = str(write_rows(tmp_path / "p.jsonl", [result.to_dict() for result in RESULTS]))
    command = ["evaluate", str(tmp_path / "m.jsonl"), "--predictions", file, "--against", file]
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'scipy', 'sklearn', 'matplotlib']));"
        f"from thinkomni.cli import main; sys.exit(main({command}))"
    )
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "1 no_speech" in stdout
    assert next(line for line in stdout.splitlines() if line.startswith("accuracy")).split()[1] == "60.00"
