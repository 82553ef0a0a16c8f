"""Splicing: insert audio from a donor recording into a host recording, matched to the host's acoustics."""

from typing import Literal

import numpy as np
from scipy import ndimage

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import compute_power_spectrum
from thinkomni.data import signal_processing
from thinkomni.data.signal_processing import STEP_SAMPLES, compute_rms
from thinkomni.utils.intervals import Span

Edit = Literal["aligned", "replacement", "insertion", "splice"]
"""`aligned` copies the same interval from a time-aligned donor; `splice` replaces the start or the end of the host."""

_FFT_SIZE = 512
_MIN_SPAN_STEPS, _MEDIAN_SPAN_STEPS, _MAX_SPAN_STEPS, _MIN_GAP_STEPS = 10, 60, 400, 15
_MAX_FORGED_FRACTION = 0.7


def _estimate_speech_and_noise(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean power spectra of the loudest 50% and the quietest 10% of frames. Unit white noise gives 1."""
    power = compute_power_spectrum(samples, _FFT_SIZE, _FFT_SIZE // 2, "reflect") / (_FFT_SIZE * 3 / 8)
    power = power[power.sum(axis=1).argsort()]
    return power[len(power) // 2 :].mean(axis=0), power[: len(power) // 10 + 1].mean(axis=0)


def match_acoustics(donor: np.ndarray, host: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Match the level and long-term spectrum of `donor` to `host`, and raise its noise floor to that of `host`."""
    donor = donor * (compute_rms(host) / compute_rms(donor))
    (host_speech, host_noise), (donor_speech, donor_noise) = map(_estimate_speech_and_noise, (host, donor))
    # Smoothing excludes the host's harmonics; the gain limit avoids amplifying noise in an empty band.
    log_ratio = ndimage.gaussian_filter1d(np.log((host_speech + 1e-14) / (donor_speech + 1e-14)), 5)
    gains = np.minimum(np.exp(log_ratio / 2), 6)
    gains *= np.sqrt((host_speech.sum() + 1e-14) / ((donor_speech * gains**2).sum() + 1e-14))
    noise_gains = np.sqrt(ndimage.gaussian_filter1d(host_noise - donor_noise * gains**2, 1).clip(0))
    noise = signal_processing.generate_noise(len(donor), noise_gains, rng)
    return signal_processing.apply_equalizer(donor, gains) + noise


def _compute_start_weights(samples: np.ndarray, step_count: int) -> np.ndarray:
    """Return a sampling weight for each start of a span of `step_count` steps, strongly favouring speech."""
    is_speech = signal_processing.detect_activity(signal_processing.compute_envelope(samples))
    return (np.convolve(is_speech, np.ones(step_count), "valid") / step_count) ** 4 + 1e-6


def _sample_spans(host: np.ndarray, max_steps: int, edit: Edit, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Return one to three sorted, non-adjacent spans in steps, each at most `max_steps` long."""
    host_steps = len(host) // STEP_SAMPLES
    if edit == "splice":
        step_count = min(int(host_steps * rng.uniform(0.25, 0.6)), max_steps)
        return [(0, step_count) if rng.random() < 0.5 else (host_steps - step_count, host_steps)]
    remaining_steps = int(host_steps * _MAX_FORGED_FRACTION)
    spans: list[tuple[int, int]] = []
    for _ in range(rng.choice((1, 2, 3), p=(0.55, 0.3, 0.15))):
        target_steps = max(int(_MEDIAN_SPAN_STEPS * rng.lognormal(0, 0.75)), _MIN_SPAN_STEPS)
        if (step_count := min(target_steps, max_steps, remaining_steps)) < _MIN_SPAN_STEPS:
            break
        weights = _compute_start_weights(host, step_count)
        for start, end in spans:
            weights[max(start - step_count - _MIN_GAP_STEPS, 0) : end + _MIN_GAP_STEPS] = 0
        if weights.any():
            start = int(rng.choice(len(weights), p=weights / weights.sum()))
            spans.append((start, start + step_count))
            remaining_steps -= step_count
    return sorted(spans)


def _crossfade(host: np.ndarray, donor: np.ndarray, fade_in_samples: int, fade_out_samples: int) -> np.ndarray:
    """Return `donor` with equal-power cross-fades from and to `host`, which has the same length."""
    angle = np.full(len(donor), np.pi / 2)
    angle[:fade_in_samples] = np.linspace(0, np.pi / 2, fade_in_samples)
    angle[len(donor) - fade_out_samples :] = np.linspace(np.pi / 2, 0, fade_out_samples)
    # An aligned donor can be in phase with the host, in which case an equal-power fade would add up to 3 dB.
    correlation = max(float(np.mean(host * donor)) / (compute_rms(host) * compute_rms(donor)), 0)
    return (host * np.cos(angle) + donor * np.sin(angle)) / np.sqrt(1 + correlation * np.sin(2 * angle))


def splice(host: np.ndarray, donor: np.ndarray, edit: Edit, rng: np.random.Generator) -> tuple[np.ndarray, list[Span]]:
    """Return `host` at its original length with excerpts of `donor` spliced in, and their spans in seconds."""
    if edit != "aligned":
        donor = match_acoustics(donor, host, rng)
    step_spans = _sample_spans(host, min(len(donor) // STEP_SAMPLES, _MAX_SPAN_STEPS), edit, rng)
    sample_spans = [(start * STEP_SAMPLES, end * STEP_SAMPLES) for start, end in step_spans]
    fade_samples = 0 if rng.random() < 0.25 else int(rng.uniform(0.004, 0.03) * SAMPLE_RATE)
    edited = host.copy()
    for start, end in sample_spans:
        if edit == "aligned":
            excerpt = donor[start:end] * (compute_rms(host[start:end]) / compute_rms(donor[start:end]))
        else:
            weights = _compute_start_weights(donor, (end - start) // STEP_SAMPLES)
            offset = int(rng.choice(len(weights), p=weights / weights.sum())) * STEP_SAMPLES
            excerpt = donor[offset : offset + end - start] * 10 ** (rng.uniform(-3, 1) / 20)
        if edit == "insertion":
            # Shift the audio after `start` to `end`, truncating the clip by the same amount.
            indices = np.arange(len(edited))
            edited = edited[np.abs(np.where(indices < (start + end) // 2, indices, indices - (end - start)))]
        fade_in_samples, fade_out_samples = fade_samples * (start > 0), fade_samples * (end < len(host))
        edited[start:end] = _crossfade(edited[start:end], excerpt, fade_in_samples, fade_out_samples)
    return edited, [(start / SAMPLE_RATE, end / SAMPLE_RATE) for start, end in sample_spans]
