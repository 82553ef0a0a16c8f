import re
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from thinkomni.audio.io import encode_audio
from thinkomni.audio.timeline import Track
from thinkomni.edge.output.html_report import render_section
from thinkomni.edge.output.lanes import build_lanes, compute_span_score
from thinkomni.edge.output.preview import COLUMN_COUNT, build_preview
from thinkomni.result import ChannelResult, Condition, Result, ResultLabel, Segment
from thinkomni.text.answer import Reason

STEREO_WAV = encode_audio([np.zeros((2, 16_000), np.int16)], "wav")


def render_text(result):
    return " ".join(re.sub(r"<[^>]*>", " ", render_section(result, STEREO_WAV)).split())


def test_render_section_explains_inconclusive_result():
    channels = (ChannelResult(0, "real", 0.1, condition="wideband"), ChannelResult(1, "inconclusive", 0.56))
    result = Result("a.wav", 1.0, "inconclusive", 0.56, reason="the <line> is noisy", condition="narrowband_noisy")
    text = render_text(replace(result, threshold=0.9, real_threshold=0.3, channels=channels))
    assert "cannot tell whether this speech is real or forged. Reason: the &lt;line&gt; is noisy." in text
    assert "telephone bandwidth, noisy Score 0.56 real below 0.30 forged from 0.90" in text
    assert "Channel 0 (left) real score 0.10 · full bandwidth, little noise" in text
    assert "Channel 1 (right) inconclusive score 0.56" in text


def test_render_section_has_text_for_every_label_and_condition():
    labels = [label for literal in get_args(ResultLabel) for label in get_args(literal)]
    results = [Result("a.wav", 1.0, label, None) for label in labels]
    results += [replace(results[0], condition=condition) for condition in get_args(Condition)]
    texts = set(map(render_text, results))
    assert len(texts) == len(results) >= 10 and not any("_" in text for text in texts)


def test_render_section_adds_decimals_to_separate_score_from_threshold():
    result = Result("a.wav", 1.0, "real", 0.9961, threshold=0.9984, real_threshold=0.9984)
    assert "Score 0.996 real below 0.998 forged from 0.998" in render_text(result)


def test_render_section_reformats_rationale_times_but_not_durations():
    reason = Reason("Level", "jumps in 62.58-63.60 s: 8.30 dB across 63.60 s, after a pause of 0.25 s")
    text = render_text(Result("a.wav", 1.0, "real", 0.1, rationale=(reason,)))
    assert "in 1:02.58 to 1:03.60: 8.30 dB across 1:03.60, after a pause of 0.25 s" in text


def test_render_section_marks_unexamined_channel():
    result = Result("a.wav", 1.0, "real", 0.1, channels=(ChannelResult(1, "real", 0.1),))
    assert "Channel 0 (left) not examined Channel 1 (right) real" in render_text(result)


def test_compute_span_score_averages_frames_of_the_span_channel():
    frames = {(None, 0): np.repeat([0.6, 0.8], 25), (None, 1): np.full(50, 0.99)}
    segments = (Segment(0, 0.5, 0.97, 0), Segment(0.5, 1, 0.97, 0), Segment(0.25, 0.75, 0.97, 1))
    result = Result("a.wav", 1.0, "partial", 0.97, segments, channel_frames=frames)
    assert [compute_span_score(result, segment) for segment in segments] == pytest.approx([0.6, 0.8, 0.99])
    assert compute_span_score(replace(result, channel_frames={}), segments[0]) == 0.97
    assert compute_span_score(result, Segment(0, 1, 0.93, 0)) == 0.93


def test_build_lanes_assigns_markers_by_track_and_channel():
    segments = (Segment(1, 2, 0.9, 1, 0), Segment(1.5, 3, 0.9, None, 0), Segment(4, 5, 0.9, None, 1))
    result = Result("a.mkv", 6.0, "partial", 0.9, segments)
    lanes = build_lanes(result, [Track([0, 1]), Track([2])], np.zeros((3, COLUMN_COUNT)))
    assert {lane.name: [(marker.segment.start, marker.max_end) for marker in lane.markers] for lane in lanes} == {
        "track 0, channel 0 (left)": [(1.5, 6)],
        "track 0, channel 1 (right)": [(1, 1.5), (1.5, 6)],
        "track 1": [(4, 6)],
    }


@pytest.mark.parametrize("channel_count", [1, 2])
def test_build_preview_adds_waveform_for_late_channel(channel_count):
    blocks = [np.full((count, 160_000), 0.1, np.float32) for count in (channel_count, channel_count + 1)]
    peaks = build_preview(blocks, 20).peaks
    assert peaks.mean(axis=1) == pytest.approx([1] * channel_count + [0.5], abs=0.01)
