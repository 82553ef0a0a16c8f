"""Decoding of an entire recording, which may be several concatenated files, with a warning for any unread audio."""

import os
from collections.abc import Generator, Iterator
from typing import BinaryIO

import av

from thinkomni.audio import containers, signatures
from thinkomni.audio.byte_ranges import MAX_MATCH_BYTES, FileRange, PipeReader
from thinkomni.audio.demuxing import ContainerDecoder, TimedFrame
from thinkomni.audio.formats import (
    AMBIGUOUS_RAW_SUFFIXES,
    CONTAINER_SUFFIXES,
    Demuxer,
    RawFormat,
    get_suffix,
    select_raw_demuxer,
)
from thinkomni.audio.transport_stream import TransportStreamPipe, TransportStreamScanner
from thinkomni.errors import AudioError, summarize_error

DURATION_TOLERANCE_S = 0.25  # codecs trim padding, so an intact file can be shorter than its header declares
_ASF_SIZE_TOLERANCE = 0.05  # beyond this error in the declared size, FFmpeg estimates the duration from the bit rate
_MIN_UNREAD_BYTES = 128  # the size of an ID3v1 tag
_LOW_LATENCY_OPTIONS = {"analyzeduration": "100000", "max_probe_packets": "1"}
_IGNORE_WAV_LENGTH = Demuxer("wav", {"ignore_length": "1"})


