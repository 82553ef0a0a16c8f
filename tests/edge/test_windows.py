import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni import Detector
from thinkomni.audio.io import read_audio
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.edge.backends import onnx_encoders
from thinkomni.edge.pooling import WindowResult, aggregate_scores, compute_window_weights, file_logit
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.screening.windowing import WindowSplitter
from thinkomni.errors import AnswerError, ModelError
from thinkomni.inference.decision import Calibration, Classification, sigmoid
from thinkomni.inference.features import build_head_input

FAST_SETTINGS = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def get_approx_spans(result):
    return [pytest.approx((segment.start, segment.end), abs=0.03) for segment in result.segments]


def make_window_results(logits):
    """Return one window per logit, 7 s apart. Those with a non-negative logit have a forged span of 1 s."""
    windows = []
    for index, logit in enumerate(logits):
        start = 7.0 * index
        label, spans = ("partial", ((start + 1, start + 2),)) if logit >= 0 else ("real", ())
        windows.append(WindowResult(Classification(label, logit, False), start, None, spans, 8, 1))
    return windows


@FAST_SETTINGS
@given(st.integers(4_000, 90_000), st.lists(st.integers(0, 90_000), max_size=8))
def test_window_splitter_covers_recording_for_any_block_sizes(sample_count, split_indices):
    samples = np.arange(sample_count)[None]
    windows = list(WindowSplitter(1).split(np.split(samples, sorted(split_indices), axis=1)))
    assert [window.start_sample for window in windows] == [
        window.start_sample for window in WindowSplitter(1).split([samples])
    ]
    assert (windows[0].start_sample, windows[-1].samples[0, -1], len(windows) == 1) == (
        0,
        sample_count - 1,
        sample_count <= 16_000,
    )
    assert all(
        left.start_sample < right.start_sample <= left.samples[0, -1] - 1599 for left, right in pairwise(windows)
    )
    for window in windows:
        assert np.array_equal(window.samples, samples[:, window.start_sample : window.start_sample + 16_000])
        assert window.start_sample % 320 == 0 and window.samples.shape[1] >= min(sample_count, 16_000 - 320)


def test_screen_ends_trailing_segment_at_recording_duration(detector, make_speech):
    result = detector.screen(make_speech(3.607, (3.007, 3.607)), 16_000)
    assert (result.label, get_approx_spans(result)) == ("partial", [(3.007, 3.607)])
    assert result.segments[0].end == result.duration == 3.607
    assert len(result.frames) == 181 and result.frames[-1] > 0.9


@pytest.mark.parametrize("span", [(6.5, 8.5), (7.3, 7.9), (1, 9), (3, 20.5), (22, 24)])
def test_screen_merges_span_across_window_boundaries(detector, make_speech, span):
    result = detector.screen(make_speech(24, span), 16_000)
    assert (result.label, get_approx_spans(result)) == ("partial", [span])


def test_scan_finds_short_forgery_in_long_recording_with_bounded_memory(engine, make_speech):
    def scan_and_trace_memory(minutes):
        blocks = (make_speech(10, *[(0, 2)] * (index == 33), offset_s=10 * index)[None] for index in range(6 * minutes))
        tracemalloc.start()
        try:
            return ScreeningSession(engine, "scan").run("call", blocks), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short_result, short_peak_bytes = scan_and_trace_memory(1)
    long_result, long_peak_bytes = scan_and_trace_memory(6)
    assert (short_result.label, long_result.label, long_result.duration, get_approx_spans(long_result)) == (
        "real",
        "partial",
        360,
        [(330, 332)],
    )
    assert long_result.frames[16_501:16_599].min() > 0.9 and long_result.frames[16_490:16_499].max() < 0.1
    assert long_peak_bytes < 1.2 * short_peak_bytes


def test_screen_labels_forgery_with_long_pause_as_fake(detector, make_speech):
    forged = make_speech(12, (0, 12))
    result = detector.screen(np.concatenate([forged, np.zeros(160_000), forged]), 16_000)
    assert (result.label, get_approx_spans(result)) == ("fake", [(0, 34)])


def test_screen_ignores_frame_scores_on_hold_music(detector, make_speech):
    music = 0.1 * np.sin(2 * np.pi * 3500 * np.arange(160_000) / 16_000)
    pause = np.zeros(16_000)
    result = detector.screen(np.concatenate([make_speech(3, (1, 2)), pause, music, pause, make_speech(4)]), 16_000)
    assert get_approx_spans(result) == [(1, 2)]
    assert result.frames[250:650].max() < 0.01


