"""Splits a recording into overlapping windows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from thinkomni.audio.io import MAX_CHANNELS, SAMPLE_RATE, DecodedBlocks
from thinkomni.audio.timeline import Track, concatenate_blocks
from thinkomni.errors import AudioError
from thinkomni.inference.features import ACOUSTIC_HOP
from thinkomni.utils.intervals import FRAME_S, Span, clip_spans

MIN_DURATION_S = 0.25
OVERLAP_FRACTION = 0.1


@dataclass(frozen=True)
class WindowTrack:
    index: int | None  # None if the recording has only one track
    rows: dict[int, int]  # for each selected channel, its row in the window's samples
    has_all_channels: bool  # False if the selection excludes some
    gaps: list[Span]  # in seconds from the start of the window


@dataclass(frozen=True)
class AudioWindow:
    start_sample: int  # aligned to a 20 ms frame
    samples: np.ndarray  # [channels, samples]
    tracks: list[WindowTrack]
    is_entire_recording: bool
    rescores_spans: bool


def validate_channels(channels: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return the sorted distinct indices in `channels`. None selects all channels."""
    if channels is None:
        return None
    indices = list(channels) if isinstance(channels, Iterable) else []
    if not indices or not all(isinstance(index, int | np.integer) and 0 <= index < MAX_CHANNELS for index in indices):
        raise AudioError(f"channels must be a list of indices from 0 to {MAX_CHANNELS - 1}, got {channels!r}")
    return tuple(sorted(set(map(int, indices))))


def parse_channels(text: str) -> tuple[int, ...] | None:
    """Parse comma-separated indices. Raise ValueError for any other text."""
    try:
        return validate_channels([int(index) for index in text.split(",")])
    except (ValueError, AudioError):
        raise ValueError(f"expected indices from 0 to {MAX_CHANNELS - 1}, got {text!r}") from None


class WindowSplitter:
    """Buffers less than two windows. The window positions do not depend on the sizes of the input blocks."""

    def __init__(self, window_s: float, channels: Sequence[int] | None = None) -> None:
        self._selected_channels = validate_channels(channels)
        self._examined_channels: set[tuple[int | None, int]] = set()
        self._window_size = round(window_s * SAMPLE_RATE)
        self._hop = round(window_s * (1 - OVERLAP_FRACTION) / FRAME_S) * ACOUSTIC_HOP
        # Spans are rescored only in a recording that is longer than one window by at least the overlap.
        self._min_rescored_size = 2 * self._window_size - self._hop
        self.tracks: list[Track] = []  # empty for arrays, which have one track without gaps
        self._buffer: list[np.ndarray] = []
        self._buffer_start = self._next_start = self.sample_count = 0

    @property
    def duration(self) -> float:
        return self.sample_count / SAMPLE_RATE

    @property
    def examined_channels(self) -> list[tuple[int | None, int]]:
        """The track and channel indices of the windows so far."""
        return sorted(self._examined_channels, key=lambda key: (key[0] or 0, key[1]))

    def bind_tracks(self, blocks: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Adopt the tracks of a decoded file, and return the blocks to feed."""
        if not isinstance(blocks, DecodedBlocks):
            return blocks
        self.tracks = blocks.tracks
        return blocks.unmixed_blocks

    def feed(self, block: np.ndarray) -> Iterator[AudioWindow]:
        self._buffer.append(block)
        self.sample_count += block.shape[1]
        if self.sample_count >= self._min_rescored_size:
            yield from self._pop_windows()

    def flush(self) -> Iterator[AudioWindow]:
        yield from self._pop_windows()
        yield from self.get_trailing_window()

    def get_trailing_window(self, duration_s: float | None = None) -> Iterator[AudioWindow]:
        """Yield the last `duration_s` (default: one window) of the input, unless the input is under MIN_DURATION_S."""
        size = min(round(duration_s * SAMPLE_RATE), self._window_size) if duration_s else self._window_size
        start = max(-((size - self.sample_count) // ACOUSTIC_HOP) * ACOUSTIC_HOP, 0)
        if self.duration >= MIN_DURATION_S:
            is_long = self.sample_count >= self._min_rescored_size
            yield self._build_window(start, rescores_spans=is_long or bool(duration_s and start))

    def split(self, blocks: Iterable[np.ndarray]) -> Iterator[AudioWindow]:
        for block in self.bind_tracks(blocks):
            yield from self.feed(block)
        yield from self.flush()

    def _pop_windows(self) -> Iterator[AudioWindow]:
        while self.sample_count > self._next_start + self._window_size:
            self._buffer, self._buffer_start = [self._get_samples_from(self._next_start)], self._next_start
            self._next_start += self._hop
            yield self._build_window(self._buffer_start, rescores_spans=self.sample_count >= self._min_rescored_size)

    def _build_window(self, start_sample: int, rescores_spans: bool) -> AudioWindow:
        samples = self._get_samples_from(start_sample)[:, : self._window_size]
        span = (start_sample / SAMPLE_RATE, (start_sample + samples.shape[1]) / SAMPLE_RATE)
        tracks = [
            self._select_channels(track, index if len(self.tracks) > 1 else None, len(samples), span)
            for index, track in enumerate(self.tracks or [Track(list(range(len(samples))))])
        ]
        channel_count = max((len(track.rows) for track in self.tracks), default=len(samples))
        if self._selected_channels and (channel := self._selected_channels[-1]) >= channel_count:
            raise AudioError(f"channel {channel} is selected, but the audio's last channel is {channel_count - 1}")
        tracks = [track for track in tracks if track.rows]
        self._examined_channels.update((track.index, channel) for track in tracks for channel in track.rows)
        return AudioWindow(start_sample, samples, tracks, samples.shape[1] == self.sample_count, rescores_spans)

    def _select_channels(self, track: Track, index: int | None, row_count: int, span: Span) -> WindowTrack:
        all_rows = dict(enumerate(row for row in track.rows if row < row_count))
        rows = {channel: row for channel, row in all_rows.items() if channel in (self._selected_channels or all_rows)}
        return WindowTrack(index, rows, rows == all_rows, clip_spans(track.find_gaps(*span), *span))

    def _get_samples_from(self, start_sample: int) -> np.ndarray:
        self._buffer = [concatenate_blocks(self._buffer)]
        return self._buffer[0][:, start_sample - self._buffer_start :]
