"""Frame-level pitch, jitter, shimmer and formants. Values that are undefined for a frame are NaN."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thinkomni.audio.io import SAMPLE_RATE

HOP = 160

_MIN_PERIOD, _MAX_PERIOD = SAMPLE_RATE // 500, SAMPLE_RATE // 65  # in samples
_WINDOW_SAMPLES, _N_FFT = 768, 1024
_VOICING_THRESHOLD = 0.55
_OCTAVE_COST = 0.04
_TEMPLATE_SAMPLES, _MAX_SHIFT = 128, 8  # samples compared between cycles, and the search radius around the period
_FORMANT_CEILING_HZ, _LPC_ORDER = 5500, 12
_EPSILON = 1e-20


def estimate_pitch(samples: np.ndarray, speech_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the period in samples and the autocorrelation at that lag (Boersma's method, without path search)."""
    frames = sliding_window_view(np.pad(samples, _WINDOW_SAMPLES // 2), _WINDOW_SAMPLES)[::HOP][speech_mask]
    window = np.hanning(_WINDOW_SAMPLES).astype(np.float32)
    # Dividing by the window's autocorrelation compensates for the taper.
    correlation = _autocorrelate((frames - frames.mean(axis=1, keepdims=True)) * window) / _autocorrelate(window[None])
    left, centre, right = (correlation[:, _MIN_PERIOD + offset : _MAX_PERIOD + offset] for offset in (-1, 0, 1))
    is_peak = (centre > left) & (centre >= right)
    octaves = np.log2(np.arange(_MIN_PERIOD, _MAX_PERIOD, dtype=np.float32))
    # Every multiple of the period is a peak too, so longer lags are penalised.
    best_index = np.where(is_peak, centre - _OCTAVE_COST * octaves, -np.inf).argmax(axis=1)
    lag, height = _interpolate_peak(correlation, best_index + _MIN_PERIOD)
    height = np.where(is_peak.any(axis=1), height.clip(0, 0.9999), 0)
    period = _scatter_frames(speech_mask, np.where(height > _VOICING_THRESHOLD, lag, np.nan))
    # A period that differs from both adjacent frames is an octave error or noise.
    is_continuous = np.abs(np.diff(np.log(period), prepend=np.nan, append=np.nan)) < 0.15
    return np.where(is_continuous[:-1] | is_continuous[1:], period, np.nan), _scatter_frames(speech_mask, height)


def measure_perturbation(samples: np.ndarray, period: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return local jitter and shimmer in percent, by matching each frame's central cycle to the adjacent cycles."""
    voiced_mask, margin = np.isfinite(period), 3 * _MAX_PERIOD
    padded = np.pad(samples, margin)
    lag = np.rint(period[voiced_mask]).astype(int)
    cycle_start = np.flatnonzero(voiced_mask) * HOP + margin - lag // 2
    cycle_mask = np.arange(_MAX_PERIOD + 1) < lag[:, None]
    pulse_offset = (np.abs(sliding_window_view(padded, _MAX_PERIOD + 1)[cycle_start]) * cycle_mask).argmax(axis=1)
    # The template starts just before the glottal pulse and ends before the next pulse.
    template_length = np.minimum(lag * 3 // 4, _TEMPLATE_SAMPLES)
    start = cycle_start + pulse_offset - template_length // 4
    mask = (np.arange(_TEMPLATE_SAMPLES) < template_length[:, None]).astype(np.float32)
    template = sliding_window_view(padded, _TEMPLATE_SAMPLES)[start] * mask
    amplitude = np.sqrt((template**2).sum(axis=1)) + _EPSILON
    periods, amplitude_changes, is_matched = [], [], np.ones(len(lag), bool)
    for direction in (-1, 1):
        region = sliding_window_view(padded, _TEMPLATE_SAMPLES + 2 * _MAX_SHIFT)[start + direction * lag - _MAX_SHIFT]
        candidates, energies = (sliding_window_view(values, _TEMPLATE_SAMPLES, 1) for values in (region, region**2))
        norms = np.sqrt(np.einsum("fsc,fc->fs", energies, mask)) + _EPSILON
        correlation = np.einsum("fsc,fc->fs", candidates, template) / norms
        best_index = correlation.argmax(axis=1)
        shift, height = _interpolate_peak(correlation, best_index.clip(1, 2 * _MAX_SHIFT - 1))
        is_matched &= (best_index > 0) & (best_index < 2 * _MAX_SHIFT) & (height > _VOICING_THRESHOLD * amplitude)
        periods.append(lag + direction * (shift - _MAX_SHIFT))
        adjacent_amplitude = norms[np.arange(len(lag)), best_index]
        amplitude_changes.append(200 * np.abs(adjacent_amplitude - amplitude) / (adjacent_amplitude + amplitude))
    jitter = np.where(is_matched, 200 * np.abs(periods[0] - periods[1]) / (periods[0] + periods[1]), np.nan)
    shimmer = np.where(is_matched, np.mean(amplitude_changes, axis=0), np.nan)
    return _scatter_frames(voiced_mask, jitter), _scatter_frames(voiced_mask, shimmer)


def estimate_formants(power: np.ndarray, voiced_mask: np.ndarray) -> np.ndarray:
    """Return [frames, 3] in Hz: the lowest narrow-band poles of an LPC model of each voiced power spectrum."""
    frequencies = np.linspace(0, SAMPLE_RATE / 2, power.shape[1])
    band = frequencies <= _FORMANT_CEILING_HZ
    pre_emphasis = np.abs(1 - 0.97 * np.exp(1j * np.pi * frequencies[band] / _FORMANT_CEILING_HZ)) ** 2
    correlation = np.fft.irfft(power[voiced_mask][:, band] * pre_emphasis)[:, : _LPC_ORDER + 1]
    correlation[:, 0] = correlation[:, 0] * (1 + 1e-7) + _EPSILON
    lags = np.arange(_LPC_ORDER)
    companion = np.tile(np.eye(_LPC_ORDER, k=-1), (len(correlation), 1, 1))
    companion[:, 0] = np.linalg.solve(correlation[:, np.abs(lags[:, None] - lags)], correlation[:, 1:, None])[..., 0]
    poles = np.linalg.eigvals(companion)
    centre_hz = np.angle(poles) * _FORMANT_CEILING_HZ / np.pi
    bandwidth_hz = -2 * np.log(np.abs(poles) + _EPSILON) * _FORMANT_CEILING_HZ / np.pi
    is_formant = (centre_hz > 150) & (centre_hz < _FORMANT_CEILING_HZ - 50) & (bandwidth_hz < 700)
    return _scatter_frames(voiced_mask, np.sort(np.where(is_formant, centre_hz, np.nan), axis=1)[:, :3])


def _autocorrelate(frames: np.ndarray) -> np.ndarray:
    spectrum = np.fft.rfft(frames, _N_FFT, norm="ortho")  # without scaling, NumPy converts float32 to float64
    correlation = np.fft.irfft(spectrum * spectrum.conj())[:, : _MAX_PERIOD + 1]
    return correlation / (correlation[:, :1] + _EPSILON)


def _interpolate_peak(curves: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position and height of each row's peak, by parabolic interpolation around `index`."""
    left, centre, right = (curves[np.arange(len(index)), index + offset] for offset in (-1, 0, 1))
    shift = (0.5 * (left - right) / np.minimum(left - 2 * centre + right, -_EPSILON)).clip(-0.5, 0.5)
    return index + shift, centre - 0.25 * (left - right) * shift


def _scatter_frames(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    track = np.full((len(mask), *values.shape[1:]), np.nan)
    track[mask] = values
    return track
