"""The report's waveform envelopes, spectrogram and MP3, computed in one streaming pass."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from thinkomni.audio.io import SAMPLE_RATE, encode_audio
from thinkomni.audio.spectra import compute_power_spectrum
from thinkomni.audio.timeline import concatenate_blocks
from thinkomni.utils.assets import COLORMAP

COLUMN_COUNT = 1200
_N_FFT = 512
_CHANNEL_BIT_RATE = 32_000
_DYNAMIC_RANGE_DB = 80
_MAX_WAVEFORM_GAIN = 10  # relative to the loudest channel, so that the noise of a silent one is not drawn as speech


@dataclass(frozen=True)
class Preview:
    peaks: np.ndarray  # [channels, columns] peak amplitudes, from 0 to 1
    png: bytes
    mp3: bytes


def build_preview(blocks: Iterable[np.ndarray], duration: float) -> Preview:
    """The [channels, samples] `blocks` may gain channels, as the unmixed blocks of a recording do."""
    sample_count = round(duration * SAMPLE_RATE)
    hop = min(max(sample_count // COLUMN_COUNT, 1), _N_FFT)
    channel_peaks: list[np.ndarray] = []
    frame_counts = np.zeros(COLUMN_COUNT)
    power = np.zeros((COLUMN_COUNT, _N_FFT // 2 + 1))

    def measure_chunks() -> Iterator[np.ndarray]:
        position, is_stereo = 0, False
        for chunk in _merge_into_chunks(blocks):
            starts = np.arange(0, chunk.shape[1], hop)
            columns = np.minimum((position + starts) * COLUMN_COUNT // sample_count, COLUMN_COUNT - 1)
            channel_peaks.extend(np.zeros((max(len(chunk) - len(channel_peaks), 0), COLUMN_COUNT)))
            for peaks, channel in zip(channel_peaks, chunk, strict=False):
                np.maximum.at(peaks, columns, np.maximum.reduceat(np.abs(channel), starts))
                np.add.at(power, columns, compute_power_spectrum(channel, _N_FFT, hop, "reflect")[: len(starts)])
            np.add.at(frame_counts, columns, 1)
            is_stereo = is_stereo if position else len(chunk) == 2
            position += chunk.shape[1]
            yield (chunk[:2] + chunk[2:].sum(axis=0) if is_stereo else chunk.mean(axis=0, keepdims=True)).clip(-1, 1)

    mp3 = encode_audio(measure_chunks(), "mp3", "libmp3lame", channel_bit_rate=_CHANNEL_BIT_RATE)
    png = _render_spectrogram_png(power / np.maximum(frame_counts, 1)[:, None])
    maxima = np.max(channel_peaks, axis=1, keepdims=True)
    return Preview(np.array(channel_peaks) / np.maximum(maxima, maxima.max() / _MAX_WAVEFORM_GAIN or 1), png, mp3)


def _merge_into_chunks(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Concatenate `blocks` into chunks of about 10 s, because a codec frame is too short for an STFT."""
    buffered_blocks, buffered_samples = [], 0
    for block in blocks:
        buffered_blocks.append(block)
        if (buffered_samples := buffered_samples + block.shape[1]) >= 10 * SAMPLE_RATE:
            yield concatenate_blocks(buffered_blocks)
            buffered_blocks, buffered_samples = [], 0
    if buffered_samples:
        yield concatenate_blocks(buffered_blocks)


def _render_spectrogram_png(power: np.ndarray) -> bytes:
    decibels = 10 * np.log10(np.maximum(power.T[::-1] / (power.max() or 1), 1e-20))
    image = Image.fromarray((255 * np.clip(1 + decibels / _DYNAMIC_RANGE_DB, 0, 1)).astype(np.uint8))
    with Image.open(COLORMAP) as colormap:
        image.putpalette(colormap.convert("RGB").tobytes())
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()
