"""Acoustic cues: per-frame tracks with a 10 ms hop, computed once per clip and summarised over any span."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinkomni.audio import voice
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import build_mel_filters, compute_power_spectrum
from thinkomni.audio.vocoder_comb import FRAME_RATES, CombAnalyzer
from thinkomni.utils.intervals import Span, to_frame_mask

HOP_S = voice.HOP / SAMPLE_RATE
MAINS_RATES = (50.0, 60.0, 100.0, 120.0)
"""The line spacings of mains buzz in Hz: the mains frequency, or twice that after a rectifier."""

_N_FFT, _N_MELS, _N_MFCC = 512, 40, 13
_BIN_FREQUENCIES = np.fft.rfftfreq(_N_FFT, 1 / SAMPLE_RATE).astype(np.float32)
_HIGH_BAND_HZ = 6000
_SILENCE_DB = -80
_JUMP_FRAME_COUNT = 4  # averaged on each side of a boundary
_EPSILON = 1e-12


@dataclass(frozen=True)
class Cue:
    track: str
    unit: str
    decimals: int = 1
    statistic: Callable[[np.ndarray], float] = np.mean
    min_frames: int = 5

    def format(self, value: float) -> str:
        return f"{value:.{self.decimals}f}{self.unit}"


CUES = {
    "jitter": Cue("jitter", "%", 2),
    "shimmer": Cue("shimmer", "%"),
    "hnr": Cue("hnr", " dB"),
    "f0_mean": Cue("f0", " Hz", 0),
    "f0_std": Cue("f0", " Hz", 1, np.std, 10),
    "energy": Cue("energy", " dBFS"),
    "onset_strength": Cue("onset", " dB", 2),
    "mfcc_mean": Cue("mfcc", ""),
    "centroid": Cue("centroid", " Hz", 0),
    "rolloff": Cue("rolloff", " Hz", 0),
    "zero_crossings": Cue("crossings", "/s", 0),
    "entropy": Cue("entropy", " bits", 2),
    "flux": Cue("flux", "", 3),
    "harmonic_ratio": Cue("harmonic_ratio", "", 2),
    "f1": Cue("f1", " Hz", 0),
    "f2": Cue("f2", " Hz", 0),
    "f3": Cue("f3", " Hz", 0),
    "energy_std": Cue("energy", " dB", 1, np.std, 10),
    "high_band": Cue("high_band", " dB"),
    "noise_floor": Cue("noise", " dB", 1, np.median),
    "pauses": Cue("pause", "%", 0, min_frames=50),
    "syllable_rate": Cue("syllables", "/s", min_frames=50),
    "largest_jump": Cue("spectrum_jump", " dB", 1, np.max, 50),
}
FEATURE_NAMES = tuple(CUES)[:17]
"""The cues that the layer study uses as features."""

JUMP_UNITS = {"spectrum_jump": " dB", "level_jump": " dB", "pitch_jump": " semitones"}
"""The units of the tracks that measure the discontinuity at each frame."""


class Cues:
    """The cues of one clip. A value that cannot be measured, such as pitch in a pause, is NaN."""

    def __init__(self, samples: np.ndarray) -> None:
        self._samples = samples = samples.astype(np.float32)
        self.duration = len(samples) / SAMPLE_RATE
        self._measurements: dict[tuple[str, Span | None, bool], float] = {}
        self._power = compute_power_spectrum(samples, _N_FFT, voice.HOP)
        # The frame level in dBFS, by Parseval's theorem for a Hann window.
        level = _to_decibels(self._power.sum(axis=1) * 16 / (3 * _N_FFT**2))
        floor_db, peak_db = np.percentile(level, [5, 95])
        speech = level > max(min(max(peak_db - 30, floor_db + (peak_db - floor_db) / 4), peak_db - 12), _SILENCE_DB)
        period, harmonic = voice.estimate_pitch(samples, speech)
        jitter, shimmer = voice.measure_perturbation(samples, period)
        mel = _to_decibels(self._power @ build_mel_filters(_N_MELS, _N_FFT))
        mel = np.maximum(mel, mel.max() - 80)
        speech_tracks = {"energy": level, "crossings": _compute_crossing_rate(samples)}
        speech_tracks |= _compute_spectral_tracks(self._power, mel)
        self._voiced = np.isfinite(period)
        # Leading and trailing silence is excluded from the pause and syllable rates.
        utterance = np.maximum.accumulate(speech) & np.maximum.accumulate(speech[::-1])[::-1]
        self._tracks = {
            **{name: np.where(speech, track, np.nan) for name, track in speech_tracks.items()},
            "f0": SAMPLE_RATE / period,
            "jitter": jitter,
            "shimmer": shimmer,
            "harmonic_ratio": harmonic,
            "hnr": np.where(self._voiced, _to_decibels(harmonic / (1 - harmonic)), np.nan),
            "noise": np.where(speech | ~speech.any(), np.nan, level - peak_db),
            "pause": np.where(utterance, 100.0 * ~speech, np.nan),
            "syllables": np.where(utterance, (_find_syllable_nuclei(level) & self._voiced) / HOP_S, np.nan),
            "spectrum_jump": np.where(speech.any(), _compute_jumps(mel - mel.mean(axis=1, keepdims=True)), np.nan),
            "level_jump": _compute_jumps(np.maximum(level, _SILENCE_DB)[:, None]),
            "pitch_jump": _compute_jumps(12 * np.log2(period)[:, None]),
        }

    @cached_property
    def _formants(self) -> dict[str, np.ndarray]:
        # Computed lazily, because formants cost as much as all the other tracks together.
        return dict(zip(("f1", "f2", "f3"), voice.estimate_formants(self._power, self._voiced).T, strict=True))

    @cached_property
    def comb_analyzer(self) -> CombAnalyzer:
        # 60 Hz buzz shares lines with several frame rates, so it must compete with them as a comb of its own.
        return CombAnalyzer(self._samples, tuple(sorted({*FRAME_RATES, *MAINS_RATES})))

    def compute_lazy_features(self) -> None:
        _ = self._formants, self.comb_analyzer

    def get_track(self, name: str) -> np.ndarray:
        return self._tracks[name] if name in self._tracks else self._formants[name]

    def measure(self, name: str, span: Span | None = None, outside: bool = False) -> float:
        """Summarise the cue `name` over the clip, over `span`, or, if `outside`, over the frames not in `span`."""
        if (key := (name, span, outside)) not in self._measurements:  # each cue has several claims
            self._measurements[key] = self._summarize_track(CUES[name], span, outside)
        return self._measurements[key]

    def _summarize_track(self, cue: Cue, span: Span | None, outside: bool) -> float:
        values = self.get_track(cue.track)
        if span:
            values = values[to_frame_mask([span], len(values), HOP_S) != outside]
        values = values[np.isfinite(values)]
        return float(cue.statistic(values)) if len(values) >= cue.min_frames else np.nan

    def measure_jump(self, name: str, time: float) -> float:
        """Return the change in `name`, a key of `JUMP_UNITS`, from the 40 ms before `time` to the 40 ms after it."""
        track, frame = self.get_track(name), round(time / HOP_S)
        return float(track[frame]) if 0 <= frame < len(track) else np.nan

    def compute_features(self) -> np.ndarray:
        return np.array([self.measure(name) for name in FEATURE_NAMES])


def _to_decibels(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power + _EPSILON)


def _compute_spectral_tracks(power: np.ndarray, mel: np.ndarray) -> dict[str, np.ndarray]:
    fraction = power / (power.sum(axis=1, keepdims=True) + _EPSILON)
    magnitude = np.sqrt(fraction)
    weight = magnitude / (magnitude.sum(axis=1, keepdims=True) + _EPSILON)
    # Coefficient 0 is omitted, because it is the frame level.
    dct_basis = np.cos(np.pi / _N_MELS * np.outer(np.arange(_N_MELS) + 0.5, np.arange(1, _N_MFCC)))
    return {
        "centroid": weight @ _BIN_FREQUENCIES,
        "rolloff": _BIN_FREQUENCIES[(weight.cumsum(axis=1) >= 0.85).argmax(axis=1)],
        "entropy": -(fraction * np.log2(fraction + _EPSILON)).sum(axis=1),
        "flux": np.linalg.norm(np.diff(magnitude, axis=0, prepend=magnitude[:1]), axis=1),
        "onset": np.diff(mel, axis=0, prepend=mel[:1]).clip(min=0).mean(axis=1),
        "mfcc": mel @ (dct_basis * np.sqrt(2 / _N_MELS)).mean(axis=1),
        "high_band": _to_decibels(fraction @ (_BIN_FREQUENCIES >= _HIGH_BAND_HZ)),
    }


def _compute_crossing_rate(samples: np.ndarray) -> np.ndarray:
    negative = np.signbit(np.pad(samples, (voice.HOP // 2, voice.HOP)))
    frame_count = len(samples) // voice.HOP + 1
    sign_changes = np.resize(negative[1:] != negative[:-1], (frame_count, voice.HOP))
    return np.count_nonzero(sign_changes, axis=1) / HOP_S


def _find_syllable_nuclei(level: np.ndarray) -> np.ndarray:
    """Return a mask of the frames that are the maximum level within 70 ms, and more than 2 dB above the minimum."""
    neighbors = np.lib.stride_tricks.sliding_window_view(np.pad(level, 7, mode="edge"), 15)
    return (neighbors.argmax(axis=1) == 7) & (level > neighbors.min(axis=1) + 2)


def _compute_jumps(track: np.ndarray) -> np.ndarray:
    """For a [frames, dims] `track`, return the RMS difference between the means after and before each frame."""
    padded = np.pad(track, ((_JUMP_FRAME_COUNT, _JUMP_FRAME_COUNT), (0, 0)), constant_values=np.nan)
    shifted = [padded[start : start + len(track)] for start in range(2 * _JUMP_FRAME_COUNT + 1)]
    change = (sum(shifted[_JUMP_FRAME_COUNT + 1 :]) - sum(shifted[:_JUMP_FRAME_COUNT])) / _JUMP_FRAME_COUNT
    return np.sqrt(np.mean(np.square(change), axis=1))