class RecordingReader:
    """Decodes the files in one recording in order. `errors` and `warnings` are final after the last frame."""

    def __init__(self, name: str, raw_format: RawFormat | None = None) -> None:
        self._name, self._raw_format = name, raw_format
        self._is_wav = False
        self.track_count, self.duration_s = 0, 0.0
        self.errors: list[str] = []  # from FFmpeg
        self.warnings: list[str] = []

    def iter_frames(self, file: BinaryIO, is_seekable: bool) -> Iterator[TimedFrame]:
        # FFmpeg needs only the suffix, and cannot be passed a name that is not UTF-8.
        suffix = get_suffix(self._name)
        format_hint = f"audio.{suffix}" if suffix.isascii() and suffix.isalnum() else ""
        if is_seekable:
            file.seek(0, os.SEEK_END)
            yield from self._read_file(FileRange(file, 0, file.tell(), format_hint))
        else:
            yield from self._read_pipe(PipeReader(file, format_hint))
        if self.duration_s or (self._is_wav and not self.errors and not self.warnings):
            return
        if not self.track_count:
            message = f"cannot be read as audio: {self.errors[0]}" if self.errors else "has no audio track"
            raise AudioError(f"{self._name}: {message}")
        details = "".join(f" that can be decoded: {error}" for error in self.errors[:1])
        raise AudioError(f"{self._name}: contains no samples{details}")

    def _select_raw_demuxer(self, header: bytes) -> Demuxer | None:
        if not header:
            raise AudioError(f"{self._name}: cannot be read as audio: the file is empty")
        demuxer = select_raw_demuxer(suffix := get_suffix(self._name), self._raw_format)
        if not (demuxer or suffix in AMBIGUOUS_RAW_SUFFIXES) or containers.is_self_describing(header):
            return None
        if not demuxer:
            raise AudioError(f"{self._name}: a .{suffix} file has no header; pass its format as --encoding and --rate")
        return demuxer

    def _read_file(self, file: FileRange) -> Iterator[TimedFrame]:
        demuxer = self._select_raw_demuxer(file.read_at(0, containers.PROBE_BYTES))
        if demuxer and not (get_suffix(self._name) in CONTAINER_SUFFIXES and containers.is_decodable(file)):
            yield from self._decode_container(file, demuxer)
            return
        remaining_ranges = [file]  # a stack
        while remaining_ranges:
            if not (file := remaining_ranges.pop()).size:
                continue
            scanner = TransportStreamScanner(file.read_at(0, signatures.TRANSPORT_HEADER_BYTES))
            end = containers.find_concatenated_file(
                file.get_range(0, scanner.find_end(file)) if scanner.packet_size else file
            )
            remaining_ranges.append(file.get_range(end))
            next_start = yield from self._read_part(file.get_range(0, end), scanner)
            remaining_ranges.append(file.get_range(next_start, end))

    def _read_part(self, file: FileRange, scanner: TransportStreamScanner) -> Generator[TimedFrame, None, int]:
        """Decode the container at the start of `file`, and return the offset of a file that is appended to it."""
        wav_header = containers.read_wav_header(file)
        demuxer = _IGNORE_WAV_LENGTH if wav_header and _has_undeclared_samples(file, wav_header) else None
        if not (result := (yield from self._decode_container(file, demuxer))):
            return file.size
        self._check_length(file, file, *result, ignores_length=bool(demuxer))
        self._check_skipped_bytes(scanner)
        return self._check_trailer(file, result[0], is_seekable=True)

    def _read_pipe(self, pipe: PipeReader) -> Iterator[TimedFrame]:
        header = _peek_header(pipe)
        if self._raw_format and signatures.FRAME_SYNC.match(header):
            header = pipe.peek(containers.PROBE_BYTES)
        if demuxer := self._select_raw_demuxer(header):
            yield from self._decode_container(pipe, demuxer)
            return
        while header := _peek_header(pipe):
            format_name, scanner = signatures.identify_format(header), TransportStreamScanner(header)
            # These two signatures recur within a file, and their demuxers continue into a concatenated one.
            pipe.boundary = None if format_name in ("mp3", "ogg") else signatures.SIGNATURES.get(format_name or "")
            riff_size = int.from_bytes(header[4:8], "little")
            is_unbounded = (
                header.startswith(b"RIFF") and format_name == "wav" and containers.is_placeholder_size(riff_size)
            )
            source = TransportStreamPipe(pipe, scanner) if scanner.packet_size else pipe
            result = yield from self._decode_container(source, _IGNORE_WAV_LENGTH if is_unbounded else None)
            if not result or result[0].is_aborted:
                return  # the pipe may never be closed
            if source is pipe:
                pipe.skip_to_boundary()
            head, tail = pipe.pop_history()
            self._check_length(head, tail, *result, ignores_length=is_unbounded)
            self._check_skipped_bytes(scanner)
            self._check_trailer(tail, result[0], is_seekable=False)

    def _decode_container(
        self, file: FileRange | PipeReader | TransportStreamPipe, demuxer: Demuxer | None
    ) -> Generator[TimedFrame, None, tuple[ContainerDecoder, tuple[float, float]] | None]:
        """Return the decoder with its decoded and declared duration, or None if `file` has no readable audio track."""
        demuxer_name, options = demuxer or (None, {})
        options = options | ({} if isinstance(file, FileRange) else _LOW_LATENCY_OPTIONS)
        try:
            container = containers.open_container(file, demuxer_name, **options)
        except av.FFmpegError as error:
            self.errors.append(summarize_error(error))
            return None
        with container:
            if not container.streams.audio:
                return None
            self.track_count = max(self.track_count, len(container.streams.audio))
            decoder = ContainerDecoder(container, self.duration_s)
            yield from decoder.iter_frames()
            self.duration_s += decoder.duration_s
            self._is_wav = decoder.format_name == "wav"
            self.errors += decoder.errors
            self.warnings += decoder.warnings
            return decoder, decoder.find_duration_mismatch()

    def _check_length(
        self,
        head: FileRange,
        tail: FileRange,
        decoder: ContainerDecoder,
        durations: tuple[float, float],
        ignores_length: bool,
    ) -> None:
        """Warn if a file is shorter than it declares. Only the start of `head` and the end of `tail` are read."""
        format_name, declared_size = decoder.format_name, containers.read_declared_size(head, decoder.format_name)
        is_unbounded = ignores_length or (format_name in containers.SIZED_FORMATS and not declared_size)
        is_estimated = format_name == "asf" and abs(declared_size - head.size) >= _ASF_SIZE_TOLERANCE * declared_size
        if not is_unbounded and not is_estimated:
            self._check_duration(*durations)
        if declared_size - head.size > decoder.byte_rate * DURATION_TOLERANCE_S:
            self.warnings.append(f"it is truncated: it has {head.size} of the {declared_size} bytes in its header")
        if format_name == "mp3" and decoder.audio_packet_count:
            frame_s = decoder.duration_s / decoder.audio_packet_count
            self._check_duration(decoder.duration_s, frame_s * containers.read_mp3_frame_count(head))
        if format_name == "matroska" and containers.has_truncated_cluster(tail, decoder.last_packet_start):
            self.warnings.append(f"it is truncated: its last cluster is incomplete at {self.duration_s:.2f} s")
        if (
            format_name == "avi"
            and is_unbounded
            and containers.has_truncated_avi_chunk(tail, decoder.last_packet_start)
        ):
            self.warnings.append(f"it is truncated: its last chunk is incomplete at {self.duration_s:.2f} s")
        # The last packet of PCM of unknown length is flagged too, because it is shorter than FFmpeg requested.
        if decoder.has_corrupt_packet and not (is_unbounded and format_name not in ("asf", "avi")):
            self.warnings.append("part of the audio could not be decoded: a packet is truncated or corrupt")

    def _check_skipped_bytes(self, scanner: TransportStreamScanner) -> None:
        if scanner.skipped_byte_count > _MIN_UNREAD_BYTES:
            self.warnings.append(f"at least {scanner.skipped_byte_count} bytes are not MPEG-TS, and were not read")

    def _check_duration(self, decoded_s: float, declared_s: float) -> None:
        if decoded_s < declared_s - DURATION_TOLERANCE_S:
            self.warnings.append(f"only {decoded_s:.2f} s of the {declared_s:.2f} s in its header could be decoded")

    def _check_trailer(self, file: FileRange, decoder: ContainerDecoder, is_seekable: bool) -> int:
        """Warn about unread bytes after the last packet, and return the offset of an appended file, or `file.size`."""
        if decoder.format_name not in containers.TRAILER_FORMATS or not decoder.duration_s:
            return file.size
        end = decoder.last_packet_end
        if decoder.format_name == "flac" and _may_contain_audio(end - decoder.last_packet_start, decoder.byte_rate):
            end = decoder.last_packet_start  # FFmpeg's FLAC parser includes all trailing bytes in the last packet
        if decoder.format_name == "ogg":
            end, has_end_flag = containers.find_ogg_end(file, 0 if is_seekable else decoder.last_packet_start)
            if not has_end_flag:
                self.warnings.append(f"it is truncated or corrupt: the Ogg page at byte {end} is missing or invalid")
                end = max(end, decoder.last_packet_start)
        if decoder.format_name == "mpeg":
            end = containers.find_program_stream_end(file, decoder.last_packet_start)
        end = containers.skip_metadata(file, decoder.format_name, end)
        next_start = containers.find_appended_file(file, end)
        if next_start < file.size and not is_seekable:
            self.warnings.append(
                f"a file of another format follows the audio at {self.duration_s:.2f} s, and was not read"
            )
        if decoder.format_name == "flac":
            unread_count = containers.count_flac_trailer_bytes(file.get_range(0, next_start), end)
        else:
            unread_count = next_start - end if decoder.format_name in containers.DELIMITED_FORMATS else 0
        if _may_contain_audio(unread_count, decoder.byte_rate):
            self.warnings.append(f"{unread_count} bytes that follow the audio at {self.duration_s:.2f} s were not read")
        return next_start


def _peek_header(pipe: PipeReader) -> bytes:
    """Wait for no more bytes than recognition needs, because a live source is slow."""
    header = pipe.peek(MAX_MATCH_BYTES)
    return pipe.peek(signatures.TRANSPORT_HEADER_BYTES) if signatures.TRANSPORT_SYNC.match(header) else header


def _may_contain_audio(byte_count: int, byte_rate: float) -> bool:
    return byte_count > max(byte_rate * DURATION_TOLERANCE_S, _MIN_UNREAD_BYTES)


def _has_undeclared_samples(file: FileRange, header: containers.WavHeader) -> bool:
    """Return whether the declared data is followed by bytes that are neither metadata nor another file."""
    end = header.data_start + (header.data_size or file.size)
    return (
        _may_contain_audio(file.size - end, header.byte_rate)
        and containers.skip_metadata(file, "wav", end) == end
        and containers.find_appended_file(file, end) > end + 1
    )
