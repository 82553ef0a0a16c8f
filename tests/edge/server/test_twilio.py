"""Simulated calls, with the messages of Twilio's documentation, against a real server."""

import base64
import hmac
import json
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from thinkomni import Detector
from thinkomni.audio.io import RawFormat, encode_audio
from thinkomni.edge.server.app import ServerOptions
from thinkomni.edge.server.track_interleaver import TrackInterleaver
from thinkomni.edge.server.twilio import TwilioConfig

URL, AUTH_TOKEN = "wss://calls.example.com/v1/twilio", "12345"
CALL_SID, STREAM_SID = "CA" + "1" * 32, "MZ" + "2" * 32
PACKET_BYTES, SILENCE = 160, b"\xff"
STOP = {"event": "stop", "stop": {"callSid": CALL_SID}}


def sign_url(url, auth_token=AUTH_TOKEN):
    return base64.b64encode(hmac.digest(auth_token.encode(), url.encode(), "sha1")).decode()


def encode_mulaw(samples):
    return encode_audio([samples[None]], "mulaw", sample_rate=8000)


def interleave_tracks(*tracks):
    size = max(map(len, tracks))
    return np.stack([np.frombuffer(track.ljust(size, SILENCE), np.uint8) for track in tracks], axis=1).tobytes()


def screen_tracks(detector, *tracks, **options):
    raw_format = RawFormat("mulaw", 8000, len(tracks))
    return detector.screen(interleave_tracks(*tracks), name="<stream>", raw_format=raw_format, **options).to_dict()


def build_start(tracks=("inbound", "outbound"), encoding="audio/x-mulaw", **parameters):
    media_format = {"encoding": encoding, "sampleRate": 8000, "channels": 1}
    start = {"accountSid": "AC" + "3" * 32, "callSid": CALL_SID, "streamSid": STREAM_SID, "tracks": tracks}
    return {"event": "start", "start": start | {"mediaFormat": media_format, "customParameters": parameters}}


