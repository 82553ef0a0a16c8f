import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import httpx2
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from thinkomni.audio.io import RawFormat, encode_audio
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.cli import main
from thinkomni.edge.screening.streaming import StreamSession
from thinkomni.edge.server.access import open_listener
from thinkomni.errors import AnswerError, ThinkOmniError


@pytest.fixture(scope="module")
def post_audio(http_client):
    return lambda address, content, **options: http_client.post(
        f"http://{address}/v1/screen", files={"file": ("call.wav", content)}, **options
    )


@pytest.fixture(scope="module")
def count_in_flight(read_metric):
    return lambda address: read_metric(address, "in_flight")


def connect_stream(address, query="rate=16000", **options):
    return connect(f"ws://{address}/v1/stream?{query}", proxy=None, **options)


def iter_until_closed(socket):
    with suppress(ConnectionClosedError):
        yield from socket


def encode_pcm(samples):
    return (samples * 32768).astype("<i2").tobytes()


def test_concurrent_uploads_match_detector_results(run_server, engine, detector, make_speech, post_audio, http_client):
    files = [
        encode_as(make_speech(3), "wav"),
        encode_as(make_speech(3, (0, 3)), "flac"),
        encode_as(make_speech(9, (8, 9)), "m4a"),
    ] * 2
    with run_server(engine) as (address, _), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda content: post_audio(address, content).json(), files))
        metrics, health = (
            http_client.get(f"http://{address}/metrics").text,
            http_client.get(f"http://{address}/healthz").json(),
        )
        schema = http_client.get(f"http://{address}/openapi.json").json()
    assert results == [detector.screen(content, name="call.wav").to_dict() for content in files]
    assert [result["label"] for result in results] == ["real", "fake", "partial"] * 2
    assert 'thinkomni_requests_total{status="200"} 6.0' in metrics and "call.wav" not in metrics
    assert health["device"] == "cpu"
    assert set(schema["components"]["schemas"]["Screened"]["required"]) <= set(results[0])
    assert set(schema["components"]["schemas"]["Screened"]["properties"]) >= set(results[0])


