import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as sklearn

from thinkomni import metrics

deterministic = settings(derandomize=True, max_examples=40, deadline=None, database=None)
score_lists = st.lists(st.integers(0, 12), min_size=1, max_size=20)


@deterministic
@given(score_lists, score_lists)
def test_error_curve_matches_scikit_learn_roc(real, fake):
    false_alarm_rates, hit_rates, _ = sklearn.roc_curve(
        [0] * len(real) + [1] * len(fake), real + fake, drop_intermediate=False
    )
    np.testing.assert_allclose(metrics.error_curve(real, fake), [false_alarm_rates, 1 - hit_rates], atol=1e-12)
    assert metrics.min_dcf(real, fake) == pytest.approx((1.9 * false_alarm_rates + 1 - hit_rates).min())


def test_eer_matches_theory_for_gaussians_two_deviations_apart():
    rng = np.random.default_rng(0)
    assert metrics.eer(rng.normal(0, 1, 50_000), rng.normal(2, 1, 50_000)) == pytest.approx(0.1587, abs=0.004)


@pytest.mark.parametrize(("real", "fake", "expected"), [([0, 1], [2, 3], 0), ([2, 3], [0, 1], 1), ([1, 1], [1], 0.5)])
def test_eer_handles_separated_inverted_and_tied_scores(real, fake, expected):
    assert metrics.eer(real, fake) == expected


def test_undefined_metrics_are_nan():
    assert math.isnan(metrics.eer([], [1]))
    assert math.isnan(metrics.eer([0, math.nan], [1]))
    assert math.isnan(metrics.paper_map([False], [1.0]))


def test_cllr_and_act_dcf_match_reference_values():
    real, fake = [0.1, 0.6, 0.7], [0.2, 0.65, 0.9, 0.99]
    balanced_log_loss = sklearn.log_loss([0] * 3 + [1] * 4, real + fake, sample_weight=[4] * 3 + [3] * 4)
    assert metrics.cllr(real, fake) == pytest.approx(balanced_log_loss / math.log(2))
    # Bayes' threshold is 1.9 / 2.9 = 0.655.
    assert metrics.act_dcf(real, fake) == pytest.approx(1.9 * 1 / 3 + 2 / 4)
    assert math.isfinite(metrics.cllr([1.0], [0.0]))


@deterministic
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1))
def test_weighted_f1_matches_scikit_learn(pairs):
    truth, predicted = zip(*pairs, strict=True)
    expected = sklearn.f1_score(truth, predicted, average="weighted", zero_division=0)
    assert metrics.weighted_f1(truth, predicted) == pytest.approx(expected)


def test_localisation_counts_thresholds_reached():
    assert metrics.localisation([(0.1, 1.1)], [(0.1, 0.8)]) == 0.5
    assert metrics.localisation([(0, 1)], [(0, 0.4), (0, 0.4)]) == 0
    assert metrics.localisation([], []) == 1


def test_always_predicting_real_maximizes_paper_map_but_not_strict_map():
    correct, localisations = [True, False, False, False], [1.0, 0.0, 0.0, 1.0]
    assert (metrics.paper_map(correct, localisations), metrics.strict_map(correct, localisations)) == (1, 0.25)


def test_frame_eer_pools_within_each_clip_and_includes_the_remainder():
    masks = [np.array([False, False, True]), np.array([False, False])]
    frames = [np.array([0.1, 0.2, 0.9]), np.array([0.3, 0.1])]
    assert metrics.frame_eer(masks, frames, pool=2) == 0
    shifted = [np.array([False, True, False, False])], [np.array([0.9, 0.1, 0.2, 0.2])]
    assert (metrics.frame_eer(*shifted), metrics.frame_eer(*shifted, pool=2)) == (1, 0)


def test_average_precision_and_recall_match_manual_calculation():
    truths = [[(0, 1), (2, 3)], [], [(0, 1)]]
    proposals = [[(0.9, (0, 1)), (0.7, (2, 2.8))], [(0.8, (0, 1))], [(0.6, (0, 0.5))]]
    # By confidence: true positive, false positive, true positive, and a false positive with an IoU of exactly 0.5.
    assert metrics.average_precision(truths, proposals, 0.5) == pytest.approx((1 + 2 / 3) / 3)
    assert metrics.average_precision(truths, proposals, 0.9) == pytest.approx(1 / 3)
    assert metrics.average_recall(truths, proposals, 1) == pytest.approx(1 / 3)
    assert metrics.average_recall(truths, proposals, 5) == pytest.approx((1 + 0.6) / 3)


def test_bootstrap_matches_the_normal_interval_and_pairing_narrows_it():
    values = np.random.default_rng(0).normal(size=400)
    strata = np.zeros(400)
    margin = 1.96 * values.std() / 20
    bounds = metrics.bootstrap(lambda counts: counts @ values / 400, strata, 2000)
    np.testing.assert_allclose(bounds, values.mean() + np.array([-margin, margin]), atol=0.01)
    paired = metrics.paired_bootstrap(
        lambda counts: counts @ values / 400 + 0.01, lambda counts: counts @ values / 400, strata
    )
    np.testing.assert_allclose(paired, 0.01)


@pytest.mark.parametrize(("error_count", "trial_count"), [(0, 18), (1, 1), (19, 20), (40, 100)])
def test_binomial_interval_matches_scipy(error_count, trial_count):
    expected = binomtest(error_count, trial_count).proportion_ci(method="wilson")
    np.testing.assert_allclose(metrics.binomial_interval(error_count / trial_count, trial_count), expected, atol=1e-6)


def test_bootstrap_preserves_the_size_of_each_class():
    strata = np.array([1, 0, 0, 1, 0])
    assert metrics.bootstrap(lambda counts: counts @ strata, strata, 50).tolist() == [2, 2]


@pytest.mark.parametrize("metric", [metrics.eer, metrics.min_dcf, metrics.act_dcf, metrics.cllr])
def test_metric_with_counts_equals_metric_of_repeated_clips(metric):
    rng = np.random.default_rng(0)
    real, fake, counts = rng.random(30).round(1), rng.random(20).round(1), rng.integers(3, size=(8, 50))
    expected = [metric(real.repeat(row[:30]), fake.repeat(row[30:])) for row in counts]
    np.testing.assert_allclose(metric(real, fake, counts), expected)
