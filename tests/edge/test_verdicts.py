"""Thresholds by channel condition, the label `inconclusive`, and the results of each channel."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni import Detector
from thinkomni.audio.condition import CONDITION_NAMES
from thinkomni.audio.io import encode_audio
from thinkomni.cli import main
from thinkomni.data.channel import simulate_telephone
from thinkomni.edge.pooling import WindowResult
from thinkomni.edge.screening.verdicts import decide_recording
from thinkomni.errors import AudioError
from thinkomni.inference.decision import Calibration, ConditionThresholds, DecisionRule

MODES = ("scan", "verdict", "explain", "cascade")
# The tone engine scores real speech 0.0001, and a tone 0.9999.
DECISIVE = ConditionThresholds(forged=0.6, real=0.3)
TONE_IS_INCONCLUSIVE = ConditionThresholds(forged=1, real=0.3)


@pytest.fixture
def make_detector(make_tone_engine):
    def build_detector(thresholds=DECISIVE, alert_threshold=None, **overrides):
        conditions = dict.fromkeys(CONDITION_NAMES, thresholds) | overrides
        rules = {
            judge: rule.model_copy(update={"conditions": conditions}) for judge, rule in Calibration().rules.items()
        }
        calibration = Calibration(rules=rules, alert_threshold=alert_threshold)
        return Detector.from_engine(make_tone_engine(calibration=calibration))

    return build_detector


@pytest.mark.parametrize("mode", MODES)
def test_inconclusive_result_has_a_reason_and_no_segments_rationale_or_alerts(make_detector, make_speech, mode):
    detector, samples = make_detector(TONE_IS_INCONCLUSIVE), make_speech(3, (1, 2))
    *events, last_event = detector.stream(samples, 16_000, mode)
    assert (result := detector.screen(samples, 16_000, mode)) == last_event.result
    assert (result.label, result.segments, result.rationale, result.claims) == ("inconclusive", (), (), ())
    assert result.real_threshold == 0.3 <= result.score < result.threshold == 1
    assert "wideband audio" in result.to_dict()["reason"] and result.channels[0].label == "inconclusive"
    expected = [] if mode == "scan" else [("verdict", "inconclusive", ())]
    assert [(event.kind, event.label, event.rationale) for event in events if event.kind != "behind"] == expected


@pytest.mark.parametrize("mode", ["scan", "cascade"])
def test_condition_without_calibration_data_is_never_real(make_detector, make_speech, mode):
    detector, samples = make_detector(narrowband=ConditionThresholds(forged=0.6, real=0)), make_speech(3)
    assert detector.screen(samples, 16_000, mode).label == "real"
    result = detector.screen(simulate_telephone(samples), 16_000, mode)
    assert (result.label, result.condition) == ("inconclusive", "narrowband") and "too few" in result.reason


def test_each_channel_has_its_own_condition_and_label(make_detector, make_speech):
    detector = make_detector(narrowband=ConditionThresholds(forged=0.6, real=0))
    caller, agent = simulate_telephone(make_speech(3, offset_s=9)), make_speech(3)
    result = detector.screen(np.stack([agent, caller, 0 * agent]), 16_000)
    expected = [("real", "wideband"), ("inconclusive", "narrowband"), ("no_speech", None)]
    assert [(channel.label, channel.condition) for channel in result.channels] == expected
    assert (result.label, result.condition) == ("inconclusive", "narrowband")
    result = detector.screen(np.stack([agent, make_speech(3, (0, 3), offset_s=9)]), 16_000)
    assert [result.label, *(channel.label for channel in result.channels)] == ["partial", "real", "fake"]
    assert [segment.channel for segment in result.segments] == [1]
    assert result.channel_frames[None, 0].max() < 0.5 < result.channel_frames[None, 1].max()


def test_threshold_argument_overrides_every_condition(make_detector, make_speech):
    detector = Detector.from_engine(make_detector(TONE_IS_INCONCLUSIVE).engine, threshold=0.2)
    result = detector.screen(make_speech(3, (1, 2)), 16_000)
    assert (result.label, result.threshold, result.real_threshold) == ("partial", 0.2, 0.2)


def test_long_threshold_applies_only_to_long_recordings():
    thresholds = ConditionThresholds(forged=0.5, real=0.7, long_forged=0.9)
    rule = Calibration().rules["frames"].model_copy(update={"conditions": {"wideband": thresholds}})
    assert [rule.get_thresholds("wideband", duration) for duration in (8, 60)] == [(0.5, 0.5), (0.7, 0.9)]
    assert DecisionRule.model_validate_json(rule.model_dump_json()) == rule


def test_stream_alerts_at_its_end_if_no_window_reaches_the_alert_threshold(make_detector, make_speech):
    samples = make_speech(6, (1, 2))
    for alert_threshold, expected_time in (0.9, 1.28), (1, 6):
        events = list(make_detector(alert_threshold=alert_threshold).stream(samples, 16_000))
        assert [event.kind for event in events if event.alert] == ["open", "close"]
        assert [event.at for event in events if event.kind == "open"] == [expected_time]


def test_channels_argument_selects_the_examined_channels(detector, make_speech):
    samples = np.stack([make_speech(3), make_speech(3, (1, 2), offset_s=9)])
    assert detector.screen(samples, 16_000, channels=[0]).label == "real"
    result = list(detector.stream(samples, 16_000, channels=[1]))[-1].result
    assert [(channel.channel, channel.label) for channel in result.channels] == [(1, "partial")]
    assert result.segments[0].channel == 1 and result.score == detector.screen(samples[1], 16_000).score
    for channels, message in ([2], "last channel is 1"), ([], "list of indices"), ([-1], "list of"), (1, "list of"):
        with pytest.raises(AudioError, match=message):
            detector.screen(samples, 16_000, channels=channels)


@pytest.mark.parametrize("command", [["screen", "--json"], ["stream", "--fast"]])
def test_only_channels_option_selects_the_channels(engine, make_speech, tmp_path, monkeypatch, capsys, command):
    monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
    samples = np.stack([make_speech(3, (1, 2)), make_speech(3, offset_s=9)])
    (path := tmp_path / "call.flac").write_bytes(encode_audio([samples], "flac"))
    assert main([*command, str(path), "--bundle", str(tmp_path), "--only-channels", "1"]) == 0
    record = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert record["channels"] == [{"channel": 1, "label": "real", "score": record["score"], "condition": "wideband"}]


PROBABILITIES = st.floats(0.01, 0.99)
THRESHOLDS = st.builds(ConditionThresholds, forged=PROBABILITIES, real=PROBABILITIES, long_forged=PROBABILITIES)
WINDOWS = st.tuples(st.integers(-9, 9), st.sampled_from([None, 0, 1]), st.sampled_from(CONDITION_NAMES), st.booleans())


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(WINDOWS, min_size=1, max_size=8), st.dictionaries(st.sampled_from(CONDITION_NAMES), THRESHOLDS))
def test_decide_recording_never_contradicts_itself(window_specs, conditions):
    rule = DecisionRule(forged=np.eye(8)[1].tolist(), whole=np.eye(8)[2].tolist(), conditions=conditions)
    windows = []
    for index, (logit, channel, condition, is_fully_fake) in enumerate(window_specs):
        features = np.array([1, logit + 0.01, is_fully_fake, *[0] * 5])
        classification, start = rule.classify(features, 0, condition), 8.0 * index
        forged_s = {"real": 0, "partial": 1, "fake": 8}[classification.label]
        spans, speech_spans = ((start, start + forged_s),) if forged_s else (), ((start, start + 8),)
        windows.append(WindowResult(classification, start, channel, spans, 8, forged_s, None, speech_spans, condition))
    verdict, channels = decide_recording(windows, [(None, 0), (None, 1)], rule, 8.0 * len(windows))
    is_forged = verdict.label in ("fake", "partial")
    assert is_forged == bool(verdict.segments) == (verdict.score >= verdict.thresholds.forged)
    assert (verdict.label == "real") == (verdict.score < verdict.thresholds.real)
    assert (verdict.label == "inconclusive") == bool(verdict.reason)
    assert all((window.classification.label != "real") == is_forged for window in verdict.supporting_windows)
    assert all(segment.score <= verdict.score for segment in verdict.segments)
    forged_channels = {channel.channel for channel in channels if channel.label in ("fake", "partial")}
    assert bool(forged_channels) == is_forged
    assert forged_channels >= {segment.channel for segment in verdict.segments} - {None}
    assert verdict.label != "real" or {channel.label for channel in channels} <= {"real", "no_speech"}
