"""Plot benchmark rows: a metric against a cost, and memory against latency, for each clip duration."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from thinkomni.benchmarks.harness.frontier import METRIC_LABELS, Objectives, select_objectives
from thinkomni.utils.figures import escape_plot_text
from thinkomni.utils.iterables import group_by

_AXIS_LABELS = METRIC_LABELS | {"latency_p50_s": "median latency (s)", "peak_memory_gib": "peak memory (GiB)"}
_PARETO_STYLE: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 12, "fillstyle": "none", "lw": 0.8}
_MIN_LOG_RATIO = 4  # a narrower range of latencies would have too few ticks on a logarithmic axis

_Row = Mapping[str, Any]


def plot_frontier(rows: Sequence[_Row], objectives: Objectives, caption: str) -> Figure:
    """Circle the rows whose `pareto` is true, in the panels of `objectives`."""
    rows = [row for row in rows if row["latency_p50_s"]]
    rows_by_duration = group_by(rows, lambda row: row.get("clip_s"))
    panels = list(dict.fromkeys([objectives, select_objectives([])]))
    palette = colormaps["tab20"](range(20))
    colors = dict(zip(dict.fromkeys(row["name"] for row in rows), cycle([*palette[::2], *palette[1::2]])))
    markers = dict(zip(dict.fromkeys(row["mode"] for row in rows), "os^D", strict=False))
    figure = Figure(figsize=(4.5 * len(panels) + 2.5, 4 * len(rows_by_duration)), layout="constrained")
    grid = figure.subplots(len(rows_by_duration), len(panels), squeeze=False)
    for axes_row, (duration_s, group) in zip(grid, rows_by_duration.items(), strict=True):
        for axes, panel in zip(axes_row, panels, strict=True):
            for row in group:
                x, color = row[panel.x_key], colors[row["name"]]
                axes.plot(x, row.get(panel.y_key), markers[row["mode"]], color=color, alpha=0.8)
                if interval := row.get(f"{panel.y_key}_interval"):
                    axes.vlines(x, *interval, color=color, alpha=0.3)
            _format_axes(axes, panel, [row[panel.x_key] for row in group], duration_s)
        _plot_pareto_set(axes_row[0], [row for row in group if row.get("pareto")], objectives)
    handles = [Line2D([], [], color=color, lw=5, label=escape_plot_text(name)) for name, color in colors.items()]
    handles += [Line2D([], [], color="grey", marker=marker, ls="", label=mode) for mode, marker in markers.items()]
    if any(row.get("pareto") for row in rows):
        handles.append(Line2D([], [], label="Pareto set", **_PARETO_STYLE))
    figure.legend(handles=handles, loc="outside right center", frameon=False)
    figure.suptitle(caption, fontsize=10, parse_math=False)
    return figure


def _plot_pareto_set(axes: Axes, rows: Sequence[_Row], objectives: Objectives) -> None:
    """Join the points by steps, because a straight line would suggest configurations that do not exist."""
    for group in group_by(rows, lambda row: objectives.has_metric or row["mode"]).values():
        points = sorted((row[objectives.x_key], row[objectives.y_key]) for row in group)
        axes.step(*zip(*points, strict=True), where="post", **_PARETO_STYLE)


def _format_axes(axes: Axes, panel: Objectives, x_values: Sequence[float], duration_s: float | None) -> None:
    axes.set(xlabel=_AXIS_LABELS[panel.x_key], ylabel=_AXIS_LABELS[panel.y_key])
    if duration_s:
        axes.set_title(f"clips of {duration_s:g} s", fontsize=9)
    if max(x_values) >= _MIN_LOG_RATIO * min(x_values):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