def test_screen_reports_channel_of_forgery(detector, make_speech):
    real = make_speech(10)
    for second_channel in (make_speech(10, (4, 5), offset_s=20), make_speech(10, (4, 5))):
        result = detector.screen(np.stack([real, second_channel]), 16_000)
        assert (result.label, get_approx_spans(result), result.segments[0].channel) == ("partial", [(4, 5)], 1)
    assert result.to_dict()["segments"][0]["channel"] == 1
    assert detector.screen(np.stack([make_speech(4, (0, 4)), make_speech(4, offset_s=20)]), 16_000).label == "partial"
    assert detector.screen(np.stack([np.zeros(64_000), make_speech(4, (1, 2))]), 16_000).segments[0].channel == 1


def test_screen_encodes_duplicate_channels_once(detector, engine, make_speech):
    mono = make_speech(4, (1, 2))
    expected = detector.screen(mono, 16_000)
    assert "channel" not in expected.to_dict()["segments"][0]
    for stereo in ([mono, mono], [mono, -mono], [mono, 0.8 * mono]):
        channels = (*expected.channels, replace(expected.channels[0], channel=1))
        assert detector.screen(np.stack(stereo), 16_000) == replace(expected, channels=channels)
    assert detector.screen(encode_as(np.stack([mono, -mono]), "m4a")).segments[0].channel is None
    assert engine.encoders.run_count == 5


def test_file_logit_is_log_of_mean_odds():
    assert file_logit([1.25]) == 1.25
    assert file_logit(np.log([1, 2, 9])) == pytest.approx(np.log(4))


def test_aggregate_scores_suppresses_window_false_alarms_in_long_recordings():
    # Window logits of a calibrated detector on 40 hours of real speech: about 2% of the windows are false alarms.
    rng = np.random.default_rng(0)
    hours = [make_window_results(rng.normal(-8, 4, 500)) for _ in range(40)]
    strongest_windows = [max(windows, key=lambda window: window.classification.logit) for windows in hours]
    assert [aggregate_scores([window], 0.5, 3600).label for window in strongest_windows] == ["partial"] * 40
    labels = [aggregate_scores(windows, 0.5, 3600).label for windows in hours]
    assert [index for index, label in enumerate(labels) if label != "real"] == [18, 20, 34]
    result = aggregate_scores(make_window_results([*[-6.0] * 490, *[0.5] * 9, 11.0]), 0.5, 3600)
    assert [segment.start for segment in result.segments] == [3494]


@FAST_SETTINGS
@given(st.lists(st.floats(-12, 12), min_size=1, max_size=30))
def test_aggregate_scores_returns_consistent_label_score_and_segments(logits):
    aggregated = aggregate_scores(make_window_results(logits), 0.5, 7 * len(logits))
    assert (aggregated.label != "real") == bool(aggregated.segments)
    assert (aggregated.label != "real") == (aggregated.score >= 0.5) or aggregated.score == pytest.approx(0.5)
    assert all(0.5 <= segment.score <= aggregated.score for segment in aggregated.segments)
    assert {window.classification.label for window in aggregated.supporting_windows} == {aggregated.label}


def test_cascade_runs_thinker_on_suspect_windows_and_explains_three(detector, engine, make_speech):
    forged_spans = [(7.2 * index + 3, 7.2 * index + 4) for index in (0, 1, 3, 4, 6)]
    result = detector.screen(make_speech(51.2, *forged_spans), 16_000)
    assert get_approx_spans(result) == forged_spans
    assert [start for start, explain in engine.thinker_calls if not explain] == pytest.approx(
        [0, 7.2, 21.6, 28.8, 43.2]
    )
    assert len(result.rationale) == len(result.claims) == sum(explain for _, explain in engine.thinker_calls) == 3


@pytest.mark.parametrize(
    ("mode", "judge", "expected_explain_flags", "expected_rationale"),
    [
        ("scan", "both", [], []),
        ("explain", "frames", [], []),
        ("scan", "thinker", [False, False], []),
        ("verdict", "both", [False, False], []),
        ("explain", "both", [True, True], ["partial from 4.0 s"]),
        ("cascade", "thinker", [False, False, True], ["partial from 4.0 s"]),
    ],
)
def test_mode_and_judge_determine_thinker_calls(
    detector, engine, make_speech, mode, judge, expected_explain_flags, expected_rationale
):
    result = detector.screen(make_speech(12, (10, 11)), 16_000, mode, judge)
    assert [explain for _, explain in engine.thinker_calls] == expected_explain_flags
    assert (result.label, [reason.text for reason in result.rationale]) == ("partial", expected_rationale)


