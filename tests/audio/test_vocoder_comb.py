import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.audio.vocoder_comb import BLOCK_SAMPLES, FEATURE_COUNT, FRAME_RATES, CombAnalyzer
from thinkomni.cues import Cues
from thinkomni.data.channel import simulate_telephone
from thinkomni.inference.features import build_head_input
from thinkomni.profile import load_profile
from thinkomni.text.answer import parse_rationale
from thinkomni.text.claims import COMB_THRESHOLD, check_claims
from thinkomni.utils.assets import PACKAGED_SPEECH

REAL_SPEECH = read_audio(PACKAGED_SPEECH.with_name("real-01.flac"))
TIMES = np.arange(len(REAL_SPEECH)) / SAMPLE_RATE
ENTIRE_CLIP = (0, TIMES[-1])


def make_comb(rate, level_db=-55):
    """Return lines at multiples of `rate` with random phases, at `level_db` relative to the speech."""
    frequencies = np.arange(rate, 7900, rate)
    phases = np.random.default_rng(0).random(len(frequencies))
    lines = np.sin(2 * np.pi * (np.outer(TIMES, frequencies) + phases)).sum(axis=1)
    return lines * (REAL_SPEECH.std() / lines.std() * 10 ** (level_db / 20))


@pytest.mark.parametrize("rate", FRAME_RATES)
def test_find_strongest_comb_detects_frame_rate_of_weak_comb(rate):
    detected_rate, strength = CombAnalyzer(REAL_SPEECH + make_comb(rate)).find_strongest_comb(ENTIRE_CLIP)
    assert detected_rate == rate and strength > 2 * COMB_THRESHOLD


def test_find_strongest_comb_detects_piper_frame_rate(packaged_clips):
    combs = [
        CombAnalyzer(read_audio(clip.audio)).find_strongest_comb((0, clip.duration))
        for clip in packaged_clips
        if clip.label == "fake"
    ]
    assert {rate for rate, _ in combs} == {22050 / 256}  # Piper's frame rate
    assert np.median([strength for _, strength in combs]) > COMB_THRESHOLD


def test_find_strongest_comb_ignores_usb_noise():
    assert CombAnalyzer(REAL_SPEECH + make_comb(1000, -30)).find_strongest_comb(ENTIRE_CLIP)[1] < COMB_THRESHOLD


def test_comb_features_have_zero_mean_on_white_noise():
    features = CombAnalyzer(np.random.default_rng(0).normal(size=60 * SAMPLE_RATE)).compute_features()
    assert abs(features.mean()) < 0.05 and 0.2 < features.std() < 0.5


def test_noise_floor_masks_only_a_comb_far_below_it():
    speech = simulate_telephone(REAL_SPEECH)  # above 4 kHz, nothing else would mask a comb

    def measure_change(level_db, floor_db):
        clips = speech, speech + make_comb(75, level_db)
        return np.abs(np.subtract(*(CombAnalyzer(clip, floor_db=floor_db).compute_features() for clip in clips))).max()

    assert measure_change(-100, floor_db=-55) < 0.1 and measure_change(-100, floor_db=None) > 0.5
    assert measure_change(-50, floor_db=-55) > 1


def test_noise_floor_is_far_less_sensitive_than_dither_to_a_shift_of_one_sample():
    speech = simulate_telephone(REAL_SPEECH)[: 30 * BLOCK_SAMPLES + 1]

    def measure_change(setting):
        profile = load_profile("tiny").apply_overrides({"frame_head": {setting: -55}})
        first, second = (build_head_input(clip, profile)["lines"] for clip in (speech[:-1], speech[1:]))
        return np.abs(first - second).mean()

    assert measure_change("floor_db") < 0.25 * measure_change("dither_db")


def test_comb_features_increase_only_within_comb_span():
    feature_increase = (
        CombAnalyzer(REAL_SPEECH + make_comb(75, -40) * ((TIMES > 1.2) & (TIMES < 2))).compute_features()
        - CombAnalyzer(REAL_SPEECH).compute_features()
    )
    local_increase = feature_increase[:, :, : FEATURE_COUNT // 4].mean(axis=2)
    block, rate = np.unravel_index(local_increase.argmax(), local_increase.shape)
    assert FRAME_RATES[rate] == 75 and 1.2 < block * BLOCK_SAMPLES / SAMPLE_RATE < 2
    assert np.abs(local_increase[:10]).max() < 0.01


def test_check_claims_verifies_comb_presence_and_absence():
    lines = "\n".join(
        f"Artificial Generation Signatures: a vocoder comb {wording} in 0.00-3.00"
        for wording in ("stands out", "is absent")
    )
    assert [check.confirmed for check in check_claims(parse_rationale(lines), Cues(REAL_SPEECH))] == [False, True]
    present, absent = check_claims(parse_rationale(lines), Cues(REAL_SPEECH + make_comb(93.75)))
    assert present.confirmed and not absent.confirmed and "lines every 93.75 Hz" in present.reason.text


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(400, 20000), st.sampled_from([0, -1, 1e-3, 100]))
def test_comb_features_are_finite_and_gain_invariant_for_any_length(length, gain):
    samples = REAL_SPEECH[8000 : 8000 + length]
    features = CombAnalyzer(samples * gain).compute_features()
    assert features.shape == (-(-length // BLOCK_SAMPLES), len(FRAME_RATES), FEATURE_COUNT)
    assert np.isfinite(features).all()
    if gain:
        np.testing.assert_allclose(features, CombAnalyzer(samples).compute_features(), atol=0.02)
