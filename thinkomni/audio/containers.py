"""The structure of containers that FFmpeg does not expose: where a file ends, and where a concatenated one starts."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, Literal

import av
from av.container import InputContainer

from thinkomni.audio.byte_ranges import MAX_MATCH_BYTES, FileRange, PipeReader
from thinkomni.audio.checksum import compute_crc32
from thinkomni.audio.signatures import (
    FRAME_SYNC,
    OTHER_SIGNATURE,
    SIGNATURES,
    get_transport_packet_layout,
    identify_format,
)
from thinkomni.audio.transport_stream import TransportStreamPipe

_FORMATS_WITH_ATTACHMENTS = ("matroska", "mov")  # these can contain any other format's signature
_FORMATS_WITH_CODEC_HEADERS = ("asf", "avi", "caf", "flv", "ogg")  # these can contain FLAC's signature or an ID3 tag
_HEADERLESS_DEMUXERS = "mp3,aac,ac3,eac3,mpegts"
_PROBE_FRAME_COUNT, _MIN_FRAME_COUNT = 8, 5
PROBE_BYTES = 1 << 14  # contains `_MIN_FRAME_COUNT` frames at any bit rate
_MPEG_AUDIO_SYNC = re.compile(rb"\xff[\xe0-\xff]")
_MP3_FRAME_COUNT = re.compile(rb"(?:(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI.{10})(....)", re.DOTALL)
_ASF_FILE_PROPERTIES = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_OGG_DATA_PAGE = re.compile(rb"OggS\0[\0\x01\x04\x05]")
_OGG_HEADER_BYTES, _OGG_END_OF_STREAM = 27, 4
_PROGRAM_STREAM_START_CODE = re.compile(rb"\0{2,32}\x01([\xb9-\xff])")  # a video CD has zeros between packs
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_MATROSKA_CLUSTER_ELEMENT = re.compile(_MATROSKA_CLUSTER_ID + rb"|[\xa0\xa3\xa7\xab\xbf\xe7]")
# By format tag and bits per sample.
_WAV_ENCODINGS = {
    (1, 8): "u8",
    (1, 16): "s16le",
    (1, 24): "s24le",
    (1, 32): "s32le",
    (3, 32): "f32le",
    (6, 8): "alaw",
    (7, 8): "mulaw",
}
_WAV_EXTENSIBLE_TAG = 0xFFFE
_APE_TAG, _APE_HEADER_BYTES = re.compile(rb"APETAGEX"), 32
_CHUNK_ID = re.compile(rb"[\w\xa9][ -~]{3}")
_AUDIO_CHUNK_IDS = (b"RIFF", b"FORM", b"SSND", b"data")
_NONZERO_BYTE = re.compile(rb"[^\0]")
_MIN_PLACEHOLDER_SIZE = 0x7FFF_0000  # a writer that cannot seek declares a size of 0 or at least this
TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")


@dataclass(frozen=True)
class _ChunkLayout:
    first_offset: int
    id_offset: int  # this and `size_field` are relative to a chunk
    size_field: slice
    byte_order: Literal["little", "big"]
    uncounted_bytes: int  # the length of the header, if the size excludes it
    alignment: int


_CHUNK_LAYOUTS = {
    "wav": _ChunkLayout(12, 0, slice(4, 8), "little", 8, 2),
    "aiff": _ChunkLayout(12, 0, slice(4, 8), "big", 8, 2),
    "caf": _ChunkLayout(8, 0, slice(4, 12), "big", 12, 1),
    "w64": _ChunkLayout(40, 0, slice(16, 24), "little", 0, 8),
    "mov": _ChunkLayout(0, 4, slice(0, 4), "big", 0, 1),
}
# In these formats, `skip_metadata` recognises everything that can follow the last packet.
DELIMITED_FORMATS = (*_CHUNK_LAYOUTS, "ape", "au", "mpeg", "nistsphere", "ogg", "tta")
# The demuxers of these stop at the end of the container. The others search the remaining bytes for packets.
TRAILER_FORMATS = (*DELIMITED_FORMATS, "asf", "avi", "flac", "flv", "matroska")
SIZED_FORMATS = ("asf", "au", "avi", "caf", "w64", "wav")  # those that `read_declared_size` supports


@dataclass(frozen=True)
class WavHeader:
    data_start: int
    data_size: int | None  # None if the header has a placeholder
    byte_rate: int
    encoding: str
    sample_rate: int
    channel_count: int


def open_container(
    file: FileRange | PipeReader | TransportStreamPipe | BinaryIO, demuxer: str | None = None, **options: str
) -> InputContainer:
    # Allow no protocol, because FFmpeg would follow the entries of a playlist.
    options |= {"protocol_whitelist": "none"}
    return av.open(file, "r", demuxer, container_options=options)


def find_concatenated_file(file: FileRange) -> int:
    """Return the offset of the first signature that cannot be part of the file at offset 0, or `file.size`."""
    if read_wav_header(file) and read_declared_size(file, "wav") == file.size:
        return file.size
    start = _skip_id3_tags(file, 0)
    header = file.read_at(start, MAX_MATCH_BYTES)
    format_name = identify_format(header)
    names = {format_name} if format_name in _FORMATS_WITH_ATTACHMENTS else set(SIGNATURES)
    if format_name in _FORMATS_WITH_CODEC_HEADERS:
        names -= {"flac", "mp3"}
    if not format_name and not _MPEG_AUDIO_SYNC.match(header):  # such as MPEG-TS, which can carry ID3 tags
        names.remove("mp3")
    if format_name == "ogg":  # each of its streams starts with the signature
        start = file.find([_OGG_DATA_PAGE], start)
    file = file.get_range(0, _find_signature(file, [SIGNATURES[name] for name in names], start + 1))
    # The demuxers of these formats read, or estimate a duration from, the bytes after the end.
    if format_name in ("asf", "au"):
        end = read_declared_size(file, format_name)
    else:
        end = find_ogg_end(file, 0)[0] if format_name == "ogg" else find_program_stream_end(file, 0)
    return end if 0 < end < file.size and find_appended_file(file, end) == end else file.size


def find_appended_file(file: FileRange, start: int) -> int:
    """Return the offset of a file of any format in the unread bytes from `start`, or `file.size`."""
    offset = _find_signature(file, list(SIGNATURES.values()), start)
    return start if offset > start and _is_headerless_audio(file.get_range(start, offset)) else offset


def _find_signature(file: FileRange, signatures: list[re.Pattern[bytes]], start: int) -> int:
    while (offset := file.find(signatures, start)) < file.size:
        start = _skip_id3_tags(file, offset)
        # An ID3 tag can also be the trailer of the previous file.
        if identify_format(file.read_at(start, MAX_MATCH_BYTES)):
            return start
        if _is_headerless_audio(file.get_range(offset)):
            break
    return offset


def _is_headerless_audio(file: FileRange) -> bool:
    return is_decodable(file, format_whitelist=_HEADERLESS_DEMUXERS)


def is_self_describing(header: bytes) -> bool:
    """Return whether `header`, the first `PROBE_BYTES` of a file, is a container or compressed frames."""
    if identify_format(header) or OTHER_SIGNATURE.match(header) or get_transport_packet_layout(header):
        return True
    if FRAME_SYNC.match(header):
        # FFmpeg also finds frames in raw samples, but not consecutive ones: it prepends skipped bytes to a packet.
        with (
            suppress(av.FFmpegError),
            open_container(io.BytesIO(header), format_whitelist=_HEADERLESS_DEMUXERS) as file,
        ):
            packets = list(islice(file.demux(), _MIN_FRAME_COUNT))
            sync_words = [bytes(packet)[:2] for packet in packets]
            return sync_words == [header[:2]] * _MIN_FRAME_COUNT and any(packet.decode() for packet in packets)
    return False


def is_decodable(file: FileRange, **options: str) -> bool:
    with suppress(av.FFmpegError, IndexError), open_container(file.get_range(0), **options) as container:
        return len(list(islice(container.decode(audio=0), _PROBE_FRAME_COUNT))) == _PROBE_FRAME_COUNT
    return False


def read_wav_header(file: FileRange) -> WavHeader | None:
    if not (riff_header := file.read_at(0, 12)).startswith(b"RIFF") or identify_format(riff_header) != "wav":
        return None
    format_tag = channel_count = sample_rate = byte_rate = bit_count = 0
    for chunk_id, start, end in _iter_chunks(file, len(riff_header), _CHUNK_LAYOUTS["wav"]):
        if chunk_id == b"fmt ":
            fields = struct.unpack("<HHII2xH8xH", file.read_at(start + 8, 26).ljust(26, b"\0"))
            format_tag, channel_count, sample_rate, byte_rate, bit_count, subformat_tag = fields
            format_tag = subformat_tag if format_tag == _WAV_EXTENSIBLE_TAG else format_tag
        elif chunk_id == b"data" and byte_rate:
            size = end - start - 8
            encoding = _WAV_ENCODINGS.get((format_tag, bit_count), f"{format_tag:#06x}")
            data_size = None if is_placeholder_size(size) else size
            return WavHeader(start + 8, data_size, byte_rate, encoding, sample_rate, channel_count)
    return None


def read_declared_size(file: FileRange, format_name: str) -> int:
    """Return the minimum file size by the header, or 0. FFmpeg reduces the duration of these formats to fit a file."""
    start = size = 0
    if format_name == "au":
        start, size = (int.from_bytes(file.read_at(offset, 4), "big") for offset in (4, 8))
    elif format_name == "avi":
        size = int.from_bytes(file.read_at(4, 4), "little")
    elif format_name == "asf" and (offset := file.read_at(0, 1 << 16).find(_ASF_FILE_PROPERTIES)) >= 0:
        size = int.from_bytes(file.read_at(offset + 40, 8), "little")
    elif format_name in ("caf", "w64", "wav"):
        layout = _CHUNK_LAYOUTS[format_name]
        for chunk_id, chunk_start, end in _iter_chunks(file, layout.first_offset, layout):
            if chunk_id == b"data":
                start = chunk_start + layout.uncounted_bytes
                size = end - start
                break
    return 0 if is_placeholder_size(size) else start + size


def count_flac_trailer_bytes(file: FileRange, last_frame_start: int) -> int:
    """Return the minimum count of bytes between the last frame and any tag, by the header's maximum frame size."""
    max_frame_size = int.from_bytes(file.read_at(_skip_id3_tags(file, 0) + 15, 3), "big")
    end = file.find([SIGNATURES["mp3"], _APE_TAG], last_frame_start)
    return end - last_frame_start - max_frame_size if max_frame_size else 0


