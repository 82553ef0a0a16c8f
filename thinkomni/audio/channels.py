"""Detects the channels of a recording that duplicate another one."""

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE

_DUPLICATE_BLOCK_SAMPLES = SAMPLE_RATE // 10
_MAX_RESIDUAL_FRACTION = 0.01


def find_distinct_channels(samples: np.ndarray) -> list[tuple[int | None, np.ndarray]]:
    """Return (index, samples) of each channel that duplicates no louder one. The index is None if all are alike."""
    energies = np.square(samples).sum(axis=1)
    loudest, *quieter = np.argsort(-energies, kind="stable").tolist()
    distinct = [loudest]
    for channel in quieter:
        if energies[channel] and not any(_is_scaled_copy(samples[channel], samples[other]) for other in distinct):
            distinct.append(channel)
    if len(distinct) == 1 and energies.min() >= energies.max() / 4:
        return [(None, samples[loudest])]
    return [(channel, samples[channel]) for channel in sorted(distinct)]


def _is_scaled_copy(candidate: np.ndarray, reference: np.ndarray) -> bool:
    """Compare block by block, so that a channel that differs in only one forged word is not skipped."""
    residual = candidate - reference * ((candidate * reference).sum() / np.square(reference).sum())
    block_starts = np.arange(0, len(candidate), _DUPLICATE_BLOCK_SAMPLES)
    residual_energy, energy = (np.add.reduceat(np.square(signal), block_starts) for signal in (residual, candidate))
    return bool((residual_energy <= _MAX_RESIDUAL_FRACTION * np.maximum(energy, energy.mean())).all())
