"""Channel simulation: reverberation, noise, codecs and packet loss. Every function preserves length and timing."""

import io
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from thinkomni.audio.containers import open_container
from thinkomni.audio.formats import TELEPHONY_DEMUXERS, get_suffix
from thinkomni.audio.io import SAMPLE_RATE, encode_audio, read_audio
from thinkomni.data.signal_processing import STEP_SAMPLES, apply_equalizer, compute_rms, generate_noise, pad_or_trim

# The container, the encoder and the sample rate of each codec.
_ENCODERS = {
    "mp3": ("mp3", "libmp3lame", SAMPLE_RATE),
    "aac": ("mp4", "aac", SAMPLE_RATE),
    "opus": ("ogg", "libopus", SAMPLE_RATE),
    "narrowband-opus": ("ogg", "libopus", 8_000),
    "g723.1": ("wav", "g723_1", 8_000),
    "g726": ("wav", "g726", 8_000),
}
# PyAV has no AMR encoder. G.723.1 and narrowband Opus are also linear-predictive codecs, at similar bit rates.
_MOBILE_CODECS = (("narrowband-opus", 8), ("narrowband-opus", 12), ("g723.1", 6.3), ("g726", 24), ("g726", 32))
_CODEC_KBPS = {"mp3": (24, 32, 48, 64), "aac": (24, 32, 48), "opus": (8, 12, 16, 24, 32), "vorbis": (24, 32, 48)}
_HUM_WAVETABLE_SIZE = 1 << 15


def _encode_and_decode(samples: np.ndarray, codec: str, kbps: float) -> np.ndarray:
    if codec != "vorbis":
        chunks = [samples.astype(np.float32)[None]]
        return read_audio(encode_audio(chunks, *_ENCODERS[codec], round(kbps * 1000)))
    # PyAV has no libvorbis, and libsndfile takes a quality: map it from the nominal bit rates of 16 kHz mono.
    quality = float(np.interp(kbps, (24, 48, 100), (0, 0.4, 1)))
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", SAMPLE_RATE, 1, format="OGG", compression_level=1 - quality) as writer:
        # libvorbis copies each write to the stack, so writing minutes of audio at once overflows it.
        for start in range(0, len(samples), SAMPLE_RATE):
            writer.write(samples[start : start + SAMPLE_RATE])
    return read_audio(buffer.getvalue())


