"""Copy-synthesis: analyse speech into vocoder parameters and resynthesise it, time-aligned with the original."""

from functools import partial

import numpy as np
import pyworld
from scipy import signal

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import build_mel_filters
from thinkomni.data.signal_processing import pad_or_trim


def vocode_world(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resynthesise with WORLD, shifting the pitch by up to two semitones."""
    frame_ms = 8.0
    pitch, spectrum, aperiodicity = pyworld.wav2world(samples.astype(np.float64), SAMPLE_RATE, frame_period=frame_ms)
    pitch = pitch * 2 ** (rng.uniform(-2, 2) / 12)
    return pad_or_trim(pyworld.synthesize(pitch, spectrum, aperiodicity, SAMPLE_RATE, frame_ms), len(samples))


def vocode_world_codec(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Use WORLD as a low-bit-rate parametric codec: 16 to 32 rounded mel-cepstral coefficients every 20 ms."""
    frame_ms = 20.0
    pitch, spectrum, aperiodicity = pyworld.wav2world(samples.astype(np.float64), SAMPLE_RATE, frame_period=frame_ms)
    cepstrum = np.round(pyworld.code_spectral_envelope(spectrum, SAMPLE_RATE, int(rng.integers(16, 33))), 1)
    spectrum = pyworld.decode_spectral_envelope(cepstrum, SAMPLE_RATE, 2 * (spectrum.shape[1] - 1))
    return pad_or_trim(pyworld.synthesize(pitch.round(), spectrum, aperiodicity, SAMPLE_RATE, frame_ms), len(samples))


def vocode_griffin_lim(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resynthesise from an 80-band mel spectrogram with fast Griffin-Lim (Perraudin et al., 2013)."""
    fft_size, overlap, momentum = 512, 384, 0.9
    compute_stft = partial(signal.stft, nperseg=fft_size, noverlap=overlap)
    filters = build_mel_filters(80, fft_size).T
    magnitude = (np.linalg.pinv(filters) @ (filters @ np.abs(compute_stft(samples)[2]))).clip(0)

    def synthesize_waveform(spectrum: np.ndarray) -> np.ndarray:
        return signal.istft(magnitude * spectrum / (np.abs(spectrum) + 1e-12), nperseg=fft_size, noverlap=overlap)[1]

    previous = estimate = compute_stft(rng.standard_normal(len(samples), dtype=np.float32))[2]
    for _ in range(rng.integers(8, 20)):
        current = compute_stft(synthesize_waveform(estimate))[2]
        estimate, previous = current + momentum * (current - previous), current
    return pad_or_trim(synthesize_waveform(estimate), len(samples))


VOCODERS = {"world": vocode_world, "world-codec": vocode_world_codec, "griffin-lim": vocode_griffin_lim}
