"""DET and reliability plots."""

from collections.abc import Mapping
from pathlib import Path
from statistics import NormalDist

import numpy as np
from matplotlib.figure import Figure

from thinkomni import metrics
from thinkomni.text.answer import LABELS
from thinkomni.utils.figures import escape_plot_text, get_figure_formats, write_figure

_TICK_PERCENTAGES = np.array([0.1, 0.5, 2, 5, 10, 20, 40, 60, 80, 95])
_BIN_COUNT = 10
_LINE_STYLES = {"fake": "-", "partial": "--"}

PLOT_FORMATS = get_figure_formats("det") | get_figure_formats("reliability")

_Systems = Mapping[str, np.ndarray]
"""Each system's clip records, with the fields `label`, an index in `LABELS`, and `score`."""


def write_plots(output_directory: Path, systems: _Systems) -> None:
    """Write the files of `PLOT_FORMATS`. Each plot overlays all `systems`."""
    write_figure(_plot_det(systems), output_directory, "det")
    write_figure(_plot_reliability(systems), output_directory, "reliability")


def _to_normal_deviates(rates: np.ndarray) -> np.ndarray:
    return np.vectorize(NormalDist().inv_cdf)(np.clip(rates, 1e-4, 1 - 1e-4))


def _plot_det(systems: _Systems) -> Figure:
    figure = Figure((5, 5), layout="constrained")
    ticks = _to_normal_deviates(_TICK_PERCENTAGES / 100)
    axes = figure.add_subplot(xlabel="False-alarm rate (%)", ylabel="Miss rate (%)")
    axes.plot(ticks, ticks, ":", color="grey", label="equal error rates")
    for system_index, (name, records) in enumerate(systems.items()):
        real_scores = records["score"][records["label"] == 0]
        prefix = f"{escape_plot_text(name)}, " if len(systems) > 1 else ""
        for label, line_style in _LINE_STYLES.items():
            if real_scores.size and (forged_scores := records["score"][records["label"] == LABELS.index(label)]).size:
                curve = map(_to_normal_deviates, metrics.error_curve(real_scores, forged_scores))
                legend = f"{prefix}{label}: EER {metrics.eer(real_scores, forged_scores):.1%}"
                axes.plot(*curve, line_style, color=f"C{system_index}", label=legend)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_ticks(ticks, [f"{tick:g}" for tick in _TICK_PERCENTAGES])
    axes.set(xlim=ticks[[0, -1]], ylim=ticks[[0, -1]])
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return figure


def _plot_reliability(systems: _Systems) -> Figure:
    figure = Figure((5, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="Score", ylabel="Fraction forged", title="Reliability, with clips per bin")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for system_index, (name, records) in enumerate(systems.items()):
        scores, color = records["score"], f"C{system_index}"
        bins = np.minimum(scores * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
        bin_masks = [bins == index for index in np.unique(bins)]
        points = [(scores[mask].mean(), np.mean(records["label"][mask] > 0)) for mask in bin_masks]
        axes.plot(*np.reshape(points, (-1, 2)).T, "o-", color=color, label=escape_plot_text(name))
        for point, mask in zip(points, bin_masks, strict=True):
            axes.annotate(str(mask.sum()), point, xytext=(4, 4), textcoords="offset points", fontsize=8, color=color)
    if len(systems) > 1:
        axes.legend(fontsize=8)
    return figure
