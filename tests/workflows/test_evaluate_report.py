"""`evaluate` on hand-written predictions: inconclusive results, thresholds, groups, tables and comparisons."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni.cli import main
from thinkomni.manifest import Clip
from thinkomni.result import Result
from thinkomni.workflows.evaluate_score import score
from thinkomni.workflows.evaluate_thresholds import apply_threshold

THRESHOLDS = {"threshold": 0.85, "real_threshold": 0.25}
ROWS = [  # the label, the manifest's queue, the predicted label, the score and the condition
    ("real", "billing", "real", 0.05, "wideband"),
    ("real", "billing", "inconclusive", 0.45, "narrowband"),
    ("real", "=R&D_1", "real", 0.15, "wideband"),
    ("real", None, "fake", 0.92, "narrowband"),
    ("fake", "billing", "fake", 0.97, "wideband"),
    ("fake", "cards", "inconclusive", 0.65, "narrowband"),
    ("fake", "cards", "inconclusive", 0.55, "narrowband"),
    ("fake", "cards", "real", 0.12, "narrowband"),
]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_csv(name):
    with Path(name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run_evaluate(tmp_path, monkeypatch, capsys):
    """Return the report of `p.jsonl` against `m.jsonl`, or the error."""
    monkeypatch.chdir(tmp_path)
    clips, predictions = [], []
    for index, (label, queue, predicted, clip_score, condition) in enumerate(ROWS):
        clips.append({"audio": f"{index}.wav", "label": label, "duration": 2, "Call Queue": queue})
        predictions.append({"audio": f"{index}.wav", "label": predicted, "score": clip_score, "condition": condition})
    write_rows("m.jsonl", clips)
    write_rows("p.jsonl", [row | THRESHOLDS for row in predictions])

    def run_command(*options, as_json=True):
        status = main(
            ["evaluate", "m.jsonl", "--predictions=p.jsonl", "--bootstrap=5", *options] + ["--json"] * as_json
        )
        stdout, stderr = capsys.readouterr()
        return stderr if status else json.loads(stdout) if as_json else stdout

    return run_command


def test_inconclusive_is_never_correct_a_miss_or_a_false_alarm(run_evaluate):
    report = run_evaluate()
    expected = {"accuracy": 37.5, "strict_map": 37.5, "miss": 25, "false_alarm": 25, "inconclusive": 37.5, "eer": 25}
    expected |= {"inconclusive_real": 25, "inconclusive_fake": 50, "inconclusive_partial": None}
    assert {name: report[name] for name in expected} == expected
    assert report["confusion"]["fake"] == {"real": 1, "fake": 1, "partial": 0, "inconclusive": 2}
    conditions = {name: (group["inconclusive"], group["miss"]) for name, group in report["by_condition"].items()}
    assert conditions == {"narrowband": (60, 33.33), "wideband": (0, 0)}
    assert run_evaluate(as_json=False).splitlines()[:2] == [
        "8 clips: missed 1 of 4 forged; false alarms on 1 of 4 real",
        "Inconclusive, and not counted as correct: 2 of 4 forged; 1 of 4 real",
    ]


def test_threshold_table_marks_the_current_threshold(run_evaluate):
    rows = {row["threshold"]: row for row in run_evaluate()["thresholds"]}
    keys = "current", "false_alarm_count", "miss_count", "inconclusive_count"
    counts = {threshold: [rows[threshold][key] for key in keys] for threshold in (0.1, 0.5, 0.85, 0.95)}
    assert counts == {0.1: [False, 3, 0, 0], 0.5: [False, 1, 1, 1], 0.85: [True, 1, 1, 3], 0.95: [False, 0, 1, 4]}
    report = run_evaluate("--threshold=0.5")
    assert [report[key] for key in ("false_alarm", "miss", "inconclusive", "accuracy")] == [25, 25, 12.5, 62.5]


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.floats(0, 1), st.sampled_from([0, 0.3, 0.6])), min_size=1, max_size=8))
def test_each_threshold_row_equals_the_report_at_that_threshold(rows):
    clips = [Clip(Path("x"), "real" if is_real else "fake", 0.1) for is_real, _, _ in rows]
    results = [
        Result("x", 0.1, label, value, threshold=0.6, real_threshold=real_threshold)
        for _, value, real_threshold in rows
        for label in ["fake" if value >= 0.6 else "real" if value < real_threshold else "inconclusive"]
    ]
    for row in score(clips, results, rounds=0)["thresholds"][::3]:
        report = score(clips, [apply_threshold(result, row["threshold"]) for result in results], 0, groups=False)
        assert (row["false_alarm"], row["miss"]) == (report["false_alarm"], report["miss"])
        assert row["inconclusive_count"] == round(report["inconclusive"] * len(clips) / 100)


def test_wrong_recordings_are_listed_with_the_misses_first(run_evaluate):
    write_rows(
        "p.jsonl", [json.loads(line) for line in Path("p.jsonl").read_text().splitlines() if "4.wav" not in line]
    )
    rows = [(row["kind"], Path(row["audio"]).name, row["predicted"]) for row in run_evaluate()["wrong"]]
    assert rows == [("miss", "4.wav", "failed"), ("miss", "7.wav", "real"), ("false_alarm", "3.wav", "fake")]
    assert run_evaluate(as_json=False).splitlines()[-1].split() == [
        "false_alarm",
        "real",
        "fake",
        "0.920",
        "-",
        "3.wav",
    ]


def test_by_groups_clips_by_any_manifest_column(run_evaluate):
    groupings = run_evaluate("--by=call_queue", "--by=label")["by"]
    counts = {name: group["clips"] for name, group in groupings["call_queue"].items()}
    assert counts == {"(none)": 1, "=R&D_1": 1, "billing": 3, "cards": 3}
    assert groupings["call_queue"]["billing"]["eer"] == 0 < groupings["call_queue"]["cards"]["eer"]
    assert groupings["label"]["fake"]["inconclusive"] == 50


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--by=speaker", "--by speaker: no clip has that column; choose from audio, label, Call Queue"),
        ("--threshold=50", "--threshold must be from 0 to 1, got 50"),
        ("--threshold=nan", "--threshold must be from 0 to 1, got nan"),
        ("--overlay=other=missing.jsonl", "missing.jsonl: No such file"),
    ],
)
def test_invalid_option_is_rejected(run_evaluate, option, expected):
    assert expected in run_evaluate(option)


def test_threshold_requires_scores(run_evaluate):
    write_rows("p.jsonl", [{"audio": "0.wav", "label": "real"}])
    assert run_evaluate()["thresholds"] == []
    assert "0.wav has none" in run_evaluate("--threshold=0.5")


def test_channel_rows_are_scored_from_the_channels_of_a_screening_result(run_evaluate):
    call = {"audio": "call.wav", "duration": 2}
    caller = call | {"channel": 1, "label": "partial", "segments": [[0.5, 1]]}
    write_rows("m.jsonl", [call | {"channel": 0, "label": "real"}, caller])
    channels = [{"channel": 0, "label": "real", "score": 0.1}, {"channel": 1, "label": "partial", "score": 0.9}]
    result = call | {"label": "partial", "score": 0.8, "segments": [{"start": 0.5, "end": 1, "channel": 1}]}
    write_rows("p.jsonl", [result | {"channels": channels}])
    report = run_evaluate("--by=channel")
    assert (report["strict_map"], report["eer"], list(report["by"]["channel"])) == (100, 0, ["0", "1"])
    write_rows("p.jsonl", [result | {"channels": channels[1:]}])
    assert 'no prediction with "channel": 0' in run_evaluate()


def test_tables_are_written_as_csv_and_latex(run_evaluate):
    run_evaluate("--tables=out")
    report = run_evaluate("--tables=out", "--by=call queue")
    miss = read_csv("out/metrics.csv")[0]
    assert [float(miss[key]) for key in ("value", "value_low", "value_high")] == [25, *report["intervals"]["miss"]]
    assert "'=R&D_1" in [row["value"] for row in read_csv("out/groups.csv")]
    assert r"call queue & =R\&D\_1 & 1 & - & 0.00 [0.0, 79.3]" in Path("out/groups.tex").read_text()
    assert [len(read_csv(f"out/{name}.csv")) for name in ("wrong", "thresholds", "systems")] == [2, 15, 0]
    Path("out/metrics.tex").write_text(r"\section{Metrics}")
    assert "exists and is not a LaTeX table" in run_evaluate("--tables=out")


def test_overlay_compares_systems_in_one_table_and_plot(run_evaluate):
    Path("scores.txt").write_text("".join(f"{index} {3.5 - index}\n" for index in range(len(ROWS))))
    options = "--name=ours", "--overlay=_$base$=scores.txt", "--overlay=p.jsonl", "--against=p.jsonl", "--plots=out"
    systems = run_evaluate(*options)["systems"]
    assert {name: system["eer"] for name, system in systems.items()} == {"ours": 25, "p": 25, "_$base$": 0, "p (2)": 25}
    svg = Path("out/det.svg").read_text()
    assert ElementTree.fromstring(svg) is not None and "ours, fake: EER 25.0%" in svg and "base$, fake: EER 0.0%" in svg
    assert run_evaluate("--plots=out")["eer"] == 25  # each format is recognised as earlier output
    Path("out/det.pdf").write_text("%PDF-1.4 a paper")
    assert "exists and is not a Matplotlib plot" in run_evaluate("--plots=out")
