"""Asterisk's AudioSocket: https://docs.asterisk.org/Configuration/Channel-Drivers/AudioSocket/."""

import asyncio
import ipaddress
import struct
import uuid
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from thinkomni.audio.formats import RawFormat
from thinkomni.edge.server.access import bind_socket, is_loopback
from thinkomni.edge.server.call_input import CallInput
from thinkomni.edge.server.limits import Limits
from thinkomni.edge.server.queries import Query
from thinkomni.edge.server.service import CallContext, ScreeningService
from thinkomni.errors import ThinkOmniError, reraise_as

ROUTE = "audiosocket"

_HEADER = struct.Struct(">BH")  # the packet type and the payload size
_TERMINATE, _UUID, _DTMF, _ERROR = 0x00, 0x01, 0x03, 0xFF
_SAMPLE_RATES = dict(enumerate((8000, 12_000, 16_000, 24_000, 32_000, 44_100, 48_000, 96_000, 192_000), start=0x10))
_UUID_BYTES, _HANGUP_ERROR_CODE = 16, b"\x01"
_UUID_TIMEOUT_S = 5.0
_LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1")


class AudioSocketInput(CallInput):
    """A failure ends the audio instead of the call, which still gets a result."""

    def __init__(self, reader: asyncio.StreamReader, limits: Limits) -> None:
        super().__init__(RawFormat("s16le", 8000), limits)  # the first audio packet sets the sample rate
        self._reader, self._has_audio = reader, False

    async def _receive_message(self) -> None:
        header = b""
        try:
            packet_type, size = _HEADER.unpack(header := await self._reader.readexactly(_HEADER.size))
            self._handle_packet(packet_type, await self._reader.readexactly(size))
        except asyncio.IncompleteReadError as error:
            # Closing the connection between packets is a normal hang-up.
            self._end_audio("the connection closed within an AudioSocket packet" if header or error.partial else None)
        except OSError as error:
            self._end_audio(f"the AudioSocket connection failed: {error.strerror}")

    def _handle_packet(self, packet_type: int, payload: bytes) -> None:
        if sample_rate := _SAMPLE_RATES.get(packet_type):
            self._handle_audio(sample_rate, payload)
        elif packet_type == _TERMINATE or (packet_type, payload) == (_ERROR, _HANGUP_ERROR_CODE):
            self._end_audio()
        elif packet_type == _ERROR:
            self._end_audio(f"Asterisk sent an AudioSocket error with code {payload[:8].hex() or 'none'}")
        elif packet_type != _DTMF:
            self._end_audio(f"unexpected AudioSocket packet type {packet_type:#04x}")

    def _handle_audio(self, sample_rate: int, payload: bytes) -> None:
        if not self._has_audio:
            self.raw_format, self._has_audio = RawFormat("s16le", sample_rate), True
        if sample_rate == self.raw_format.sample_rate:
            self._add_audio(payload)
        else:
            self._end_audio(f"the sample rate changed from {self.raw_format.sample_rate} to {sample_rate} Hz")


class AudioSocketListener:
    """The protocol has no authentication, so only peers in `allowed_networks` may connect. The default is loopback."""

    def __init__(self, host: str, port: int, allowed_networks: Sequence[str] = ()) -> None:
        if not allowed_networks and not is_loopback(host):
            raise ThinkOmniError(
                f"--audiosocket-host {host!r} is not a loopback address, and AudioSocket has no authentication; "
                "pass Asterisk's address as --audiosocket-allow"
            )
        with reraise_as(ThinkOmniError, "--audiosocket-allow", ValueError):
            self._allowed_networks = [ipaddress.ip_network(text) for text in allowed_networks or _LOOPBACK_NETWORKS]
        self.socket = bind_socket(host, port)
        self._server: asyncio.Server | None = None
        self._writers: set[asyncio.StreamWriter] = set()

    async def start(self, service: ScreeningService) -> None:
        self._server = await asyncio.start_server(partial(self._handle_connection, service), sock=self.socket)

    def stop(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._writers:
            writer.close()

    def close(self) -> None:
        self.socket.close()

    async def _handle_connection(
        self, service: ScreeningService, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._writers.add(writer)
        try:
            with closing(writer):
                if not self._is_allowed(writer.get_extra_info("peername")):
                    service.metrics.route_requests.labels(ROUTE, 403).inc()
                elif not (call_id := await _read_uuid(reader)):
                    # A TCP health check or a port scan is not a call, so it causes no event.
                    service.metrics.route_requests.labels(ROUTE, 400).inc()
                else:
                    async with service.track_call(context := CallContext(ROUTE, call_id)):
                        # The audio is mono, so the server's channel selection does not apply.
                        query = Query(only_channels="all")
                        await service.handle_call(context, AudioSocketInput(reader, service.limits), query)
        finally:
            self._writers.remove(writer)

    def _is_allowed(self, peer: tuple[str, int] | None) -> bool:
        return peer is not None and any(ipaddress.ip_address(peer[0]) in network for network in self._allowed_networks)


async def _read_uuid(reader: asyncio.StreamReader) -> str | None:
    """Return None unless the first packet is a UUID."""
    try:
        async with asyncio.timeout(_UUID_TIMEOUT_S):
            if _HEADER.unpack(await reader.readexactly(_HEADER.size)) != (_UUID, _UUID_BYTES):
                return None
            return str(uuid.UUID(bytes=await reader.readexactly(_UUID_BYTES)))
    except (OSError, asyncio.IncompleteReadError):  # TimeoutError is an OSError
        return None
