"""Request handling and admission control for the server: a bounded queue of uploads, and live calls."""

import asyncio
import json
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

from fastapi import HTTPException, Request, WebSocketDisconnect
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from thinkomni.audio.io import RawFormat, decode_blocks
from thinkomni.edge.engine import Engine
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.screening.streaming import Event, StreamSession
from thinkomni.edge.server.call_input import CallInput
from thinkomni.edge.server.limits import Limits
from thinkomni.edge.server.live_call import LiveCall
from thinkomni.edge.server.metrics import ServerMetrics
from thinkomni.edge.server.queries import Query, UploadQuery
from thinkomni.edge.server.webhook import WebhookConfig, WebhookSender
from thinkomni.errors import AudioError, ModelError, ThinkOmniError
from thinkomni.profile import Mode
from thinkomni.result import Result

logger = logging.getLogger(__name__)

T = TypeVar("T")
CancellationCheck = Callable[[], None]  # raises if the request was cancelled
RenderFunction = Callable[[Result, BinaryIO, CancellationCheck, RawFormat | None], T]
StartCallback = Callable[[ScreeningSession, BinaryIO, str, RawFormat | None], None]  # the str is the file name

_CLIENT_CLOSED_REQUEST = 499  # nginx's status code; no client receives it, but /metrics counts it
_ACCESS_DENIED_STATUSES = (401, 403)
_FORM_HINT = "send multipart/form-data with one part, a file named 'file'; pass the mode in the query, as in ?mode=scan"


@dataclass
class CallContext:
    """The identity of a call, and the destination of its events."""

    route: str  # a label value in /metrics, so it must not come from the client
    call_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    reply: Callable[[dict[str, Any]], Awaitable[None]] | None = None  # None if the protocol cannot carry events
    details: dict[str, Any] = field(default_factory=dict)  # the protocol's own fields in each event
    status: int = 200  # the HTTP status that corresponds to the outcome

    def identify_event(self, record: dict[str, Any]) -> dict[str, Any]:
        return {"event": record["event"], "call_id": self.call_id, "route": self.route} | self.details | record


