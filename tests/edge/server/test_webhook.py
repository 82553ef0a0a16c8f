import json
import re
import threading
import time
from pathlib import Path

import pytest
from websockets.sync.client import connect

from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.edge.server.app import ServerOptions


def stream_call(address, call_id, samples=None):
    with connect(f"ws://{address}/v1/stream?rate=16000&encoding=f32le&call_id={call_id}", proxy=None) as socket:
        socket.send(b"" if samples is None else samples.tobytes())
        socket.send("end")
        return list(map(json.loads, socket))


@pytest.fixture
def run_webhook_server(run_server, engine, webhook, monkeypatch):
    monkeypatch.setattr("thinkomni.edge.server.webhook._RETRY_DELAYS_S", (0.01, 0.01, 0.01))
    return lambda token=None, **options: run_server(engine, token, ServerOptions(None, webhook.build_config(**options)))


def test_webhook_gets_alerts_and_results_of_streams_and_uploads(run_webhook_server, webhook, make_speech, http_client):
    with run_webhook_server() as (address, _):
        events = stream_call(address, "live", make_speech(3, (1, 2)))
        webhook.wait_for_final_event("live")
        files = {"file": encode_as(make_speech(2), "wav")}
        result = http_client.post(f"http://{address}/v1/screen?call_id=file", files=files).json()
    assert [event["event"] for event in events] == ["open", "close", "verdict", "result"]
    assert {event["call_id"] for event in events} == {"live"}
    upload_event = {"event": "result", "call_id": "file", "route": "/v1/screen", "at": 2} | result
    assert webhook.events == [*(event for event in events if event["event"] != "verdict"), upload_event]


def test_documented_function_verifies_signature(run_webhook_server, webhook, monkeypatch):
    with run_webhook_server() as (address, _):
        stream_call(address, "signed")
    page = (Path(__file__).parents[3] / "docs/telephony.md").read_text("utf-8")
    exec(re.search(r"```python\n(.+?)```", page, re.DOTALL)[1], namespace := {})
    is_authentic, ((headers, body),) = namespace["is_authentic"], webhook.requests
    assert is_authentic(headers, body, webhook.secret)
    assert not is_authentic(headers, body.replace(b"signed", b"forged"), webhook.secret)
    assert not is_authentic(headers, body, "whsec_" + "A" * 32) and not is_authentic({}, body, webhook.secret)
    monkeypatch.setattr(time, "time", lambda: int(headers["webhook-timestamp"]) + 301)
    assert not is_authentic(headers, body, webhook.secret)


@pytest.mark.parametrize(
    ("statuses", "expected_outcome"),
    [([503, None, 429, 200], "delivered"), ([500] * 4, "failed"), ([400], "failed"), ([307], "failed")],
)
def test_only_transient_failures_are_retried(
    run_webhook_server, webhook, read_metric, wait_until, statuses, expected_outcome
):
    webhook.get_status = iter(statuses).__next__
    with run_webhook_server() as (address, _):
        stream_call(address, "retried")
        wait_until(lambda: read_metric(address, "webhook_events_total"))
        assert read_metric(address, "webhook_events_total", outcome=expected_outcome) == 1
    assert len(webhook.requests) == len(statuses)
    assert len({(headers["webhook-id"], body) for headers, body in webhook.requests}) == 1


def test_stalled_webhook_does_not_block_call_and_full_queue_drops_alerts_first(
    run_webhook_server, webhook, make_speech, read_metric
):
    release = threading.Event()
    webhook.get_status = lambda: release.wait(60) and 204
    with run_webhook_server(max_queue_size=2) as (address, _):
        stream_call(address, "stalled")  # its result is in delivery, and later events with its ID wait for it
        stream_call(address, "stalled")
        assert stream_call(address, "stalled", make_speech(3, (1, 2)))[-1]["label"] == "partial"
        assert read_metric(address, "queue_depth", queue="webhook") == 2
        assert read_metric(address, "webhook_events_total", outcome="dropped") == 2
        threading.Timer(0.5, release.set).start()  # during the shutdown, which must deliver the queue
    assert [event["label"] for event in webhook.events] == ["too_short", "too_short", "partial"]


def test_shutdown_abandons_stalled_webhook_at_drain_timeout(run_webhook_server, webhook, caplog):
    release = threading.Event()
    webhook.get_status = lambda: release.wait(60) and None
    with run_webhook_server(drain_timeout_s=0.1) as (address, _):
        stream_call(address, "abandoned")
        stream_call(address, "abandoned")
    release.set()
    assert caplog.messages.count("webhook: the result event of call abandoned is lost: the server shut down") == 2


def test_disconnect_posts_error_event(run_webhook_server, webhook):
    with run_webhook_server() as (address, _):
        with connect(f"ws://{address}/v1/stream?rate=8000&call_id=cut", proxy=None) as socket:
            socket.send(bytes(320))
        assert "disconnected" in webhook.wait_for_final_event("cut")["error"]


def test_unauthorized_client_does_not_trigger_webhook(run_webhook_server, webhook):
    with run_webhook_server("sesame") as (address, _), connect(f"ws://{address}/v1/stream", proxy=None) as socket:
        assert "token" in json.loads(socket.recv())["error"]
    assert webhook.events == []
