"""Input analysis for forging: find the speech in each clip, and the fakes that are time-aligned with a real clip."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.data.signal_processing import STEP_SAMPLES, compute_envelope, detect_activity
from thinkomni.manifest import Clip
from thinkomni.utils.hashing import compute_recording_fingerprint
from thinkomni.utils.iterables import group_by

MIN_STEPS = 50
_MAX_LAG_STEPS, _MAX_LENGTH_DIFFERENCE_STEPS = 10, 30
_MAX_CANDIDATES = 32
_MIN_CORRELATION = 0.9


@dataclass(frozen=True, eq=False)
class AnalyzedClip:
    """A clip with its RMS envelope. `start` and `end` are in 10 ms steps, and exclude leading and trailing silence."""

    clip: Clip
    checksum: str
    envelope: np.ndarray
    start: int
    end: int

    @property
    def step_count(self) -> int:
        return self.end - self.start

    def sample_crop_start(self, crop_steps: int, rng: np.random.Generator) -> int:
        """Return the start of a random crop. The crop of a partial clip includes a span boundary, to stay partial."""
        if self.clip.label != "partial":
            return int(rng.integers(self.start, self.end - crop_steps + 1))
        boundaries = np.ravel(self.clip.segments) * SAMPLE_RATE / STEP_SAMPLES
        inner_boundaries = boundaries[(boundaries > 1) & (boundaries < len(self.envelope) - 1)]
        boundary = rng.choice(inner_boundaries if len(inner_boundaries) else boundaries)
        return int(np.clip(boundary - crop_steps * rng.uniform(0.2, 0.8), 0, len(self.envelope) - crop_steps))


@dataclass(frozen=True)
class AlignedFake:
    fake: AnalyzedClip
    lag: int  # Step `i + lag` of the fake corresponds to step `i` of the real clip.


def analyze_clip(clip: Clip) -> AnalyzedClip | None:
    """Return None if `clip` is silent or has fewer than `MIN_STEPS` steps of speech."""
    envelope = compute_envelope(clip.read_samples())
    if len(envelope) < MIN_STEPS or not envelope.max() > 1e-4:
        return None
    speech_steps = np.flatnonzero(detect_activity(envelope))
    start, end = int(speech_steps[0]), int(speech_steps[-1]) + 1
    if end - start < MIN_STEPS:
        return None
    return AnalyzedClip(clip, compute_recording_fingerprint(clip.audio, clip.channel), envelope, start, end)


def _correlate_envelopes(real: AnalyzedClip, fake: AnalyzedClip) -> tuple[float, int]:
    """Return the peak normalised cross-correlation of the two envelopes, and its lag in steps."""
    step_count = min(len(real.envelope), len(fake.envelope))
    reference, candidate = np.sqrt(real.envelope[:step_count]), np.sqrt(fake.envelope[:step_count])
    reference, candidate = reference - reference.mean(), candidate - candidate.mean()
    norm = np.linalg.norm(reference) * np.linalg.norm(candidate) + 1e-12
    correlations = np.correlate(np.pad(candidate, _MAX_LAG_STEPS), reference) / norm
    return float(correlations.max()), int(correlations.argmax()) - _MAX_LAG_STEPS


def find_aligned_fakes(reals: list[AnalyzedClip], fakes: list[AnalyzedClip]) -> dict[AnalyzedClip, list[AlignedFake]]:
    """Map real clips to the fakes of the same source that are time-aligned with them, such as vocoded copies."""
    by_source = group_by(reals, lambda real: real.clip.source)
    lengths = {source: np.array([len(real.envelope) for real in group]) for source, group in by_source.items()}
    aligned_fakes = defaultdict(list)
    for fake in fakes:
        if group := by_source.get(fake.clip.source):
            differences = np.abs(lengths[fake.clip.source] - len(fake.envelope))
            nearest_indices = differences.argsort(kind="stable")[:_MAX_CANDIDATES]
            candidates = [group[i] for i in nearest_indices if differences[i] <= _MAX_LENGTH_DIFFERENCE_STEPS]
            if matches := [(*_correlate_envelopes(real, fake), real) for real in candidates]:
                correlation, lag, real = max(matches, key=lambda match: match[0])
                if correlation >= _MIN_CORRELATION:
                    aligned_fakes[real].append(AlignedFake(fake, lag))
    return dict(aligned_fakes)
