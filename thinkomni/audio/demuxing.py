"""Decoding of one container: each audio frame gets its playback time, and corruption is recorded."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import av
from av.container import InputContainer
from av.stream import Stream

from thinkomni.audio.containers import TAG_PREFIXES
from thinkomni.errors import summarize_error

MIN_GAP_S = 0.1  # timestamps have jitter, from rounding and from the clocks of live recorders
MAX_GAP_S = 3600.0  # FFmpeg's player also treats a longer jump as a discontinuity
_MIN_LOST_S = 0.005  # the minimum gap after a packet that failed to decode
# The maximum bytes of framing between two packets, in the formats whose demuxers skip corrupt data without an error.
_MAX_FRAMING_BYTES = {"asf": 3200, "flac": -1, "flv": 64, "matroska": 64, "mpeg": 4096, "ogg": 600}
_PADDED_FORMATS = ("asf", "mpeg")  # their padding can exceed that maximum, so a late start is no evidence of loss
_REORDER_PACKET_COUNT = 256
# FFmpeg estimates the duration of these from the bit rate or the last timestamp, so it is no evidence of lost audio.
_ESTIMATED_FORMATS = ("aac", "ac3", "amr", "caf", "dts", "eac3", "loas", "mp3", "mpeg", "mpegts", "ogg")


class TimedFrame(NamedTuple):
    track: int
    start_s: float
    end_s: float
    frame: av.AudioFrame


@dataclass
class _TrackClock:
    index: int
    tick_s: float  # the unit of its timestamps
    end_s: float = 0.0
    offset_s: float = 0.0  # added to timestamps, after they have jumped
    has_lost_packet: bool = False


class _PacketCoverage:
    """Measures the longest run of bytes between packets. Demuxers return interleaved packets out of position order."""

    def __init__(self) -> None:
        self._pending: list[list[int]] = []  # a heap of [position, size]
        self._last_entries: dict[int, list[int]] = {}  # by stream
        self._end, self._max_skipped_count = 0, -1

    def add_packet(self, packet: av.Packet) -> None:
        if packet.pos is not None:
            heapq.heappush(self._pending, entry := [packet.pos, 0])
            self._last_entries[packet.stream_index] = entry
        self._last_entries.get(packet.stream_index, [0, 0])[1] += packet.size
        self._pop_entries(_REORDER_PACKET_COUNT)

    def count_max_skipped_bytes(self) -> int:
        self._pop_entries(0)
        return self._max_skipped_count

    def _pop_entries(self, remaining_count: int) -> None:
        while len(self._pending) > remaining_count:
            position, size = heapq.heappop(self._pending)
            if self._end:
                self._max_skipped_count = max(self._max_skipped_count, position - self._end)
            self._end = max(self._end, position) + size


class ContainerDecoder:
    """Decodes all audio tracks of `container`. The attributes are final once `iter_frames` is exhausted."""

    def __init__(self, container: InputContainer, start_s: float) -> None:
        self._start_s = start_s  # of the container within its recording
        self._container, self.format_name = container, container.format.name.split(",")[0]
        self._origin_s = (container.start_time or 0) / av.time_base
        self._clocks = {
            stream.index: _TrackClock(index, _to_seconds(1, stream))
            for index, stream in enumerate(container.streams.audio)
        }
        self._packet_end_s: dict[int, float] = defaultdict(float)  # by stream, for those that are not decoded
        self._packet_start_s: dict[int, float] = {}
        self._has_gap = self._has_skipped_bytes = False
        self._coverage, self._position_count = _PacketCoverage(), 0
        self.errors: list[str] = []  # from FFmpeg
        self.warnings: list[str] = []
        self.has_corrupt_packet = self.is_aborted = False
        self.audio_packet_count = self._audio_byte_count = 0
        self.last_packet_start = self.last_packet_end = 0  # in bytes, over all streams

    @property
    def duration_s(self) -> float:
        return max(clock.end_s for clock in self._clocks.values())

    @property
    def byte_rate(self) -> float:
        """The mean bytes of encoded audio per second."""
        return self._audio_byte_count / self.duration_s if self.duration_s else 0.0

    def iter_frames(self) -> Iterator[TimedFrame]:
        for track, audio_stream in enumerate(self._container.streams.audio):
            if not audio_stream.codec_context:
                self.warnings.append(f"audio track {track} could not be decoded: its codec is not supported")
        try:
            for packet in self._container.demux():
                self._record_position(packet)
                stream = cast(Stream, packet.stream)
                if (clock := self._clocks.get(stream.index)) and stream.codec_context:
                    yield from self._decode_packet(packet, clock)
                else:
                    self._record_time(packet, stream)
        except av.FFmpegError as error:
            self.errors.append(summarize_error(error))
            self.is_aborted = True
        except IndexError:  # from PyAV, which cannot return the packets of such a stream
            self.errors.append("a stream that the header does not declare starts within the file")
        if (max_framing_bytes := _MAX_FRAMING_BYTES.get(self.format_name)) is not None:
            self._has_skipped_bytes |= self._coverage.count_max_skipped_bytes() > max_framing_bytes
        if self._has_gap and self._has_skipped_bytes:
            self.warnings.append("part of the audio could not be decoded: corrupt data was skipped")

    def find_duration_mismatch(self) -> tuple[float, float]:
        """Return the decoded and the declared duration, of the container or track where they differ most."""
        if self.format_name in _ESTIMATED_FORMATS:
            return self.duration_s, 0.0
        end_s = max([self._origin_s + self.duration_s, *self._packet_end_s.values()])
        declared_s = max(_to_seconds(stream.duration, stream) for stream in self._container.streams)
        # Formats differ in whether their duration includes a late start, so assume that it does.
        durations = [(end_s - min(self._origin_s, 0), declared_s or (self._container.duration or 0) / av.time_base)]
        if self.format_name == "mov":  # only here is the duration of each track exact
            for stream in self._container.streams.audio:
                track_end_s = _to_seconds((stream.start_time or 0) + (stream.duration or 0), stream) - self._origin_s
                durations.append((self._clocks[stream.index].end_s, track_end_s))
        return min(durations, key=lambda pair: pair[0] - pair[1])

    def _record_position(self, packet: av.Packet) -> None:
        """Consecutive packets of one page or block have its position, or none."""
        self._has_skipped_bytes |= packet.is_corrupt
        self._coverage.add_packet(packet)
        if packet.pos is not None and packet.pos > self.last_packet_start:
            self.last_packet_start = self.last_packet_end = packet.pos
            self._position_count += 1
        if packet.pos is None or packet.pos == self.last_packet_start:
            self.last_packet_end += packet.size

    def _record_time(self, packet: av.Packet, stream: Stream) -> None:
        if packet.pts is not None:
            index, start_s = stream.index, _to_seconds(packet.pts, stream)
            interval_s = start_s - self._packet_start_s.get(index, start_s)
            end_s = start_s + (_to_seconds(packet.duration, stream) or interval_s)
            self._packet_start_s[index], self._packet_end_s[index] = start_s, max(self._packet_end_s[index], end_s)

    def _decode_packet(self, packet: av.Packet, clock: _TrackClock) -> Iterator[TimedFrame]:
        self._audio_byte_count += packet.size
        self.audio_packet_count += bool(packet.size)
        self.has_corrupt_packet |= packet.is_corrupt
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            # SoX counts the pad byte of a chunk of odd size as data, which then becomes a packet.
            is_padding = self.format_name in ("aiff", "wav") and packet.size == 1
            if not is_padding and not bytes(packet).startswith(TAG_PREFIXES) and not self.errors:
                self.errors.append(summarize_error(error))
            clock.has_lost_packet = True
            return
        for frame in frames:
            if isinstance(frame, av.AudioFrame) and frame.sample_rate > 0:
                if frame.pts is not None:
                    self._sync_clock(frame.pts * clock.tick_s - self._origin_s, clock)
                start_s, clock.has_lost_packet = self._start_s + clock.end_s, False
                clock.end_s += frame.samples / frame.sample_rate
                yield TimedFrame(clock.index, start_s, self._start_s + clock.end_s, frame)

    def _is_in_second_ogg_page(self) -> bool:
        """FFmpeg times the first page of Vorbis from 0, so the stream's start time appears as a jump after it."""
        return self.format_name == "ogg" and self._position_count == 2 and len(self._container.streams) == 1

    def _sync_clock(self, timestamp_s: float, clock: _TrackClock) -> None:
        """Advance `clock` over a gap. It never moves back, so audio with repeated timestamps is kept."""
        gap_s = timestamp_s + clock.offset_s - clock.end_s
        if abs(timestamp_s - clock.end_s) < MIN_GAP_S <= abs(gap_s):  # the previous jump was an outlier
            clock.offset_s = 0.0
        elif gap_s <= -MIN_GAP_S or (gap_s >= MIN_GAP_S and self._is_in_second_ogg_page()):
            clock.offset_s -= gap_s
        elif gap_s > MAX_GAP_S:
            clock.offset_s -= gap_s
            self.warnings.append(f"a jump of {gap_s:.0f} s in its timestamps at {clock.end_s:.2f} s was not followed")
        elif gap_s >= (_MIN_LOST_S if clock.has_lost_packet else MIN_GAP_S):
            self._has_gap |= clock.end_s > 0 or self.format_name not in _PADDED_FORMATS
            clock.end_s += gap_s


def _to_seconds(ticks: int | None, stream: Stream) -> float:
    return ticks * float(stream.time_base) if ticks and stream.time_base else 0.0
