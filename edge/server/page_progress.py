"""An upload from the review page, whose response is one JSON event per line: progress, then a result or an error."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any, BinaryIO, Literal
from urllib.parse import unquote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from thinkomni.audio.io import RawFormat, iter_frame_end_times
from thinkomni.edge.output.html_report import render_page, render_section
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.server.service import CancellationCheck, RenderFunction, StartCallback
from thinkomni.result import Result
from thinkomni.utils.intervals import merge_spans

UploadHandler = Callable[[Request, RenderFunction[Response], StartCallback], Awaitable[Response]]

_POLL_INTERVAL_S = 0.1
_HEARTBEAT_INTERVAL_S = 5.0  # lets the page detect a lost connection, and keeps a proxy from closing an idle one


class _EventResponse(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The upload's handler detects a disconnect, and must finish before the request does to release its slot.
        await self.stream_response(send)


class ProgressUpload:
    """A worker thread calls `_start` and `_render`, while the event loop polls the state that they set."""

    def __init__(self, request: Request, max_seconds: float) -> None:
        self._request, self._max_seconds = request, max_seconds
        self._stage: Literal["queued", "reading", "screening", "rendering"] = "queued"
        self._session: ScreeningSession | None = None
        self._duration = 0.0

    async def respond(self, handle_upload: UploadHandler) -> Response:
        """Raise HTTPException for an error before the end of the request's body. A later error becomes an event."""
        body_end = asyncio.get_running_loop().create_future()

        async def receive() -> Message:
            message = await self._request.receive()
            if not message.get("more_body") and not body_end.done():
                body_end.set_result(None)
            return message

        job = asyncio.ensure_future(handle_upload(Request(self._request.scope, receive), self._render, self._start))
        # A proxy may stop forwarding the body once the response has started.
        await asyncio.wait([job, body_end], return_when=asyncio.FIRST_COMPLETED)
        if job.done():
            job.result()
        lines = (f"{json.dumps(event)}\n" async for event in self._iter_events(job))
        headers = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}  # no buffering in a proxy
        return _EventResponse(lines, media_type="application/x-ndjson", headers=headers)

    async def _iter_events(self, job: asyncio.Future[Response]) -> AsyncIterator[dict[str, Any]]:
        sent_state, heartbeat_time = None, 0.0
        while not (await asyncio.wait([job], timeout=_POLL_INTERVAL_S))[0]:
            windows = self._session.window_results if self._session else []
            if (state := (self._stage, len(windows))) == sent_state and time.monotonic() < heartbeat_time:
                continue
            sent_state, heartbeat_time = state, time.monotonic() + _HEARTBEAT_INTERVAL_S
            yield {
                "event": "progress",
                "stage": self._stage,
                "duration": self._duration,
                "position": max((end for window in windows for _, end in window.speech_spans), default=0),
                "spans": merge_spans(span for window in windows for span in window.spans),
            }
        try:
            yield {"event": "result", "report": bytes(job.result().body).decode()}
        except HTTPException as error:
            detail: Any = error.detail
            fields = detail if isinstance(detail, dict) else {"error": detail}
            yield {"event": "error", "status": error.status_code, **fields}
        except Exception as error:
            yield {"event": "error", "status": 500, "error": f"internal error: {type(error).__name__}"}
            raise  # uvicorn logs the traceback

    def _start(self, session: ScreeningSession, file: BinaryIO, name: str, raw_format: RawFormat | None) -> None:
        """Measure the duration, which scales the progress bar and rejects a long recording before it is screened."""
        self._session, self._stage = session, "reading"
        for end_s in iter_frame_end_times(file, name, lambda _: None, raw_format):
            session.raise_if_cancelled()
            self._duration = max(self._duration, end_s)
            if end_s > self._max_seconds:
                message = f"{name}: is longer than the limit of {self._max_seconds:g} s"
                raise HTTPException(413, {"error": message, "duration_exceeded": True})  # type: ignore[arg-type]
        self._stage = "screening"

    def _render(
        self, result: Result, file: BinaryIO, check_cancelled: CancellationCheck, raw_format: RawFormat | None
    ) -> Response:
        self._stage = "rendering"
        # A multipart body cannot carry every name: a browser sends a quotation mark as %22.
        name = unquote(self._request.headers.get("x-file-name", "")) or result.audio
        section = render_section(replace(result, audio=name), file, check_cancelled, raw_format)
        return HTMLResponse(render_page([section]))
