"""Operations on time spans, in seconds."""

import math
from collections.abc import Iterable

import numpy as np

Span = tuple[float, float]

FRAME_S = 0.02


def to_centiseconds(seconds: float) -> int:
    """Round down to whole centiseconds, ignoring floating-point error."""
    return math.floor(round(seconds * 100, 6))


def merge_spans(spans: Iterable[Span], gap: float = 0.0) -> list[Span]:
    """Sort the spans, drop empty ones, and merge those at most `gap` seconds apart."""
    merged: list[Span] = []
    for start, end in sorted(span for span in spans if span[1] > span[0]):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def get_total_duration(spans: Iterable[Span]) -> float:
    """Return the duration of the union of `spans`."""
    return sum(end - start for start, end in merge_spans(spans))


def clip_spans(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    """Return the intersection of `spans` with [`start`, `end`], with times relative to `start`."""
    return merge_spans((max(span[0], start) - start, min(span[1], end) - start) for span in spans)


def compute_iou(first: Iterable[Span], second: Iterable[Span]) -> float:
    """Return the intersection over union of two sets of spans, or 1 if both are empty."""
    first, second = list(first), list(second)
    union = get_total_duration(first + second)
    return max(get_total_duration(first) + get_total_duration(second) - union, 0.0) / union if union else 1.0


def to_frame_mask(spans: Iterable[Span], frame_count: int, hop_s: float = FRAME_S) -> np.ndarray:
    """Return a boolean mask of the frames that overlap any span."""
    mask = np.zeros(frame_count, bool)
    for start, end in spans:
        # Round first, because 0.06 / 0.02 = 2.9999... would select the previous frame.
        mask[max(math.floor(round(start / hop_s, 6)), 0) : max(math.ceil(round(end / hop_s, 6)), 0)] = True
    return mask


def find_runs(mask: np.ndarray) -> list[tuple[int, int]]:
    """Return the start index and the exclusive end index of each run of true values."""
    edges = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=0, append=0)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
