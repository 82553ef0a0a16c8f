"""Vocoder comb analysis: the spectral lines that a neural vocoder or codec leaves at multiples of its frame rate.

Such a generator upsamples every frame with the same filters, which adds a weak, exactly periodic signal. Its lines are
far below the speech level but phase-coherent, so coherent integration over time amplifies them relative to speech.
"""

from functools import cache

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.utils.intervals import Span

# In Hz. Lower rates (12.5, 25) and higher rates (200) share lines with these.
FRAME_RATES = (16000 / 320, 16000 / 256, 24000 / 320, 24000 / 300, 22050 / 256, 24000 / 256, 16000 / 160)
BLOCK_SAMPLES = 1280  # phasors are summed within each block, then across blocks

_WINDOW_SAMPLES, _N_FFT, _HOP = 256, 512, 80
_OVERLAP_GAIN = 1.87  # squared window overlap, summed over lags; measured on white noise
_BAND_EDGES_HZ = (0, 1000, 3000, 5000, 6500, 8000)
_WIDE_BAND_MIN_HZ = 2000  # below this, voice harmonics can be phase-coherent too
_STRIDES = (2, 4, 8)  # a later upsampling stage leaves every second, fourth or eighth line
_USB_NOISE_HZ = 1000  # USB audio leaks lines at multiples of this, so they form a separate group
_GROUP_COUNT = len(_BAND_EDGES_HZ) + len(_STRIDES) + 1
_WIDE_BAND_INDEX = len(_BAND_EDGES_HZ) - 1
_CONTEXT_RADII = (2, 5, 12, None)  # blocks integrated on each side of a block; None is the entire clip

FEATURE_COUNT = 3 * _GROUP_COUNT * len(_CONTEXT_RADII)