def test_invalid_uploads_get_4xx_status_and_error_message(run_server, engine, make_speech, post_audio, http_client):
    valid_audio = encode_as(make_speech(2), "m4a")
    with run_server(engine, max_upload_mb=0.2, max_seconds=20) as (address, _):
        url = f"http://{address}/v1/screen"
        multipart_headers = {"Content-Type": "multipart/form-data; boundary=b"}
        cases = [
            (post_audio(address, b""), 422, "call.wav: cannot be read"),
            (post_audio(address, valid_audio[: len(valid_audio) // 2]), 422, "call.wav: cannot be read"),
            (post_audio(address, encode_as(np.zeros(16_000 * 60), "flac")), 413, "limit of 20 s"),
            (post_audio(address, bytes(210_000)), 413, "Too Large"),
            (post_audio(address, valid_audio, params={"mode": "guess"}), 422, "mode"),
            (http_client.post(url, json={}), 422, "named 'file'"),
            (http_client.post(url, files={"other": valid_audio}), 422, "named 'file'"),
            (http_client.post(url, content=b"junk", headers=multipart_headers), 400, "multi"),
        ]
        assert post_audio(address, valid_audio).json()["label"] == "real"
    for response, status, message in cases:
        assert (response.status_code, message in response.text) == (status, True), response.text


def test_server_without_token_accepts_only_loopback(run_server, engine, make_speech, post_audio):
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(ThinkOmniError, match="THINKOMNI_TOKEN"):
            open_listener(host, 0, None)
    with run_server(engine) as (address, _):
        for headers in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
            assert post_audio(address, b"", headers=headers).status_code == 403


def test_token_is_required_except_for_health_and_schema(run_server, engine, make_speech, post_audio, http_client):
    content, auth_headers = encode_as(make_speech(2), "wav"), {"Authorization": "Bearer sesame"}
    with run_server(engine, "sesame") as (address, _):
        assert (
            post_audio(address, content).status_code == http_client.get(f"http://{address}/metrics").status_code == 401
        )
        assert post_audio(address, content, headers={"Authorization": "Bearer sesam"}).status_code == 401
        assert post_audio(address, content, headers=auth_headers).status_code == 200
        assert http_client.get(f"http://{address}/healthz").status_code == 200
        paths = http_client.get(f"http://{address}/openapi.json").json()["paths"]
        for route in (paths[f"/v1/{name}"]["post"] for name in ("screen", "report")):
            assert route["security"] == [{"HTTPBearer": []}]
            assert route["responses"]["422"]["content"]["application/json"]["schema"]["required"] == ["error"]
        with connect_stream(address) as socket:
            assert "token" in json.loads(socket.recv())["error"]
        with connect_stream(address, additional_headers=auth_headers) as socket:
            socket.send("end")
            assert json.loads(socket.recv())["label"] == "too_short"


def test_full_queue_returns_429_and_shutdown_drains_admitted_uploads(
    run_server, engine, make_speech, post_audio, count_in_flight, wait_until
):
    content, release = encode_as(make_speech(2), "wav"), threading.Event()
    engine.encoders.before_run = lambda: release.wait(60)
    with run_server(engine, workers=1, queue=1) as (address, server), ThreadPoolExecutor(2) as pool:
        admitted = [pool.submit(post_audio, address, content) for _ in range(2)]
        wait_until(lambda: count_in_flight(address) == 2)
        rejected = post_audio(address, content)
        server.should_exit = True
        wait_until(lambda: not server.servers[0].is_serving())
        release.set()
        assert [future.result().json()["label"] for future in admitted] == ["real", "real"]
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")


def test_upload_disconnect_cancels_running_and_queued_work(
    run_server, engine, make_speech, count_in_flight, wait_until
):
    request = httpx2.Request("POST", "http://127.0.0.1/", files={"file": encode_as(make_speech(30), "wav")})
    started, release = threading.Event(), threading.Event()
    engine.encoders.before_run = lambda: (started.set(), release.wait(60))
    with run_server(engine, workers=1) as (address, _):
        connections = [http.client.HTTPConnection(address) for _ in range(2)]
        for connection in connections:
            connection.request("POST", "/v1/screen", request.read(), {"Content-Type": request.headers["Content-Type"]})
            started.wait(60)
        wait_until(lambda: count_in_flight(address) == 2)
        for connection in connections:
            connection.close()
        wait_until(lambda: count_in_flight(address) == 1)
        release.set()
        wait_until(lambda: count_in_flight(address) == 0)
    assert engine.encoders.run_count == 1


def test_upload_disconnect_cancels_thinker_request_and_counts_499(
    run_server, stalled_engine, make_speech, http_client, wait_until
):
    request = httpx2.Request("POST", "http://127.0.0.1/", files={"file": encode_as(make_speech(3), "wav")})
    with run_server(stalled_engine) as (address, _):
        connection, headers = http.client.HTTPConnection(address), {"Content-Type": request.headers["Content-Type"]}
        connection.request("POST", "/v1/screen?mode=explain", request.read(), headers)
        wait_until(lambda: stalled_engine.requests)
        connection.close()
        wait_until(lambda: "thinkomni_requests_total{" in http_client.get(f"http://{address}/metrics").text)
        assert 'thinkomni_requests_total{status="499"} 1.0' in http_client.get(f"http://{address}/metrics").text


@pytest.mark.parametrize(("duration_s", "sends_end"), [(10, False), (3, True)])
def test_websocket_disconnect_cancels_thinker_request(
    run_server, stalled_engine, make_speech, count_in_flight, wait_until, capfd, duration_s, sends_end
):
    with run_server(stalled_engine) as (address, _):
        with connect_stream(address, "rate=16000&mode=explain", max_queue=None) as socket:
            socket.send(encode_pcm(make_speech(duration_s)))
            if sends_end:
                socket.send("end")
            wait_until(lambda: stalled_engine.requests)
        wait_until(lambda: count_in_flight(address) == 0)
        assert stalled_engine.requests[0].cancellation.is_set()
    assert "Traceback" not in capfd.readouterr().err


def test_stream_session_cancel_cancels_thinker_request(stalled_engine, make_speech, wait_until):
    stream = StreamSession(stalled_engine, "explain")
    list(stream.feed(make_speech(10)[None]))
    wait_until(lambda: stalled_engine.requests)
    stream.cancel()
    assert stalled_engine.requests[0].cancellation.is_set()


def test_stalled_upload_times_out_with_408(run_server, engine):
    with run_server(engine, timeout=0.1) as (address, _):
        connection = http.client.HTTPConnection(address)
        headers = {"Content-Type": "multipart/form-data; boundary=b", "Content-Length": "999"}
        connection.request("POST", "/v1/screen", b"--b\r\n", headers)
        assert connection.getresponse().status == 408
        connection.close()


def test_websocket_sends_events_and_same_result_as_screen(
    run_server, engine, detector, make_speech, wait_until, count_in_flight
):
    samples = make_speech(4, (1, 2))
    with run_server(engine, max_streams=1) as (address, _):
        with connect_stream(address, "rate=16000&call_id=call-7") as socket:
            socket.send(encode_pcm(samples)[:64_001])
            assert next(event for event in map(json.loads, socket) if event["event"] == "open")["start"] == 1
            with connect_stream(address) as second_socket:
                assert "limit of 1 stream" in json.loads(second_socket.recv())["error"]
            socket.send(encode_pcm(samples)[64_001:])
            socket.send("end")
            *_, last_event = map(json.loads, socket)
        envelope = {"event": "result", "call_id": "call-7", "route": "/v1/stream", "at": 4}
        assert last_event == envelope | detector.screen(samples, 16_000, name="<stream>").to_dict()
        for query in ("", "rate=5", "rate=8000&encoding=mp3", "rate=8000&channels=0", "rate=8000&mode=guess"):
            with connect_stream(address, query) as socket:
                assert json.loads(socket.recv())["event"] == "error"
        with connect_stream(address) as socket:
            socket.send(encode_pcm(samples))
        wait_until(lambda: count_in_flight(address) == 0)


def test_shutdown_sends_final_result_to_open_stream(run_server, engine, make_speech):
    with run_server(engine) as (address, server), connect_stream(address) as socket:
        socket.send(encode_pcm(make_speech(3, (1, 3))))
        socket.recv()
        server.should_exit = True
        *_, last_event = map(json.loads, socket)
    assert (last_event["label"], last_event["warnings"]) == ("partial", ["the server ended the stream to shut down"])


@pytest.mark.parametrize(
    ("concurrency", "options", "expected"),
    [
        (1, [], (2, 4)),
        (3, [], (3, 4)),
        (32, [], (32, 32)),
        (32, ["--workers=2"], (2, 32)),
        (32, ["--max-streams=0"], (32, 0)),
    ],
)
def test_serve_raises_default_limits_to_engine_concurrency(engine, monkeypatch, concurrency, options, expected):
    engine.concurrency = concurrency
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    monkeypatch.setattr("thinkomni.edge.server.app.Server", server_class := mock.Mock())
    assert main(["serve", "--port=0", *options]) == 0
    limits = server_class.call_args.args[2]
    assert (limits.workers, limits.max_streams, limits.queue) == (*expected, 64)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("threshold=0.3&bogus=1", "unknown query parameter 'threshold'"),
        ("Mode=scan", "unknown query parameter 'Mode'"),
        ("mode=scan&mode=explain", "'mode' must occur once"),
        ("channels=two", "query parameter channels"),
        ("only_channels=left", "only_channels: expected indices from 0 to 31"),
        ("only_channels=-1", "only_channels: expected indices from 0 to 31"),
        ("call_id=a%0Ab", "query parameter call_id"),
        ("encoding=mp3", "encoding must be one of"),
    ],
)
def test_every_route_rejects_an_invalid_query(run_server, engine, http_client, query, expected):
    with run_server(engine) as (address, _):
        for route in ("screen", "report"):
            response = http_client.post(f"http://{address}/v1/{route}?rate=8000&{query}", files={"file": b"x"})
            assert response.status_code == 422 and expected in response.json()["error"]
        with connect_stream(address, f"rate=8000&{query}") as socket:
            assert expected in json.loads(socket.recv())["error"]


def test_raw_uploads_match_results_by_path(run_server, engine, detector, make_speech, http_client, tmp_path):
    samples = make_speech(2, (1, 2))
    uploads = [
        ("call.sln16", encode_pcm(samples), {}, None),
        ("call.ulaw", encode_audio([samples[None]], "mulaw", sample_rate=8000), {}, None),
        ("call.g722", encode_audio([samples[None]], "g722"), {}, None),
        ("call.raw", encode_pcm(samples), {"encoding": "s16le", "rate": 16000}, RawFormat("s16le", 16000)),
    ]
    with run_server(engine) as (address, _):
        for name, content, query, raw_format in uploads:
            (tmp_path / name).write_bytes(content)
            expected = detector.screen(tmp_path / name, name=name, raw_format=raw_format).to_dict()
            options = {"params": query, "files": {"file": (name, content)}}
            assert http_client.post(f"http://{address}/v1/screen", **options).json() == expected
            assert expected["duration"] == pytest.approx(2, abs=0.01)
            assert http_client.post(f"http://{address}/v1/report", **options).status_code == 200
        response = http_client.post(f"http://{address}/v1/screen?rate=8000", files={"file": b"x"})
        assert (response.status_code, "both encoding and rate" in response.text) == (422, True)


def test_oversized_body_gets_json_error_with_the_limit(run_server, engine, http_client):
    request = httpx2.Request("POST", "http://127.0.0.1/", files={"file": bytes(110_000)})
    headers = {"Content-Type": request.headers["Content-Type"]}
    with run_server(engine, max_upload_mb=0.1) as (address, _):
        for content in (request.read(), iter([request.read()])):  # with Content-Length, and chunked
            response = http_client.post(f"http://{address}/v1/screen", content=content, headers=headers)
            assert (response.status_code, response.json()) == (413, {"error": "Content Too Large: the limit is 0.1 MB"})


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (AnswerError("no answer"), {"audio": "call.wav", "error": "call.wav: no answer"}),
        (KeyError("bug"), {"error": "internal error: KeyError"}),
    ],
)
def test_inference_failure_gets_json_error_with_status_500(
    run_server, engine, make_speech, post_audio, error, expected
):
    engine.before_thinker = mock.Mock(side_effect=error)
    with run_server(engine) as (address, _):
        response = post_audio(address, encode_as(make_speech(2), "wav"), params={"mode": "explain"})
    assert (response.status_code, response.json()) == (500, expected)


