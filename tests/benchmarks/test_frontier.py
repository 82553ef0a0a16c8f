import csv
from pathlib import Path

import pytest

from thinkomni.benchmarks.harness import compare, frontier, report
from thinkomni.cli import main

LABELS = {"profile": "tiny", "weights": "trained", "hardware": "a CPU", "clip_s": 5}
KEYS = "name", "mode", "latency_p50_s", "peak_memory_gib", "strict_map", "eer"
ROWS = [
    dict(zip(KEYS, values, strict=True)) | LABELS
    for values in [
        ("float", "explain", 4.0, 1.5, 52.0, 8.0),
        ("8_bit", "explain", 0.8, 0.5, 52.0, 9.0),
        ("4_bit", "explain", 0.6, 0.4, 45.0, 12.0),
        ("4_bit", "scan", 0.2, 0.4, 48.0, 14.0),
        ("failed", "scan", None, None, None, None),
    ]
]


@pytest.mark.parametrize(
    ("metric", "cost", "expected"),
    [
        ("strict_map", "latency", [False, True, False, True]),
        ("eer", "latency", [True, True, True, True]),
        ("eer", "memory", [True, True, True, False]),
        ("paper_map", "latency", [False, False, True, True]),  # not measured, so memory against latency in each mode
    ],
)
def test_pareto_set_has_the_rows_that_no_comparable_row_dominates(metric, cost, expected):
    longer_clip = ROWS[0] | {"clip_s": 20}
    rows = frontier.mark_pareto_set([*ROWS, longer_clip], frontier.select_objectives(ROWS, metric, cost))
    assert [row.get("pareto") for row in rows] == [*expected, None, True]


def test_report_has_the_pareto_set_in_its_tables_and_plot(tmp_path):
    objectives = frontier.select_objectives(ROWS, "eer", "memory")
    report.write_report(frontier.mark_pareto_set(ROWS, objectives), tmp_path, objectives)
    with (tmp_path / "frontier.csv").open() as file:
        assert [row["pareto"] for row in csv.DictReader(file)] == ["True", "True", "True", "False", ""]
    assert r"4\_bit & scan & 5 & 0.2 & 0.4 & 14 & 48 & no \\" in (tmp_path / "frontier.tex").read_text()
    assert all(text in (tmp_path / "frontier.svg").read_text() for text in ("Pareto set", "EER (%)"))


def test_grid_exports_each_combination_once(monkeypatch, tmp_path):
    exports = []
    monkeypatch.setattr(compare, "run_in_subprocess", lambda *arguments: exports.append(arguments[-1]))
    options = compare.BenchmarkOptions("tiny", frontier=True, bit_widths=[4, 8], group_sizes=[32, 64], encoder_depth=1)
    model, bundles, _ = compare.resolve_model(options)
    variants = compare._prepare_bundles(options, model, bundles, [], tmp_path)
    assert list(variants) == ["edge", "rtn-4bit-g64", "rtn-8bit-g32", "rtn-8bit-g64"]
    assert [(item.get("bits"), item.get("group_size")) for item in exports[1:]] == [(4, 64), (8, 32), (8, 64)]
    assert model.profile.acoustic_layers == (1,)


@pytest.mark.parametrize(
    ("depths", "expected"), [([], [("edge", 2)]), ([1], [("edge", 1)]), ([0, 2], [("edge-L0", 0), ("edge-L2", 2)])]
)
def test_each_encoder_depth_is_run_under_its_own_name(depths, expected, monkeypatch, tmp_path):
    def describe_model(options, _):
        return [{"name": "edge", "encoder_layers": compare.resolve_model(options)[0].profile.acoustic_layers[-1]}]

    monkeypatch.setattr(frontier, "run_benchmark", describe_model)
    rows = frontier.run_models(compare.BenchmarkOptions("tiny", frontier=True), tmp_path, [], depths)
    assert [(row["name"], row["encoder_layers"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--bits 8", "require --frontier"),
        ("--frontier --metric eer", "--metric eer requires --manifest"),
        ("--frontier --bundle bundle --encoder-layers 1", "--encoder-layers requires random weights"),
        ("--frontier --bundle bundle", "requires the --checkpoint of bundle"),
        ("--frontier --profile tiny --encoder-layers 1 3", "must be from 0 to 2 for this profile, got 3"),
    ],
)
def test_invalid_grid_is_rejected_before_any_export(options, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("THINKOMNI_CACHE", str(tmp_path))
    monkeypatch.chdir(Path(__file__).parents[1] / "stored" / "format-2")
    assert main(["bench", *options.split()]) == 1
    assert expected in capsys.readouterr().err
