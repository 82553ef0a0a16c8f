"""Recognition of file formats by their first bytes."""

import re

# The first bytes of a file, by the name of its FFmpeg demuxer.
SIGNATURES = {
    name: re.compile(pattern, re.DOTALL)
    for name, pattern in {
        "aiff": rb"FORM....AIF[FC]",
        "amr": rb"#!AMR(?:-WB)?\n",
        "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9",
        "au": rb"\.snd\0\0.{6}\0\0\0",
        "avi": rb"RIFF....AVI ",
        "caf": rb"caff\0\x01\0\0desc",
        "flac": rb"fLaC[\0\x80]\0\0\x22",
        "flv": rb"FLV\x01[\x01\x04\x05]\0\0\0\x09",
        "matroska": rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",
        "mov": rb"\0\0\0.ftyp",
        "mp3": rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80][\0-\x7f]{4}",
        "nistsphere": rb"NIST_1A\n",
        "ogg": rb"OggS\0\x02\0{8}",
        "w64": rb"riff\x2e\x91\xcf\x11\xa5\xd6",
        "wav": rb"R(?:IF[FX]|F64)....WAVE",
    }.items()
}
# Formats whose signature is too short to search for, or recurs within a file: MPEG-PS, WavPack, TTA, APE, VOC and MXF.
OTHER_SIGNATURE = re.compile(
    rb"\0\0\x01\xba[\x21-\x7f]|wvpk...\0.\x04|TTA1[\x01\x02]\0|MAC .\x0f|Creative Voice|\x06\x0e\x2b\x34\x02\x05",
    re.DOTALL,
)
# The start of a frame of ADTS, of MPEG audio layer 2 or 3, or of AC-3. Raw samples can match it by chance.
FRAME_SYNC = re.compile(rb"\xff[\xe2-\xe5\xf0-\xf5\xf8-\xfd]|\x0b\x77")
_TRANSPORT_PACKET_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # the packet size, and the offset of the sync byte
_TRANSPORT_PACKET_COUNT = 5
TRANSPORT_SYNC = re.compile(rb"(?:....)?G", re.DOTALL)
TRANSPORT_HEADER_BYTES = 1024  # contains `_TRANSPORT_PACKET_COUNT` packets


def identify_format(header: bytes) -> str | None:
    return next((name for name, signature in SIGNATURES.items() if signature.match(header)), None)


def has_file_signature(header: bytes) -> bool:
    return bool(identify_format(header) or OTHER_SIGNATURE.match(header) or FRAME_SYNC.match(header))


def get_transport_packet_layout(header: bytes) -> tuple[int, int] | None:
    """Return the packet size and the offset of the sync byte, if `header` starts an MPEG transport stream."""
    for size, offset in _TRANSPORT_PACKET_LAYOUTS:
        sync_bytes, counters = (header[start::size][:_TRANSPORT_PACKET_COUNT] for start in (offset, offset + 3))
        # The continuity counters distinguish packets from periodic raw samples.
        if sync_bytes == b"G" * _TRANSPORT_PACKET_COUNT and len(set(counters)) > 1:
            return size, offset
    return None
