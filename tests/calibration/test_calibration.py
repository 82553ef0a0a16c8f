"""Probability calibration, threshold calibration and span extraction."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni import Detector, manifest
from thinkomni.artifacts.metadata import Bundle
from thinkomni.audio.io import encode_audio, read_audio, write_audio
from thinkomni.calibration import scores, thresholds
from thinkomni.cli import main
from thinkomni.errors import DataError, ModelError
from thinkomni.inference import decision
from thinkomni.workflows.calibrate import CalibrationOptions, calibrate_bundle


def test_fit_calibration_recovers_true_log_odds_with_imbalanced_classes():
    # Peaks from N(5, 2) against N(1, 2) have log-odds of exactly peak - 3.
    rng = np.random.default_rng(0)
    peaks = [("real", peak) for peak in rng.normal(1, 2, 6000)] + [("fake", peak) for peak in rng.normal(5, 2, 1500)]
    observations = [
        scores.Observation(label, (), 3, np.array([1, 0, peak, *[0] * 5]), None, ()) for label, peak in peaks
    ]
    rule = scores.fit_calibration(observations, decision.Calibration(), ["frames"]).rules["frames"]
    assert rule.forged == pytest.approx((-3, 0, 1, 0, 0, 0, 0, 0), abs=0.15)


@pytest.mark.parametrize("forged_shift", [3, -3])
def test_fit_calibration_with_rescale_only_never_reverses_the_ranking(forged_shift):
    rng, labels = np.random.default_rng(0), ["real", "fake"] * 12
    rows = [np.r_[1, rng.normal(forged_shift * (label == "fake"), 1, 7)] for label in labels]
    observations = [scores.Observation(label, (), 3, row, None, ()) for label, row in zip(labels, rows, strict=True)]
    initial = decision.Calibration()
    fitted = scores.fit_calibration(observations, initial, ["both"], rescale_only=True)
    before, after = (np.array(rows) @ calibration.rules["both"].forged for calibration in (initial, fitted))
    assert np.array_equal(before.argsort(), after.argsort())
    assert np.array_equal(before, after) == (forged_shift < 0)


def test_fit_cascade_includes_the_span_logit():
    features = np.array([1, 0, 1.0, 0, 1.0, 0, 0, 0])
    observations = [
        scores.Observation("fake", (), 3, features, None, (), span_logit=logit) for logit in [2.0] * 10 + [-5.0]
    ]
    assert scores.fit_cascade(observations, decision.Calibration()).clearly_real == pytest.approx(decision.sigmoid(3.0))


def test_calibrate_threshold_meets_the_target_rate_on_new_recordings():
    rng = np.random.default_rng(0)
    rates = [1 - thresholds.calibrate_threshold(rng.random(59).tolist(), 0.05) for _ in range(2000)]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.003)
    with pytest.raises(DataError, match=r"at least 99 real recordings, got 98; the lowest rate .* is 0\.0102$"):
        thresholds.check_real_count(98, 0.01)


def test_comb_head_spans_use_the_local_logits():
    logits = np.full((100, 5), 3.0)  # every other column classifies all frames as forged
    logits[:, 4] = np.where((np.arange(100) >= 40) & (np.arange(100) < 60), 5, -5)
    assert decision.find_forged_spans(decision.get_local_logits(logits), 0, 2.0) == [(0.8, 1.2)]


def test_find_forged_spans_extends_a_final_span_to_the_clip_duration():
    logits = np.full(150, -5.0)
    logits[20:45] = logits[120:] = 5
    assert decision.find_forged_spans(logits, 0, 3.017) == [(0.4, 0.9), (2.4, 3.017)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-20, 20), min_size=1, max_size=100), st.floats(-3, 4))
def test_find_forged_spans_always_returns_ordered_nonempty_spans(logits, threshold):
    duration = len(logits) * 0.02 + 0.005
    times = [time for span in decision.find_forged_spans(np.array(logits), threshold, duration) for time in span]
    assert times and times == sorted(set(times)) and times[0] >= 0 and times[-1] <= duration


def test_calibrate_writes_a_new_bundle_that_meets_the_target_rate(tiny_bundle, packaged_clips, tmp_path):
    manifest.write(tmp_path / "clips.jsonl", packaged_clips)
    original_metadata = (tiny_bundle / "bundle.json").read_bytes()
    options = ["--bundle", str(tiny_bundle), "--out", str(tmp_path / "new"), "--false-alarm-rate", "0.25"]
    assert main(["calibrate", str(tmp_path / "clips.jsonl"), *options]) == 0
    assert (tiny_bundle / "bundle.json").read_bytes() == original_metadata
    assert Bundle.load(tmp_path / "new").calibration.fitted_on == "12 real and 24 forged recordings"
    detector = Detector(tmp_path / "new")
    real_clips = [clip for clip in packaged_clips if clip.label == "real"]
    assert sum(bool(detector.screen(clip.audio, mode="scan").segments) for clip in real_clips) in (1, 2)


def test_calibrate_checks_for_scikit_learn_before_decoding(tiny_bundle, packaged_clips, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ModelError, match=r"thinkomni\[calibrate\]"):
        calibrate_bundle(
            [replace(clip, audio=tmp_path / "missing.wav") for clip in packaged_clips], tiny_bundle, tmp_path / "new"
        )


def test_calibrate_requires_a_target_rate_with_only_real_clips(tiny_bundle, packaged_clips, tmp_path, capsys):
    manifest.write(tmp_path / "clips.jsonl", [clip for clip in packaged_clips if clip.label == "real"])
    command = ["calibrate", str(tmp_path / "clips.jsonl"), "--bundle", str(tiny_bundle), "--out", str(tmp_path / "new")]
    assert main(command) == 1 and "forged clips, got 12 and 0" in capsys.readouterr().err
    assert main([*command, "--false-alarms-an-hour", "1"]) == 1
    assert "real recordings, got 12" in capsys.readouterr().err
    assert main([*command, "--false-alarms-an-hour", "200"]) == 0
    rule = Bundle.load(tmp_path / "new").calibration.rules["both"]
    assert rule.forged == decision.Calibration().rules["both"].forged and rule.threshold != 0.5


@pytest.mark.parametrize("expected", [0.0, 0.5, 2.0])
def test_fit_span_weight_recovers_the_true_weight(expected):
    # Span logits from N(+m, 1) against N(-m, 1) have log-odds of exactly 2 m times their value.
    rng, rule = np.random.default_rng(0), decision.Calibration().rules["frames"]
    observations = [
        scores.Observation(label, (), 3, np.eye(8)[0], None, (), logit)
        for label, sign, count in (("real", -1, 3000), ("partial", 1, 1000))
        for logit in rng.normal(sign * expected / 2, 1, count)
    ]
    fitted = scores.fit_span_weight(observations, rule)
    assert fitted.span_weight == pytest.approx(expected, abs=0.11)
    assert fitted.classify(np.eye(8)[0], 3.0).logit == pytest.approx(3 * fitted.span_weight)
    assert decision.DecisionRule.model_validate_json(fitted.model_dump_json()) == fitted
    assert scores.fit_span_weight(observations[:3000], rule) == rule


def test_span_weight_defaults_to_one_and_is_then_not_stored():
    stored = {"forged": (0, 0, 1, 0, 0, 0, 0, 0), "whole": (0,) * 8, "threshold": 0.5}
    rule = decision.DecisionRule.model_validate(stored)
    assert rule.classify(np.ones(8), -3.0).logit == -2 and rule.model_dump() == stored


@pytest.fixture
def calibrate_tone_engine(engine, tiny_bundle, tmp_path, monkeypatch):
    """Calibrate `engine` in place of the tiny bundle's, and return a detector with the stored calibration."""

    def calibrate_on_clips(clips, **options):
        monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
        calibrate_bundle(clips, tiny_bundle, tmp_path / "new", **options)
        engine.calibration = Bundle.load(tmp_path / "new").calibration
        return Detector.from_engine(engine)

    return calibrate_on_clips


