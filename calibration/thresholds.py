"""Threshold calibration: fits the two thresholds of each channel condition to the scores of labelled recordings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from thinkomni.audio.condition import CONDITION_NAMES, DEFAULT_CONDITION, Condition
from thinkomni.calibration.scores import MIN_SAMPLES_PER_CLASS
from thinkomni.errors import DataError
from thinkomni.inference.decision import MIN_LONG_DURATION_S, ConditionThresholds, DecisionRule

DEFAULT_FALSE_ALARM_RATE, DEFAULT_MISS_RATE = 0.03, 0.15
_EVEN_ODDS = 0.5


@dataclass(frozen=True)
class ScoredRecording:
    clip_index: int  # shared by the simulated copies of one clip
    is_forged: bool
    duration: float
    condition: Condition
    score: float

    @property
    def is_long(self) -> bool:
        return self.duration >= MIN_LONG_DURATION_S


def count_required_recordings(rate: float) -> int:
    """Return the fewest recordings from which a threshold can bound an error rate by `rate`."""
    return math.ceil(round(1 / rate, 9)) - 1


def format_lowest_rate(recording_count: int) -> str:
    """Return the lowest rate that `recording_count` recordings support, rounded up so that it is accepted."""
    scale = 10 ** (math.ceil(math.log10(recording_count + 1)) + 2)
    return f"{math.ceil(scale / (recording_count + 1)) / scale:g}"


def check_real_count(real_count: int, false_alarm_rate: float) -> None:
    if real_count < (required_count := count_required_recordings(false_alarm_rate)):
        hint = f"; the lowest rate that they support is {format_lowest_rate(real_count)}" if real_count else ""
        raise DataError(
            f"false_alarm_rate={false_alarm_rate:g} requires at least {required_count} real recordings, "
            f"got {real_count}{hint}"
        )


def calibrate_threshold(real_scores: Sequence[float], false_alarm_rate: float) -> float:
    """Return the lowest threshold that a new real recording reaches with probability <= `false_alarm_rate`.

    If `real_scores` are too few for that, the threshold is just above all of them.
    """
    ranked = sorted(real_scores, reverse=True)
    return min(math.nextafter(ranked[_count_allowed_errors(len(ranked), false_alarm_rate)], 1), 1.0) if ranked else 0.0


def fit_thresholds(
    recordings: Sequence[ScoredRecording],
    rule: DecisionRule,
    false_alarm_rate: float | None = None,
    miss_rate: float = DEFAULT_MISS_RATE,
) -> DecisionRule:
    """Return `rule` with thresholds for every condition. Its own `conditions` must be valid for these scores, or empty.

    Without `false_alarm_rate`, the default rate is an upper bound: thresholds that cross meet nearest to even odds.
    """
    rate = false_alarm_rate or DEFAULT_FALSE_ALARM_RATE
    real = [recording for recording in recordings if not recording.is_forged]
    forged = [recording for recording in recordings if recording.is_forged]
    conditions = {}
    for condition in CONDITION_NAMES:
        real_threshold = _fit_real_threshold(forged, condition, rule, miss_rate)
        in_condition = [recording for recording in real if recording.condition == condition]
        short = [recording for recording in in_condition if not recording.is_long]
        threshold = _fit_forged_threshold(short if _supports_rate(short, rate) else in_condition, rate)
        previous = rule.conditions.get(condition) or ConditionThresholds(forged=0)
        if not (is_supported := _supports_rate(in_condition, rate)):
            threshold = max(threshold, _fit_forged_threshold(real, rate), previous.forged)
        if false_alarm_rate is None:
            threshold = max(threshold, min(_EVEN_ODDS, real_threshold or _EVEN_ODDS) if is_supported else _EVEN_ODDS)
        long = [recording for recording in in_condition if recording.is_long]
        long_threshold = max(
            _fit_forged_threshold(long, rate), 0 if _supports_rate(long, rate) else previous.long_forged
        )
        conditions[condition] = ConditionThresholds(forged=threshold, real=real_threshold, long_forged=long_threshold)
    return rule.model_copy(update={"threshold": conditions[DEFAULT_CONDITION].forged, "conditions": conditions})


def disable_other_bandwidths(recordings: Sequence[ScoredRecording], rule: DecisionRule) -> DecisionRule:
    """Make every score inconclusive in a bandwidth that no real recording has."""
    measured = {recording.condition.removesuffix("_noisy") for recording in recordings if not recording.is_forged}
    conditions = {
        condition: fitted if condition.removesuffix("_noisy") in measured else ConditionThresholds(forged=1, real=0)
        for condition, fitted in rule.conditions.items()
    }
    return rule.model_copy(update={"conditions": conditions})


def count_clips(recordings: Sequence[ScoredRecording]) -> int:
    return len({recording.clip_index for recording in recordings})


def _fit_real_threshold(
    forged: Sequence[ScoredRecording], condition: Condition, rule: DecisionRule, miss_rate: float
) -> float | None:
    in_condition = [recording for recording in forged if recording.condition == condition]
    if count_clips(in_condition) >= MIN_SAMPLES_PER_CLASS and _supports_rate(in_condition, miss_rate):
        ranked = sorted(recording.score for recording in in_condition)
        return ranked[_count_allowed_errors(len(ranked), miss_rate)]
    if condition in rule.conditions and rule.conditions[condition].real is not None:
        return rule.conditions[condition].real
    # With only real recordings, a rule that had a single threshold keeps a single one.
    return 0.0 if count_clips(forged) >= MIN_SAMPLES_PER_CLASS else None


def _fit_forged_threshold(real: Sequence[ScoredRecording], rate: float) -> float:
    return calibrate_threshold([recording.score for recording in real], rate)


def _supports_rate(recordings: Sequence[ScoredRecording], rate: float) -> bool:
    return count_clips(recordings) >= count_required_recordings(rate)


def _count_allowed_errors(recording_count: int, rate: float) -> int:
    """A new recording is equally likely to fall in each of the `recording_count` + 1 gaps between the sorted scores."""
    return min(max(math.floor(round(rate * (recording_count + 1), 9)) - 1, 0), recording_count - 1)