def read_mp3_frame_count(file: FileRange) -> int:
    """Return the frame count in the Xing or VBRI header, or 0 if there is none."""
    match = _MP3_FRAME_COUNT.search(file.read_at(_skip_id3_tags(file, 0), 64))
    return int.from_bytes(match[1], "big") if match else 0


def is_placeholder_size(size: int) -> bool:
    return not 0 < size < _MIN_PLACEHOLDER_SIZE


def skip_metadata(file: FileRange, format_name: str, offset: int) -> int:
    """Return the end of the chunks, tags and zero padding that follow a last packet that ends at `offset`."""
    if layout := _CHUNK_LAYOUTS.get(format_name):
        # An MP4 can have unreferenced samples, and some writers omit the padding of a chunk.
        for start in (0 if format_name == "mov" else offset + -offset % layout.alignment, offset):
            for chunk_id, _, end in _iter_chunks(file, start, layout):
                if end > file.size or chunk_id in _AUDIO_CHUNK_IDS:
                    break
                offset = max(offset, end)
    offset = _skip_id3_tags(file, offset)
    if _APE_TAG.match(header := file.read_at(offset, 16)):
        offset += _APE_HEADER_BYTES + int.from_bytes(header[12:], "little")
    is_padding = file.read_at(offset, 1) == b"\0" and file.find([_NONZERO_BYTE], offset) == file.size
    return file.size if is_padding else min(offset, file.size)


