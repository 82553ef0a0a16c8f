"""The input of /v1/stream. Binary messages contain audio, and a text message ends the stream."""

import asyncio
import re
import reprlib
import time
from contextlib import suppress

from starlette import status
from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect

from thinkomni.audio.formats import RawFormat
from thinkomni.edge.server.call_input import CallInput
from thinkomni.edge.server.file_headers import PROTOCOL_HINT, HeaderFilter
from thinkomni.edge.server.limits import Limits
from thinkomni.errors import AudioError

_SINGLE_WORD = re.compile(r"\s*\w{0,16}\s*")
_MAX_END_MESSAGE_LENGTH = 128  # a longer text is a payload, such as base64 audio
# Any text ends a stream, but a client that sends another one, such as "start" or "ping", may be about to send audio.
_END_MESSAGE = re.compile(r"\b(?:close|done|end|eof|eos|finish|stop|terminate)|^\s*$", re.IGNORECASE)
_END_GRACE_PERIOD_S, _OTHER_TEXT_GRACE_PERIOD_S = 0.1, 2.0
_CLOSE_CODES = {
    200: status.WS_1000_NORMAL_CLOSURE,
    429: status.WS_1013_TRY_AGAIN_LATER,
    500: status.WS_1011_INTERNAL_ERROR,
}


class RawAudioInput(CallInput):
    def __init__(self, socket: WebSocket, raw_format: RawFormat, limits: Limits) -> None:
        super().__init__(raw_format, limits)
        self._socket, self._header_filter = socket, HeaderFilter(raw_format)
        self._grace_deadline = 0.0
        self._has_audio = False

    async def confirm_end(self) -> None:
        """Wait for the grace period of the text message that ended the stream. Raise AudioError if audio follows."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace_deadline - time.monotonic()):
                while not self._error:
                    self._readable.clear()
                    await self._readable.wait()
        self.raise_if_failed()

    async def _receive_message(self) -> None:
        if (message := await self._socket.receive())["type"] == "websocket.disconnect":
            raise ClientDisconnect
        if (data := message.get("bytes")) is None:
            self._handle_text(message.get("text") or "")
        elif data and not self._is_truncated:
            if self._has_ended:
                raise AudioError(f"received audio after a text message, which ends the stream; {PROTOCOL_HINT}")
            self._has_audio = True
            self._add_audio(self._header_filter.extract_samples(data))

    def _expects_message(self) -> bool:
        return True  # a disconnect after the end of the audio still cancels the call

    def _flush_audio(self) -> bytes:
        return self._header_filter.extract_samples(b"", is_last=True)

    def _handle_text(self, text: str) -> None:
        if len(text) > _MAX_END_MESSAGE_LENGTH or not (self._has_audio or _SINGLE_WORD.fullmatch(text)):
            raise AudioError(f"unsupported text message {reprlib.repr(text)}; {PROTOCOL_HINT}")
        if self._has_ended:
            return
        is_end_message = _END_MESSAGE.search(text)
        grace_period_s = _END_GRACE_PERIOD_S if is_end_message else _OTHER_TEXT_GRACE_PERIOD_S
        self._grace_deadline = time.monotonic() + grace_period_s
        warning = f"the text message {text!r} ended the stream before any audio; {PROTOCOL_HINT}"
        self._end_audio(None if is_end_message or self._has_audio else warning)


async def close_websocket(socket: WebSocket, http_status: int) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):  # the client may have closed it already
        await socket.close(_CLOSE_CODES.get(http_status, status.WS_1008_POLICY_VIOLATION))
