"""Split a manifest into the study's training, development and evaluation sets, and draw balanced samples."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from thinkomni.data.split import split_clips
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, TEST, Clip
from thinkomni.utils.iterables import group_by, sample_balanced


def get_forged_mask(clips: Sequence[Clip]) -> np.ndarray:
    return np.array([clip.label != "real" for clip in clips])


def select_splits(
    clips: list[Clip], test_clips: list[Clip] | None, attacks: Sequence[str], max_clips: int | None, seed: int
) -> list[list[Clip]]:
    """Return the training, development and evaluation sets. `test_clips` replaces the test split of `clips`."""

    def is_selected(clip: Clip) -> bool:
        return not attacks or clip.label == "real" or clip.generator in attacks or clip.family in attacks

    forged = [clip for clip in [*clips, *(test_clips or ())] if clip.label != "real"]
    if unknown := [name for name in attacks if not any(name in (clip.generator, clip.family) for clip in forged)]:
        raise DataError(f"--attacks: no clip has the generator or family {', '.join(unknown)}")
    clips = split_clips([*filter(is_selected, clips)], (0.6, 0.2, 0.2) if test_clips is None else (0.75, 0.25, 0), seed)
    if test_clips is not None:
        clips = [clip for clip in clips if clip.split != TEST]
        clips += [replace(clip, split=TEST) for clip in test_clips if is_selected(clip)]
    max_count = len(clips) if max_clips is None else max(max_clips, 0)
    return [sample_by_class([clip for clip in clips if clip.split == split], max_count, seed) for split in SPLITS]


def _sample_by_key(clips: Sequence[Clip], max_count: int, key: Callable[[Clip], Hashable], seed: int) -> list[Clip]:
    """Sample up to `max_count` clips, balanced over `key`. A higher `max_count` gives a superset."""
    if len(clips) <= max_count:
        return list(clips)
    shuffled = random.Random(seed).sample(clips, len(clips))
    return sample_balanced(shuffled, key, max_count, dict.fromkeys(map(key, shuffled)))


def sample_by_class(clips: Sequence[Clip], max_count: int, seed: int) -> list[Clip]:
    return _sample_by_key(clips, max_count, lambda clip: clip.label == "real", seed)


def sample_by_speaker(clips: Sequence[Clip], max_count: int, seed: int) -> list[Clip]:
    """Sample up to `max_count` real clips and `max_count` clips per attack family, each balanced over speakers."""
    groups = group_by(clips, lambda clip: None if clip.label == "real" else clip.family or "forged")
    sample_group = partial(_sample_by_key, max_count=max_count, key=lambda clip: clip.speaker or clip.source, seed=seed)
    return [clip for group in groups.values() for clip in sample_group(group)]
