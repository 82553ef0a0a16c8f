"""Decoding of raw PCM and G.711 audio, as sent by telephony systems and sound cards."""

from functools import cache

import av
import numpy as np

from thinkomni.audio.io import MAX_CHANNELS
from thinkomni.errors import AudioError

ENCODINGS = {"s16le": "<i2", "f32le": "<f4", "mulaw": "u1", "alaw": "u1"}


class PcmDecoder:
    """Decodes byte chunks of any size into [samples, channels] arrays, buffering incomplete frames."""

    def __init__(self, encoding: str, channel_count: int = 1) -> None:
        if encoding not in ENCODINGS:
            raise AudioError(f"encoding must be one of {', '.join(ENCODINGS)}, got {encoding!r}")
        if not 1 <= channel_count <= MAX_CHANNELS:
            raise AudioError(f"channels must be 1 to {MAX_CHANNELS}, got {channel_count}")
        self._encoding, self._dtype, self._channel_count = encoding, np.dtype(ENCODINGS[encoding]), channel_count
        self._remainder = b""

    def decode(self, data: bytes) -> np.ndarray:
        data = self._remainder + data
        byte_count = len(data) - len(data) % (self._dtype.itemsize * self._channel_count)
        self._remainder = data[byte_count:]
        samples = np.frombuffer(data[:byte_count], self._dtype).reshape(-1, self._channel_count)
        return _build_g711_table(self._encoding)[samples] if self._dtype.itemsize == 1 else samples


@cache
def _build_g711_table(encoding: str) -> np.ndarray:
    """Return the linear sample value of each G.711 byte."""
    codec = av.CodecContext.create(f"pcm_{encoding}", "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout = 8000, av.AudioLayout("mono")
    return codec.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0].copy()
