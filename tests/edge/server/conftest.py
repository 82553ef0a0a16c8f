import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from thinkomni.edge.server.webhook import WebhookConfig


class WebhookReceiver(ThreadingHTTPServer):
    """Records each request. `get_status` may block, to simulate a slow receiver."""

    secret = "whsec_" + base64.b64encode(bytes(range(32))).decode()

    def __init__(self, wait_until):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/events"
        self.requests, self.get_status, self._wait_until = [], lambda: 204, wait_until

    @property
    def events(self):
        return [json.loads(body) for _, body in self.requests]

    def build_config(self, **options):
        return WebhookConfig(self.url, self.secret, **options)

    def wait_for_final_event(self, call_id):
        def find_event():
            final_events = (event for event in self.events if event["event"] in ("result", "error"))
            return next((event for event in final_events if event["call_id"] == call_id), None)

        self._wait_until(find_event)
        return find_event()


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        if status := self.server.get_status():  # None closes the connection without a response
            self.send_response(status)
            self.send_header("Location", "/redirected")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook(wait_until):
    with WebhookReceiver(wait_until) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,), daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="session")
def http_client():
    with httpx2.Client(trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def read_metric(http_client):
    """`read_metric(address, name, **labels)` returns the sum of the matching samples of `thinkomni_NAME`."""

    def sum_samples(address, name, **labels):
        families = text_string_to_metric_families(http_client.get(f"http://{address}/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"thinkomni_{name}" and sample.labels.items() >= labels.items()
        )

    return sum_samples
