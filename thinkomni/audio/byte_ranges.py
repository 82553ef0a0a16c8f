"""File objects that present part of a file or pipe to FFmpeg as an entire file."""

import io
import os
import re
from collections.abc import Sequence
from typing import BinaryIO

MAX_MATCH_BYTES = 32  # the maximum length of a match of any search pattern
_CHUNK_BYTES = 1 << 20


class FileRange:
    """The bytes of a seekable `file` from `start` to `end`. FFmpeg uses the suffix of `name` as a format hint."""

    def __init__(self, file: BinaryIO, start: int, end: int, name: str = "") -> None:
        self._file, self._start, self._position = file, start, 0
        self.size, self.name = end - start, name

    def get_range(self, start: int, end: int | None = None) -> "FileRange":
        end = self.size if end is None else end
        return FileRange(self._file, self._start + start, self._start + end, "" if start else self.name)

    def read_at(self, offset: int, byte_count: int) -> bytes:
        if offset >= self.size or self._start + offset < 0:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(byte_count, self.size - offset))

    def find(self, patterns: Sequence[re.Pattern[bytes]], start: int) -> int:
        """Return the offset of the first match of any of `patterns` from `start`, or `size` if there is none."""
        for offset in range(start, self.size, _CHUNK_BYTES):
            data = self.read_at(offset, _CHUNK_BYTES + MAX_MATCH_BYTES)
            match_offsets = [match.start() for pattern in patterns if (match := pattern.search(data))]
            if min(match_offsets, default=_CHUNK_BYTES) < _CHUNK_BYTES:
                return offset + min(match_offsets)
        return self.size

    def rfind(self, marker: bytes, end: int) -> int:
        """Return the offset of the last `marker` that starts before `end`, or -1."""
        for chunk_end in range(end, 0, -io.DEFAULT_BUFFER_SIZE):
            start = max(chunk_end - io.DEFAULT_BUFFER_SIZE, 0)
            if (index := self.read_at(start, chunk_end - start + len(marker) - 1).rfind(marker)) >= 0:
                return start + index
        return -1

    def read(self, byte_count: int) -> bytes:
        data = self.read_at(self._position, byte_count)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Return -1 for a negative position, as `lseek` does: PyAV would print an exception to standard error."""
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position


class PipeReader:
    """Reads `pipe` as data arrives, and reports the end of the file at the next match of `boundary`."""

    def __init__(self, pipe: BinaryIO, name: str = "") -> None:
        self._pipe, self._buffer, self._is_closed, self.name = pipe, b"", False, name
        self._head, self._history, self._position = bytearray(), bytearray(), 0
        self.boundary: re.Pattern[bytes] | None = None

    def peek(self, byte_count: int) -> bytes:
        while len(self._buffer) < byte_count and not self._is_closed:
            data = self._pipe.read(io.DEFAULT_BUFFER_SIZE)
            self._buffer, self._is_closed = self._buffer + data, not data
        return self._buffer[:byte_count]

    def read(self, byte_count: int) -> bytes:
        reserved_count = MAX_MATCH_BYTES if self.boundary else 0  # these bytes may be the start of a match
        self.peek(reserved_count + 1)
        available_count = len(self._buffer) - (0 if self._is_closed else reserved_count)
        if self.boundary and (match := self.boundary.search(self._buffer, 0 if self._position else 1)):
            available_count = match.start()
        data = self._buffer[: min(byte_count, available_count)]
        self._buffer, self._position = self._buffer[len(data) :], self._position + len(data)
        self._head += data[: _CHUNK_BYTES - len(self._head)]
        self._history += data
        del self._history[:-_CHUNK_BYTES]
        return data

    def skip_to_boundary(self) -> None:
        while self.read(_CHUNK_BYTES):
            pass

    def pop_history(self) -> tuple[FileRange, FileRange]:
        """Return two views of the bytes read since the last call: of their first and of their last `_CHUNK_BYTES`."""
        head, tail, size = self._head, self._history, self._position
        self._head, self._history, self._position = bytearray(), bytearray(), 0
        return FileRange(io.BytesIO(head), 0, size), FileRange(io.BytesIO(tail), len(tail) - size, len(tail))
