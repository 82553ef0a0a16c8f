import os
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from thinkomni.audio.io import RawFormat, decode_blocks
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.edge.screening import streaming
from thinkomni.edge.screening.pcm import PcmDecoder


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A fake clock that advances only on `sleep`, so that machine load cannot trigger lag warnings."""
    fake_clock = SimpleNamespace(seconds=0.0)
    fake_clock.monotonic = lambda: fake_clock.seconds
    fake_clock.sleep = lambda seconds: setattr(fake_clock, "seconds", fake_clock.seconds + seconds)
    monkeypatch.setattr(streaming, "time", fake_clock)
    return fake_clock


def filter_events(events, kind):
    return [event for event in events if event.kind == kind]


@pytest.mark.parametrize("chunk_size", [160, 720, 4_000, None])
def test_stream_alerts_promptly_and_matches_screen_for_any_chunk_size(detector, make_speech, chunk_size):
    forged_spans = [(2.1, 3.0), (6.9, 8.4), (11, 12)]
    samples = make_speech(12, *forged_spans)
    random_indices = np.sort(np.random.default_rng(0).integers(192_000, size=30))
    split_indices = range(chunk_size, len(samples), chunk_size) if chunk_size else random_indices
    events = list(detector.stream(np.split(samples, split_indices), 16_000))
    assert events[-1].result == detector.screen(samples, 16_000)
    open_events, close_events = filter_events(events, "open"), filter_events(events, "close")
    assert [event.alert for event in open_events] == [event.alert for event in close_events] == [1, 2, 3]
    assert all(0 < event.at - start < 1 for event, (start, _) in zip(open_events, forged_spans, strict=True))
    assert [(event.span.start, event.span.end) for event in close_events] == [
        pytest.approx(span, abs=0.03) for span in forged_spans
    ]
    assert close_events[0].at < 4


def test_stream_matches_screen_for_resampled_stereo(detector, make_speech):
    content = encode_as(np.stack([make_speech(5, offset_s=20), make_speech(5, (2, 3))]), "mulaw.wav")
    pcm_bytes, decoder = content[content.index(b"data") + 8 :], PcmDecoder("mulaw", 2)
    chunks = (decoder.decode(pcm_bytes[offset : offset + 333]) for offset in range(0, len(pcm_bytes), 333))
    events = list(detector.stream(chunks, 8_000))
    assert events[-1].result == detector.screen(content)
    assert [event.span.channel for event in filter_events(events, "open")] == [1]


def test_stream_scan_continues_while_thinker_is_blocked(detector, engine, make_speech):
    release = threading.Event()
    engine.before_thinker = lambda: release.wait(60)
    events = []
    for event in detector.stream(make_speech(14, (1, 2), (11, 12)), 16_000):
        events.append(event)
        if (event.kind, event.alert) == ("close", 2):
            release.set()
    assert [event.kind for event in events] == ["open", "close", "open", "close", "verdict", "verdict", "result"]
    assert events[4].to_dict()["rationale"] == [{"dimension": "Vocal Texture", "text": "partial from 0.0 s"}]


def test_stream_warns_and_processes_all_audio_when_lagging(detector, engine, make_speech, clock):
    engine.encoders.before_run = lambda: clock.sleep(3)
    samples = make_speech(16, (9, 10))
    events = list(detector.stream(samples, 16_000, "scan"))
    assert "behind its input" in filter_events(events, "behind")[0].warning
    assert engine.encoders.run_count < 10
    assert len(filter_events(events, "open")) == len(filter_events(events, "close")) == 1
    assert events[-1].result == detector.screen(samples, 16_000, "scan")


def test_stream_throttles_to_real_time_and_honours_stop_event(detector, make_speech, clock):
    stop = threading.Event()
    for event in detector.stream(encode_as(make_speech(9, (1, 9)), "wav"), realtime=True, stop=stop):
        assert clock.seconds == pytest.approx(event.at, abs=0.05)
        stop.set()
    assert event.result.label == "partial" and event.result.duration < 3


@pytest.mark.parametrize("suffix", ["mulaw.wav", "mp3", "aac", "ts", "opus", "flac"])
def test_decode_blocks_yields_before_pipe_is_closed(make_speech, suffix):
    content, (read_fd, write_fd) = encode_as(make_speech(6), suffix), os.pipe()
    os.write(write_fd, content[: min(len(content) // 4, 60_000)])  # within the pipe buffer capacity
    # If the decoder blocks for more input, the timer closes the pipe and the elapsed time assertion fails.
    (timer := threading.Timer(10, os.close, [write_fd])).start()
    start_time = time.monotonic()
    with os.fdopen(read_fd, "rb", buffering=0) as pipe:
        assert next(decode_blocks(pipe, live=True)).size
    assert time.monotonic() - start_time < 10
    timer.cancel()
    os.close(write_fd)


def test_decode_blocks_yields_raw_audio_within_a_third_of_a_second():
    packets = [bytes(160)] * 50  # 20 ms each
    pipe = SimpleNamespace(read=lambda _: packets.pop() if packets else b"")
    blocks = decode_blocks(pipe, live=True, raw_format=RawFormat("mulaw", 8_000))
    sample_count = next(blocks).shape[1]
    assert len(packets) >= 34
    assert sample_count + sum(block.shape[1] for block in blocks) == 16_000
