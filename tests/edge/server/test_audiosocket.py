"""A client written from the AudioSocket specification, against a real server."""

import json
import socket
import struct
import uuid
from contextlib import closing, contextmanager, suppress

import pytest

from thinkomni import Detector
from thinkomni.audio.io import encode_audio
from thinkomni.edge.server.app import ServerOptions
from thinkomni.edge.server.audiosocket import AudioSocketListener

CALL_ID = "40325ec2-5efd-4bd3-805f-53576e581d13"


def build_packet(packet_type, payload=b""):
    return struct.pack(">BH", packet_type, len(payload)) + payload


def build_audio(data, packet_type=0x10):
    return b"".join(build_packet(packet_type, data[offset : offset + 320]) for offset in range(0, len(data), 320))


def encode_slin(samples, sample_rate=8000):
    return encode_audio([samples[None]], "s16le", sample_rate=sample_rate)


UUID_PACKET = build_packet(0x01, uuid.UUID(CALL_ID).bytes)


def send_call(address, data):
    """Send `data`, end the input, and check that the server closes the connection without sending anything."""
    with socket.create_connection(address, 60) as connection, suppress(ConnectionError):
        connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""


@pytest.fixture
def run_audiosocket_server(run_server, webhook):
    @contextmanager
    def start_server(engine, allowed_networks=(), has_webhook=True, channels=None, **limits):
        with closing(AudioSocketListener("127.0.0.1", 0, allowed_networks)) as listener:
            options = ServerOptions(channels, webhook.build_config() if has_webhook else None, audiosocket=listener)
            with run_server(engine, None, options, **limits) as (http_address, _):
                yield listener.socket.getsockname(), http_address

    return start_server


def test_call_gives_same_result_as_file_with_trained_model(
    tiny_bundle, make_speech, run_audiosocket_server, webhook, tmp_path
):
    detector, data = Detector(tiny_bundle), encode_slin(make_speech(3))
    (path := tmp_path / "call.sln").write_bytes(data)
    with run_audiosocket_server(detector.engine) as (address, _):
        send_call(address, UUID_PACKET + build_audio(data) + build_packet(0x00))
    expected = detector.screen(path).to_dict() | {"audio": "<stream>"}
    assert webhook.events[-1] == {"event": "result", "at": 3, "call_id": CALL_ID, "route": "audiosocket"} | expected
    assert expected["score"] is not None


@pytest.mark.parametrize(
    ("packet_type", "sample_rate", "suffix", "hangup"),
    [(0x10, 8000, "sln", b""), (0x12, 16_000, "sln16", b"\0\0\0"), (0x15, 44_100, "sln44", b"\xff\0\x01\x01")],
)
def test_call_posts_alert_and_same_result_as_file(
    engine, detector, make_speech, run_audiosocket_server, webhook, packet_type, sample_rate, suffix, hangup
):
    data = encode_slin(make_speech(3, (1, 2)), sample_rate)
    with run_audiosocket_server(engine, channels=(1,)) as (address, _):
        send_call(address, UUID_PACKET + build_packet(0x03, b"5") + build_audio(data, packet_type) + hangup)
    expected = detector.screen(data, name=f"call.{suffix}").to_dict() | {"audio": "<stream>"}
    assert [(event["event"], event["call_id"]) for event in webhook.events] == [
        (kind, CALL_ID) for kind in ("open", "close", "result")
    ]
    assert webhook.events[-1].items() >= expected.items() and "warnings" not in webhook.events[-1]


@pytest.mark.parametrize(
    ("last_bytes", "expected_warning"),
    [
        (b"\x10\x01", "closed within an AudioSocket packet"),
        (b"\x10\x01\x40", "closed within an AudioSocket packet"),
        (build_packet(0xFF, b"\x04"), "error with code 04"),
        (build_packet(0x42), "packet type 0x42"),
        (build_packet(0x12, bytes(640)), "changed from 8000 to 16000 Hz"),
    ],
)
def test_interrupted_call_gets_incomplete_result(
    engine, make_speech, run_audiosocket_server, webhook, last_bytes, expected_warning
):
    with run_audiosocket_server(engine) as (address, _):
        send_call(address, UUID_PACKET + build_audio(encode_slin(make_speech(1))) + last_bytes)
    event = webhook.events[-1]
    assert (event["duration"], event["complete"]) == (1, False) and expected_warning in event["warnings"][0]


@pytest.mark.parametrize(
    ("allowed_networks", "data", "expected_status"),
    [(["192.0.2.0/24"], UUID_PACKET, "403"), ([], b"", "400"), ([], b"GET / HTTP/1.1\r\n\r\n", "400")],
)
def test_connection_that_is_not_an_allowed_call_causes_no_event(
    engine, run_audiosocket_server, webhook, read_metric, wait_until, allowed_networks, data, expected_status
):
    with run_audiosocket_server(engine, allowed_networks) as (address, http_address):
        send_call(address, data)
        labels = {"route": "audiosocket", "status": expected_status}
        wait_until(lambda: read_metric(http_address, "route_requests_total", **labels) == 1)
    assert webhook.events == []


def test_call_over_stream_limit_posts_error(engine, run_audiosocket_server, webhook):
    with run_audiosocket_server(engine, max_streams=0) as (address, _):
        send_call(address, UUID_PACKET)
    assert [(event["call_id"], event["error"]) for event in webhook.events] == [
        (CALL_ID, "the server is at its limit of 0 streams")
    ]


def test_shutdown_posts_result_and_closes_connections(engine, make_speech, run_audiosocket_server, webhook, wait_until):
    with socket.socket() as call, socket.socket() as idle_connection:
        with run_audiosocket_server(engine) as (address, _):
            idle_connection.connect(address)
            call.connect(address)
            call.sendall(UUID_PACKET + build_audio(encode_slin(make_speech(2, (0, 2)))))
            wait_until(lambda: webhook.events)
        assert idle_connection.recv(1) == b""
    assert webhook.events[-1]["warnings"] == ["the server ended the stream to shut down"]


def test_events_are_printed_without_webhook(engine, make_speech, run_audiosocket_server, capsys):
    with run_audiosocket_server(engine, has_webhook=False) as (address, _):
        send_call(address, UUID_PACKET + build_audio(encode_slin(make_speech(2, (0, 2)))))
    events = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert {event["call_id"] for event in events} == {CALL_ID}
    assert (events[0]["event"], events[-1]["label"]) == ("open", "fake")