def test_cascade_runs_thinker_on_window_above_result_threshold(make_tone_engine, make_speech):
    rules = Calibration().rules
    engine = make_tone_engine(
        calibration=Calibration(rules=rules | {"both": rules["both"].model_copy(update={"threshold": 1e-5})})
    )
    Detector.from_engine(engine).screen(make_speech(3), 16_000)
    assert engine.thinker_calls == [(0, True)]


def test_threshold_override_changes_label_without_modifying_engine(detector, engine, make_speech):
    samples = make_speech(3, (1, 2))
    strict_result = Detector.from_engine(engine, threshold=0.99999).screen(samples, 16_000)
    default_result = detector.screen(samples, 16_000)
    assert (strict_result.label, strict_result.segments, default_result.label, strict_result.score) == (
        "real",
        (),
        "partial",
        default_result.score,
    )
    with pytest.raises(ModelError, match="from 0 to 1"):
        Detector.from_engine(engine, threshold=50)


def test_result_marks_free_text_rationale_as_unchecked(make_tone_engine, detector, make_speech):
    free_text_detector = Detector.from_engine(make_tone_engine({"rationale": "free"}))
    assert free_text_detector.screen(make_speech(3, (1, 2)), 16_000).to_dict()["rationale_checked"] is False
    assert "rationale_checked" not in detector.screen(make_speech(3, (1, 2)), 16_000).to_dict()


def test_windows_yields_speech_windows_with_start_times(detector, make_speech):
    samples = np.concatenate([make_speech(7), np.zeros(8 * 32_000, np.float32), make_speech(7)])
    speech_windows = list(detector.windows(samples, 16_000))
    assert [speech_window.start for speech_window in speech_windows] == [0, 22.82, 22]
    assert np.array_equal(speech_windows[1].window.samples, samples[365_120:473_600])


def test_windows_excludes_long_pauses(detector, make_speech):
    samples = np.concatenate([make_speech(2), np.zeros(48_000, np.float32), make_speech(2, (0.5, 1.5))])
    before, after = detector.windows(samples, 16_000)
    assert before.start == 0 and before.window.duration < 2.8 and 4.5 < after.start < 5.5
    assert get_approx_spans(detector.screen(samples, 16_000)) == [(5.5, 6.5)]


class SpeakerChangeEncoders:
    """Simulates a speaker change: the tone scores as forged unless it covers over 90% of the window."""

    def __init__(self, tone_encoders):
        self.tone_encoders = tone_encoders

    def run(self, graph, inputs):
        logits = self.tone_encoders.run(graph, inputs)["logits"] / 3
        return {"logits": -np.abs(logits) if (logits > 0).mean() > 0.9 else logits}


def test_span_rescoring_rejects_speaker_change_only_in_multi_window_recording(detector, engine, make_speech):
    call, clip = make_speech(15, (2, 4)), make_speech(6, (2, 4))
    assert [speech_window.window.span_logit for speech_window in detector.windows(call, 16_000)] == [
        pytest.approx(9),
        0,
    ]
    engine.encoders = SpeakerChangeEncoders(engine.encoders)
    assert [detector.screen(samples, 16_000).label for samples in (call, clip)] == ["real", "partial"]


@pytest.fixture(scope="module")
def tiny_detector(tiny_bundle):
    return Detector(tiny_bundle)


def test_screen_result_equals_window_prediction_for_short_clip(tiny_detector, training_clips):
    for clip in training_clips:
        (speech_window,) = tiny_detector.windows(clip.audio)
        assert np.array_equal(speech_window.window.samples, read_audio(clip.audio))
        for mode, prediction in (
            ("scan", tiny_detector.engine.classify_frames(speech_window.window)),
            ("explain", tiny_detector.engine.run_thinker(speech_window.window, True)),
        ):
            result = tiny_detector.screen(clip.audio, mode=mode)
            assert result.label == prediction.classification.label == clip.label
            assert result.score == sigmoid(prediction.classification.logit)
            assert get_approx_spans(result) == list(prediction.spans)
            assert (result.rationale, result.claims) == (prediction.rationale, prediction.claims)


