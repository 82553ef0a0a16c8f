"""Describes a calibration: its thresholds, its error rates, and the targets that its data cannot support."""

from collections.abc import Sequence

from thinkomni.audio.condition import CONDITION_NAMES, Condition
from thinkomni.calibration.alerts import AlertFit
from thinkomni.calibration.thresholds import ScoredRecording, count_clips, count_required_recordings, format_lowest_rate
from thinkomni.inference.decision import MIN_LONG_DURATION_S, DecisionRule
from thinkomni.metrics import binomial_interval

_HEADER = ("condition", "real", "forged", "real below", "forged from", "false alarms", "misses", "inconclusive")


def describe_thresholds(
    recordings: Sequence[ScoredRecording], rule: DecisionRule, false_alarm_rate: float
) -> list[str]:
    """Return a table with a row for the short and for the long recordings of each condition, and then the warnings."""
    rows, warnings = [[*_HEADER, "detected (95% interval)"]], []
    for condition in CONDITION_NAMES:
        in_condition = [recording for recording in recordings if recording.condition == condition]
        for is_long in False, True:
            if not (group := [recording for recording in in_condition if recording.is_long == is_long]):
                continue
            name = f"{condition}, long" if is_long else condition
            rows.append([name, *_build_cells(group, rule, condition)])
            real_count = count_clips([recording for recording in group if not recording.is_forged])
            if 0 < real_count < count_required_recordings(false_alarm_rate):
                lowest_rate = format_lowest_rate(real_count)
                warnings.append(
                    f"{name}: too few real recordings ({real_count}); the lowest supported rate is {lowest_rate}"
                )
        if not rule.get_thresholds(condition).real:
            warnings.append(f"{condition}: too few forged recordings, so such audio is never labelled real")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + warnings


def describe_alerts(fit: AlertFit | None, alerts_per_hour: float) -> str:
    if fit is None:
        return f"stream: not calibrated, since no real recording lasts {MIN_LONG_DURATION_S:g} s"
    text = f"stream: alert threshold {fit.threshold:.4f}, {fit.alert_count} false alerts in {fit.duration / 60:.1f} min"
    if (lowest_rate := 3600 / fit.duration) > alerts_per_hour:
        return f"{text}; the lowest rate that this duration supports is {lowest_rate:.1f} an hour"
    return text


def _build_cells(group: Sequence[ScoredRecording], rule: DecisionRule, condition: Condition) -> list[str]:
    thresholds = rule.get_thresholds(condition, group[0].duration)
    real = [recording.score for recording in group if not recording.is_forged]
    forged = [recording.score for recording in group if recording.is_forged]
    detected = [score >= thresholds.forged for score in forged]
    interval = (
        " ({:.0%} to {:.0%})".format(*binomial_interval(sum(detected) / len(forged), len(forged))) if forged else ""
    )
    return [
        str(len(real)),
        str(len(forged)),
        f"{thresholds.real:.4f}",
        f"{thresholds.forged:.4f}",
        _format_fraction([score >= thresholds.forged for score in real]),
        _format_fraction([score < thresholds.real for score in forged]),
        _format_fraction(list(map(thresholds.is_inconclusive, real + forged))),
        _format_fraction(detected) + interval,
    ]


def _format_fraction(flags: Sequence[bool]) -> str:
    return f"{sum(flags) / len(flags):.1%}" if flags else "-"
