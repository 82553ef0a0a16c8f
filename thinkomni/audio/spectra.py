"""Short-time spectra and mel filters."""

from functools import cache
from typing import Literal

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE


def compute_power_spectrum(
    samples: np.ndarray, n_fft: int, hop: int, pad_mode: Literal["constant", "reflect"] = "constant"
) -> np.ndarray:
    """Return the STFT power, [frames, bins], with centred Hann windows."""
    padded = np.pad(samples, n_fft // 2, mode=pad_mode)
    frames = np.lib.stride_tricks.sliding_window_view(padded, n_fft)[::hop]
    window = (np.hanning(n_fft + 1)[:-1] * n_fft**0.5).astype(np.float32)
    spectrum = np.fft.rfft(frames * window, norm="ortho")  # other norms are several times slower in NumPy
    return spectrum.real**2 + spectrum.imag**2


@cache
def build_mel_filters(n_mels: int, n_fft: int, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """Return equal-area filters up to 8 kHz, [bins, n_mels], on Slaney's scale: linear to 1 kHz, then logarithmic."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / log_step, n_mels + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    frequencies = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    filters = [np.interp(frequencies, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(n_mels)]
    return np.stack(filters, axis=1).astype(np.float32)
