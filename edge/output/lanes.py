"""The report's plots for each channel, called lanes, and the scores of its spans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thinkomni.audio.timeline import Track
from thinkomni.edge.output.preview import COLUMN_COUNT
from thinkomni.result import ChannelResult, Result, Segment
from thinkomni.utils.intervals import FRAME_S


@dataclass(frozen=True)
class Marker:
    segment: Segment
    max_end: float  # the start of the lane's next marker; a short span is drawn wider, but not past this


@dataclass(frozen=True)
class Lane:
    name: str
    verdict: ChannelResult | None  # None if the channel was not examined
    waveform_points: str  # of an SVG polygon that is COLUMN_COUNT wide and 100 high
    score_points: str | None
    markers: list[Marker]


def build_lanes(result: Result, tracks: Sequence[Track], peaks: np.ndarray) -> list[Lane]:
    """Return a lane for each channel of `tracks`. `peaks` has the rows that `tracks` refers to."""
    verdicts = {(verdict.track, verdict.channel): verdict for verdict in result.channels}
    lanes = []
    for track_index, rows in enumerate(track.rows for track in tracks):
        track = track_index if len(tracks) > 1 else None
        for channel, row in enumerate(rows):
            side = f" ({('left', 'right')[channel]})" if len(rows) == 2 else ""
            name = describe_channel(track, channel if len(rows) > 1 else None) + side
            verdict = verdicts.get((track, channel))
            is_scored = not verdicts or (verdict is not None and verdict.score is not None)
            frame_scores = _get_frame_scores(result, track, channel) if is_scored else None
            lanes.append(
                Lane(
                    name,
                    verdict,
                    _format_polygon(50 - 48 * peaks[row], 50.5 + 48 * peaks[row]),
                    None if frame_scores is None else _format_score_polygon(frame_scores),
                    _build_markers(result, track, channel) if is_scored else [],
                )
            )
    return lanes


def describe_channel(track: int | None, channel: int | None) -> str:
    indices = {"track": track, "channel": channel}
    return ", ".join(f"{name} {index}" for name, index in indices.items() if index is not None)


def compute_span_score(result: Result, segment: Segment) -> float:
    """Return the mean frame score of `segment` on its channel. `Segment.score` is shared by the spans of a window."""
    frame_scores = _get_frame_scores(result, segment.track, segment.channel)
    # The single span of a fake channel includes its pauses, which have no frame score.
    if frame_scores is None or segment.end - segment.start >= result.duration:
        return segment.score
    first_index = min(round(segment.start / FRAME_S), len(frame_scores) - 1)
    return float(frame_scores[first_index : max(round(segment.end / FRAME_S), first_index + 1)].mean())


def _get_frame_scores(result: Result, track: int | None, channel: int | None) -> np.ndarray | None:
    """A channel of None stands for every channel of its track."""
    arrays = [
        frame_scores
        for (other_track, other_channel), frame_scores in result.channel_frames.items()
        if other_track == track and (None in (channel, other_channel) or other_channel == channel)
    ]
    return np.max(arrays, axis=0) if arrays else None


def _build_markers(result: Result, track: int | None, channel: int) -> list[Marker]:
    segments = [item for item in result.segments if item.track in (track, None) and item.channel in (channel, None)]
    segments.sort(key=lambda segment: segment.start)
    return list(map(Marker, segments, [*(segment.start for segment in segments[1:]), result.duration]))


def _format_score_polygon(frame_scores: np.ndarray) -> str:
    # Max pooling keeps a short forgery visible in a long recording.
    column_scores = np.maximum.reduceat(frame_scores, np.arange(COLUMN_COUNT) * len(frame_scores) // COLUMN_COUNT)
    return _format_polygon(100 - 100 * column_scores, np.full(COLUMN_COUNT, 100))


def _format_polygon(top: np.ndarray, bottom: np.ndarray) -> str:
    points = [*enumerate(top), *reversed(list(enumerate(bottom)))]
    return " ".join(f"{x},{y:.1f}" for x, y in points)