def test_calibrate_fits_thresholds_on_the_scores_that_screening_gives(
    calibrate_tone_engine, make_speech, tmp_path, monkeypatch
):
    # The new rule halves the span logit, and the last window overlaps the one before it.
    write_audio(path := tmp_path / "call.wav", make_speech(16, (14, 15.5)))
    rule = decision.DecisionRule(forged=(-4, 0, 0.5, 0, 0, 0, 0, 0), whole=(0, 0, 0, 1, 0, 0, 0, 0), span_weight=0.5)
    fitted = decision.Calibration(rules=dict.fromkeys(("frames", "thinker", "both"), rule))
    monkeypatch.setattr(scores, "fit_calibration", lambda *_: fitted)
    detector = calibrate_tone_engine([manifest.Clip(path, "real", 16)], false_alarm_rate=0.5)
    assert any(speech_window.window.span_logit for speech_window in detector.windows(path))
    for judge, rule in detector.engine.calibration.rules.items():
        assert detector.screen(path, mode="verdict", judge=judge).score == pytest.approx(rule.threshold, abs=1e-9)


def test_calibrate_uses_only_the_labelled_channel(calibrate_tone_engine, make_speech, tmp_path):
    samples = np.stack([make_speech(2, (0, 2)), make_speech(2, offset_s=5)])
    (path := tmp_path / "call.flac").write_bytes(encode_audio([samples], "flac"))
    real_clip = manifest.Clip(path, "real", 2, channel=1)
    with pytest.raises(DataError, match="set 'channel'"):
        calibrate_tone_engine([real_clip, manifest.Clip(path, "fake", 2, ((0, 2),))], false_alarm_rate=0.5)
    detector = calibrate_tone_engine([real_clip], false_alarm_rate=0.5)
    expected = detector.screen(read_audio(path, 1), 16_000, mode="scan").score
    assert detector.engine.calibration.rules["frames"].threshold == pytest.approx(expected) and expected < 0.01


