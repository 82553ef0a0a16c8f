"""Alignment of a recording's audio tracks on one clock, with silence in their gaps."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from thinkomni.audio.demuxing import TimedFrame
from thinkomni.audio.resampling import SAMPLE_RATE, Resampler
from thinkomni.utils.intervals import Span

_MAX_SKEW_SAMPLES = 30 * SAMPLE_RATE  # a track that lags another by more has a gap; muxers interleave within 10 s
_SILENT_BLOCK_SAMPLES = 4 * SAMPLE_RATE
_ROUNDING_ERROR_S = 1e-3


@dataclass
class Track:
    """One audio track of a recording. Both lists grow during decoding, ahead of the blocks that they describe."""

    rows: list[int] = field(default_factory=list)  # the row of each of its channels in a block
    gaps: list[Span] = field(default_factory=list)  # sorted spans that have no audio

    def find_gaps(self, start_s: float, end_s: float) -> list[Span]:
        """Return the gaps that overlap the span from `start_s` to `end_s`."""
        first_index = bisect_right(self.gaps, start_s, key=lambda gap: gap[1])
        return self.gaps[first_index : bisect_right(self.gaps, end_s, key=lambda gap: gap[0])]


@dataclass
class _TrackBuffer:
    track: Track
    resampler: Resampler
    blocks: list[np.ndarray] = field(default_factory=list)
    sample_count: int = 0  # includes the samples that were already removed from `blocks`
    frame_end_s: float = 0.0

    def extend(self, blocks: Iterable[np.ndarray]) -> None:
        for block in blocks:
            self.blocks.append(block)
            self.sample_count += block.shape[1]

    def pad_to(self, sample_count: int) -> None:
        self.extend(self.resampler.flush())
        if sample_count > self.sample_count:
            gaps, start_s = self.track.gaps, self.sample_count / SAMPLE_RATE
            if gaps and gaps[-1][1] == start_s:
                start_s = gaps.pop()[0]
            gaps.append((start_s, sample_count / SAMPLE_RATE))
            self.extend([np.zeros((1, sample_count - self.sample_count), np.float32)])

    def pop_samples(self, sample_count: int) -> np.ndarray:
        block_count = int(np.searchsorted(np.cumsum([block.shape[1] for block in self.blocks]), sample_count)) + 1
        samples = concatenate_blocks(self.blocks[:block_count])
        self.blocks[:block_count] = [samples[:, sample_count:]] if samples.shape[1] > sample_count else []
        return samples[:, :sample_count]


class TrackAligner:
    """Converts interleaved frames to 16 kHz blocks with one row per channel of each track.

    The row count grows if a track gains channels, or if a concatenated file has more tracks.
    """

    def __init__(self, name: str) -> None:
        self._name, self._sample_count, self._row_count = name, 0, 0
        self._buffers: list[_TrackBuffer] = []
        self.tracks: list[Track] = []

    def add_frame(self, timed_frame: TimedFrame, track_count: int) -> Iterator[np.ndarray]:
        while len(self.tracks) < track_count:
            self.tracks.append(track := Track(gaps=[(0.0, self._sample_count / SAMPLE_RATE)][: self._sample_count]))
            self._buffers.append(_TrackBuffer(track, Resampler(self._name), sample_count=self._sample_count))
        buffer = self._buffers[timed_frame.track]
        if timed_frame.start_s > buffer.frame_end_s + _ROUNDING_ERROR_S:
            gap_end = round(timed_frame.start_s * SAMPLE_RATE)
            for sample_count in [*range(buffer.sample_count, gap_end, _SILENT_BLOCK_SAMPLES), gap_end]:
                buffer.pad_to(sample_count)
                yield from self._pop_aligned(buffer.sample_count - _MAX_SKEW_SAMPLES)
        buffer.frame_end_s = timed_frame.end_s
        for block in buffer.resampler.resample_frame(timed_frame.frame):
            if track_count == 1 and len(block) == self._row_count:  # a single track needs no buffering
                self._sample_count = buffer.sample_count = buffer.sample_count + block.shape[1]
                yield block
            else:
                buffer.extend([block])
                yield from self._pop_aligned(buffer.sample_count - _MAX_SKEW_SAMPLES)

    def flush(self) -> Iterator[np.ndarray]:
        for buffer in self._buffers:
            buffer.extend(buffer.resampler.flush())
        if self._buffers:
            yield from self._pop_aligned(max(buffer.sample_count for buffer in self._buffers))

    def _pop_aligned(self, min_sample_count: int) -> Iterator[np.ndarray]:
        """Yield the samples that all tracks have, after padding each track to `min_sample_count`."""
        for buffer in self._buffers:
            if buffer.sample_count < min_sample_count:
                buffer.pad_to(min_sample_count)
        if not (sample_count := min(buffer.sample_count for buffer in self._buffers) - self._sample_count):
            return
        self._sample_count += sample_count
        track_samples = [buffer.pop_samples(sample_count) for buffer in self._buffers]
        for track, samples in zip(self.tracks, track_samples, strict=True):
            while len(track.rows) < len(samples):
                track.rows.append(self._row_count)
                self._row_count += 1
        block = np.zeros((self._row_count, sample_count), np.float32)
        for track, samples in zip(self.tracks, track_samples, strict=True):
            block[track.rows if len(samples) == 1 else track.rows[: len(samples)]] = samples
        yield block


def concatenate_blocks(blocks: list[np.ndarray]) -> np.ndarray:
    """Concatenate [channels, samples] `blocks`. Channels that a block lacks are silent in it."""
    if len(blocks) == 1:
        return blocks[0]
    row_count = max(map(len, blocks))
    return np.hstack(
        [np.pad(block, ((0, row_count - len(block)), (0, 0))) if len(block) < row_count else block for block in blocks]
    )
