"""The end of an MPEG transport stream. FFmpeg skips other data silently, and PyAV omits streams that start late."""

from thinkomni.audio.byte_ranges import FileRange, PipeReader
from thinkomni.audio.checksum import compute_crc32
from thinkomni.audio.signatures import get_transport_packet_layout, has_file_signature

_SYNC_BYTE, _PAYLOAD_START_FLAG, _ADAPTATION_FLAG = 0x47, 0x40, 0x20
_PAT_PID, _PMT_TABLE_ID = 0, 2
_CHUNK_BYTES = 1 << 20


class TransportStreamScanner:
    """Finds the start of a file of another format, or of a transport stream that has other elementary streams."""

    def __init__(self, header: bytes) -> None:
        self.packet_size, self._sync_offset = get_transport_packet_layout(header) or (0, 0)
        self._is_synchronized = True
        self._program_table = b""
        self._has_new_programs = False
        self._map_pids: set[int] = set()
        self._stream_pids: set[int] = set()
        self.skipped_byte_count = 0  # outside any packet

    def scan(self, data: bytes) -> int:
        """Return how many leading bytes of `data` belong to the stream. The next call must start after them."""
        offset = 0
        while offset + self.packet_size <= len(data):
            start = offset + self._sync_offset
            if data[start] == _SYNC_BYTE:
                if data[start + 1] & _PAYLOAD_START_FLAG and self._declares_new_stream(data[start : start + 188]):
                    break
                offset, self._is_synchronized = offset + self.packet_size, True
            elif self._is_synchronized and has_file_signature(data[offset : offset + self.packet_size]):
                break
            else:
                next_start = data.find(_SYNC_BYTE, start)
                skipped_count = (len(data) if next_start < 0 else next_start) - start
                self.skipped_byte_count += skipped_count
                offset, self._is_synchronized = offset + skipped_count, False
        return offset

    def find_end(self, file: FileRange) -> int:
        offset = 0
        while byte_count := self.scan(file.read_at(offset, _CHUNK_BYTES)):
            offset += byte_count
        return offset if offset + self.packet_size <= file.size else file.size

    def _declares_new_stream(self, packet: bytes) -> bool:
        """Return whether `packet` has a program map that replaces an earlier one and adds an elementary stream."""
        pid = _read_field(packet, 1, 13)
        payload = packet[5 + packet[4] :] if packet[3] & _ADAPTATION_FLAG else packet[4:]
        if not payload or not (section := _read_section(payload[1 + payload[0] :])):
            return False
        if pid == _PAT_PID:
            self._has_new_programs |= self._program_table not in (b"", section[8:])
            self._program_table = section[8:]
        elif section[0] == _PMT_TABLE_ID:
            stream_pids, offset = set(), 12 + _read_field(section, 10, 12)
            while offset < len(section):
                stream_pids.add(_read_field(section, offset + 1, 13))
                offset += 5 + _read_field(section, offset + 3, 12)
            if stream_pids - self._stream_pids and (self._has_new_programs or pid in self._map_pids):
                return True
            self._map_pids.add(pid)
            self._stream_pids |= stream_pids
        return False


class TransportStreamPipe:
    """Reads `pipe` packet by packet, and reports the end of the file where `scanner` finds it."""

    def __init__(self, pipe: PipeReader, scanner: TransportStreamScanner) -> None:
        self._pipe, self._scanner, self._scanned_count, self.name = pipe, scanner, 0, pipe.name

    def read(self, byte_count: int) -> bytes:
        if not self._scanned_count:
            data = self._pipe.peek(self._scanner.packet_size)
            self._scanned_count = len(data) if len(data) < self._scanner.packet_size else self._scanner.scan(data)
        data = self._pipe.read(min(byte_count, self._scanned_count))
        self._scanned_count -= len(data)
        return data


def _read_section(data: bytes) -> bytes:
    """Return the table section at the start of `data` without its checksum, or no bytes if it is invalid."""
    size = 3 + _read_field(data, 1, 12)
    is_valid = 12 <= size <= len(data) and compute_crc32(data[:size], 0xFFFF_FFFF) == 0
    return data[: size - 4] if is_valid else b""


def _read_field(data: bytes, offset: int, bit_count: int) -> int:
    return int.from_bytes(data[offset : offset + 2], "big") % (1 << bit_count)
