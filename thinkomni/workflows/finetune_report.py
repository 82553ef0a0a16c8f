"""The before-and-after comparison of `finetune`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from thinkomni.manifest import Clip
from thinkomni.utils.tables import Estimate, Table
from thinkomni.workflows.evaluate_score import BOOTSTRAP_ROUNDS, Results, compare_results, summarize_system

HELD_OUT, SIMULATED, PACKAGED = "held-out calls", "held-out real calls and simulated forgeries", "packaged clips"
_METRIC_TITLES = {"eer": "EER", "false_alarm": "false alarms", "miss": "misses", "inconclusive": "inconclusive"}

Outcome = Literal["better", "uncertain", "no_better"]
_OUTCOME_TEXTS: dict[Outcome, str] = {
    "better": "The adapted model is better: its EER on the {title} is lower, by more than chance explains.",
    "uncertain": "The adapted model is not shown to be better: its EER on the {title} is lower, but the interval of "
    "the change includes 0. More calls would settle it.",
    "no_better": "The adapted model is no better: its EER on the {title} is not lower. Keep the initial model, and "
    "fit its thresholds with 'thinkomni calibrate'.",
}


@dataclass(frozen=True)
class Comparison:
    """Each of `before`, `after` and `change` has percentages by metric name, and their `intervals`."""

    real_count: int
    forged_count: int
    before: Mapping[str, Any]
    after: Mapping[str, Any]
    change: Mapping[str, Any]

    @classmethod
    def compute(cls, clips: Sequence[Clip], before: Results, after: Results) -> Self:
        real_count = sum(clip.label == "real" for clip in clips)
        first, second = (summarize_system(clips, results, BOOTSTRAP_ROUNDS, 0) for results in (before, after))
        return cls(real_count, len(clips) - real_count, first, second, compare_results(clips, after, before))

    @property
    def outcome(self) -> Outcome:
        if self.change["eer"] is None or self.change["eer"] >= 0:
            return "no_better"
        return "better" if self.change["intervals"]["eer"][1] < 0 else "uncertain"

    def format_text(self) -> str:
        columns = self.before, self.after, self.change
        rows = [
            [title, *(Estimate(column[name], column["intervals"].get(name)) for column in columns)]
            for name, title in _METRIC_TITLES.items()
        ]
        return Table(["%, [95% interval]", "before", "after", "change"], rows).format_text()


def get_deciding_title(comparisons: Mapping[str, Comparison]) -> str:
    """`SIMULATED` is present only if the held-out calls have too few forgeries to decide."""
    return SIMULATED if SIMULATED in comparisons else HELD_OUT


def format_comparisons(comparisons: Mapping[str, Comparison]) -> str:
    tables = [
        f"{title}: {comparison.real_count} real, {comparison.forged_count} forged\n{comparison.format_text()}"
        for title, comparison in comparisons.items()
    ]
    title = get_deciding_title(comparisons)
    notes = [_OUTCOME_TEXTS[comparisons[title].outcome].format(title=title)]
    if title == SIMULATED:
        notes.append(
            "The simulated forgeries were made like the training clips, so expect more misses on real attacks."
        )
    if (increase := comparisons[PACKAGED].change["eer"]) and increase > 0:
        notes.append(f"Its EER on the {PACKAGED} rose by {increase:.1f} points: use it only on audio like your calls.")
    return "\n\n".join([*tables, "\n".join(notes)])
