"""The evaluation report as text, and as CSV and LaTeX tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkomni.utils.iterables import group_by
from thinkomni.utils.outputs import OutputFormat
from thinkomni.utils.tables import Estimate, Table, get_table_formats
from thinkomni.workflows.evaluate_report import (
    COST_METRICS,
    FORGED_LABELS,
    GROUP_METRICS,
    INCONCLUSIVE,
    NO_ANSWER,
    SYSTEM_METRICS,
    EvaluationReport,
    GroupReport,
    ThresholdRow,
    WrongClip,
)

_MAX_LISTED_CLIPS = 10  # per kind of error
_WRONG_COLUMNS = ("kind", "label", "predicted", "score", "channel", "audio")
_FIRST_COLUMNS = {
    "metrics": "metric,value,",
    "confusion": "label,predicted real,",
    "groups": "column,value,clips,",
    "systems": "system,clips,",
    "thresholds": "threshold,current,",
    "wrong": "kind,label,predicted,",
}
TABLE_FORMATS: dict[str, OutputFormat] = {
    file_name: output_format
    for name, first_columns in _FIRST_COLUMNS.items()
    for file_name, output_format in get_table_formats(name, f"the table '{name}' of evaluate", first_columns).items()
}


def format_report(report: EvaluationReport) -> str:
    legend = f"In percent, except {', '.join(COST_METRICS)}. Brackets are 95% confidence intervals."
    tables = [_build_metric_table(report), _build_confusion_table(report)]
    tables += [_build_group_table(column, groups) for column, groups in _get_groupings(report).items() if groups]
    if systems := report.get("systems"):
        tables.append(_build_group_table("system", systems, SYSTEM_METRICS))
    sections = [f"{_format_heading(report)}\n{legend}", *(table.format_text() for table in tables)]
    if thresholds := report.get("thresholds"):
        sections.append(_build_threshold_table(thresholds).format_text())
    if wrong_clips := report.get("wrong"):
        sections.append(_format_wrong_clips(wrong_clips))
    return "\n\n".join(sections)


def write_tables(output_directory: Path, report: EvaluationReport) -> None:
    """Write every file of `TABLE_FORMATS`, even if it has no rows, so that none remains from an earlier run."""
    group_rows = [
        [column, name, *_build_group_cells(group, GROUP_METRICS)]
        for column, groups in _get_groupings(report).items()
        for name, group in groups.items()
    ]
    tables = {
        "metrics": _build_metric_table(report),
        "confusion": _build_confusion_table(report),
        "groups": Table(["column", "value", "clips", *GROUP_METRICS], group_rows),
        "systems": _build_group_table("system", report.get("systems", {}), SYSTEM_METRICS),
        "thresholds": _build_threshold_table(report.get("thresholds", [])),
        "wrong": _build_wrong_table(report.get("wrong", [])),
    }
    for name, table in tables.items():
        table.write_files(output_directory, name)


def _format_heading(report: EvaluationReport) -> str:
    real, forged = report["confusion"]["real"], [report["confusion"][label] for label in FORGED_LABELS]
    real_count, forged_count = sum(real.values()), sum(sum(row.values()) for row in forged)
    miss_count, false_alarm_count = sum(row["real"] for row in forged), sum(real[label] for label in FORGED_LABELS)
    lines = [
        f"{report['clips']} clips: missed {miss_count} of {forged_count} forged; "
        f"false alarms on {false_alarm_count} of {real_count} real"
    ]
    if INCONCLUSIVE in real:
        lines.append(
            f"Inconclusive, and not counted as correct: {sum(row[INCONCLUSIVE] for row in forged)} of {forged_count} "
            f"forged; {real[INCONCLUSIVE]} of {real_count} real"
        )
    counts = {reason: count for reason, count in report["unjudged"].items() if count}
    if no_answer_count := counts.pop(NO_ANSWER, 0):
        lines.append(f"Counted as misclassified, but not as a miss or a false alarm: {no_answer_count} {NO_ANSWER}")
    if counts:
        lines.append(f"Counted as predicted real: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    return "\n".join(lines)


def _get_estimate(metrics: Mapping[str, Any], name: str) -> Estimate:
    return Estimate(metrics.get(name), metrics["intervals"].get(name), 3 if name in COST_METRICS else 2)


def _build_metric_table(report: EvaluationReport) -> Table:
    columns = {"value": report, "difference": report["difference"]} if "difference" in report else {"value": report}
    names = [name for name, value in report.items() if isinstance(value, float)]
    if not report["inconclusive"]:
        names = [name for name in names if not name.startswith(f"{INCONCLUSIVE}_")]
    rows = [[name, *(_get_estimate(column, name) for column in columns.values())] for name in names]
    return Table(["metric", *columns], rows)


def _build_confusion_table(report: EvaluationReport) -> Table:
    rows = [[label, *counts.values()] for label, counts in report["confusion"].items()]
    return Table(["label", *(f"predicted {label}" for label in report["confusion"]["real"])], rows)


def _get_groupings(report: EvaluationReport) -> dict[str, dict[str, GroupReport]]:
    groupings = {"source": report.get("by_source", {}), "generator": report.get("by_generator", {})}
    return groupings | {"measured condition": report.get("by_condition", {})} | report.get("by", {})


def _build_group_cells(group: GroupReport, names: Sequence[str]) -> list[object]:
    return [group["clips"], *(_get_estimate(group, name) for name in names)]


def _build_group_table(title: str, groups: Mapping[str, GroupReport], names: Sequence[str] = GROUP_METRICS) -> Table:
    """Omit the metrics that no group has, and `inconclusive` if it is 0 in every group."""
    values = {name: {group.get(name) for group in groups.values()} - {None} for name in names}
    names = [name for name in names if not groups or (any(values[name]) if name == INCONCLUSIVE else values[name])]
    return Table([title, "clips", *names], [[key, *_build_group_cells(group, names)] for key, group in groups.items()])


def _build_threshold_table(rows: Sequence[ThresholdRow]) -> Table:
    header = ["threshold", "current", "false_alarm_count", "false_alarm", "miss_count", "miss", "inconclusive_count"]
    cells = [
        [
            *(row["threshold"], "yes" if row["current"] else ""),
            *(row["false_alarm_count"], _get_estimate(row, "false_alarm")),
            *(row["miss_count"], _get_estimate(row, "miss"), row["inconclusive_count"]),
        ]
        for row in rows
    ]
    return Table(header, cells)


def _build_wrong_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    return Table(_WRONG_COLUMNS, [[row[name] for name in _WRONG_COLUMNS] for row in rows])


def _format_wrong_clips(rows: Sequence[WrongClip]) -> str:
    listed_rows = [
        {**row, "audio": _shorten_path(Path(row["audio"])), "score": Estimate(row["score"], decimals=3)}
        for kind_rows in group_by(rows, lambda row: row["kind"]).values()
        for row in kind_rows[:_MAX_LISTED_CLIPS]
    ]
    note = f", of which {len(listed_rows)} are listed; --json and --tables have all" * (len(listed_rows) < len(rows))
    return f"Wrong: {len(rows)}{note}\n{_build_wrong_table(listed_rows).format_text()}"


def _shorten_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
