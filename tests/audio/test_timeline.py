"""Audio tracks, late starts and gaps in packet timestamps."""

import numpy as np
import pytest

from thinkomni.audio.io import decode_blocks, measure_duration

CONTAINERS = [("matroska", "libopus"), ("mp4", "aac"), ("mpegts", "mp2")]


def get_approx_segments(result):
    return [pytest.approx((segment.start, segment.end), abs=0.12) for segment in result.segments]


@pytest.mark.parametrize(("container_format", "codec"), CONTAINERS)
def test_screen_examines_every_track_and_names_the_forged_one(
    detector, make_speech, encode_tracks, container_format, codec
):
    tracks = [[(0, make_speech(4))], [(0, make_speech(3, (1, 2), offset_s=20))]]
    result = detector.screen(encode_tracks(container_format, codec, tracks))
    assert (result.label, result.complete, get_approx_segments(result)) == ("partial", True, [(1, 2)])
    assert (result.segments[0].channel, result.to_dict()["segments"][0]["track"]) == (None, 1)


def test_stream_names_the_forged_track(detector, make_speech, encode_tracks):
    content = encode_tracks("matroska", "flac", [[(0, make_speech(2))], [(0, make_speech(2, (1, 2)))]])
    events = list(detector.stream(content))
    assert events[-1].result == detector.screen(content)
    assert [event.span.track for event in events if event.kind == "open"] == [1]


@pytest.mark.parametrize(("container_format", "codec"), CONTAINERS)
def test_segments_include_a_late_start(detector, make_speech, encode_tracks, container_format, codec):
    for span, expected_label in (((1, 2), "partial"), ((0, 3), "fake")):
        result = detector.screen(encode_tracks(container_format, codec, [[(4, make_speech(3, span))]], video_s=9))
        assert (result.label, result.warnings) == (expected_label, ())
        assert get_approx_segments(result) == [(4 + span[0], 4 + span[1])]
        assert "track" not in result.to_dict()["segments"][0]


@pytest.mark.parametrize(("container_format", "codec"), [*CONTAINERS, ("ogg", "libopus")])
def test_segments_include_a_gap(detector, make_speech, encode_tracks, container_format, codec):
    content = encode_tracks(container_format, codec, [[(0, make_speech(3)), (6, make_speech(5, (2, 3), offset_s=3))]])
    result = detector.screen(content)
    assert (result.warnings, get_approx_segments(result)) == ((), [(8, 9)])
    assert result.duration == pytest.approx(measure_duration(content), abs=1e-3) == pytest.approx(11, abs=0.12)


@pytest.mark.parametrize("gap_s", [0.3, 0.7, 3])
def test_gap_is_neither_scored_nor_in_a_segment(detector, make_speech, encode_tracks, gap_s):
    forged = make_speech(2, (0, 2))
    content = encode_tracks("matroska", "libopus", [[(0, forged), (2 + gap_s, forged)]])
    result = detector.screen(content)
    assert (result.label, get_approx_segments(result)) == ("fake", [(0, 2), (2 + gap_s, 4 + gap_s)])
    for speech_window in detector.windows(content):
        times = speech_window.start + 0.02 * np.flatnonzero(speech_window.window.speech_mask)
        assert not ((times > 2.04) & (times < 1.96 + gap_s)).any()


def test_track_that_starts_beyond_the_interleaving_buffer_is_aligned(make_speech, encode_tracks):
    speech = make_speech(1)
    blocks = decode_blocks(encode_tracks("matroska", "flac", [[(0, speech)], [(70, speech)]]))
    samples = np.hstack(list(blocks))
    assert np.array_equal(samples[0, :16_000], speech) and np.array_equal(samples[1, 70 * 16_000 :], speech)
    assert [track.gaps for track in blocks.tracks] == [[(1, 71)], [(0, 70)]]


def test_jump_of_hours_is_not_followed_and_has_a_warning(detector, make_speech, encode_tracks):
    result = detector.screen(encode_tracks("matroska", "libopus", [[(0, make_speech(1)), (90_001, make_speech(1))]]))
    assert result.duration == pytest.approx(2, abs=0.05) and "a jump of 90000 s" in result.warnings[0]
