"""The effect of the decision threshold: relabelling results, the error counts at each threshold, and the errors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from thinkomni import metrics
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.result import Result
from thinkomni.workflows.evaluate_report import (
    ERROR_KINDS,
    FAILED,
    FORGED_LABELS,
    INCONCLUSIVE,
    NO_ANSWER,
    PREDICTED_LABELS,
    ThresholdRow,
    WrongClip,
)

_THRESHOLDS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_MAX_CURRENT_THRESHOLDS = 8  # another system's predictions may have a threshold per clip


def apply_threshold(result: Result | None, threshold: float) -> Result | None:
    """Return `result` with the label that its score has at `threshold`.

    A result that becomes forged is `fake`, because it has no segments.
    """
    if not result or result.label not in PREDICTED_LABELS:
        return result
    if result.score is None:
        raise DataError(f"--threshold requires a score for every prediction, but {result.audio} has none")
    real_threshold = min(_get_real_threshold(result), threshold)
    result = replace(result, threshold=threshold, real_threshold=real_threshold)
    if (score := cast(float, result.score)) >= threshold:
        return result if result.label in FORGED_LABELS else replace(result, label="fake", segments=())
    return replace(result, label="real" if score < real_threshold else "inconclusive", segments=())


def _get_real_threshold(result: Result | None) -> float:
    """Return the lowest score that is inconclusive unless it is forged, or infinity if there is no such score."""
    if not result:
        return math.inf
    if result.real_threshold is not None and result.real_threshold != result.threshold:
        return result.real_threshold
    return 0.0 if result.label == INCONCLUSIVE else math.inf


def count_errors_by_threshold(
    is_real: np.ndarray, scores: np.ndarray, results: Sequence[Result | None], has_intervals: bool
) -> list[ThresholdRow]:
    """Return the outcome of `apply_threshold` at fixed thresholds and at those that produced `results`."""
    current = {result.threshold for result in results if result and result.threshold}
    current = current if len(current) <= _MAX_CURRENT_THRESHOLDS else set()
    real_thresholds = np.array(list(map(_get_real_threshold, results)))
    rows = []
    for threshold in sorted({*_THRESHOLDS, *current}):
        is_forged = scores >= threshold
        is_inconclusive = ~is_forged & (scores >= real_thresholds)
        errors = {"false_alarm": is_forged[is_real], "miss": (~is_forged & ~is_inconclusive)[~is_real]}
        rates = {name: float(mask.mean()) for name, mask in errors.items() if mask.size}
        intervals = {name: metrics.binomial_interval(rate, errors[name].size) for name, rate in rates.items()}
        row: dict[str, object] = {"threshold": threshold, "current": threshold in current}
        row |= {f"{name}_count": int(mask.sum()) for name, mask in (errors | {INCONCLUSIVE: is_inconclusive}).items()}
        row |= {name: round(100 * rates[name], 2) if name in rates else None for name in errors}
        bounds = {name: np.round(100 * pair, 2).tolist() for name, pair in intervals.items() if has_intervals}
        rows.append(cast(ThresholdRow, {**row, "intervals": bounds}))
    return rows


def list_wrong_clips(clips: Sequence[Clip], results: Sequence[Result | None]) -> list[WrongClip]:
    """Return the misclassified clips by kind of error, the most confident first. Inconclusive clips are omitted."""
    rows: list[WrongClip] = []
    for clip, result in zip(clips, results, strict=True):
        predicted, score = (str(result.label), result.score) if result else (FAILED, None)
        if kind := _classify_error(clip.label, predicted):
            rows.append(
                WrongClip(
                    kind=kind,
                    audio=str(clip.audio),
                    channel=clip.channel,
                    label=clip.label,
                    predicted=predicted,
                    score=None if score is None else float(score),
                )
            )

    def get_rank(row: WrongClip) -> tuple[int, float]:
        return ERROR_KINDS.index(row["kind"]), (row["score"] or 0.0) * (1 if row["kind"] == "miss" else -1)

    return sorted(rows, key=get_rank)


def _classify_error(label: str, predicted: str) -> str | None:
    if predicted in (label, INCONCLUSIVE):
        return None
    if predicted == NO_ANSWER:
        return NO_ANSWER
    if predicted in FORGED_LABELS:
        return "false_alarm" if label == "real" else "wrong_class"
    return None if label == "real" else "miss"