def test_calibrate_keeps_long_real_calls_from_raising_false_alarms_and_alerts(
    calibrate_tone_engine, engine, make_speech, tmp_path
):
    # The frame head scores the short tone, a glitch, lower than the long one, a forgery.
    rule = decision.DecisionRule(forged=(4, 0, 1, 0, 0, 0, 0, 0), whole=(0, 0, 0, 1, 0, 0, 0, 0))
    engine.calibration = decision.Calibration(rules=dict.fromkeys(("frames", "thinker", "both"), rule))
    glitch, forgery = make_speech(20, (3, 3.2)), make_speech(20, (3, 5))
    write_audio(long_path := tmp_path / "long.wav", glitch)
    write_audio(short_path := tmp_path / "short.wav", make_speech(2))
    clips = [manifest.Clip(long_path, "real", 20), manifest.Clip(short_path, "real", 2)]
    detector = calibrate_tone_engine(clips, false_alarm_rate=0.5, options=CalibrationOptions(mode="scan"))
    assert detector.screen(glitch[:64_000], 16_000, "scan").label == "partial"
    for samples, expected_count in (glitch, 0), (forgery, 1):
        events = [event for event in detector.stream(samples, 16_000, "scan") if event.kind != "behind"]
        assert sum(event.kind == "open" for event in events) == len(events[-1].result.segments) == expected_count
    assert not engine.thinker_calls


def test_calibrate_rotates_simulated_conditions_and_encodes_each_clip_once(
    calibrate_tone_engine, engine, make_speech, tmp_path
):
    clips = []
    for index in range(44):
        spans = ((0.5, 1.5),) * (index % 2)
        write_audio(path := tmp_path / f"{index}.wav", make_speech(2, *spans))
        clips.append(manifest.Clip(path, "partial" if spans else "real", 2, spans))
    options = CalibrationOptions(conditions=("noise+telephone",), rotate_conditions=True)
    conditions = calibrate_tone_engine(clips, options=options).engine.calibration.rules["both"].conditions
    assert engine.encoders.run_count == len(engine.thinker_calls) == 44
    assert not any(explain for _, explain in engine.thinker_calls)
    assert conditions["narrowband_noisy"].real > 0 == conditions["narrowband"].real


def test_calibrate_fits_the_same_thresholds_to_saved_predictions(tiny_bundle, packaged_clips, tmp_path, capsys):
    manifest.write(
        clips_path := tmp_path / "clips.jsonl", [clip for clip in packaged_clips if clip.label == "real"][:4]
    )
    paths = [str(clip.audio) for clip in manifest.read(clips_path)]
    assert main(["screen", *paths, "--bundle", str(tiny_bundle), "--mode", "scan", "--json"]) == 0
    (predictions_path := tmp_path / "saved.jsonl").write_text(capsys.readouterr().out)
    command = ["calibrate", str(clips_path), "--mode", "scan", "--false-alarm-rate", "0.4", "--bundle"]
    reuse = ["--predictions", str(predictions_path)]
    assert main([*command, str(tiny_bundle), "--out", str(tmp_path / "run")]) == 0
    assert main([*command, str(tiny_bundle), "--out", str(tmp_path / "saved"), *reuse]) == 0
    assert Bundle.load(tmp_path / "saved").calibration == Bundle.load(tmp_path / "run").calibration
    assert main([*command, str(tmp_path / "run"), "--out", str(tmp_path / "other"), *reuse]) == 1
    assert "was not saved from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--conditions", "radio"], "unknown condition 'radio'"),
        (["--rotate-conditions"], "requires --conditions"),
        (["--miss-rate", "1"], "between 0 and 1"),
        (["--stream-alerts-an-hour", "0"], "must be positive"),
        (["--false-alarm-rate", "0.01"], "the lowest rate that they support is 0.077"),
    ],
)
def test_calibrate_rejects_invalid_options(tiny_bundle, packaged_clips, tmp_path, capsys, options, message):
    manifest.write(tmp_path / "clips.jsonl", packaged_clips)
    command = ["calibrate", str(tmp_path / "clips.jsonl"), "--bundle", str(tiny_bundle), "--out", str(tmp_path / "new")]
    assert main(command + options) == 1 and message in capsys.readouterr().err
