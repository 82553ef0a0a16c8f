"""Select the calibration clips for quantisation."""

import random
from collections.abc import Sequence

from thinkomni.data.examples import MIN_CLIP_S
from thinkomni.errors import DataError
from thinkomni.manifest import TRAIN, Clip
from thinkomni.text.answer import LABELS
from thinkomni.utils.iterables import sample_balanced


def select_calibration_clips(clips: Sequence[Clip], max_count: int) -> list[Clip]:
    """Return a class-balanced sample of up to `max_count` clips whose split is `train` or unset."""
    candidates = [clip for clip in clips if clip.split in (TRAIN, None) and clip.duration >= MIN_CLIP_S]
    if not candidates:
        raise DataError("the calibration manifest has no clips in its training split")
    random.Random(0).shuffle(candidates)
    return sample_balanced(candidates, lambda clip: clip.label, max_count, LABELS)