def test_openapi_schema_has_all_result_fields_and_query_parameters(run_server, engine, http_client):
    with run_server(engine) as (address, _):
        schema = http_client.get(f"http://{address}/openapi.json").json()
    schemas, parameters = schema["components"]["schemas"], schema["paths"]["/v1/screen"]["post"]["parameters"]
    assert schemas["Screened"]["properties"]["complete"]["default"] is True
    assert "track" in schemas["Segment"]["properties"]
    expected_names = ["mode", "only_channels", "call_id", "encoding", "rate", "channels"]
    assert [parameter["name"] for parameter in parameters] == expected_names


def test_websocket_rejects_messages_that_are_not_raw_audio(run_server, engine, make_speech):
    audio = encode_pcm(make_speech(3))
    cases = [
        (['{"event": "connected"}'], "unsupported text message"),
        ([audio, json.dumps({"event": "media", "payload": "A" * 216})], "unsupported text message"),
        ([audio, '{"type": "KeepAlive"}', audio], "audio after a text message"),
        ([encode_as(make_speech(1), "flac")], "file header"),
    ]
    with run_server(engine) as (address, _):
        for messages, expected in cases:
            engine.encoders.before_run = (sent := threading.Event()).wait
            with connect_stream(address) as socket:
                for message in messages:
                    socket.send(message)
                sent.set()
                assert expected in list(map(json.loads, iter_until_closed(socket)))[-1]["error"]
            assert socket.close_code == 1008
        with connect_stream(address) as socket:
            socket.send(audio)
            socket.send('{"event": "stop"}')
            assert list(map(json.loads, socket))[-1]["label"] == "real"