def test_concurrent_screening_matches_sequential_screening(tiny_detector, training_clips):
    paths = [clip.audio for clip in training_clips]
    expected = [tiny_detector.screen(path, mode="verdict") for path in paths]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda path: tiny_detector.screen(path, mode="verdict"), paths * 2)) == expected * 2


@pytest.mark.parametrize("mode", ["scan", "cascade"])
def test_concurrent_windows_give_the_sequential_result(make_speech, mode):
    detector, samples = Detector(threads=2), make_speech(85)
    assert detector.engine.worker_count == 2
    actual = detector.screen(samples, 16_000, mode)
    detector.engine.worker_count, detector.engine.encoders = 1, detector.engine.encoders._parallel
    expected = detector.screen(samples, 16_000, mode)
    assert actual == expected and np.array_equal(actual.frames, expected.frames)


def test_encoders_use_the_serial_sessions_only_while_runs_overlap(monkeypatch):
    barrier, parallel, serial = threading.Barrier(2, timeout=60), mock.Mock(), mock.Mock()
    encoders = onnx_encoders.ContentionAwareEncoders(parallel, serial)
    for _ in range(2):
        encoders.run("acoustic", {})
    assert (parallel.run.call_count, serial.run.call_count) == (2, 0)
    monkeypatch.setattr(onnx_encoders, "_CONTENTION_HOLD_S", 60)
    parallel.run.side_effect = serial.run.side_effect = lambda *_: barrier.wait()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(encoders.run, ["acoustic"] * 2, [{}] * 2))
    assert serial.run.call_count >= 1


def test_screen_uses_only_thinker_without_frame_head(tiny_detector, training_clips):
    head_input = build_head_input(read_audio(path := training_clips[2].audio), tiny_detector.engine.profile)

    class HeadlessEncoders:
        def run(self, graph, inputs):
            inputs = inputs | head_input if graph == "acoustic" else inputs  # the wrapped graph still has a frame head
            return {
                name: value
                for name, value in tiny_detector.engine.encoders.run(graph, inputs).items()
                if name != "logits"
            }

    profile, engine = tiny_detector.engine.profile.apply_overrides({"frame_head": False}), tiny_detector.engine
    detector = Detector.from_engine(
        type(engine)(profile, engine.calibration, HeadlessEncoders(), lambda: engine.thinker, "cpu")
    )
    result = detector.screen(path)
    assert (result.score, result.frames) == (tiny_detector.screen(path, judge="thinker").score, None)
    assert list(detector.stream(path))[-1].result == result
    for options in ({"mode": "scan"}, {"judge": "frames"}):
        with pytest.raises(ModelError, match="this model has no"):
            detector.screen(path, **options)


def test_window_weights_share_overlapping_speech():
    def make_window(start, logit, channel=None):
        return WindowResult(Classification("real", logit, False), start, channel, (), 8, 0, None, ((start, start + 8),))

    windows = [make_window(0, -6), make_window(7.2, -1), make_window(7.22, -1)]
    assert compute_window_weights(windows[:2]) == pytest.approx([0.95, 0.95])
    assert compute_window_weights(windows).sum() * 8 == pytest.approx(15.22)
    assert compute_window_weights([make_window(0, 0, 0), make_window(0, 0, 1)]) == pytest.approx([1, 1])
    expected_score = aggregate_scores(windows[:2], 0.5, 15.2).score
    assert aggregate_scores(windows, 0.5, 15.22).score == pytest.approx(expected_score, rel=0.03)


@pytest.mark.parametrize(("duration_s", "is_rescored"), [(8, False), (8.02, False), (8.78, False), (8.8, True)])
def test_span_rescoring_requires_a_minimum_extra_duration(detector, make_speech, duration_s, is_rescored):
    samples = make_speech(duration_s, (2, 4))
    assert {bool(window.window.span_logit) for window in detector.windows(samples, 16_000)} == {is_rescored}


def test_screen_raises_model_failure_as_answer_error(detector, engine, make_speech):
    def fail_generation():
        raise AnswerError("no valid answer")

    engine.before_thinker = fail_generation
    with pytest.raises(AnswerError, match="no valid answer"):
        detector.screen(make_speech(3, (1, 2)), 16_000)