def _iter_chunks(file: FileRange, start: int, layout: _ChunkLayout) -> Iterator[tuple[bytes, int, int]]:
    """Yield the ID, start and end of each chunk, up to the first invalid header."""
    while chunk_id := _CHUNK_ID.match(header := file.read_at(start, MAX_MATCH_BYTES), layout.id_offset):
        size = int.from_bytes(header[layout.size_field], layout.byte_order) + layout.uncounted_bytes
        if size == 1:  # MP4's escape to a 64-bit size
            size = int.from_bytes(header[8:16], "big")
        if size < layout.size_field.stop:
            return
        yield chunk_id[0], start, start + size
        start += size + -size % layout.alignment


def _skip_id3_tags(file: FileRange, offset: int) -> int:
    while SIGNATURES["mp3"].match(header := file.read_at(offset, 10)):
        footer_bytes = 10 * bool(header[5] & 0x10)
        offset += 10 + footer_bytes + sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    return offset


def find_ogg_end(file: FileRange, offset: int) -> tuple[int, bool]:
    """Return the end of the intact pages from `offset`, and whether the last has the end-of-stream flag."""
    has_end_flag = False
    while len(header := file.read_at(offset, _OGG_HEADER_BYTES)) == _OGG_HEADER_BYTES and header.startswith(b"OggS"):
        segment_sizes = file.read_at(offset + _OGG_HEADER_BYTES, header[-1])
        page = file.read_at(offset, _OGG_HEADER_BYTES + header[-1] + sum(segment_sizes))
        if compute_crc32(page[:22] + bytes(4) + page[26:]) != int.from_bytes(page[22:26], "little"):
            return offset, False
        offset, has_end_flag = offset + len(page), bool(header[5] & _OGG_END_OF_STREAM)
    return offset, has_end_flag