def test_websocket_disconnect_discards_audio_sent_ahead(run_server, engine, make_speech, count_in_flight, wait_until):
    started, release = threading.Event(), threading.Event()
    engine.encoders.before_run = lambda: (started.set(), release.wait(60))
    with run_server(engine) as (address, _):
        with connect_stream(address) as socket:
            socket.send(encode_pcm(make_speech(25)))
            started.wait(60)
        release.set()
        wait_until(lambda: count_in_flight(address) == 0)
    assert engine.encoders.run_count == 1


def test_websocket_answers_pings_while_audio_is_queued(run_server, engine, make_speech):
    release, audio = threading.Event(), encode_pcm(make_speech(1))
    engine.encoders.before_run = lambda: release.wait(60)
    with run_server(engine) as (address, _), connect_stream(address) as socket:
        for _ in range(5):
            socket.send(audio)
            assert socket.ping().wait(10)
        socket.send("end")
        release.set()
        *_, last_event = map(json.loads, socket)
    assert (last_event["event"], last_event["duration"]) == ("result", 5)


def test_websocket_loses_no_audio_when_its_buffer_is_full(run_server, engine, make_speech):
    with run_server(engine, max_upload_mb=0.01) as (address, _), connect_stream(address) as socket:
        for _ in range(3):
            socket.send(encode_pcm(make_speech(1)))
        socket.send("end")
        *_, last_event = map(json.loads, socket)
    assert (last_event["duration"], "warnings" in last_event) == (3, False)


