"""Applies the calibrated thresholds to each channel, and combines the channels into the recording's verdict."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from thinkomni.audio.condition import Condition, describe_condition
from thinkomni.edge.pooling import WindowResult, aggregate_scores
from thinkomni.inference.decision import DecisionRule, Thresholds
from thinkomni.result import ChannelResult, ResultLabel, Segment

ChannelKey = tuple[int | None, int]  # the track, as in `Segment`, and the channel within it


@dataclass(frozen=True)
class Verdict:
    label: ResultLabel
    score: float
    condition: Condition
    thresholds: Thresholds
    segments: tuple[Segment, ...] = ()  # empty unless the label is "fake" or "partial"
    supporting_windows: Sequence[WindowResult] = ()  # those whose rationales agree with `label`
    reason: str | None = None


def group_by_channel(
    windows: Sequence[WindowResult], keys: Iterable[ChannelKey]
) -> dict[ChannelKey, list[WindowResult]]:
    """Return the windows of each of `keys` that has speech. A window of duplicate channels belongs to all of them."""
    groups = {key: [window for window in windows if _is_on_channel(window, key)] for key in keys}
    return {key: group for key, group in groups.items() if group}


def find_dominant_condition(windows: Sequence[WindowResult]) -> Condition:
    speech_s: dict[Condition, float] = defaultdict(float)
    for window in windows:
        speech_s[window.condition] += window.speech_s
    return max(sorted(speech_s), key=speech_s.__getitem__)


def decide_recording(
    windows: Sequence[WindowResult], keys: Sequence[ChannelKey], rule: DecisionRule, duration: float
) -> tuple[Verdict, tuple[ChannelResult, ...]]:
    """Return the recording's verdict, and a result for each of `keys`. `windows` must not be empty."""
    groups = group_by_channel(windows, keys)
    verdicts = {key: _decide_windows(group, rule, duration) for key, group in groups.items()}
    if rule.conditions:
        verdict = _combine_channels([_name_channel(key, groups[key], verdicts[key]) for key in groups])
    else:  # the threshold of such a rule was fitted on scores that pool all channels
        verdict = _decide_windows(windows, rule, duration)
        verdicts = {key: _reconcile_channel(key, channel, verdict) for key, channel in verdicts.items()}
    return verdict, tuple(_to_channel_result(key, verdicts.get(key)) for key in keys)


def _is_on_channel(item: WindowResult | Segment, key: ChannelKey) -> bool:
    return item.track in (key[0], None) and item.channel in (key[1], None)


def _decide_windows(windows: Sequence[WindowResult], rule: DecisionRule, duration: float) -> Verdict:
    condition = find_dominant_condition(windows)
    thresholds = rule.get_thresholds(condition, duration)
    aggregated = aggregate_scores(windows, thresholds.forged, duration)
    label, score = aggregated.label, aggregated.score
    if label != "real":
        return Verdict(label, score, condition, thresholds, aggregated.segments, aggregated.supporting_windows)
    if rule.conditions and score >= thresholds.forged:
        # No window is forged, so the score comes from one whose condition has a higher threshold.
        condition = max(windows, key=lambda window: window.classification.logit).condition
        thresholds = rule.get_thresholds(condition, duration)
    if thresholds.is_inconclusive(score):
        return Verdict("inconclusive", score, condition, thresholds, reason=_describe_reason(condition, thresholds))
    real_windows = [window for window in aggregated.supporting_windows if not window.classification.is_inconclusive]
    return Verdict("real", score, condition, thresholds, supporting_windows=real_windows)


def _describe_reason(condition: Condition, thresholds: Thresholds) -> str:
    audio = describe_condition(condition)
    if thresholds == (0, 1):
        return f"the model was not calibrated on {audio}"
    if not thresholds.real:
        return f"the model was calibrated on too few forgeries in {audio} to classify it as real"
    return f"in {audio}, both real and forged speech score from {thresholds.real:.3g} to {thresholds.forged:.3g}"


def _combine_channels(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the verdict of the most suspect channel, with the segments and windows of all that agree with it."""
    decisive = max(verdicts, key=lambda verdict: (_get_severity(verdict), verdict.score))
    agreeing = [verdict for verdict in verdicts if _get_severity(verdict) == _get_severity(decisive)]
    is_partial = decisive.label == "fake" and any(verdict.label != "fake" for verdict in verdicts)
    # Duplicate channels report the same segment, possibly with different scores.
    all_segments = (segment for verdict in agreeing for segment in verdict.segments)
    segments = {
        (segment.start, segment.track or 0, segment.channel or 0, segment.end): segment
        for segment in sorted(all_segments, key=lambda segment: segment.score)
    }
    return replace(
        decisive,
        label="partial" if is_partial else decisive.label,
        segments=tuple(segments[key] for key in sorted(segments)),
        supporting_windows=[window for verdict in agreeing for window in verdict.supporting_windows],
    )


def _get_severity(verdict: Verdict) -> int:
    return {"real": 0, "inconclusive": 1}.get(verdict.label, 2)


def _name_channel(key: ChannelKey, windows: Sequence[WindowResult], verdict: Verdict) -> Verdict:
    """Restrict the one segment of a fake channel to it, unless all its windows are duplicates of other channels."""
    if verdict.label != "fake" or all(window.channel is None for window in windows):
        return verdict
    return replace(verdict, segments=(replace(verdict.segments[0], channel=key[1]),))


def _reconcile_channel(key: ChannelKey, channel: Verdict, recording: Verdict) -> Verdict:
    """Make a channel forged if and only if one of the recording's segments is on it."""
    segment_scores = [segment.score for segment in recording.segments if _is_on_channel(segment, key)]
    score = min(channel.score, recording.score)
    if not segment_scores:
        return replace(channel, label="real", score=min(score, math.nextafter(channel.thresholds.forged, 0)))
    if channel.label == "real":
        return replace(channel, label="partial", score=max(segment_scores))
    return replace(channel, score=score)


def _to_channel_result(key: ChannelKey, verdict: Verdict | None) -> ChannelResult:
    track, channel = key
    if verdict is None:
        return ChannelResult(channel, "no_speech", None, track)
    return ChannelResult(channel, verdict.label, verdict.score, track, verdict.condition)
