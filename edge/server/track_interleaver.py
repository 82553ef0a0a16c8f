"""Merges the separately packetised tracks of a live μ-law call into one interleaved stream."""

import numpy as np

SAMPLE_RATE = 8000  # μ-law has one byte per sample

_SILENCE = b"\xff"
_JITTER_SAMPLES = SAMPLE_RATE // 50  # a timestamp that is off by less than one 20 ms packet is jitter, not a gap
_MAX_DELAY_SAMPLES = SAMPLE_RATE
_MAX_SKEW_SAMPLES = 60 * SAMPLE_RATE


class TrackInterleaver:
    """Places packets by timestamp, with silence in gaps. No packet is discarded.

    A track that sends nothing must not delay the others' alerts, so it is padded with silence once it is 1 s behind
    both the leading track and real time. The second condition allows a client that is faster than real time to send
    one track up to 60 s ahead of another.
    """

    def __init__(self, track_count: int) -> None:
        self._pending = [bytearray() for _ in range(track_count)]
        self._output_count = 0  # samples per track that were already returned
        self._padded_ends = [0] * track_count  # where each track's last padding for a delay ends
        self.max_shift_s = 0.0  # the most that a packet was moved because its position was already padded

    def add_packet(self, track_index: int, start_s: float, payload: bytes, elapsed_s: float) -> bytes:
        """Return the samples that are now complete. `elapsed_s` is the real time since the start of the stream."""
        start = round(start_s * SAMPLE_RATE)
        if start - self._get_end(track_index) >= _JITTER_SAMPLES:
            self._pad_track(track_index, start)
        elif (shift := self._padded_ends[track_index] - start) >= _JITTER_SAMPLES:
            self.max_shift_s = max(self.max_shift_s, shift / SAMPLE_RATE)
        self._pending[track_index] += payload
        end = self._get_end(track_index)
        overdue_end = max(min(end, round(elapsed_s * SAMPLE_RATE)) - _MAX_DELAY_SAMPLES, end - _MAX_SKEW_SAMPLES)
        for index in range(len(self._pending)):
            if self._get_end(index) < overdue_end:
                self._pad_track(index, overdue_end)
                self._padded_ends[index] = overdue_end
        return self._pop_frames(min(map(len, self._pending)))

    def flush(self) -> bytes:
        """Return the remaining samples, after padding all tracks to the longest."""
        return self._pop_frames(max(map(len, self._pending)))

    def _get_end(self, track_index: int) -> int:
        return self._output_count + len(self._pending[track_index])

    def _pad_track(self, track_index: int, end: int) -> None:
        self._pending[track_index] += _SILENCE * (end - self._get_end(track_index))

    def _pop_frames(self, frame_count: int) -> bytes:
        columns = [np.frombuffer(track[:frame_count].ljust(frame_count, _SILENCE), np.uint8) for track in self._pending]
        for track in self._pending:
            del track[:frame_count]
        self._output_count += frame_count
        return np.stack(columns, axis=1).tobytes()