def build_media(track, data, start_ms=0):
    return [
        {
            "event": "media",
            "media": {
                "track": track,
                "chunk": str(offset // PACKET_BYTES + 1),
                "timestamp": str(start_ms + offset // 8),
                "payload": base64.b64encode(data[offset : offset + PACKET_BYTES]).decode(),
            },
        }
        for offset in range(0, len(data), PACKET_BYTES)
    ]


def sort_by_timestamp(messages):
    return sorted(messages, key=lambda message: int(message["media"]["timestamp"]))


def send_messages(socket, messages):
    for index, message in enumerate(messages, 1):
        socket.send(json.dumps(message | {"sequenceNumber": str(index), "streamSid": STREAM_SID}))


@contextmanager
def open_call(address, signature=None, path="/v1/twilio"):
    headers = {"X-Twilio-Signature": sign_url(URL) if signature is None else signature}
    with connect(f"ws://{address}{path}", proxy=None, additional_headers=headers) as socket:
        socket.send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        yield socket


@pytest.fixture
def run_twilio_server(run_server, webhook):
    def start_server(engine, channels=None, token=None, **limits):
        options = ServerOptions(channels, webhook.build_config(), TwilioConfig(URL, AUTH_TOKEN))
        return run_server(engine, token, options, **limits)

    return start_server


@pytest.fixture
def simulate_call(run_twilio_server, webhook):
    """Returns the final event. Like Twilio, the client disconnects as soon as it has sent its last message."""

    def send_call(engine, messages, call_id=CALL_SID, **options):
        with run_twilio_server(engine, **options) as (address, _):
            with open_call(address) as socket:
                send_messages(socket, messages)
            return webhook.wait_for_final_event(call_id)

    return send_call


@pytest.fixture
def tracks(make_speech):
    """The inbound track is forged from 1 to 2 s."""
    return encode_mulaw(make_speech(3, (1, 2))), encode_mulaw(make_speech(3, offset_s=5))


def test_call_gives_same_result_as_stereo_file_with_trained_model(tiny_bundle, make_speech, simulate_call, tmp_path):
    detector = Detector(tiny_bundle)
    samples = np.stack([make_speech(10), make_speech(10, offset_s=12)])
    (path := tmp_path / "call.wav").write_bytes(encode_audio([samples], "wav", "pcm_mulaw", sample_rate=8000))
    data = path.read_bytes().partition(b"data")[2][4:]
    media = sort_by_timestamp(build_media("outbound", data[1::2]) + build_media("inbound", data[::2]))
    event = simulate_call(detector.engine, [build_start(mode="scan"), *media, STOP], token="sesame")
    envelope = {"event": "result", "at": 10, "call_id": CALL_SID, "route": "/v1/twilio", "stream_id": STREAM_SID}
    expected = detector.screen(path, name="<stream>", mode="scan").to_dict()
    assert event == envelope | {"tracks": ["inbound", "outbound"]} | expected
    assert expected["score"] is not None


def test_tracks_that_arrive_unevenly_give_same_result_as_file(engine, detector, tracks, simulate_call, webhook):
    inbound, outbound = build_media("inbound", tracks[0]), build_media("outbound", tracks[1])
    media = [*outbound[:40], *inbound[:75], {"event": "dtmf"}, *outbound[40:110], *inbound[75:], *outbound[110:]]
    event = simulate_call(engine, [build_start(("outbound", "inbound")), *media, STOP])
    assert event.items() >= screen_tracks(detector, *tracks).items()
    assert [(segment["start"], segment["channel"]) for segment in event["segments"]] == [(1, 0)]
    assert [(event["event"], event["call_id"]) for event in webhook.events] == [
        (kind, CALL_SID) for kind in ("open", "close", "result")
    ]


def test_timestamp_gaps_become_silence(engine, detector, tracks, simulate_call):
    inbound, outbound = tracks[0], tracks[1][:8000]
    media = build_media("inbound", inbound[:4000]) + build_media("inbound", inbound[4160:], 520)
    media += build_media("outbound", outbound, 700)
    event = simulate_call(engine, [build_start(), *sort_by_timestamp(media), STOP])
    expected = screen_tracks(detector, inbound[:4000] + SILENCE * 160 + inbound[4160:], SILENCE * 5600 + outbound)
    assert event.items() >= expected.items() and event["label"] == "partial"


@pytest.mark.parametrize(
    ("server_channels", "parameters", "expected_channels", "expected_label"),
    [((1,), {}, [1], "real"), ((1,), {"only_channels": "0"}, [0], "partial")],
)
def test_custom_parameter_overrides_channel_option(
    engine, detector, tracks, simulate_call, server_channels, parameters, expected_channels, expected_label
):
    media = sort_by_timestamp(build_media("inbound", tracks[0]) + build_media("outbound", tracks[1]))
    start = build_start(call_id="case-9", agent="unrelated", **parameters)
    event = simulate_call(engine, [start, *media, STOP], "case-9", channels=server_channels)
    assert event.items() >= screen_tracks(detector, *tracks, channels=expected_channels).items()
    assert event["label"] == expected_label


@pytest.mark.parametrize(
    ("last_messages", "expected_warning"),
    [
        ([], "closed before Twilio's stop message"),
        ([{"event": "media", "media": {"track": "inbound", "timestamp": "3000", "payload": "?"}}], "media.payload"),
        (build_media("outbound", SILENCE, 3000), "media.track must be one of ['inbound']"),
        (build_media("inbound", SILENCE, 10**15), "at the limit of 3600 s"),
    ],
)
def test_interrupted_call_gets_incomplete_result(engine, tracks, simulate_call, last_messages, expected_warning):
    event = simulate_call(engine, [build_start(["inbound"]), *build_media("inbound", tracks[0]), *last_messages])
    assert (event["label"], event["duration"], event["complete"]) == ("partial", 3, False)
    assert expected_warning in event["warnings"][0]


@pytest.mark.parametrize(
    ("start", "limits", "expected_error", "expected_close_code"),
    [
        (build_start(encoding="audio/l16"), {}, "mediaFormat.encoding must be 'audio/x-mulaw'", 1008),
        (build_start(mode="guess"), {}, "custom parameter mode", 1008),
        (build_start(), {"max_streams": 0}, "limit of 0 streams", 1013),
    ],
)
def test_rejected_call_posts_error_with_call_id(
    engine, run_twilio_server, webhook, start, limits, expected_error, expected_close_code
):
    with run_twilio_server(engine, **limits) as (address, _), open_call(address) as socket:
        send_messages(socket, [start])
        with pytest.raises(ConnectionClosedError):
            socket.recv()
        assert expected_error in webhook.wait_for_final_event(CALL_SID)["error"]
    assert socket.close_code == expected_close_code


def test_shutdown_posts_result_of_open_call(engine, tracks, run_twilio_server, webhook, wait_until):
    with run_twilio_server(engine) as (address, server), open_call(address) as socket:
        send_messages(socket, [build_start(["inbound"]), *build_media("inbound", tracks[0])])
        wait_until(lambda: webhook.events)
        server.should_exit = True
        assert list(socket) == []  # Twilio accepts no message on a unidirectional stream
    assert webhook.events[-1]["warnings"] == ["the server ended the stream to shut down"]


def test_handshake_requires_valid_signature(engine, run_twilio_server, run_server, webhook, read_metric, wait_until):
    invalid_signatures = ["", "é", sign_url(URL, "54321"), sign_url("wss://other.example.com/v1/twilio")]
    with run_twilio_server(engine) as (address, _):
        for signature in invalid_signatures:
            with pytest.raises(InvalidStatus, match="403"), open_call(address, signature):
                pass
        wait_until(lambda: read_metric(address, "route_requests_total", route="/v1/twilio", status="403") == 4)
        with open_call(address, sign_url(URL + "/"), "/v1/twilio/") as socket:
            send_messages(socket, [build_start(), STOP])
        webhook.wait_for_final_event(CALL_SID)
    assert [event["label"] for event in webhook.events] == ["too_short"]
    with run_server(engine) as (address, _), pytest.raises(InvalidStatus, match="403"), open_call(address):
        pass


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.integers(0, 9)), min_size=1, max_size=60))
def test_interleaver_output_is_independent_of_arrival_order_and_jitter(packets):
    interleaver, expected_tracks, output = TrackInterleaver(2), [b"", b""], b""
    for index, (track_index, lost_count, jitter_ms) in enumerate(packets):
        expected_tracks[track_index] += SILENCE * (PACKET_BYTES * lost_count)
        start_s = len(expected_tracks[track_index]) / 8000 + (0 if lost_count else jitter_ms / 1000)
        expected_tracks[track_index] += (payload := bytes([index]) * PACKET_BYTES)
        output += interleaver.add_packet(track_index, start_s, payload, elapsed_s=0)
    assert output + interleaver.flush() == interleave_tracks(*expected_tracks)


@pytest.mark.parametrize(("elapsed_s", "expected_delay_s"), [(70, 1), (0, 60)])
def test_interleaver_bounds_delay_for_silent_track(elapsed_s, expected_delay_s):
    output = TrackInterleaver(2).add_packet(0, 0, bytes(70 * 8000), elapsed_s)
    assert output == interleave_tracks(bytes((70 - expected_delay_s) * 8000), b"")


def test_interleaver_keeps_late_packet_and_reports_its_shift():
    interleaver = TrackInterleaver(2)
    output = interleaver.add_packet(0, 0, b"a" * 24_000, 3) + interleaver.add_packet(1, 0.5, b"b" * 160, 3)
    assert output + interleaver.flush() == interleave_tracks(b"a" * 24_000, SILENCE * 16_000 + b"b" * 160)
    assert interleaver.max_shift_s == 1.5
