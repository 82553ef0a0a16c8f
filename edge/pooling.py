"""Score aggregation: combines the window results of a recording into one score, label and list of segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinkomni.audio.condition import DEFAULT_CONDITION, Condition
from thinkomni.inference.decision import MIN_SPAN_S, Classification, sigmoid
from thinkomni.result import Segment
from thinkomni.text.answer import Label
from thinkomni.utils.intervals import Span
from thinkomni.utils.iterables import group_by

FULLY_FAKE_FRACTION = 0.95  # minimum forged fraction of the speech for the label `fake`


@dataclass(frozen=True)
class WindowResult:
    classification: Classification
    start: float
    channel: int | None
    spans: tuple[Span, ...]  # in seconds from the start of the recording
    speech_s: float
    forged_s: float
    track: int | None = None
    speech_spans: tuple[Span, ...] = ()  # as `spans`
    condition: Condition = DEFAULT_CONDITION


@dataclass(frozen=True)
class AggregatedResult:
    label: Label
    score: float
    segments: tuple[Segment, ...]
    supporting_windows: list[WindowResult]  # those that determine `label`, so their rationales agree with it


def file_logit(window_logits: Sequence[float] | np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the log of the windows' mean odds, with the `weights` from `compute_window_weights`.

    The prior does not depend on duration, so each of n windows gets 1/n of the prior odds: one forged window in 100
    needs 100 times the odds, while 100 windows that agree need the same odds as a single window.
    """
    weights = np.ones(len(window_logits)) if weights is None else weights
    return float(np.logaddexp.reduce(np.asarray(window_logits, np.float64) + np.log(weights)) - np.log(weights.sum()))


def compute_window_weights(windows: Sequence[WindowResult]) -> np.ndarray:
    """Return the fraction of its speech that each window adds. Windows of one channel share their overlap equally."""
    speech_indices = (index for index, window in enumerate(windows) if window.speech_spans)
    indices_by_channel = group_by(speech_indices, lambda index: (windows[index].track, windows[index].channel))
    weights = np.ones(len(windows))
    for indices in indices_by_channel.values():
        edges = np.unique([span for index in indices for span in windows[index].speech_spans])
        lengths, window_counts = np.diff(edges), np.zeros(len(edges) - 1)
        # For each window, the indices of the intervals between `edges` that its speech covers.
        coverage = [
            np.concatenate([np.arange(*span) for span in np.searchsorted(edges, windows[index].speech_spans)])
            for index in indices
        ]
        np.add.at(window_counts, np.concatenate(coverage), 1)
        weights[indices] = [np.average(1 / window_counts[covered], weights=lengths[covered]) for covered in coverage]
    return weights


def aggregate_scores(windows: Sequence[WindowResult], threshold: float, duration: float) -> AggregatedResult:
    logits, weights = np.array([window.classification.logit for window in windows]), compute_window_weights(windows)
    score = float(sigmoid(file_logit(logits, weights)))
    forged_windows = [window for window in windows if window.classification.label != "real"]
    if score < threshold or not forged_windows:
        real_windows = [window for window in windows if window.classification.label == "real"]
        return AggregatedResult("real", score, (), real_windows)
    labels = np.array([window.classification.label for window in windows])
    is_mostly_fake = weights[labels == "fake"].sum() > weights.sum() / 2
    forged_s, speech_s = weights @ [(window.forged_s, window.speech_s) for window in windows]
    if is_mostly_fake and forged_s >= FULLY_FAKE_FRACTION * speech_s:
        channels, tracks = {window.channel for window in forged_windows}, {window.track for window in forged_windows}
        channel = channels.pop() if len(channels) == len(tracks) == 1 else None
        segment = Segment(0.0, duration, score, channel, tracks.pop() if len(tracks) == 1 else None)
        return AggregatedResult("fake", score, (segment,), forged_windows)
    min_logit = _find_min_logit(logits[labels != "real"], weights[labels != "real"] / weights.sum(), threshold)
    segments = tuple(
        replace(segment, end=min(segment.end, duration), score=min(float(sigmoid(segment.score)), score))
        for segment in _merge_window_spans(forged_windows)
        if segment.score >= min_logit
    )
    supporting_windows = [window for window in forged_windows if window.classification.logit >= min_logit]
    return AggregatedResult("partial", score, segments, supporting_windows)


def _find_min_logit(forged_logits: np.ndarray, weight_fractions: np.ndarray, threshold: float) -> float:
    """Return the k-th highest logit, for the largest k at which it has 1/w times the threshold odds.

    w is the sum of the `weight_fractions` of those k windows. If no k qualifies, use the closest. Otherwise one true
    forgery would admit every weak false alarm in the recording.
    """
    sorted_logits = forged_logits[order := np.argsort(-forged_logits)]
    adjusted_scores = sigmoid(sorted_logits + np.log(np.cumsum(weight_fractions[order])))
    return float(sorted_logits[np.flatnonzero(adjusted_scores >= min(threshold, adjusted_scores.max()))[-1]])


def _merge_window_spans(windows: Sequence[WindowResult]) -> list[Segment]:
    """Merge each channel's spans across window boundaries. A segment's `score` is its highest window logit."""
    spans = [
        Segment(*span, window.classification.logit, window.channel, window.track)
        for window in windows
        for span in window.spans
    ]
    max_gap_s = MIN_SPAN_S if len({window.start for window in windows}) > 1 else 0.0
    merged: list[Segment] = []
    last_index_by_channel: dict[tuple[int | None, int | None], int] = {}
    for span in sorted(spans, key=lambda span: (span.start, span.track or 0, span.channel or 0)):
        index = last_index_by_channel.get((span.track, span.channel))
        if index is not None and span.start <= (previous := merged[index]).end + max_gap_s:
            merged[index] = replace(previous, end=max(previous.end, span.end), score=max(previous.score, span.score))
        else:
            last_index_by_channel[span.track, span.channel] = len(merged)
            merged.append(span)
    return merged
