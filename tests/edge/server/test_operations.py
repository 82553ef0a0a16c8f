"""Channel selection, /healthz, /metrics, and the telephony options of `thinkomni serve`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest
from websockets.sync.client import connect

from thinkomni.audio.io import encode_audio
from thinkomni.cli import main
from thinkomni.edge.server.app import ServerOptions
from thinkomni.inference.decision import Calibration, ConditionThresholds


@pytest.fixture
def post_audio(http_client):
    def post_samples(address, samples, **parameters):
        files = {"file": encode_audio([np.atleast_2d(samples)], "wav")}
        return http_client.post(f"http://{address}/v1/screen", files=files, params=parameters).json()

    return post_samples


def connect_stream(address, query=""):
    return connect(f"ws://{address}/v1/stream?rate=16000&encoding=f32le&{query}", proxy=None)


def stream_audio(address, samples, query=""):
    with connect_stream(address, query) as socket:
        socket.send(samples.T.tobytes())
        socket.send("end")
        return next(event for event in map(json.loads, socket) if event["event"] in ("result", "error"))


def test_request_overrides_channel_option(run_server, engine, make_speech, post_audio):
    samples = np.stack([make_speech(2, (0, 2)), make_speech(2, offset_s=5)])
    cases = [
        ({}, {1: "real"}),
        ({"only_channels": "0"}, {0: "fake"}),
        ({"only_channels": "all"}, {0: "fake", 1: "real"}),
    ]
    with run_server(engine, None, ServerOptions(channels=(1,))) as (address, _):
        for parameters, expected in cases:
            query = "channels=2" + "".join(f"&{name}={value}" for name, value in parameters.items())
            for result in (post_audio(address, samples, **parameters), stream_audio(address, samples, query)):
                assert {channel["channel"]: channel["label"] for channel in result["channels"]} == expected
        assert "channel 1 is selected" in post_audio(address, samples[0])["error"]
        assert "channel 1 is selected" in stream_audio(address, samples[0])["error"]


def test_inconclusive_label_and_thresholds_reach_every_output(
    run_server, make_tone_engine, make_speech, post_audio, http_client, read_metric, webhook
):
    conditions = {"wideband": ConditionThresholds(forged=0.7, real=0)}
    rules = {judge: rule.model_copy(update={"conditions": conditions}) for judge, rule in Calibration().rules.items()}
    engine = make_tone_engine(calibration=Calibration(rules=rules))
    engine.fingerprint = "0123abcd"
    with run_server(engine, None, ServerOptions(webhook=webhook.build_config())) as (address, _):
        results = [post_audio(address, make_speech(2)), stream_audio(address, make_speech(2))]
        health = http_client.get(f"http://{address}/healthz").json()
        assert read_metric(address, "results_total", label="inconclusive") == 2
        schema = http_client.get(f"http://{address}/openapi.json").json()["components"]["schemas"]["Screened"]
    identity = {"version": version("thinkomni"), "model": "0123abcd", "threshold": 0.7}
    assert len(webhook.events) == 2
    for result in results + webhook.events:
        assert result["label"] == "inconclusive" and result["reason"] and result.items() >= identity.items()
    assert health.items() >= identity.items() and health["thresholds"]["wideband"] == {"real": 0, "forged": 0.7}
    assert "inconclusive" in json.dumps(schema["properties"]["label"])


def test_metrics_report_lag_queue_depth_scores_and_alerts(
    run_server, engine, make_speech, post_audio, read_metric, http_client, wait_until
):
    release = threading.Event()
    engine.encoders.before_run = lambda: release.wait(60)
    with run_server(engine, workers=1) as (address, _), ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(post_audio, address, make_speech(2)) for _ in range(2)]
        jobs.append(pool.submit(stream_audio, address, make_speech(4, (1, 2)), "call_id=private-id"))
        wait_until(lambda: read_metric(address, "in_flight") == 3)
        wait_until(lambda: read_metric(address, "queue_depth", queue="upload") == 1)
        wait_until(lambda: read_metric(address, "stream_lag_seconds") == 3.25)  # blocked in the scan at 0.64 s
        release.set()
        assert [job.result()["label"] for job in jobs] == ["real", "real", "partial"]
        # A client receives its result before the handler returns, which is when the request is counted.
        routes = "/v1/screen", "/v1/stream"
        wait_until(lambda: sum(read_metric(address, "route_requests_total", route=route) for route in routes) == 3)
        assert read_metric(address, "stream_lag_seconds") == read_metric(address, "queue_depth") == 0
        assert read_metric(address, "alerts_total", route="/v1/stream") == 1
        for route, expected_count, expected_low_count in (("/v1/screen", 2, 2), ("/v1/stream", 1, 0)):
            assert read_metric(address, "route_requests_total", route=route, status="200") == expected_count
            assert read_metric(address, "score_count", route=route) == expected_count
            assert read_metric(address, "score_bucket", route=route, le="0.5") == expected_low_count
        assert "private-id" not in http_client.get(f"http://{address}/metrics").text


@pytest.fixture
def server_class(engine, webhook, monkeypatch):
    for name, value in (("THINKOMNI_TOKEN", "sesame"), ("TWILIO_AUTH_TOKEN", "12345")):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("THINKOMNI_WEBHOOK_SECRET", webhook.secret)
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    monkeypatch.setattr("thinkomni.edge.server.app.Server", server_class := mock.Mock())
    return server_class


def test_serve_enables_telephony_only_with_options(server_class, webhook, capsys):
    assert main(["serve", "--port=0"]) == 0
    assert server_class.call_args.args[4] == ServerOptions()
    arguments = ["--only-channels=1", "--audiosocket-port=0", "--twilio-url=wss://example.com/v1/twilio"]
    assert main(["serve", "--port=0", *arguments, f"--webhook={webhook.url}", "--webhook-queue=7"]) == 0
    options = server_class.call_args.args[4]
    assert (options.channels, options.twilio.auth_token) == ((1,), "12345")
    assert options.webhook == webhook.build_config(max_queue_size=7)
    assert "accepting AudioSocket calls on 127.0.0.1:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "environment", "expected"),
    [
        ("--twilio-url=wss://example.com/v1/twilio?token=1", {}, "without a query"),
        ("--twilio-url=https://example.com/v1/twilio", {}, "must be like wss://HOST/v1/twilio"),
        ("--twilio-url=wss://example.com/v1/twilio", {"TWILIO_AUTH_TOKEN": ""}, "TWILIO_AUTH_TOKEN"),
        ("--twilio-url=wss://example.com/v1/twilio", {"THINKOMNI_TOKEN": ""}, "requires THINKOMNI_TOKEN"),
        ("--audiosocket-port=0 --audiosocket-host=0.0.0.0", {}, "--audiosocket-allow"),
        ("--audiosocket-port=0 --audiosocket-allow=pbx", {}, "--audiosocket-allow: 'pbx'"),
        ("--audiosocket-port=70000", {}, "cannot listen on 127.0.0.1, port 70000"),
        ("--audiosocket-allow=127.0.0.1", {}, "require --audiosocket-port"),
        ("--webhook=example.com/events", {}, "http:// or https://"),
        ("--webhook={url}", {"THINKOMNI_WEBHOOK_SECRET": ""}, "THINKOMNI_WEBHOOK_SECRET"),
        ("--webhook={url}", {"THINKOMNI_WEBHOOK_SECRET": "not base64, but more than 24 bytes long"}, "base64"),
        ("--webhook={url} --webhook-queue=0", {}, "--webhook-queue must be >= 1"),
        ("--webhook={url} --webhook-drain-timeout=nan", {}, "--webhook-drain-timeout must be finite"),
    ],
)
def test_serve_rejects_invalid_telephony_options(
    server_class, webhook, monkeypatch, capsys, arguments, environment, expected
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", "--port=0", *arguments.format(url=webhook.url).split()]) == 1
    assert expected in capsys.readouterr().err and not server_class.called