@pytest.mark.parametrize(("limits", "expected"), [({"max_seconds": 1}, "limit of 1 s"), ({"timeout": 0.2}, "idle")])
def test_stream_ended_by_the_server_is_incomplete(run_server, engine, make_speech, limits, expected):
    with run_server(engine, **limits) as (address, _), connect_stream(address) as socket:
        socket.send(encode_pcm(make_speech(3)))
        *_, last_event = map(json.loads, socket)
    assert last_event["complete"] is False and expected in last_event["warnings"][0]


def exchange_messages(address, messages, query="rate=16000"):
    """Return the last event and the close code."""
    with connect_stream(address, query) as socket:
        with suppress(ConnectionClosedError):
            for message in messages:
                socket.send(message)
        *_, last_event = map(json.loads, iter_until_closed(socket))
    return last_event, socket.close_code


def test_websocket_rejects_files_that_contradict_the_query(run_server, engine, detector, make_speech):
    samples = make_speech(1)
    cases = [(encode_as(samples, suffix), "file header") for suffix in ("aac", "ts", "aiff")]
    cases.append((encode_audio([samples[None]], "mp2", "mp2"), "file header"))
    cases.append((encode_as(samples, "mulaw.wav"), "WAV header has encoding=mulaw, rate=8000, channels=1, but"))
    with run_server(engine) as (address, _):
        for content, expected in cases:
            event, close_code = exchange_messages(address, [content[:3], content[3:30], content[30:], "end"])
            assert expected in event["error"] and close_code == 1008
        content = encode_audio([samples[None]], "wav", "pcm_f32le")
        event, _ = exchange_messages(address, [content[:30], content[30:], "end"], "rate=16000&encoding=f32le")
    assert event.items() >= detector.screen(content, name="<stream>").to_dict().items()


def test_websocket_rejects_audio_that_arrives_after_the_end(run_server, engine, monkeypatch):
    with run_server(engine) as (address, _):
        for messages in (["start"], [bytes(320), "ping"]):
            with connect_stream(address) as socket:
                for message in messages:
                    socket.send(message)
                with pytest.raises(TimeoutError):
                    socket.recv(0.15)
                socket.send(bytes(320))
                (event,) = map(json.loads, iter_until_closed(socket))
            assert "audio after a text message" in event["error"] and socket.close_code == 1008
        monkeypatch.setattr("thinkomni.edge.server.receiver._OTHER_TEXT_GRACE_PERIOD_S", 0)
        for messages, is_complete in ((["start"], False), (["end"], True), ([bytes(320), "bye"], True)):
            event, close_code = exchange_messages(address, messages)
            assert (event["label"], event.get("complete", True), close_code) == ("too_short", is_complete, 1000)
