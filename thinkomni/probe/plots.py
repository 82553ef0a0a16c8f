"""Plot the results of a layer study."""

from collections import Counter

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from thinkomni.probe.results import AlignmentResult, SplitEers, StudyResult, TsneResult

MAX_ATTACKS = 16
_COLORS = [colormaps["tab10"](index) for index in range(10) if index != 7]  # grey is reserved for "other attacks"
_CELL_INCHES = 0.36


def plot_attacks(results: StudyResult) -> Figure:
    tables = {name: _build_columns(eers) for name, eers in results["eer"].items()}
    figure = _create_figure(max(map(len, tables.values())), 2 * results["layers"] + 6)
    panels = figure.subplots(2)
    for panel, (name, columns) in zip(panels, tables.items(), strict=True):
        image = _draw_heatmap(panel, columns, max_value=50, decimals=0)
        panel.set_title(f"{name.capitalize()} set")
    figure.colorbar(image, ax=panels, label="EER (%)", shrink=0.5, extend="max")
    return figure


def plot_features(alignment: AlignmentResult) -> Figure:
    correlations = zip(alignment["features"], np.transpose(alignment["squared_correlation"]).tolist(), strict=True)
    columns = [("all (PWCCA)", alignment["pwcca"]), *correlations]
    figure = _create_figure(len(columns), len(alignment["pwcca"]) + 1)
    image = _draw_heatmap(figure.subplots(), columns, max_value=1, decimals=2)
    figure.colorbar(image, label="Squared correlation", shrink=0.8)
    return figure


def plot_tsne(tsne: TsneResult, setting_rows: slice) -> Figure:
    """Plot one column per layer, and one row per (perplexity, seed) setting that `setting_rows` selects."""
    attacks, layer_count = tsne["attacks"], len({run["layer"] for run in tsne["runs"]})
    grid = np.array(tsne["runs"]).reshape(layer_count, -1).T[setting_rows]
    colors = dict(zip((name for name, _ in Counter(filter(None, attacks)).most_common()), _COLORS, strict=False))
    groups = [
        ("other attacks", "silver", [attack is not None and attack not in colors for attack in attacks]),
        ("real", "black", [attack is None for attack in attacks]),
        *((_truncate_name(name), color, [attack == name for attack in attacks]) for name, color in colors.items()),
    ]
    groups = [(name, color, mask) for name, color, mask in groups if any(mask)]
    figure = Figure((3.2 * layer_count + 2, 3.3 * len(grid)), layout="constrained")
    for panel, run in zip(figure.subplots(*grid.shape, squeeze=False).flat, grid.flat, strict=True):
        points = np.array(run["points"])
        handles = [panel.scatter(*points[mask].T, s=11, color=color, lw=0) for _, color, mask in groups]
        title = "Layer {layer}, purity {purity:.2f}\nperplexity {perplexity}, seed {seed}".format(**run)
        panel.set_title(title, fontsize=10)
        panel.set(xticks=[], yticks=[])
    figure.legend(handles, [name for name, _, _ in groups], loc="outside right upper", markerscale=2, fontsize=9)
    return figure


def _build_columns(eers: SplitEers) -> list[tuple[str, list[float]]]:
    """Return (title, EERs) for all forged clips, each label, each family, and the attacks with the most clips."""
    attacks = sorted(eers["attacks"].items(), key=lambda item: -item[1]["clips"])[:MAX_ATTACKS]
    labels = list(eers["labels"].items()) if len(eers["labels"]) > 1 else []
    families = [(f"family {name}", group) for name, group in eers["families"].items()][:MAX_ATTACKS]
    groups = [*labels, *families, *sorted(attacks)]
    columns = [(f"{_truncate_name(name)} ({row['clips']})", row["eer"]) for name, row in groups]
    return [("all", eers["overall"]), *columns]


def _truncate_name(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def _create_figure(column_count: int, row_count: int) -> Figure:
    size = _CELL_INCHES * max(column_count, 8) + 2.4, 0.75 * _CELL_INCHES * row_count + 1.4
    return Figure(size, layout="constrained")


def _draw_heatmap(panel: Axes, columns: list[tuple[str, list[float]]], max_value: float, decimals: int) -> AxesImage:
    titles, values = [title for title, _ in columns], np.transpose([column for _, column in columns])
    image = panel.imshow(values, cmap="viridis", vmin=0, vmax=max_value, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        color = "black" if value > 0.6 * max_value else "white"
        panel.text(column, row, f"{value:.{decimals}f}", ha="center", va="center", fontsize=7, color=color)
    panel.axvline(0.5, color="w")  # separates the aggregate column
    panel.set_xticks(range(len(titles)), titles, rotation=45, ha="right", rotation_mode="anchor", fontsize=8)
    panel.set(yticks=range(len(values)), ylabel="Layer")
    return image
