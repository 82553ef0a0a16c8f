import numpy as np
import parselmouth
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parselmouth.praat import call
from scipy.signal import lfilter, resample_poly

from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.cues import CUES, FEATURE_NAMES, Cues
from thinkomni.utils.assets import PACKAGED_SPEECH


def synthesize_vowel(f0=120, jitter=0.0, shimmer=0.0, hnr=None, formants=(700, 1200, 2600)):
    """Return two seconds of a pulse train filtered by formant resonators, and its true jitter and shimmer."""
    rng, oversampled_rate = np.random.default_rng(0), 8 * SAMPLE_RATE
    periods = np.rint(oversampled_rate / f0 * (1 + jitter * rng.standard_normal(2 * f0))).astype(int)
    amplitudes = 1 + shimmer * rng.standard_normal(len(periods))
    pulses = np.zeros(periods.sum() + 1)
    pulses[periods.cumsum()] = amplitudes
    samples = lfilter([1], [1, -0.95], resample_poly(pulses, 1, 8))
    for center_hz in (*formants, 3600, 4700):
        radius = np.exp(-np.pi * 130 / SAMPLE_RATE)
        samples = lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * center_hz / SAMPLE_RATE), radius**2], samples)
    samples = 0.05 * (samples - samples.mean()) / samples.std()
    if hnr is not None:
        samples += 0.05 * 10 ** (-hnr / 20) * rng.standard_normal(len(samples))
    return samples, *(100 * np.abs(np.diff(values)).mean() / values.mean() for values in (periods, amplitudes))


def measure_with_praat(samples):
    sound = parselmouth.Sound(samples.astype(float), SAMPLE_RATE)
    pulses = call(sound, "To PointProcess (periodic, cc)", 65, 500)
    pitch, tracks = sound.to_pitch(pitch_floor=65, pitch_ceiling=500), sound.to_formant_burg()
    frequencies = pitch.selected_array["frequency"]
    voiced_times = pitch.xs()[frequencies > 0]
    return {
        "f0_mean": frequencies[frequencies > 0].mean(),
        "jitter": 100 * call(pulses, "Get jitter (local)", 0, 0, 0.0001, 0.02, 1.3),
        "shimmer": 100 * call([sound, pulses], "Get shimmer (local)", 0, 0, 0.0001, 0.02, 1.3, 1.6),
        "hnr": call(sound.to_harmonicity_cc(minimum_pitch=65), "Get mean", 0, 0),
        **{f"f{n}": np.nanmean([tracks.get_value_at_time(n, time) for time in voiced_times]) for n in (1, 2, 3)},
    }


@pytest.mark.parametrize("f0", [80, 125, 210, 340])
def test_periodic_vowel_has_expected_f0_and_no_perturbation(f0):
    cues = Cues(synthesize_vowel(f0)[0])
    assert cues.measure("f0_mean") == pytest.approx(f0, rel=0.01)
    assert cues.measure("jitter") < 0.1
    assert cues.measure("shimmer") < 1


@pytest.mark.parametrize("relative_std", [0.003, 0.008, 0.015])
def test_jitter_matches_true_value_and_praat(relative_std):
    samples, jitter, _ = synthesize_vowel(jitter=relative_std)
    measured = Cues(samples).measure("jitter")
    assert measured == pytest.approx(jitter, rel=0.15)
    assert measured == pytest.approx(measure_with_praat(samples)["jitter"], rel=0.15)


@pytest.mark.parametrize("relative_std", [0.02, 0.05, 0.1])
def test_shimmer_matches_true_value_and_praat(relative_std):
    samples, _, shimmer = synthesize_vowel(shimmer=relative_std)
    measured = Cues(samples).measure("shimmer")
    assert measured == pytest.approx(shimmer, rel=0.15)
    assert measured == pytest.approx(measure_with_praat(samples)["shimmer"], rel=0.15)