class CombAnalyzer:
    """Stores the phasor and the expected noise power of every comb line in every block of one clip."""

    def __init__(
        self, samples: np.ndarray, rates: tuple[float, ...] = FRAME_RATES, floor_db: float | None = None
    ) -> None:
        """With `floor_db`, analyse as if white noise of that level, relative to the clip, masked inaudible lines."""
        self._rates, (frequencies, _) = rates, _build_line_table(rates)
        stft = _compute_whitened_stft(samples, floor_db).reshape(-1, BLOCK_SAMPLES // _HOP, _N_FFT // 2 + 1)
        bins = np.round(frequencies * _N_FFT / SAMPLE_RATE).astype(int)
        demodulator = _build_demodulator(frequencies, BLOCK_SAMPLES // _HOP, _HOP)
        block_sums = np.einsum("btl,tl->bl", stft[:, :, bins], demodulator)
        self._phasors = block_sums * _build_demodulator(frequencies, len(stft), BLOCK_SAMPLES)
        incoherent_power = (stft.real**2 + stft.imag**2).sum(axis=1)[:, bins]
        signal_power = incoherent_power * np.float32(_OVERLAP_GAIN)
        self._noise_power = signal_power + np.float32(1e-3)
        self._floor_power = np.zeros_like(signal_power)
        if floor_db is not None:
            # Signal and floor add up to unit power in every whitened bin. The floor contributes its expected power.
            self._noise_power = np.full_like(signal_power, _OVERLAP_GAIN * (BLOCK_SAMPLES // _HOP))
            self._floor_power = self._noise_power - signal_power

    def compute_features(self) -> np.ndarray:
        """Return [blocks, rates, FEATURE_COUNT]: the excess power and phase coherence of each group of lines."""
        phasors, block_count = self._phasors, len(self._phasors)
        summands = phasors, self._noise_power, self._floor_power
        prefix_sums = [np.pad(values.cumsum(axis=0), ((1, 0), (0, 0))) for values in summands]
        statistics = []
        for radius in (radius or block_count for radius in _CONTEXT_RADII):
            start, end = ((np.arange(block_count) + offset).clip(0, block_count) for offset in (-radius, radius + 1))
            context, noise_power, floor_power = (sums[end] - sums[start] for sums in prefix_sums)
            noise_power = np.maximum(noise_power, self._noise_power)  # guards against rounding in the prefix sums
            # The coherence of one block with its neighbours localises the edges of a span.
            neighbors = (context - phasors) / np.sqrt(noise_power * self._noise_power)
            coherence = phasors.real * neighbors.real + phasors.imag * neighbors.imag
            snr = (context.real**2 + context.imag**2 + floor_power) / noise_power
            statistics += [*_compute_excess_power(snr), coherence]
        return np.arcsinh(_pool_lines(np.stack(statistics, axis=1), self._rates) / 2)

    def find_strongest_comb(self, span: Span) -> tuple[float, float]:
        """Return the frame rate and strength of the strongest comb in `span`. On noise, each rate scores 0 ± 1."""
        blocks = slice(*(round(time * SAMPLE_RATE / BLOCK_SAMPLES) for time in span))
        if not self._phasors[blocks].any():
            return np.nan, np.nan
        snr = np.abs(self._phasors[blocks].sum(axis=0)) ** 2 / self._noise_power[blocks].sum(axis=0)
        strengths = _pool_lines(np.add(*_compute_excess_power(snr))[None, None], self._rates)[0, :, _WIDE_BAND_INDEX]
        return self._rates[strengths.argmax()], float(strengths.max())


def _compute_excess_power(snr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one statistic that detects many weak lines, and one that detects a few strong lines."""
    return np.minimum(snr, 6) - 1, np.log1p(np.maximum(snr - 4, 0))


def _pool_lines(statistics: np.ndarray, rates: tuple[float, ...]) -> np.ndarray:
    """Reduce [blocks, statistics, lines] to [blocks, rates, statistics * groups]."""
    # einsum avoids BLAS, whose spinning idle threads compete with ONNX Runtime's.
    _, rate_groups = _build_line_table(rates)
    pooled = [np.einsum("bsl,gl->bsg", statistics[:, :, lines], weights) for lines, weights in rate_groups]
    return np.stack(pooled, axis=1).reshape(len(statistics), len(rates), -1)


def _compute_whitened_stft(samples: np.ndarray, floor_db: float | None) -> np.ndarray:
    """Return the STFT at about unit magnitude, so that quiet and loud bins have equal weight."""
    padding = (_WINDOW_SAMPLES // 2, -len(samples) % BLOCK_SAMPLES + _WINDOW_SAMPLES // 2 - 1)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples.astype(np.float32), padding), _WINDOW_SAMPLES)
    stft = np.fft.rfft(frames[::_HOP] * np.hanning(_WINDOW_SAMPLES).astype(np.float32), _N_FFT, norm="ortho")
    power = stft.real**2 + stft.imag**2
    relative_floor = np.float32(1e-7 if floor_db is None else 10 ** (floor_db / 10))
    return stft * (1 / np.sqrt(power + (relative_floor * power.mean() + np.float32(1e-20))))


def _build_demodulator(frequencies: np.ndarray, step_count: int, step_samples: int) -> np.ndarray:
    """Return [steps, lines]: the unit phasors that cancel each line's phase advance at each step."""
    cycles = np.outer(np.arange(step_count) * step_samples / SAMPLE_RATE, frequencies)
    angles = (cycles % 1 * -2 * np.pi).astype(np.float32)
    return np.cos(angles) + 1j * np.sin(angles)


@cache
def _build_line_table(rates: tuple[float, ...]) -> tuple[np.ndarray, list[tuple[slice, np.ndarray]]]:
    """Return all line frequencies and, for each frame rate, its slice of them and its [groups, lines] weights."""
    all_frequencies: list[float] = []
    rate_groups = []
    for rate in rates:
        harmonics = np.arange(1, int((SAMPLE_RATE / 2 - 10) / rate) + 1)
        frequencies = harmonics * rate
        bands = np.digitize(frequencies, _BAND_EDGES_HZ[1:]) == np.arange(_WIDE_BAND_INDEX)[:, None]
        strided = [(harmonics % stride == 0) & (frequencies > _BAND_EDGES_HZ[1]) for stride in _STRIDES]
        masks, usb_mask = [*bands, frequencies >= _WIDE_BAND_MIN_HZ, *strided], frequencies % _USB_NOISE_HZ == 0
        groups = np.array([*np.array(masks) & ~usb_mask, usb_mask], np.float32)
        lines = slice(len(all_frequencies), len(all_frequencies) + len(frequencies))
        rate_groups.append((lines, groups / np.sqrt(groups.sum(axis=1, keepdims=True).clip(min=1))))
        all_frequencies += frequencies.tolist()
    return np.array(all_frequencies), rate_groups
