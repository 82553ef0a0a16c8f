"""Measure the bandwidth and codec of a recording, and apply them to other speech."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from thinkomni.audio.containers import open_container
from thinkomni.audio.formats import TELEPHONY_DEMUXERS, get_suffix
from thinkomni.audio.io import SAMPLE_RATE, encode_audio, read_audio
from thinkomni.audio.spectra import compute_power_spectrum
from thinkomni.data.channel import apply_source_codec, simulate_mobile
from thinkomni.data.signal_processing import apply_equalizer, pad_or_trim

_FFT_SIZE = 512
_PASSBAND_DB = -55.0  # relative to the peak of the long-term spectrum
_FRAME_QUANTILE = 0.9
_TRANSITION_HZ = 100
_WAV_CODECS = ("pcm_mulaw", "pcm_alaw", "adpcm_g722", "adpcm_ima_wav", "adpcm_ms")
# Narrowband speech codecs that `simulate_mobile` approximates, since PyAV cannot encode most of them.
_SPEECH_CODEC_PREFIXES = ("amr_nb", "gsm", "g729", "g723_1", "adpcm_g726", "ilbc")


@dataclass(frozen=True)
class CallChannel:
    path: Path
    codec: str  # FFmpeg's name
    sample_rate: int
    low_hz: float
    high_hz: float

    @classmethod
    def measure(cls, path: Path, speech: np.ndarray) -> Self:
        """`speech` has decoded samples of the recording at `path`."""
        # A mean over frames would include clicks, such as those at cuts, which have every frequency.
        power = np.quantile(compute_power_spectrum(speech, _FFT_SIZE, _FFT_SIZE), _FRAME_QUANTILE, axis=0)
        passband_hz = np.flatnonzero(power >= power.max() * 10 ** (_PASSBAND_DB / 10)) * SAMPLE_RATE / _FFT_SIZE
        return cls(path, *_read_codec(path), float(passband_hz[0]), float(passband_hz[-1]))

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Filter and encode `samples`. The transition bands are outside the passband, which therefore is unchanged."""
        edges_hz = self.low_hz - _TRANSITION_HZ, self.low_hz, self.high_hz, self.high_hz + _TRANSITION_HZ
        gains = np.interp(np.linspace(0, SAMPLE_RATE / 2, _FFT_SIZE // 2 + 1), edges_hz, (0, 1, 1, 0))
        filtered = apply_equalizer(samples, gains).astype(np.float32)
        if self.codec in _WAV_CODECS:
            encoded = encode_audio([filtered[None]], "wav", self.codec.replace("adpcm_g722", "g722"), self.sample_rate)
            return pad_or_trim(read_audio(encoded), len(samples))
        if self.codec.startswith(_SPEECH_CODEC_PREFIXES):
            return simulate_mobile(filtered, rng)
        return apply_source_codec(filtered, self.path)


def _read_codec(path: Path) -> tuple[str, int]:
    demuxer, options = TELEPHONY_DEMUXERS.get(get_suffix(path.name), (None, {}))
    with open_container(io.BytesIO(path.read_bytes()), demuxer, **options) as container:
        decoder = container.streams.audio[0].codec_context
        return decoder.codec.canonical_name, decoder.sample_rate
