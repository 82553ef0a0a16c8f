"""Access control: the addresses that the server may listen on, and the authorisation of a request."""

import ipaddress
import secrets
import socket

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from thinkomni.edge.server.page_routes import get_authorization
from thinkomni.errors import ThinkOmniError, reraise_as


def open_listener(host: str, port: int, token: str | None) -> socket.socket:
    if not token and not is_loopback(host):
        raise ThinkOmniError(f"host {host!r} is not a loopback address; set THINKOMNI_TOKEN to serve on it")
    return bind_socket(host, port)


def bind_socket(host: str, port: int) -> socket.socket:
    with reraise_as(ThinkOmniError, f"cannot listen on {host}, port {port}", OSError, OverflowError):
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def authorize_client(connection: HTTPConnection, token: str | None) -> None:
    headers = connection.headers
    if token:
        scheme, _, credentials = get_authorization(connection).partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(credentials.encode("latin-1"), token.encode()):
            raise HTTPException(401, "send the token as 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"})
        return
    # Without a token, check Host and Origin to block DNS rebinding and cross-site requests from a browser.
    host = headers.get("host", "")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(hostname) or headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "without THINKOMNI_TOKEN, Host must be a loopback address and Origin must match it")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