@pytest.mark.parametrize("hnr", [5, 15, 25])
def test_hnr_matches_true_value_and_praat(hnr):
    samples = synthesize_vowel(hnr=hnr)[0]
    measured = Cues(samples).measure("hnr")
    assert measured == pytest.approx(hnr, abs=1)
    assert measured == pytest.approx(measure_with_praat(samples)["hnr"], abs=1)


@pytest.mark.parametrize("formants", [(700, 1200, 2600), (320, 2200, 2900), (480, 900, 2400)])
def test_formants_match_true_values_and_praat(formants):
    samples = synthesize_vowel(formants=formants)[0]
    cues, reference = Cues(samples), measure_with_praat(samples)
    measured = [cues.measure(name) for name in ("f1", "f2", "f3")]
    assert measured == pytest.approx(formants, rel=0.08)
    assert measured == pytest.approx([reference[name] for name in ("f1", "f2", "f3")], rel=0.08)


def test_cues_of_real_speech_are_close_to_praat():
    clips = [read_audio(PACKAGED_SPEECH.with_name(f"real-{index:02}.flac")) for index in range(12)]
    clip_cues, references = [Cues(clip) for clip in clips], [measure_with_praat(clip) for clip in clips]
    # Jitter and shimmer use waveform matching here and pulse marks in Praat, which differ on real speech.
    tolerances = {"f0_mean": 0.03, "hnr": 0.1, "f1": 0.1, "f2": 0.05, "f3": 0.05, "jitter": 0.4, "shimmer": 0.4}
    for name, tolerance in tolerances.items():
        ratios = np.divide([cues.measure(name) for cues in clip_cues], [values[name] for values in references])
        assert np.median(np.abs(ratios - 1)) < tolerance, name


def test_spectral_cues_match_theory_for_tone_and_white_noise():
    tone = Cues(0.1 * np.sin(2 * np.pi * 1000 * np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE + 0.1))
    for name, expected in {"centroid": 1000, "rolloff": 1000, "zero_crossings": 2000, "energy": -23.0}.items():
        assert tone.measure(name, (0.1, 1.9)) == pytest.approx(expected, rel=0.04), name
    noise = Cues(0.1 * np.random.default_rng(0).standard_normal(2 * SAMPLE_RATE))
    for name, expected in {"centroid": 4000, "rolloff": 6800, "zero_crossings": 8000, "high_band": -6.0}.items():
        assert noise.measure(name) == pytest.approx(expected, rel=0.04), name
    assert noise.measure("entropy") > 7 > 2 > tone.measure("entropy")
    assert np.isnan(noise.measure("f0_mean"))


def test_cues_measure_spans_and_boundary_jumps():
    cues = Cues(np.concatenate([synthesize_vowel(110)[0][:SAMPLE_RATE], 2 * synthesize_vowel(220)[0][:SAMPLE_RATE]]))
    assert cues.measure("f0_mean", (1.0, 2.0)) == pytest.approx(220, rel=0.03)
    assert cues.measure("f0_mean", (1.0, 2.1), outside=True) == pytest.approx(110, rel=0.03)
    assert cues.measure_jump("level_jump", 1.0) == pytest.approx(6, abs=1.5)
    assert cues.measure_jump("level_jump", 0.5) < 0.5
    assert np.isnan(cues.measure_jump("level_jump", 0.0)) and np.isnan(cues.measure_jump("level_jump", 9.0))


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 4000), st.sampled_from([0.0, 1e-6, 1.0]), st.sampled_from([0.0, 0.5]))
def test_cues_of_short_audio_are_finite_or_nan(sample_count, gain, offset):
    cues = Cues(offset + gain * np.random.default_rng(sample_count).uniform(-0.5, 0.5, sample_count))
    assert len(cues.compute_features()) == len(FEATURE_NAMES) == 17
    assert not np.isinf([cues.measure(name) for name in CUES]).any()
