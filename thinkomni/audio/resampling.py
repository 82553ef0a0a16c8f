"""Resampling of frames and arrays to float32 [channels, samples] blocks at 16 kHz."""

from collections.abc import Iterable, Iterator
from numbers import Real

import av
import numpy as np

from thinkomni.audio.formats import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from thinkomni.errors import AudioError

SAMPLE_RATE = 16_000

_MAX_AMPLITUDE = 2.0**32  # float samples may be on the int32 scale
_ARRAY_BLOCK_SAMPLES = 1 << 16


class Resampler:
    """Streaming resampler to [channels, samples] blocks at 16 kHz. The output does not depend on chunk sizes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._input_format: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None

    def resample_frame(self, frame: av.AudioFrame) -> Iterator[np.ndarray]:
        input_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if input_format != self._input_format or not self._resampler:
            self._validate_format(frame.sample_rate, frame.layout.nb_channels)
            yield from self.flush()
            self._input_format, self._resampler = input_format, av.AudioResampler("flt", frame.layout, SAMPLE_RATE)
        frame.pts = None
        yield from map(self._to_block, self._resampler.resample(frame))

    def resample_array(self, samples: np.ndarray, sample_rate: int | None) -> Iterator[np.ndarray]:
        """Resample `samples` of shape [samples] or [samples, channels]."""
        kind, bits = samples.dtype.kind, 8 * samples.dtype.itemsize
        if samples.ndim not in (1, 2) or not (kind == "f" or (kind, bits) in (("i", 16), ("i", 32), ("u", 8))):
            raise AudioError(
                f"{self._name}: array dtype must be float, int16, int32 or uint8, and shape (samples,), "
                f"(samples, channels) or (channels, samples), got {samples.dtype} {samples.shape}"
            )
        if not isinstance(sample_rate, Real):
            raise AudioError(f"{self._name}: an array requires sample_rate in Hz, got {sample_rate!r}")
        channel_count = samples.shape[1] if samples.ndim == 2 else 1
        self._validate_format(sample_rate, channel_count)
        for start in range(0, len(samples), _ARRAY_BLOCK_SAMPLES):
            chunk = samples[start : start + _ARRAY_BLOCK_SAMPLES].astype(np.float32, order="C").reshape(1, -1)
            if kind != "f":
                chunk = chunk / np.float32(2 ** (bits - 1)) - (kind == "u")
            yield from self.resample_frame(build_frame(chunk, "flt", f"{channel_count} channels", int(sample_rate)))

    def flush(self) -> Iterator[np.ndarray]:
        if self._resampler:
            yield from map(self._to_block, self._resampler.resample(None))
        self._resampler = None

    def _validate_format(self, sample_rate: float, channel_count: int) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE or sample_rate % 1:
            expected = f"an integer from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz"
            raise AudioError(f"{self._name}: sample rate must be {expected}, got {sample_rate}")
        if not 1 <= channel_count <= MAX_CHANNELS:
            raise AudioError(f"{self._name}: expected 1 to {MAX_CHANNELS} channels, got {channel_count} channels")

    def _to_block(self, frame: av.AudioFrame) -> np.ndarray:
        block = frame.to_ndarray().reshape(-1, frame.layout.nb_channels).T
        if not (peak := np.abs(block).max(initial=0)) <= _MAX_AMPLITUDE:
            raise AudioError(f"{self._name}: samples must be finite with magnitude <= {_MAX_AMPLITUDE:g}, got {peak:g}")
        return block


def build_frame(samples: np.ndarray, sample_format: str, layout: str, sample_rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples, sample_format, layout)
    frame.sample_rate = sample_rate
    return frame


def iter_array_blocks(samples: np.ndarray, sample_rate: int | None, name: str = "<audio>") -> Iterator[np.ndarray]:
    """Resample an entire recording. The shorter axis of a 2-D `samples` is the channel axis."""
    if samples.ndim == 2 and (0 < len(samples) < samples.shape[1] or not samples.shape[1]):
        samples = samples.T
    return iter_chunk_blocks([samples], sample_rate, name)


def iter_chunk_blocks(chunks: Iterable[np.ndarray], sample_rate: int | None, name: str) -> Iterator[np.ndarray]:
    """Resample consecutive `chunks` of shape [samples] or [samples, channels]."""
    resampler = Resampler(name)
    for chunk in chunks:
        yield from resampler.resample_array(np.asarray(chunk), sample_rate)
    yield from resampler.flush()
