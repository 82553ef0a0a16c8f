"""Screen uploads, and live calls over a WebSocket, Twilio or AudioSocket. THINKOMNI_TOKEN sets a bearer token."""

import argparse
import os
import socket
import sys
from contextlib import ExitStack, closing
from dataclasses import fields, replace

from thinkomni.cli.detector_options import add_detector_options, parse_screening_config
from thinkomni.edge.server import app as server_app
from thinkomni.edge.server.access import open_listener
from thinkomni.edge.server.audiosocket import AudioSocketListener
from thinkomni.edge.server.limits import Limits
from thinkomni.edge.server.twilio import TwilioConfig
from thinkomni.edge.server.webhook import WebhookConfig
from thinkomni.errors import ThinkOmniError
from thinkomni.utils.progress import stop_heartbeat

_STREAMS_PER_WORKER = 2
_CONCURRENCY_LIMITS = ("workers", "max_streams")  # their defaults increase with what the engine can run at once


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="needs a token unless loopback (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free port (default: %(default)s)")
    add_detector_options(parser)
    for limit in fields(Limits):
        suffix = ", or more if the cores or the GPU allow it" * (limit.name in _CONCURRENCY_LIMITS)
        help_text = f"{limit.metadata['help']} (default: {limit.default}{suffix})"
        parser.add_argument(f"--{limit.name.replace('_', '-')}", type=type(limit.default), metavar="N", help=help_text)
    _add_telephony_options(parser)


def run(args: argparse.Namespace) -> None:
    token = os.environ.get("THINKOMNI_TOKEN") or None
    overrides = {limit.name: value for limit in fields(Limits) if (value := getattr(args, limit.name)) is not None}
    limits = Limits(**overrides)  # validated before the model loads
    config, twilio, webhook = parse_screening_config(args), _parse_twilio(args, token), _parse_webhook(args)
    with ExitStack() as stack:
        listener = stack.enter_context(open_listener(args.host, args.port, token))
        if audiosocket := _open_audiosocket(args):
            stack.enter_context(closing(audiosocket))
        detector = config.open_detector()
        detector.warm_up(args.mode)
        engine = detector.engine
        defaults = {
            "workers": max(Limits.workers, engine.concurrency, engine.worker_count),
            "max_streams": max(Limits.max_streams, engine.concurrency, _STREAMS_PER_WORKER * engine.worker_count),
        }
        limits = replace(limits, **defaults | overrides)
        stop_heartbeat()
        print(f"serving on http://{_format_address(args.host, listener)}", file=sys.stderr, flush=True)
        if audiosocket:
            address = _format_address(audiosocket.socket.getsockname()[0], audiosocket.socket)
            print(f"accepting AudioSocket calls on {address}", file=sys.stderr, flush=True)
        options = server_app.ServerOptions(config.channels, webhook, twilio, audiosocket)
        server_app.Server(detector.engine, args.mode, limits, token, options).run([listener])


def _add_telephony_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("telephony").add_argument
    add("--twilio-url", metavar="URL", help="the public wss:// URL of /v1/twilio; enables it. Needs TWILIO_AUTH_TOKEN")
    add("--audiosocket-port", type=int, metavar="PORT", help="accept Asterisk AudioSocket calls; 0 selects a free port")
    add("--audiosocket-host", metavar="HOST", help="needs --audiosocket-allow unless loopback (default: 127.0.0.1)")
    add("--audiosocket-allow", action="append", metavar="CIDR", help="address or network that may connect; repeatable")
    add("--webhook", metavar="URL", help="post alerts and results there, signed with THINKOMNI_WEBHOOK_SECRET")
    add(
        "--webhook-queue",
        type=int,
        default=WebhookConfig.max_queue_size,
        metavar="N",
        help="maximum undelivered events (default: %(default)s)",
    )
    add(
        "--webhook-drain-timeout",
        type=float,
        default=WebhookConfig.drain_timeout_s,
        metavar="SECONDS",
        help="time to deliver the queued events on shutdown (default: %(default)s)",
    )


def _parse_twilio(args: argparse.Namespace, token: str | None) -> TwilioConfig | None:
    if args.twilio_url is None:
        return None
    if not token:
        raise ThinkOmniError(
            "--twilio-url requires THINKOMNI_TOKEN, because a public proxy can expose the other routes"
        )
    return TwilioConfig(args.twilio_url, os.environ.get("TWILIO_AUTH_TOKEN", "").strip())


def _parse_webhook(args: argparse.Namespace) -> WebhookConfig | None:
    if args.webhook is None:
        return None
    secret = os.environ.get("THINKOMNI_WEBHOOK_SECRET", "")
    return WebhookConfig(args.webhook, secret, args.webhook_queue, args.webhook_drain_timeout)


def _open_audiosocket(args: argparse.Namespace) -> AudioSocketListener | None:
    if args.audiosocket_port is not None:
        host = args.audiosocket_host or "127.0.0.1"
        return AudioSocketListener(host, args.audiosocket_port, args.audiosocket_allow or ())
    if args.audiosocket_host or args.audiosocket_allow:
        raise ThinkOmniError("--audiosocket-host and --audiosocket-allow require --audiosocket-port")
    return None


def _format_address(host: str, listener: socket.socket) -> str:
    return f"[{host}]:{listener.getsockname()[1]}" if ":" in host else f"{host}:{listener.getsockname()[1]}"
