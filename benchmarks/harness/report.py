"""Format benchmark rows as a text table, and as the frontier report: a page, tables and plots."""

import html
from collections.abc import Sequence
from pathlib import Path

from thinkomni.benchmarks.harness.frontier import Objectives, select_objectives
from thinkomni.benchmarks.harness.result_rows import BenchmarkRow
from thinkomni.utils.figures import get_figure_formats, write_figure
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.outputs import OutputFormat
from thinkomni.utils.tables import Table, get_table_formats

OUTPUT_FORMATS = {
    **get_table_formats("frontier", "a benchmark table", "name,mode,profile,"),
    **get_figure_formats("frontier"),
    "frontier.html": OutputFormat.from_header("a benchmark report", "<!doctype html>.*<title>Frontier</title>"),
}

_COLUMN_TITLES = {
    "name": "variant",
    "mode": "mode",
    "clip_s": "clip s",
    "latency_p50_s": "p50 s",
    "concurrency": "concurrent",
    "clips_per_s": "clips/s",
    "audio_hours_per_hour": "audio h/h",
    "speedup": "speed-up",
    "tokens_per_s": "tokens/s",
    "peak_memory_gib": "GiB",
    "eer": "EER",
    "strict_map": "strict mAP",
    "paper_map": "paper mAP",
    "thinker_strict_map": "Thinker alone",
    "pareto": "Pareto",
    "precision": "precision",
}


def format_caption(rows: Sequence[BenchmarkRow]) -> str:
    profiles = ", ".join(dict.fromkeys(row["profile"] for row in rows))
    return f"Profile {profiles}, {rows[0]['weights']} weights, on {rows[0]['hardware']}"


def format_table(rows: Sequence[BenchmarkRow]) -> str:
    failures = dict.fromkeys(f"{row['name']} failed: {row['error']}" for row in rows if "error" in row)
    return "\n".join([format_caption(rows), _build_main_table(rows).format_text(), *failures])


def write_report(rows: Sequence[BenchmarkRow], output_directory: Path, objectives: Objectives | None = None) -> None:
    """Write the files of `OUTPUT_FORMATS`. CSV has every column, and LaTeX those of `format_table`."""
    from thinkomni.benchmarks.harness.frontier_plot import plot_frontier

    columns = list(dict.fromkeys(key for row in rows for key in row))
    full_table = Table(columns, [[row.get(key) for key in columns] for row in rows])
    write_text_atomically(output_directory / "frontier.csv", full_table.format_csv())
    write_text_atomically(output_directory / "frontier.tex", _build_main_table(rows).format_latex())
    figure = plot_frontier(rows, objectives or select_objectives(rows), format_caption(rows))
    write_figure(figure, output_directory, "frontier")
    keys = [key for key in columns if key not in ("weights", "hardware")]
    cells = {key: [html.escape(_format_cell(row.get(key))) for row in rows] for key in keys}
    table = "".join(f"<tr><th>{key}<td>{'<td>'.join(values)}" for key, values in cells.items())
    style = "body{font:14px system-ui;margin:2em}td,th{padding:2px 10px;text-align:right}"
    style += "tr:nth-child(even){background:#f3f3f3}"
    svg = "<svg" + (output_directory / "frontier.svg").read_text("utf-8").partition("<svg")[2]
    page = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Frontier</title><style>{style}</style>'
    page += f"<h1>{html.escape(format_caption(rows))}</h1>{svg}<table>{table}</table>"
    write_text_atomically(output_directory / "frontier.html", page)


def _build_main_table(rows: Sequence[BenchmarkRow]) -> Table:
    columns = {key: title for key, title in _COLUMN_TITLES.items() if any(key in row for row in rows)}
    return Table(list(columns.values()), [[_format_cell(row.get(key)) for key in columns] for row in rows])


def _format_cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return " to ".join(map(_format_cell, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 999.5 else f"{value:.0f}"
    return "-" if value is None else str(value)
