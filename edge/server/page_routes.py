"""The routes of the review page. They are not part of the HTTP API, and may change with any release."""

from urllib.parse import unquote

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import FileResponse, HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from thinkomni.edge.output.html_report import TEMPLATE_DIRECTORY, render_review_page
from thinkomni.edge.server.page_progress import ProgressUpload, UploadHandler
from thinkomni.edge.server.service import ScreeningService

_SCRIPT_PATHS = {path.name: path for path in TEMPLATE_DIRECTORY.glob("*.js")}
_SUBPROTOCOL, _TOKEN_SUBPROTOCOL_PREFIX = "thinkomni", "bearer."


def get_authorization(connection: HTTPConnection) -> str:
    """Return the Authorization header. A browser's WebSocket cannot set one, so it sends the token as a subprotocol."""
    for subprotocol in connection.scope.get("subprotocols", ()):
        if subprotocol.startswith(_TOKEN_SUBPROTOCOL_PREFIX):
            return f"Bearer {unquote(subprotocol.removeprefix(_TOKEN_SUBPROTOCOL_PREFIX), 'latin-1')}"
    return connection.headers.get("authorization", "")


def select_subprotocol(websocket: WebSocket) -> str | None:
    """A browser closes the connection unless the server selects one of the subprotocols that it offered."""
    return _SUBPROTOCOL if _SUBPROTOCOL in websocket.scope.get("subprotocols", ()) else None


def add_page_routes(app: FastAPI, handle_upload: UploadHandler, service: ScreeningService, needs_token: bool) -> None:
    limits = service.limits
    settings = {name: getattr(limits, name) for name in ("max_upload_mb", "max_seconds", "workers", "timeout")}

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        page = render_review_page(settings | {"modes": service.engine.profile.modes, "needs_token": needs_token})
        # Another site must not frame the page, which can open the microphone and shows stored results.
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'self'"})

    @app.get("/page/scripts/{name}", include_in_schema=False)
    async def get_script(name: str) -> Response:
        if name not in _SCRIPT_PATHS:
            raise HTTPException(404)
        return FileResponse(_SCRIPT_PATHS[name], media_type="text/javascript", headers={"Cache-Control": "no-cache"})

    @app.post("/page/screen", include_in_schema=False)
    async def screen_with_progress(request: Request) -> Response:
        return await ProgressUpload(request, limits.max_seconds).respond(handle_upload)