class ScreeningService:
    def __init__(
        self,
        engine: Engine,
        limits: Limits,
        mode: str | None = None,
        channels: tuple[int, ...] | None = None,
        webhook: WebhookConfig | None = None,
    ) -> None:
        """`mode` and `channels` are defaults, which a request can override."""
        self.engine, self.limits, self.metrics = engine, limits, ServerMetrics()
        self.default_mode, self.default_channels = engine.resolve_mode(mode), channels
        self.webhook = WebhookSender(webhook, self.metrics) if webhook else None
        self._upload_executor = ThreadPoolExecutor(limits.workers, "upload")
        self._stream_executor = ThreadPoolExecutor(max(limits.max_streams, 1), "stream")
        self._active_counts = {"upload": 0, "stream": 0}
        self._upload_jobs: set[Future[Any]] = set()
        self._live_calls: set[LiveCall] = set()
        self._is_shutting_down = False
        self.metrics.queue_depth.labels("upload").set_function(
            lambda: sum(not (job.running() or job.done()) for job in self._upload_jobs)
        )
        self.metrics.stream_lag.set_function(
            lambda: max((call.input.buffered_s for call in self._live_calls), default=0)
        )

    async def handle_upload(
        self,
        request: Request,
        route: str,
        query: UploadQuery,
        render: RenderFunction[T],
        on_start: StartCallback | None = None,
    ) -> T:
        """Screen the uploaded file. The slot is acquired before the body is read, so a rejected upload uses no disk."""
        mode, channels = self._resolve_mode(query), query.resolve_channels(self.default_channels)
        session, raw_format = ScreeningSession(self.engine, mode, channels=channels), query.get_raw_format()
        with self._acquire_slot("upload", self.limits.workers + self.limits.queue), self.metrics.latency.time():
            async with self._receive_file(request) as upload:
                job = self._upload_executor.submit(self._screen_upload, upload, raw_format, session, render, on_start)
                self._upload_jobs.add(job)
                completion = asyncio.wrap_future(job)
                disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
                try:
                    await asyncio.wait([completion, disconnect], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    self._upload_jobs.remove(job)
                    disconnect.cancel()
                    session.cancellation.set()
                if job.cancel():
                    raise HTTPException(_CLIENT_CLOSED_REQUEST)
                result, response = await completion
        self.metrics.record_result(result, route)
        if self.webhook:
            context = CallContext(route, query.call_id) if query.call_id else CallContext(route)
            self.webhook.enqueue(context.identify_event(Event("result", result.duration, result=result).to_dict()))
        return response

    async def handle_call(self, context: CallContext, call_input: CallInput, query: Query) -> None:
        """Screen a live call of any protocol, and publish its events. Call this within `track_call`."""
        context.call_id = query.call_id or context.call_id
        stream = StreamSession(self.engine, self._resolve_mode(query), query.resolve_channels(self.default_channels))
        call = LiveCall(call_input, stream, self._stream_executor, self.limits.max_seconds)
        with self._acquire_slot("stream", self.limits.max_streams):
            if self._is_shutting_down:
                call.request_shutdown()
            self._live_calls.add(call)
            try:
                async with aclosing(call.iter_events()) as events:
                    async for event in events:
                        if event.result:
                            self.metrics.record_result(event.result, context.route)
                        elif event.kind == "open":
                            self.metrics.alerts.labels(context.route).inc()
                        await self._publish_event(context, event.to_dict())
            finally:
                self._live_calls.remove(call)

    @asynccontextmanager
    async def track_call(self, context: CallContext) -> AsyncIterator[None]:
        """Convert an exception to an `error` event and `context.status`, and count the call."""
        try:
            yield
        except Exception as error:
            context.status, message = _describe_error(error)
            record = {"event": "error", "error": message}
            if context.reply and context.status != _CLIENT_CLOSED_REQUEST:
                with suppress(WebSocketDisconnect):
                    await context.reply(context.identify_event(record))
            if context.status not in _ACCESS_DENIED_STATUSES:  # an anonymous client must not trigger the webhook
                await self._notify_operator(context, context.identify_event(record))
        finally:
            self.metrics.route_requests.labels(context.route, context.status).inc()

    async def close_streams(self) -> None:
        """End all live calls, and wait until the result of each is published."""
        self._is_shutting_down = True
        for call in self._live_calls:
            call.request_shutdown()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.limits.timeout):
                while self._active_counts["stream"]:
                    await asyncio.sleep(0.05)

    def _resolve_mode(self, query: Query) -> Mode:
        try:
            return self.engine.resolve_mode(query.mode or self.default_mode)
        except ModelError as error:
            raise HTTPException(422, str(error)) from error

    async def _publish_event(self, context: CallContext, record: dict[str, Any]) -> None:
        record = context.identify_event(record)
        if context.reply:
            await context.reply(record)
        await self._notify_operator(context, record)

    async def _notify_operator(self, context: CallContext, record: dict[str, Any]) -> None:
        """Send `record` to the webhook. Without one, print the events that the client cannot receive."""
        if self.webhook:
            self.webhook.enqueue(record)
        elif not context.reply:
            # One write per line, so that concurrent calls do not interleave. A full pipe must not block the event loop.
            await asyncio.to_thread(print, json.dumps(record) + "\n", end="", flush=True)

    @contextmanager
    def _acquire_slot(self, kind: str, limit: int) -> Iterator[None]:
        if self._active_counts[kind] >= limit:
            raise HTTPException(429, f"the server is at its limit of {limit} {kind}s", {"Retry-After": "1"})
        self._active_counts[kind] += 1
        try:
            with self.metrics.in_flight.labels(kind).track_inprogress():
                yield
        finally:
            self._active_counts[kind] -= 1

    @asynccontextmanager
    async def _receive_file(self, request: Request) -> AsyncIterator[UploadFile]:
        try:
            async with asyncio.timeout(self.limits.timeout):
                form = await self._limit_body_size(request).form(max_files=1, max_fields=8)
        except TimeoutError:
            raise HTTPException(408, f"the upload exceeded the timeout of {self.limits.timeout:g} s") from None
        except ClientDisconnect:
            raise HTTPException(_CLIENT_CLOSED_REQUEST) from None
        try:
            if not isinstance(upload := form.get("file"), UploadFile) or len(form.multi_items()) > 1:
                raise HTTPException(422, _FORM_HINT)
            yield upload
        finally:
            await form.close()

    def _limit_body_size(self, request: Request) -> Request:
        """Starlette's `max_body_size` responds in plain text, and without the limit."""
        received_bytes = 0

        def check_size(byte_count: int) -> None:
            if byte_count > self.limits.max_upload_bytes:
                raise HTTPException(413, f"Content Too Large: the limit is {self.limits.max_upload_mb:g} MB")

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await request.receive()
            check_size(received_bytes := received_bytes + len(message.get("body", b"")))
            return message

        check_size(int(request.headers.get("content-length", 0)))
        return Request(request.scope, receive_within_limit)

    def _screen_upload(
        self,
        upload: UploadFile,
        raw_format: RawFormat | None,
        session: ScreeningSession,
        render: RenderFunction[T],
        on_start: StartCallback | None,
    ) -> tuple[Result, T]:
        name = upload.filename or "<upload>"

        def check_duration(seconds: float) -> None:
            if seconds > self.limits.max_seconds:
                raise HTTPException(413, f"{name}: is longer than the limit of {self.limits.max_seconds:g} s")

        try:
            if on_start:
                on_start(session, upload.file, name, raw_format)
            blocks = decode_blocks(upload.file, session.warnings.append, name=name, raw_format=raw_format)
            result = session.run(name, blocks, check_duration)
            return result, render(result, upload.file, session.raise_if_cancelled, raw_format)
        except AudioError as error:
            raise HTTPException(422, {"audio": name, "error": str(error)}) from error
        except ModelError as error:
            raise HTTPException(500, {"audio": name, "error": f"{name}: {error}"}) from error
        except CancelledError:  # asyncio would re-raise it as a cancellation of the request's task
            raise HTTPException(_CLIENT_CLOSED_REQUEST) from None


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the HTTP status and the message for an exception in a live call."""
    if isinstance(error, StarletteHTTPException):
        return error.status_code, error.detail
    if isinstance(error, WebSocketDisconnect | ClientDisconnect):
        return _CLIENT_CLOSED_REQUEST, "the client disconnected before the result"
    if isinstance(error, ThinkOmniError):
        return 422 if isinstance(error, AudioError) else 500, str(error)
    logger.error("a live call failed", exc_info=error)
    return 500, f"internal error: {type(error).__name__}"
