"""The server's life cycle, and its HTTP and WebSocket routes."""

import socket
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, get_type_hints

import python_multipart  # noqa: F401  fail at start-up if it is missing, not at the first upload
import uvicorn
from fastapi import Depends, FastAPI, Request, Response, WebSocket
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, create_model
from starlette.exceptions import HTTPException

from thinkomni.audio.condition import CONDITION_NAMES
from thinkomni.audio.formats import RawFormat
from thinkomni.edge.engine import Engine
from thinkomni.edge.output.html_report import render_page, render_section
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.server.access import authorize_client
from thinkomni.edge.server.audiosocket import AudioSocketListener
from thinkomni.edge.server.limits import Limits
from thinkomni.edge.server.page_routes import add_page_routes, select_subprotocol
from thinkomni.edge.server.queries import StreamQuery, UploadQuery
from thinkomni.edge.server.receiver import RawAudioInput, close_websocket
from thinkomni.edge.server.service import CallContext, RenderFunction, ScreeningService, StartCallback
from thinkomni.edge.server.twilio import TwilioConfig, add_twilio_route
from thinkomni.edge.server.webhook import WebhookConfig
from thinkomni.result import ChannelResult, Result, Segment, SuccessRecord
from thinkomni.text.answer import Reason

_MAX_MESSAGE_BYTES = 1 << 20
_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}

# The response schema is SuccessRecord, with the defaults of Result and the dataclasses that its lists serialise.
_RESULT_TYPES = get_type_hints(SuccessRecord) | {"segments": list[Segment], "rationale": list[Reason]}
_RESULT_TYPES["channels"] = list[ChannelResult]
_RESULT_FIELDS: dict[str, Any] = {
    name: (annotation, getattr(Result, name) if name in SuccessRecord.__optional_keys__ else ...)
    for name, annotation in _RESULT_TYPES.items()
}
Screened = create_model("Screened", __doc__=SuccessRecord.__doc__, **_RESULT_FIELDS)


class Failure(BaseModel):
    audio: str | None = None
    error: str


# The routes parse the query and the body after checking the token and the queue, so FastAPI cannot infer these schemas.
_FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}
_UPLOAD_SPEC = {
    "parameters": UploadQuery.get_openapi_parameters(),
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}},
}
_FAILURE_SPEC = {"content": {"application/json": {"schema": Failure.model_json_schema()}}}


@dataclass(frozen=True)
class ServerOptions:
    channels: tuple[int, ...] | None = None  # examined unless a request selects others; None selects all
    webhook: WebhookConfig | None = None
    twilio: TwilioConfig | None = None
    audiosocket: AudioSocketListener | None = None


class Server(uvicorn.Server):
    def __init__(
        self,
        engine: Engine,
        mode: str | None,
        limits: Limits,
        token: str | None = None,
        options: ServerOptions | None = None,
    ) -> None:
        options = options or ServerOptions()
        self._service = ScreeningService(engine, limits, mode, options.channels, options.webhook)
        self._audiosocket = options.audiosocket
        app = create_app(self._service, token)
        if options.twilio:
            add_twilio_route(app, self._service, options.twilio)
        # A client that is sending without receiving cannot answer a ping, so allow it as long as an idle one.
        websocket_options: Any = {"ws_max_size": _MAX_MESSAGE_BYTES, "ws_ping_timeout": limits.timeout}
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False, **websocket_options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.webhook:
            self._service.webhook.start()
        if self._audiosocket:
            await self._audiosocket.start(self._service)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn drains HTTP requests, but closes WebSockets immediately.
        await self._service.close_streams()
        if self._audiosocket:
            self._audiosocket.stop()
        await super().shutdown(sockets)
        if self._service.webhook:
            await self._service.webhook.drain()


def create_app(service: ScreeningService, token: str | None) -> FastAPI:
    engine, metrics = service.engine, service.metrics
    app = FastAPI(
        title="ThinkOmni",
        version=version("thinkomni"),
        docs_url=None,  # Swagger UI and ReDoc load scripts from a CDN
        redoc_url=None,
        telemetry=_NO_TELEMETRY,
    )

    # This only declares the token in the OpenAPI schema. `authorize_client` validates it.
    security = [Depends(HTTPBearer(auto_error=False))] if token else []
    error_responses: Any = dict.fromkeys((400, 401, 403, 408, 413, 422, 429, 500), _FAILURE_SPEC)
    upload_route = partial(app.post, dependencies=security, openapi_extra=_UPLOAD_SPEC, responses=error_responses)

    async def handle_upload(
        request: Request, render: RenderFunction[Response], on_start: StartCallback | None = None
    ) -> Response:
        status, route = 500, request.scope["route"].path
        try:
            authorize_client(request, token)
            query = UploadQuery.parse(request.query_params)
            response = await service.handle_upload(request, route, query, render, on_start)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            metrics.requests.labels(status).inc()
            metrics.route_requests.labels(route, status).inc()

    @upload_route("/v1/screen", response_model=Screened)
    async def screen(request: Request) -> Response:
        """Screen one recording."""
        return await handle_upload(request, lambda result, *_: JSONResponse(result.to_dict()))

    @upload_route("/v1/report", response_class=HTMLResponse)
    async def report_page(request: Request) -> Response:
        """Screen one recording, and return the page that `screen --report` writes."""
        return await handle_upload(request, lambda *args: HTMLResponse(render_page([render_section(*args)])))

    @app.websocket("/v1/stream")
    async def stream_audio(websocket: WebSocket) -> None:
        await websocket.accept(select_subprotocol(websocket))
        async with service.track_call(context := CallContext("/v1/stream", reply=websocket.send_json)):
            authorize_client(websocket, token)
            query = StreamQuery.parse(websocket.query_params)
            raw_format = RawFormat(query.encoding, query.rate, query.channels)
            await service.handle_call(context, RawAudioInput(websocket, raw_format, service.limits), query)
        await close_websocket(websocket, context.status)

    @app.get("/healthz")
    async def get_health() -> dict[str, Any]:
        session = ScreeningSession(engine, service.default_mode)
        rule = engine.calibration.rules[session.judge]
        return {
            "status": "ok",
            "profile": engine.profile.name,
            "device": engine.device,
            "mode": service.default_mode,
            "version": app.version,
            "model": engine.fingerprint,
            "threshold": session.threshold,
            "thresholds": {condition: rule.get_thresholds(condition)._asdict() for condition in CONDITION_NAMES},
        }

    @app.get("/metrics", response_class=Response, dependencies=security)
    async def prometheus(request: Request) -> Response:
        authorize_client(request, token)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    add_page_routes(app, handle_upload, service, needs_token=bool(token))

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        detail: Any = error.detail
        return JSONResponse(detail if isinstance(detail, dict) else {"error": detail}, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": f"internal error: {type(error).__name__}"}, 500)  # uvicorn logs the traceback

    return app