@cache
def _measure_codec_delay(codec: str, kbps: float) -> int:
    """Return the delay after decoding, in samples. It must be measured because the MP3 header under-reports it."""
    noise = 0.1 * generate_noise(SAMPLE_RATE // 2, np.array([1, 0, 0]), np.random.default_rng(0))
    return int(signal.correlate(_encode_and_decode(noise, codec, kbps), noise)[len(noise) - 1 :].argmax())


def apply_codec(samples: np.ndarray, codec: str, kbps: float) -> np.ndarray:
    delay = _measure_codec_delay(codec, kbps)
    return pad_or_trim(_encode_and_decode(np.pad(samples, (0, delay)), codec, kbps)[delay:], len(samples))


def apply_source_codec(samples: np.ndarray, source_path: Path) -> np.ndarray:
    """Apply the codec and bit rate of the file at `source_path`, if it is MP3, AAC, Opus or Vorbis."""
    if get_suffix(source_path.name) in TELEPHONY_DEMUXERS:
        return samples
    file = io.BytesIO(source_path.read_bytes())  # PyAV rejects a file object whose name is not UTF-8.
    with open_container(file) as source:
        decoder = source.streams.audio[0].codec_context
        codec, kbps = decoder.codec.canonical_name, (decoder.bit_rate or source.bit_rate) / 1000
    return apply_codec(samples, codec, min(max(round(kbps / 4) * 4, 12), 96)) if codec in _CODEC_KBPS else samples


def simulate_telephone(samples: np.ndarray) -> np.ndarray:
    """Band-pass to 300-3,400 Hz and apply G.711 mu-law at 8 kHz."""
    gains = np.interp(np.linspace(0, SAMPLE_RATE / 2, 161), (200, 300, 3400, 3700), (0, 1, 1, 0))
    filtered = apply_equalizer(samples, gains).astype(np.float32)
    return pad_or_trim(read_audio(encode_audio([filtered[None]], "wav", "pcm_mulaw", 8_000, 64_000)), len(samples))


def simulate_mobile(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random narrowband speech codec, and then a telephone line."""
    return simulate_telephone(apply_codec(samples, *_MOBILE_CODECS[rng.integers(len(_MOBILE_CODECS))]))


def add_noise(samples: np.ndarray, snr_db: float, rng: np.random.Generator, paths: Sequence[Path] = ()) -> np.ndarray:
    """Add an excerpt of a random noise recording from `paths`, or white to brown noise if `paths` is empty."""
    if paths:
        noise = read_audio(paths[int(rng.integers(len(paths)))])
        noise = noise.take(rng.integers(len(noise)) + np.arange(len(samples)), mode="wrap")
    else:
        noise = generate_noise(len(samples), np.arange(1, 130) ** -rng.uniform(0, 1), rng)
    return samples + noise * (compute_rms(samples) / compute_rms(noise) * 10 ** (-snr_db / 20))


def add_hum(samples: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add mains hum with a random spectral slope. Its harmonics resemble a vocoder comb but are not forgery."""
    # Rectified mains has twice the frequency.
    mains_hz = rng.choice((50, 60, 100, 120), p=(0.55, 0.25, 0.15, 0.05)) + rng.normal(0, rng.choice((0, 0.02)))
    harmonics = np.arange(1, int(SAMPLE_RATE / 2 / mains_hz))
    spectrum = 1j * harmonics ** -rng.uniform(0.5, 1.5)  # in phase, as in a sawtooth
    if rng.random() < 0.5:
        spectrum *= rng.lognormal(0, 0.7, len(harmonics)) * np.exp(2j * np.pi * rng.random(len(harmonics)))
    if rng.random() < 0.2:
        spectrum[1::2] = 0  # a symmetric waveform has only odd harmonics
    period = np.fft.irfft(np.r_[0, spectrum], _HUM_WAVETABLE_SIZE)
    hum = period.take(np.round(np.arange(len(samples)) * mains_hz / SAMPLE_RATE * len(period)).astype(int), mode="wrap")
    return samples + hum * (compute_rms(samples) / compute_rms(hum) * 10 ** (-snr_db / 20))


def add_reverb(samples: np.ndarray, rng: np.random.Generator, paths: Sequence[Path] = ()) -> np.ndarray:
    """Convolve with a random room impulse response from `paths`, or a synthetic one (RT60 0.15-0.6 s) if none."""
    if paths:
        response = read_audio(paths[int(rng.integers(len(paths)))])
    else:
        sample_count = int(rng.uniform(0.15, 0.6) * SAMPLE_RATE)
        response = generate_noise(sample_count, np.array([1, 0.4]), rng) * np.logspace(0, -3, sample_count)
        response[0] = np.linalg.norm(response) * 10 ** (rng.uniform(0, 12) / 20)
    direct_path_delay = np.abs(response).argmax()
    reverberant = pad_or_trim(signal.fftconvolve(samples, response)[direct_path_delay:], len(samples))
    return reverberant * (compute_rms(samples) / compute_rms(reverberant))


def drop_packets(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Lose one to three intervals of 20 to 120 ms, which are either silent or concealed by a fading repetition."""
    samples, is_concealed = samples.copy(), rng.random() < 0.6
    for start in rng.integers(len(samples), size=rng.integers(1, 4)):
        lost = samples[start : start + 2 * STEP_SAMPLES * rng.integers(1, 7)]
        previous = samples[max(start - rng.integers(STEP_SAMPLES // 2, 2 * STEP_SAMPLES), 0) : start]
        lost[:] = np.resize(previous, len(lost)) * np.linspace(1, 0.2, len(lost)) * is_concealed
    return samples


def add_clicks(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add the clicks of capture software: a few at random times, or one at each boundary of an audio buffer."""
    positions, gain = rng.integers(len(samples), size=rng.integers(1, 10)), rng.uniform(1, 8)
    if rng.random() < 0.5:
        positions, gain = np.arange(0, len(samples), rng.choice((160, 256, 320, 512, 1024))), rng.uniform(0.02, 0.5)
    clicks = np.zeros(len(samples), np.float32)
    clicks[positions] = gain * compute_rms(samples)
    return samples + np.convolve(clicks, rng.normal(0, 0.6, 3), "same")


def suppress_noise(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply spectral subtraction, whose gains change at a frame rate as a vocoder's parameters do."""
    frame_size = min(int(rng.choice((320, 512, 640))), len(samples))
    spectrum = signal.stft(samples, nperseg=frame_size)[2]
    power = np.abs(spectrum) ** 2 + 1e-20
    noise_power = rng.uniform(2, 8) * np.quantile(power, 0.2, axis=1, keepdims=True)
    gains = np.maximum(1 - noise_power / power, 10 ** -rng.uniform(0.5, 1.5))
    return pad_or_trim(signal.istft(spectrum * gains, nperseg=frame_size)[1], len(samples))


def set_level(samples: np.ndarray, dbfs: float) -> np.ndarray:
    """Scale to an RMS level of `dbfs`, limiting the gain so that the peak is at most 0.95."""
    return samples * min(10 ** (dbfs / 20) / compute_rms(samples), 0.95 / (float(np.abs(samples).max()) + 1e-9))


def apply_random_channel(
    samples: np.ndarray, rng: np.random.Generator, noise_paths: Sequence[Path] = (), room_paths: Sequence[Path] = ()
) -> np.ndarray:
    """Apply a random subset of the degradations, in the order of a physical signal chain."""
    if rng.random() < 0.15:
        samples = add_reverb(samples, rng, room_paths)
    if rng.random() < 0.5:
        samples = add_noise(samples, rng.uniform(10, 30), rng, noise_paths if rng.random() < 0.5 else ())
    if rng.random() < 0.2:
        samples = add_hum(samples, rng.uniform(15, 45), rng)
    if rng.random() < 0.06:
        samples = add_clicks(samples, rng)
    if rng.random() < 0.12:
        samples = suppress_noise(samples, rng)
    if rng.random() < 0.4:
        samples = apply_equalizer(samples, 10 ** (rng.uniform(-6, 6, size=9) / 20))
    if (transport := rng.random()) < 0.3:
        samples = simulate_telephone(samples)
    elif transport < 0.5:
        samples = simulate_mobile(samples, rng)
    elif transport < 0.72:
        codec = str(rng.choice(list(_CODEC_KBPS)))
        samples = apply_codec(samples, codec, rng.choice(_CODEC_KBPS[codec]))
    if rng.random() < 0.08:
        samples = drop_packets(samples, rng)
    return samples


# Single degradations of fixed strength, for evaluation.
CONDITIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "clean": lambda samples, rng: samples,
    "mp3": lambda samples, rng: apply_codec(samples, "mp3", 32),
    "opus": lambda samples, rng: apply_codec(samples, "opus", 16),
    "telephone": lambda samples, rng: simulate_telephone(samples),
    "mobile": simulate_mobile,
    "noise": lambda samples, rng: add_noise(samples, 15, rng),
}
