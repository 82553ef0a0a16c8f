"""The accuracy and cost frontier: benchmark several encoder depths or checkpoints, and mark the Pareto set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thinkomni.benchmarks.harness.compare import BenchmarkOptions, resolve_model, run_benchmark
from thinkomni.benchmarks.harness.result_rows import BenchmarkRow
from thinkomni.errors import ModelError

METRIC_LABELS = {"strict_map": "strict mAP (%)", "paper_map": "paper mAP (%)", "eer": "EER (%)"}
COST_KEYS = {"latency": "latency_p50_s", "memory": "peak_memory_gib"}
_MAXIMIZED_KEYS = ("strict_map", "paper_map")


@dataclass(frozen=True)
class Objectives:
    """The two row keys whose trade-off defines the Pareto set."""

    x_key: str
    y_key: str

    @property
    def has_metric(self) -> bool:
        return self.y_key in METRIC_LABELS


def select_objectives(
    rows: Sequence[Mapping[str, Any]], metric: str = "strict_map", cost: str = "latency"
) -> Objectives:
    """If no row has `metric`, as with random weights, the objectives are latency and memory."""
    if any(row.get(metric) is not None for row in rows):
        return Objectives(COST_KEYS[cost], metric)
    return Objectives(COST_KEYS["latency"], COST_KEYS["memory"])


def run_models(
    options: BenchmarkOptions, work_directory: Path, checkpoints: Sequence[Path], encoder_depths: Sequence[int]
) -> list[BenchmarkRow]:
    """Run `options` for each of `checkpoints` or `encoder_depths`. Several models get a suffix on their rows' names."""
    if len(checkpoints) > 1 and options.bundles:
        raise ModelError(f"--bundle requires a single --checkpoint, got {len(checkpoints)}")
    runs = {
        f"-{index}-{path.resolve().name}": replace(options, checkpoint=path)
        for index, path in enumerate(checkpoints, 1)
    }
    if encoder_depths:
        base_options = next(iter(runs.values()), options)
        runs = {f"-L{depth}": replace(base_options, encoder_depth=depth) for depth in encoder_depths}
    runs = runs if len(runs) > 1 else {"": next(iter(runs.values()), options)}
    for run_options in runs.values() if len(runs) > 1 else ():
        resolve_model(run_options)  # an invalid model must not end the run after hours of timing
    return [
        {**row, "name": row["name"] + suffix}
        for suffix, run_options in runs.items()
        for row in run_benchmark(run_options, work_directory)
    ]


def mark_pareto_set(rows: Sequence[BenchmarkRow], objectives: Objectives) -> list[BenchmarkRow]:
    """Set `pareto` in each row that has both objectives: whether no comparable row is better in one and worse in none.

    Rows are comparable if they have the same clip duration. Without a metric they also need the same mode, because
    `scan` is always the cheapest.
    """

    def get_costs(row: Mapping[str, Any]) -> tuple[float, float] | None:
        x, y = row.get(objectives.x_key), row.get(objectives.y_key)
        return None if x is None or y is None else (x, -y if objectives.y_key in _MAXIMIZED_KEYS else y)

    def get_group(row: BenchmarkRow) -> tuple[object, ...]:
        return row.get("clip_s"), None if objectives.has_metric else row["mode"]

    marked_rows = []
    for row in rows:
        if costs := get_costs(row):
            rivals = filter(None, (get_costs(other) for other in rows if get_group(other) == get_group(row)))
            is_dominated = any(rival != costs and rival[0] <= costs[0] and rival[1] <= costs[1] for rival in rivals)
            row = {**row, "pareto": not is_dominated}
        marked_rows.append(row)
    return marked_rows
