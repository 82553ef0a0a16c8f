"""Twilio Media Streams: https://www.twilio.com/docs/voice/media-streams/websocket-messages."""

import asyncio
import base64
import hmac
import logging
import re
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, Literal

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from thinkomni.audio.formats import RawFormat
from thinkomni.edge.server.call_input import CallInput
from thinkomni.edge.server.limits import Limits
from thinkomni.edge.server.queries import CALL_ID_PATTERN, Query
from thinkomni.edge.server.receiver import close_websocket
from thinkomni.edge.server.service import CallContext, ScreeningService
from thinkomni.edge.server.track_interleaver import SAMPLE_RATE, TrackInterleaver
from thinkomni.errors import AudioError, ThinkOmniError
from thinkomni.profile import format_validation_error

logger = logging.getLogger(__name__)

ROUTE = "/v1/twilio"

_STREAM_URL = re.compile(r"(?P<origin>wss://[^\s/?#@:]+)(?P<port>:\d+)?(?P<path>/[^\s?#]*)?")
_START_TIMEOUT_S = 10.0

_Track = Literal["inbound", "outbound"]


@dataclass(frozen=True)
class TwilioConfig:
    url: str  # as in the TwiML. Twilio signs this URL, which a proxy hides from the server
    auth_token: str = field(repr=False)

    def __post_init__(self) -> None:
        if not _STREAM_URL.fullmatch(self.url):
            raise ThinkOmniError(f"--twilio-url must be like wss://HOST{ROUTE}, without a query, got {self.url!r}")
        if not self.auth_token:
            raise ThinkOmniError("--twilio-url requires the Twilio account's auth token in TWILIO_AUTH_TOKEN")

    def is_valid_signature(self, signature: str) -> bool:
        """Twilio documents that it may sign the URL with a trailing slash, and without its port."""
        match = _STREAM_URL.fullmatch(self.url)
        assert match
        origin, port, path = match.groups("")
        urls = (origin + part + path.rstrip("/") + suffix for part in (port, "") for suffix in ("", "/"))
        digests = (hmac.digest(self.auth_token.encode(), url.encode(), "sha1") for url in urls)
        return any(hmac.compare_digest(base64.b64encode(digest), signature.encode()) for digest in digests)


class _TwilioModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Start(_TwilioModel):
    call_sid: str = Field(pattern=CALL_ID_PATTERN)
    stream_sid: str = Field(pattern=CALL_ID_PATTERN)
    tracks: set[_Track] = Field(min_length=1)
    media_format: dict[str, Any]
    custom_parameters: dict[str, Any] | None = None


class _Media(_TwilioModel):
    track: _Track
    timestamp: float = Field(ge=0, allow_inf_nan=False)  # in milliseconds from the start of the stream
    payload: Annotated[bytes, AfterValidator(lambda text: base64.b64decode(text, validate=True))]


class _Message(_TwilioModel):
    event: str
    start: _Start | None = None
    media: _Media | None = None


class TwilioInput(CallInput):
    """Each track is one channel. A failure ends the audio instead of the call, which still gets a result."""

    def __init__(self, socket: WebSocket, tracks: list[_Track], limits: Limits) -> None:
        super().__init__(RawFormat("mulaw", SAMPLE_RATE, len(tracks)), limits)
        self._socket, self._tracks, self._interleaver = socket, tracks, TrackInterleaver(len(tracks))
        self._start_time = time.monotonic()

    async def _receive_message(self) -> None:
        try:
            message = await _read_message(self._socket)
            if message.event == "media":
                self._add_media(message.media)
            elif message.event == "stop":
                self._end_audio()
        except WebSocketDisconnect:
            self._end_audio("the connection closed before Twilio's stop message")
        except AudioError as error:
            self._end_audio(str(error))

    def _add_media(self, media: _Media | None) -> None:
        if not media or media.track not in self._tracks:
            raise AudioError(f"invalid Twilio message: media.track must be one of {self._tracks}")
        start_s, elapsed_s = media.timestamp / 1000, time.monotonic() - self._start_time
        if start_s > self._limits.max_seconds:  # checked before the gap is filled, which allocates memory
            self.truncate(f"at the limit of {self._limits.max_seconds:g} s")
        else:
            track_index = self._tracks.index(media.track)
            self._add_audio(self._interleaver.add_packet(track_index, start_s, media.payload, elapsed_s))

    def _flush_audio(self) -> bytes:
        if shift_s := self._interleaver.max_shift_s:
            self.warnings.append(f"a track arrived late, so some of its audio is placed up to {shift_s:.2f} s too late")
        return self._interleaver.flush()


def add_twilio_route(app: FastAPI, service: ScreeningService, config: TwilioConfig) -> None:
    @cache  # the route is public, so anonymous clients must not be able to fill the log
    def warn_about_signature() -> None:
        logger.warning(
            "%s: X-Twilio-Signature does not match TWILIO_AUTH_TOKEN and %s; /metrics counts later rejections",
            ROUTE,
            config.url,
        )

    @app.websocket(ROUTE)
    @app.websocket(ROUTE + "/")
    async def stream_twilio_call(websocket: WebSocket) -> None:
        if not config.is_valid_signature(websocket.headers.get("x-twilio-signature", "")):
            warn_about_signature()
            service.metrics.route_requests.labels(ROUTE, 403).inc()
            await websocket.close()  # before `accept`, this responds with status 403
            return
        await websocket.accept()
        async with service.track_call(context := CallContext(ROUTE)):
            start = await _read_start(websocket)
            tracks = sorted(start.tracks)  # inbound is channel 0
            context.call_id, context.details = start.call_sid, {"stream_id": start.stream_sid, "tracks": tracks}
            _validate_media_format(start.media_format)
            # The TwiML may have parameters for other consumers.
            values = {
                name: value for name, value in (start.custom_parameters or {}).items() if name in Query.model_fields
            }
            query = Query.parse_values(values, "custom parameter")
            await service.handle_call(context, TwilioInput(websocket, tracks, service.limits), query)
        await close_websocket(websocket, context.status)


async def _read_message(socket: WebSocket) -> _Message:
    if (message := await socket.receive())["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    try:
        return _Message.model_validate_json(message.get("text") or "")
    except ValidationError as error:
        raise AudioError(f"invalid Twilio message: {format_validation_error(error)}") from error


async def _read_start(socket: WebSocket) -> _Start:
    try:
        async with asyncio.timeout(_START_TIMEOUT_S):
            while (message := await _read_message(socket)).event == "connected":
                pass
    except TimeoutError:
        raise AudioError(f"no Twilio start message within {_START_TIMEOUT_S:g} s") from None
    if not message.start:
        raise AudioError(f"expected a Twilio start message, got event {message.event!r:.40}")
    return message.start


def _validate_media_format(media_format: dict[str, Any]) -> None:
    for name, expected in {"encoding": "audio/x-mulaw", "sampleRate": SAMPLE_RATE, "channels": 1}.items():
        if (actual := media_format.get(name)) != expected:
            raise AudioError(f"start.mediaFormat.{name} must be {expected!r}, got {actual!r:.40}")
