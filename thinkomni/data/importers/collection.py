"""Collect imported rows into one clip per recording and channel."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from thinkomni.manifest import Clip, check_span
from thinkomni.utils.intervals import FRAME_S, Span, clip_spans, get_total_duration, merge_spans

LABELLED_SPAN_KEY = "labelled span"
"""The key of the `Span` in a row that labels only part of its recording. Other rows may label other parts."""

_FIRST_VALUE_FIELDS = ("source", "family", "speaker", "language", "transcript", "split")


@dataclass(frozen=True)
class _Row:
    clip: Clip
    location: str
    span: Span | None


class ClipCollection:
    def __init__(self) -> None:
        self._rows: dict[Path, dict[int | None, list[_Row]]] = defaultdict(dict)

    def add_row(self, clip: Clip, location: str, span: Span | None) -> None:
        """Raise ValueError if an earlier row labels the same audio."""
        if span:
            check_span(span, clip.duration)
        row, rows_by_channel = _Row(clip, location, span), self._rows[clip.audio]
        for channel, earlier_rows in rows_by_channel.items():
            if None in (channel, clip.channel) or channel == clip.channel:
                for earlier_row in earlier_rows:
                    _check_compatible(row, earlier_row)
        rows_by_channel.setdefault(clip.channel, []).append(row)

    def get_location(self, clip: Clip) -> str:
        return self._rows[clip.audio][clip.channel][0].location

    def build_clips(self) -> list[Clip]:
        groups = (rows for rows_by_channel in self._rows.values() for rows in rows_by_channel.values())
        return [_relabel_if_fully_fake(_merge_clips([row.clip for row in rows])) for rows in groups]


def _check_compatible(row: _Row, earlier_row: _Row) -> None:
    clip, earlier_clip = row.clip, earlier_row.clip
    if not (row.span and earlier_row.span and clip.channel == earlier_clip.channel):
        raise ValueError(f"{clip.audio} already has a label, at {earlier_row.location}")
    if clip.label != earlier_clip.label and get_total_duration(clip_spans([row.span], *earlier_row.span)) > FRAME_S:
        span_text = f"{row.span[0]:g}-{row.span[1]:g}"
        raise ValueError(f"span {span_text} overlaps a span with the opposite label, at {earlier_row.location}")
    if clip.split and earlier_clip.split and clip.split != earlier_clip.split:
        raise ValueError(f"split {clip.split!r} differs from {earlier_clip.split!r}, at {earlier_row.location}")


def _merge_clips(clips: list[Clip]) -> Clip:
    """Join the spans and generators. Any other field takes its first value, preferring the forged rows."""
    if len(clips) == 1:
        return clips[0]
    clips = sorted(clips, key=lambda clip: clip.label == "real")
    values = {name: next(filter(None, (getattr(clip, name) for clip in clips)), None) for name in _FIRST_VALUE_FIELDS}
    generator = "+".join(sorted({clip.generator for clip in clips if clip.generator and clip.label == clips[0].label}))
    segments = tuple(merge_spans(span for clip in clips for span in clip.segments))
    return replace(clips[0], segments=segments, generator=generator or None, **values)  # type: ignore[arg-type]


def _relabel_if_fully_fake(clip: Clip) -> Clip:
    """Corpora describe a fully fake clip as a partial one whose spans cover its entire duration."""
    if clip.label == "partial" and get_total_duration(clip.segments) >= clip.duration - FRAME_S:
        return replace(clip, label="fake", segments=((0.0, clip.duration),))
    return clip
