"""Encodes test audio in many formats, and generates corrupted files."""

from collections.abc import Iterator

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE, encode_audio

# Suffix: container, codec and sample rate.
FORMATS = {
    "wav": ("wav", "pcm_s16le", 16_000),
    "float.wav": ("wav", "pcm_f32le", 44_100),
    "mulaw.wav": ("wav", "pcm_mulaw", 8_000),
    "aiff": ("aiff", "pcm_s24be", 22_050),
    "flac": ("flac", "flac", 16_000),
    "mp3": ("mp3", "libmp3lame", 44_100),
    "m4a": ("mp4", "aac", 48_000),
    "aac": ("adts", "aac", 32_000),
    "opus": ("ogg", "libopus", 48_000),
    "webm": ("webm", "libopus", 48_000),
    "ts": ("mpegts", "mp2", 48_000),
}


def encode_as(samples: np.ndarray, suffix: str) -> bytes:
    """Encode 16 kHz `samples`, mono or [2, samples], in the format `FORMATS[suffix]`."""
    container_format, codec, sample_rate = FORMATS[suffix]
    samples = np.atleast_2d(samples).astype(np.float32)
    chunks = np.split(samples, range(SAMPLE_RATE, samples.shape[1], SAMPLE_RATE), axis=1)
    return encode_audio(chunks, container_format, codec, sample_rate)


def generate_corrupted_files(samples: np.ndarray, file_count: int, seed: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield (name, content), cycling through FORMATS. Each file is truncated or has bytes overwritten."""
    rng, intact_files = np.random.default_rng(seed), [(suffix, encode_as(samples, suffix)) for suffix in FORMATS]
    for index in range(file_count):
        suffix, content = intact_files[index % len(intact_files)]
        data, method = np.frombuffer(content, np.uint8).copy(), rng.integers(6)
        if method < 2:  # truncate
            data = data[: rng.integers(len(data) if method else 200)]
        elif method == 2:  # overwrite a contiguous range
            data[(start := rng.integers(len(data))) : start + rng.integers(1, 4000)] = rng.choice([0, 255])
        else:  # overwrite random bytes in the header, in the trailing index or anywhere
            low, high, max_byte_count = ((0, 96, 8), (-800, 0, 16), (0, len(data), 200))[method - 3]
            offsets = rng.integers(low, high, rng.integers(1, max_byte_count))
            data[offsets] = rng.integers(256, size=len(offsets))
        yield f"{index:04}.{suffix}", data.tobytes()