def find_program_stream_end(file: FileRange, offset: int) -> int:
    """Return the end of the consecutive MPEG-PS packets from `offset`."""
    while match := _PROGRAM_STREAM_START_CODE.match(header := file.read_at(offset, 64)):
        stream_id, fields = match[1], header[match.end() :].ljust(10, b"\0")
        if stream_id == b"\xba":  # a pack header, of MPEG-2 or MPEG-1
            offset += 10 + fields[9] % 8 if fields[0] & 0x40 else 8
        elif stream_id != b"\xb9":  # the end code has no length
            offset += 2 + int.from_bytes(fields[:2], "big")
        offset += match.end()
    return offset


def has_truncated_avi_chunk(file: FileRange, last_packet_start: int) -> bool:
    layout = _CHUNK_LAYOUTS["wav"]  # both are RIFF
    return any(end > file.size for _, _, end in _iter_chunks(file, last_packet_start - layout.uncounted_bytes, layout))


def has_truncated_cluster(file: FileRange, last_packet_start: int) -> bool:
    """Return whether a Matroska file ends within a cluster or, if the cluster's size is unknown, within a block."""
    offset = file.rfind(_MATROSKA_CLUSTER_ID, last_packet_start)
    while offset >= 0 and (match := _MATROSKA_CLUSTER_ELEMENT.match(header := file.read_at(offset, 12))):
        size_field = header[match.end() :] or b"\x80"
        field_length = 9 - size_field[0].bit_length()
        unknown_size = (1 << 7 * field_length) - 1
        size = int.from_bytes(size_field[:field_length], "big") & unknown_size
        offset += match.end() + field_length + (0 if size == unknown_size else size)
    return offset > file.size
