"""Synthetic calls with known ground truth, concatenated from a manifest's clips."""

from collections.abc import Sequence

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.utils.intervals import Span
from thinkomni.utils.iterables import group_by

FORGERY_S = 2.0
_FADE_SAMPLES = SAMPLE_RATE // 100
_STEP_SAMPLES = SAMPLE_RATE // 10


class CallGenerator:
    """Clips are sampled with replacement, so a long call from a speaker with few clips is repetitive."""

    def __init__(self, clips: Sequence[Clip], seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)
        real_clips = (clip for clip in clips if clip.label == "real")
        self._speaker_clips = list(group_by(real_clips, lambda clip: clip.speaker or clip.source).values())
        self._fake_clips = [clip for clip in clips if clip.label == "fake" and clip.duration > FORGERY_S]
        if not self._speaker_clips or not self._fake_clips:
            raise DataError(f"the manifest must contain real clips, and fake clips longer than {FORGERY_S:g} s")

    def make_real_call(self, duration_s: float, speaker_count: int = 1) -> np.ndarray:
        """Concatenate random real clips. Speakers are sampled in proportion to their clip counts."""
        clip_counts = np.array([len(clips) for clips in self._speaker_clips])
        weights = clip_counts / clip_counts.sum()
        speaker_indices = self.rng.choice(len(weights), min(speaker_count, len(weights)), replace=False, p=weights)
        chunks, remaining_samples = [], round(duration_s * SAMPLE_RATE)
        while remaining_samples:
            clips = self._speaker_clips[self.rng.choice(speaker_indices)]
            chunks.append(clips[self.rng.integers(len(clips))].read_samples()[:remaining_samples])
            remaining_samples -= len(chunks[-1])
        return np.concatenate(chunks)

    def insert_forgery(self, call: np.ndarray, min_time_s: float, max_time_s: float) -> Span:
        """Overwrite FORGERY_S of `call`, between `min_time_s` and `max_time_s`, with level-matched fake speech."""
        size = round(FORGERY_S * SAMPLE_RATE)
        fake = self._fake_clips[self.rng.integers(len(self._fake_clips))].read_samples()
        donor = max(np.lib.stride_tricks.sliding_window_view(fake, size)[::_STEP_SAMPLES], key=_score_donor)
        start = round(self.rng.uniform(min_time_s, max_time_s - FORGERY_S) * SAMPLE_RATE)
        gain = call[max(start - 2 * size, 0) : start + 3 * size].std() / donor.std()
        fade = np.minimum(np.minimum(np.arange(size), np.arange(size)[::-1]) / _FADE_SAMPLES, 1)
        call[start : start + size] += fade * (donor * gain - call[start : start + size])
        return start / SAMPLE_RATE, (start + size) / SAMPLE_RATE


def generate_music(duration_s: float, rng: np.random.Generator) -> np.ndarray:
    """Return decaying major chords, two per second."""
    times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    partials = np.outer([1, 1.26, 1.5], [1, 2, 3]).reshape(-1, 1)
    roots = 220 * 2 ** (rng.integers(12, size=max(round(2 * duration_s), 1)) / 12)
    chords = [(np.sin(2 * np.pi * root * partials * times) / partials).sum(0) * np.exp(-4 * times) for root in roots]
    return np.concatenate(chords)


def _score_donor(samples: np.ndarray) -> float:
    """Favour donors without pauses, especially at the ends, where silence would make the boundaries undetectable."""
    levels = np.log(samples.reshape(-1, _STEP_SAMPLES).std(axis=1) + 1e-5)
    return float(levels.mean() + min(levels[0], levels[-1]))
