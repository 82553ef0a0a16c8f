import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from thinkomni.audio.io import read_audio
from thinkomni.data.splice import match_acoustics, splice
from thinkomni.utils.assets import PACKAGED_SPEECH

HOST, DONOR = (read_audio(PACKAGED_SPEECH.with_name(f"{name}.flac")) for name in ("real-00", "fake-00"))
HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=40, deadline=None, database=None)
SEEDS = st.integers(0, 2**32)


def build_mask(spans, sample_count):
    mask = np.zeros(sample_count, bool)
    for start, end in spans:
        mask[round(start * 16_000) : round(end * 16_000)] = True
    return mask


@HYPOTHESIS_SETTINGS
@given(SEEDS, st.sampled_from(["aligned", "replacement", "splice"]), st.integers(44, 280))
def test_splice_returns_exactly_the_modified_spans(seed, edit, step_count):
    host = HOST[: step_count * 160]
    edited, spans = splice(host, DONOR, edit, np.random.default_rng(seed))
    is_forged = build_mask(spans, len(host))
    assert np.array_equal(edited[~is_forged], host[~is_forged])
    assert np.mean(edited[is_forged] != host[is_forged]) > 0.99
    assert 1 <= len(spans) <= 3 and is_forged.mean() <= 0.7
    assert all(0.0999 < end - start <= 4 for start, end in spans)
    assert np.all(np.diff(np.ravel(spans)) > 0)


@HYPOTHESIS_SETTINGS
@given(SEEDS)
def test_splice_insertion_preserves_host_samples_in_order(seed):
    edited, spans = splice(HOST, DONOR, "insertion", np.random.default_rng(seed))
    host_samples = edited[~build_mask(spans, len(HOST))]
    assert len(edited) == len(HOST) > len(host_samples)
    assert np.array_equal(host_samples, HOST[: len(host_samples)])


def test_splice_selects_spans_in_speech():
    host = np.concatenate([np.zeros(48_000, np.float32), HOST])
    spans_by_seed = [splice(host, DONOR, "replacement", np.random.default_rng(seed))[1] for seed in range(20)]
    assert np.mean([(start + end) / 2 > 3 for spans in spans_by_seed for start, end in spans]) > 0.95


def test_aligned_splice_with_identical_donor_returns_host():
    for seed in range(5):
        assert splice(HOST, HOST, "aligned", np.random.default_rng(seed))[0] == pytest.approx(HOST, abs=1e-4)


def test_match_acoustics_matches_host_level_spectrum_and_noise_floor():
    rng = np.random.default_rng(0)
    host = signal.lfilter([0.5], [1, -0.5], HOST) + 0.004 * rng.standard_normal(len(HOST))
    matched = match_acoustics(np.pad(DONOR, (8_000, 0)) / 50, host, rng)

    def compute_band_power_db(samples):
        return 10 * np.log10(signal.welch(samples, nperseg=32)[1])

    level_matched = DONOR * host.std() / DONOR.std()
    baseline_error_db, error_db = (
        np.abs(compute_band_power_db(donor) - compute_band_power_db(host)).mean() for donor in (level_matched, matched)
    )
    assert error_db < min(baseline_error_db / 2, 3)
    assert 0.004 < matched[:7_000].std() < 2 * np.quantile(host.reshape(-1, 400).std(axis=1), 0.1)
