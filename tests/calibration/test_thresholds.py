"""The thresholds of each channel condition, and of stream alerts."""

import numpy as np
import pytest

from thinkomni.calibration.alerts import ScanLog, fit_alert_threshold
from thinkomni.calibration.summary import describe_thresholds
from thinkomni.calibration.thresholds import (
    ScoredRecording,
    check_real_count,
    disable_other_bandwidths,
    fit_thresholds,
    format_lowest_rate,
)
from thinkomni.edge.pooling import WindowResult
from thinkomni.inference.decision import Calibration, Classification, sigmoid

RULE = Calibration().rules["frames"]


def make_recordings(condition, real_logits=(), forged_logits=(), duration=5):
    labelled = [(False, logit) for logit in real_logits] + [(True, logit) for logit in forged_logits]
    return [
        ScoredRecording(index, is_forged, duration, condition, float(sigmoid(logit)))
        for index, (is_forged, logit) in enumerate(labelled)
    ]


def compute_error_rates(recordings, rule):
    pairs = [(item, rule.get_thresholds(item.condition, item.duration)) for item in recordings]
    false_alarms = [item.score >= thresholds.forged for item, thresholds in pairs if not item.is_forged]
    return np.mean(false_alarms), np.mean(
        [item.score < thresholds.real for item, thresholds in pairs if item.is_forged]
    )


@pytest.mark.parametrize("seed", range(5))
def test_fit_thresholds_bounds_both_error_rates_in_each_condition(seed):
    rng = np.random.default_rng(seed)
    easy = make_recordings("wideband", rng.normal(-5, 1, 90), rng.normal(5, 1, 90))
    hard = make_recordings("narrowband", rng.normal(-3, 1, 200), rng.normal(-2, 1, 200))
    rule = fit_thresholds(easy + hard, RULE)
    assert rule.get_thresholds("wideband") == (0.5, 0.5) and compute_error_rates(easy, rule) == (0, 0)
    assert compute_error_rates(hard, rule) == (5 / 200, 29 / 200)
    assert compute_error_rates(hard, fit_thresholds(easy + hard, RULE, 0.01, 0.05)) == (1 / 200, 9 / 200)


def test_fit_thresholds_never_labels_a_sparse_condition_real():
    common = make_recordings("wideband", [-5] * 40, [5] * 40)
    sparse = make_recordings("narrowband", [-5, 2], [5] * 3) * 4  # simulated copies are not independent
    rule = fit_thresholds(common + sparse, RULE)
    assert rule.get_thresholds("narrowband") == (0, pytest.approx(sigmoid(2)))
    assert rule.get_thresholds("narrowband_noisy").real == 0
    summary = "\n".join(describe_thresholds(common + sparse, rule, 0.03))
    assert "100.0% (91% to 100%)" in summary and "narrowband: too few forged" in summary
    assert "too few real recordings (2); the lowest supported rate is 0.334" in summary


def test_fit_thresholds_on_only_real_recordings_keeps_the_real_thresholds():
    real = make_recordings("wideband", np.linspace(-2, 3, 40))
    thresholds = fit_thresholds(real, RULE, 0.03).get_thresholds("wideband")
    assert thresholds.real == thresholds.forged == pytest.approx(sigmoid(3))
    base = fit_thresholds(make_recordings("wideband", [0] * 40, [-1] * 40), RULE)
    assert fit_thresholds(real, base, 0.03).get_thresholds("wideband") == (sigmoid(-1), thresholds.forged)


def test_fit_thresholds_bounds_false_alarms_on_long_recordings_separately():
    short = make_recordings("wideband", [-5] * 500, [5] * 50)
    rule = fit_thresholds(short + make_recordings("wideband", [-3, 1, 2], duration=600), RULE)
    assert rule.get_thresholds("wideband", 5).forged == 0.5
    assert sigmoid(2) < rule.get_thresholds("wideband", 600).forged < sigmoid(2.01)


def test_format_lowest_rate_returns_an_accepted_rate():
    for count in range(1, 2000):
        check_real_count(count, rate := float(format_lowest_rate(count)))
        assert rate < 1.02 / (count + 1)


@pytest.mark.parametrize(("alerts_per_hour", "expected_logit", "expected_count"), [(6, 7, 2), (1, 9, 0)])
def test_fit_alert_threshold_counts_overlapping_scans_as_one_alert(alerts_per_hour, expected_logit, expected_count):
    log = ScanLog()
    for logit in range(10):
        start = 100.0 * logit
        for offset in 0, 0.5:
            spans = ((start + offset, start + offset + 1),)
            log.add_spans(WindowResult(Classification("partial", logit, False), start, None, spans, 2, 1), start)
        log.close_alerts(start + 50, 1800)
    fit = fit_alert_threshold([log], alerts_per_hour)
    assert fit.alert_count == expected_count and sigmoid(expected_logit) < fit.threshold < sigmoid(
        expected_logit + 0.01
    )


def test_disable_other_bandwidths_makes_only_unmeasured_audio_inconclusive():
    recordings = make_recordings("narrowband", np.linspace(-4, -1, 40), np.linspace(1, 4, 40))
    fitted = fit_thresholds(recordings, RULE)
    rule = disable_other_bandwidths(recordings, fitted)
    for condition in "narrowband", "narrowband_noisy":
        assert rule.get_thresholds(condition) == fitted.get_thresholds(condition)
    for condition in "wideband", "wideband_noisy":
        assert all(rule.get_thresholds(condition).is_inconclusive(score) for score in (0.001, 0.5, 0.999))
