"""Delivery of events to a webhook, signed as https://www.standardwebhooks.com specifies."""

import asyncio
import base64
import hmac
import json
import logging
import math
import ssl
import time
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from thinkomni.edge.server.metrics import ServerMetrics
from thinkomni.errors import ThinkOmniError, summarize_error

logger = logging.getLogger(__name__)

_ALERT_EVENTS, _FINAL_EVENTS = ("open", "close"), ("result", "error")
_SECRET_PREFIX, _MIN_KEY_BYTES = "whsec_", 24
_WORKER_COUNT = 4
_ATTEMPT_TIMEOUT_S = 10.0
_RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_RETRYABLE_CLIENT_ERRORS = (408, 429)


@dataclass(frozen=True)
class WebhookConfig:
    url: str = field(repr=False)  # may contain credentials, so it is never logged
    secret: str = field(repr=False)
    max_queue_size: int = 1000
    drain_timeout_s: float = 10.0

    def __post_init__(self) -> None:
        if not _is_http_url(self.url):
            raise ThinkOmniError("--webhook must be an http:// or https:// URL with a host and a valid port")
        if len(self.key) < _MIN_KEY_BYTES:
            raise ThinkOmniError(
                f"--webhook requires THINKOMNI_WEBHOOK_SECRET to be at least {_MIN_KEY_BYTES} bytes in base64; "
                f"generate it as {_SECRET_PREFIX}$(openssl rand -base64 32)"
            )
        if self.max_queue_size < 1:
            raise ThinkOmniError(f"--webhook-queue must be >= 1, got {self.max_queue_size}")
        if not 0 <= self.drain_timeout_s < math.inf:
            raise ThinkOmniError(f"--webhook-drain-timeout must be finite and >= 0, got {self.drain_timeout_s}")

    @property
    def key(self) -> bytes:
        """The HMAC key. It is empty if `secret` is not base64."""
        with suppress(ValueError):
            return base64.b64decode(self.secret.strip().removeprefix(_SECRET_PREFIX), validate=True)
        return b""


class WebhookSender:
    """Posts events in the background. The events of one call are posted in order. Use it only in the event loop."""

    def __init__(self, config: WebhookConfig, metrics: ServerMetrics) -> None:
        self._config, self._outcomes = config, metrics.webhook_events
        self._queue: deque[dict[str, Any]] = deque()
        self._active_call_ids: set[str] = set()  # the calls that have an event in delivery
        self._workers: list[asyncio.Task[None]] = []
        self._queue_changed, self._is_draining = asyncio.Event(), asyncio.Event()
        # Proxy variables are ignored and redirects are not followed, so events go only to `config.url`.
        self._client = httpx2.AsyncClient(verify=ssl.create_default_context(), trust_env=False, timeout=None)
        metrics.queue_depth.labels("webhook").set_function(self._queue.__len__)
        for outcome in ("delivered", "failed", "dropped"):
            self._outcomes.labels(outcome)

    def start(self) -> None:
        self._workers = [asyncio.create_task(self._run_worker()) for _ in range(_WORKER_COUNT)]

    def enqueue(self, record: dict[str, Any]) -> None:
        """Never blocks. A full queue drops its oldest alert, or its oldest event if it has no alert."""
        if record["event"] not in _ALERT_EVENTS + _FINAL_EVENTS:
            return
        self._queue.append(record)
        if len(self._queue) > self._config.max_queue_size:
            dropped = next((queued for queued in self._queue if queued["event"] in _ALERT_EVENTS), self._queue[0])
            self._queue.remove(dropped)
            self._record_loss(dropped, "dropped", f"the queue is at its limit of {self._config.max_queue_size} events")
        self._queue_changed.set()

    async def drain(self) -> None:
        """Deliver the queued events within the drain timeout, and then stop."""
        self._is_draining.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_timeout_s):
                while self._queue or self._active_call_ids:
                    await asyncio.sleep(0.02)
        for worker in self._workers:
            worker.cancel()
        await asyncio.wait(self._workers)
        while self._queue:
            self._record_loss(self._queue.popleft(), "dropped", "the server shut down")
        await self._client.aclose()

    async def _run_worker(self) -> None:
        while True:
            record = next((queued for queued in self._queue if queued["call_id"] not in self._active_call_ids), None)
            if record is None:
                self._queue_changed.clear()
                await self._queue_changed.wait()
                continue
            self._queue.remove(record)
            self._active_call_ids.add(record["call_id"])
            try:
                if cause := await self._post_with_retries(json.dumps(record).encode()):
                    self._record_loss(record, "failed", cause)
                else:
                    self._outcomes.labels("delivered").inc()
            except asyncio.CancelledError:
                self._record_loss(record, "dropped", "the server shut down")
                raise
            self._active_call_ids.remove(record["call_id"])

    async def _post_with_retries(self, body: bytes) -> str | None:
        """Return the cause of the last failure, or None on success."""
        message_id = f"msg_{uuid.uuid4().hex}"  # constant over attempts, so that the receiver can deduplicate
        for delay_s in (0.0, *_RETRY_DELAYS_S):
            await self._wait_before_attempt(delay_s)
            try:
                async with asyncio.timeout(_ATTEMPT_TIMEOUT_S):
                    headers = _build_headers(self._config.key, message_id, body)
                    response = await self._client.post(self._config.url, content=body, headers=headers)
            except Exception as error:  # any failure of the client must leave the worker running
                cause = summarize_error(error)
                continue
            if response.is_success:
                return None
            cause = f"status {response.status_code}"
            if not response.is_server_error and response.status_code not in _RETRYABLE_CLIENT_ERRORS:
                break
        return cause

    async def _wait_before_attempt(self, delay_s: float) -> None:
        """A shutdown shortens the delay to 1 s, since a longer one could exceed the drain timeout."""
        await asyncio.sleep(min(delay_s, 1))
        with suppress(TimeoutError):
            async with asyncio.timeout(delay_s - 1):
                await self._is_draining.wait()

    def _record_loss(self, record: dict[str, Any], outcome: str, cause: str) -> None:
        self._outcomes.labels(outcome).inc()
        logger.warning("webhook: the %s event of call %s is lost: %s", record["event"], record["call_id"], cause)


def _build_headers(key: bytes, message_id: str, body: bytes) -> dict[str, str]:
    timestamp = int(time.time())
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


def _is_http_url(text: str) -> bool:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.host) and (url.port is None or 0 < url.port < 1 << 16)
