"""Level measurement, filtering and noise generation for forging and channel simulation."""

import numpy as np
from scipy import fft

from thinkomni.audio.io import SAMPLE_RATE

STEP_SAMPLES = SAMPLE_RATE // 100
"""Samples per 10 ms step. Every cut falls on a step boundary, so span times are exact to two decimals."""


def compute_rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(samples**2))) + 1e-9


def compute_envelope(samples: np.ndarray) -> np.ndarray:
    """Return the RMS of each complete step."""
    steps = samples[: len(samples) // STEP_SAMPLES * STEP_SAMPLES].reshape(-1, STEP_SAMPLES)
    return np.sqrt(np.mean(steps**2, axis=1))


def detect_activity(envelope: np.ndarray) -> np.ndarray:
    """Energy-based voice activity detection: mark the steps at most 20 dB below the 95th percentile of `envelope`."""
    return envelope >= 0.1 * np.quantile(envelope, 0.95)


def apply_equalizer(samples: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Apply a zero-phase filter whose `gains` are evenly spaced from 0 Hz to the Nyquist frequency."""
    fft_size = fft.next_fast_len(len(samples) + 1024, real=True)
    spectrum = fft.rfft(samples, fft_size)
    spectrum *= np.interp(np.linspace(0, 1, len(spectrum)), np.linspace(0, 1, len(gains)), gains)
    return fft.irfft(spectrum, fft_size)[: len(samples)]


def generate_noise(sample_count: int, gains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return unit-power white noise filtered by `gains`."""
    return apply_equalizer(rng.standard_normal(sample_count, dtype=np.float32), gains)


def pad_or_trim(samples: np.ndarray, sample_count: int) -> np.ndarray:
    return np.pad(samples[:sample_count], (0, max(sample_count - len(samples), 0))).astype(np.float32)
