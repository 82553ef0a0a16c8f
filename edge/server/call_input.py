"""The buffer between the connection of a live call and inference. A subclass parses one protocol."""

import asyncio
import threading
from abc import ABC, abstractmethod

import numpy as np

from thinkomni.audio.formats import RawFormat
from thinkomni.edge.screening.pcm import ENCODINGS
from thinkomni.edge.server.limits import Limits


class CallInput(ABC):
    """Receives messages ahead of inference. Pings and a disconnect are seen only after the messages before them."""

    def __init__(self, raw_format: RawFormat, limits: Limits) -> None:
        self.raw_format, self._limits = raw_format, limits
        self.warnings: list[str] = []
        self._buffer = bytearray()  # samples in `raw_format`
        self._has_ended = self._is_truncated = False
        self._error: Exception | None = None
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended and not self._buffer

    @property
    def buffered_s(self) -> float:
        frame_bytes = np.dtype(ENCODINGS[self.raw_format.encoding]).itemsize * self.raw_format.channel_count
        return len(self._buffer) / frame_bytes / self.raw_format.sample_rate

    async def receive_messages(self, cancellation: threading.Event) -> None:
        """Run this as a task for the lifetime of the call. `cancellation` is set if `_receive_message` raises."""
        try:
            while self._expects_message():
                await self._receive_message()
                self._readable.set()
                while len(self._buffer) > self._limits.max_upload_bytes:
                    self._writable.clear()
                    await self._writable.wait()
        except Exception as error:
            self._error = error
            cancellation.set()
            self._readable.set()

    async def read(self, max_byte_count: int) -> bytes:
        """Return buffered audio, possibly none. Raise TimeoutError if no message arrives within the idle timeout."""
        if not (self._buffer or self._has_ended or self._error):
            self._readable.clear()
            async with asyncio.timeout(self._limits.timeout):
                await self._readable.wait()
        self.raise_if_failed()
        data = bytes(self._buffer[:max_byte_count])
        del self._buffer[:max_byte_count]
        self._writable.set()
        return data

    async def confirm_end(self) -> None:
        """Raise if the result must not be sent."""
        self.raise_if_failed()

    def truncate(self, cause: str, discards_buffer: bool = False) -> None:
        """End the call before its client does. Later audio is ignored."""
        self._end_audio()
        if (warning := f"the server ended the stream {cause}") not in self.warnings:
            self.warnings.append(warning)
        self._is_truncated = True
        if discards_buffer:
            self._buffer.clear()
            self._writable.set()

    def interrupt(self) -> None:
        """Make a pending `read` return no bytes."""
        self._readable.set()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    @abstractmethod
    async def _receive_message(self) -> None:
        """Wait for one message, and pass its audio to `_add_audio`. An exception fails the call without a result."""

    def _expects_message(self) -> bool:
        return not self._has_ended

    def _flush_audio(self) -> bytes:
        """Return the samples that the subclass has withheld."""
        return b""

    def _add_audio(self, data: bytes) -> None:
        if not self._has_ended:
            self._buffer += data

    def _end_audio(self, warning: str | None = None) -> None:
        """`warning` marks the result as incomplete."""
        if not self._has_ended:
            self._add_audio(self._flush_audio())
            self._has_ended = True
            self.warnings += [warning] if warning else []
