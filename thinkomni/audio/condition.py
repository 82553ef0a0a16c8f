"""Measures the channel condition of speech: its bandwidth and its signal-to-noise ratio (SNR)."""

from typing import Literal, get_args

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import compute_power_spectrum

Condition = Literal["wideband", "wideband_noisy", "narrowband", "narrowband_noisy"]
CONDITION_NAMES: tuple[Condition, ...] = get_args(Condition)
DEFAULT_CONDITION: Condition = "wideband"

_MIN_CLEAN_SNR_DB = 23.0
_MIN_HIGH_BAND_DB = -40.0  # relative to the speech level

_FFT_SIZE = 512
# The last band is the one that 8 kHz audio lacks. It starts above the transition band of resampling filters.
_BAND_EDGES_HZ = np.array([90, 250, 500, 750, 1000, 1500, 2000, 2500, 3000, 3500, 4400, 7000])
_PEAK_QUANTILE, _FLOOR_QUANTILE = 0.97, 0.1
_ACTIVE_DB, _DROPOUT_DB = -30.0, -60.0  # frame powers, relative to the peak and to the speech level
_FLOOR_TO_MEAN, _FLOOR_TO_PEAK = 1.6, 2.4  # ratios for stationary noise in one band


def measure_condition(samples: np.ndarray) -> Condition:
    """Return the condition of mono `samples` that contain speech. All measures are independent of the gain."""
    power = compute_power_spectrum(samples - samples.mean(), _FFT_SIZE, _FFT_SIZE // 2)
    bands = np.add.reduceat(power, _BAND_EDGES_HZ * _FFT_SIZE // SAMPLE_RATE, axis=1, dtype=np.float64)[:, :-1]
    frame_powers = bands.sum(axis=1)
    if not (peak := np.quantile(frame_powers, _PEAK_QUANTILE)) > 0:
        return DEFAULT_CONDITION
    speech_level = frame_powers[frame_powers >= peak * _to_power(_ACTIVE_DB)].mean()
    # Digital silence, as from padding or packet loss, would hide the noise floor.
    bands = bands[frame_powers >= speech_level * _to_power(_DROPOUT_DB)] / speech_level
    # Each band has its own floor, because continuous speech never leaves all bands empty at once.
    floors = np.quantile(bands, _FLOOR_QUANTILE, axis=0)
    is_noisy = _FLOOR_TO_MEAN * floors.sum() > _to_power(-_MIN_CLEAN_SNR_DB)
    # Subtracting the floor keeps narrowband speech in wideband noise narrowband.
    if np.quantile(bands[:, -1], _PEAK_QUANTILE) - _FLOOR_TO_PEAK * floors[-1] >= _to_power(_MIN_HIGH_BAND_DB):
        return "wideband_noisy" if is_noisy else "wideband"
    return "narrowband_noisy" if is_noisy else "narrowband"


def describe_condition(condition: Condition) -> str:
    bandwidth, _, noise = condition.partition("_")
    return f"{noise} {bandwidth} audio".lstrip()


def _to_power(decibels: float) -> float:
    return 10 ** (decibels / 10)
