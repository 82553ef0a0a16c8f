"""Split labelled recordings for `finetune`, and check that each split is large enough."""

from collections.abc import Sequence

from thinkomni.calibration.scores import MIN_SAMPLES_PER_CLASS
from thinkomni.calibration.thresholds import check_real_count, count_required_recordings
from thinkomni.data.split import split_clips
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, TEST, TRAIN, VALIDATION, Clip

MIN_REAL_COUNTS = {TRAIN: 5, VALIDATION: MIN_SAMPLES_PER_CLASS, TEST: 5}
DEFAULT_SHARES = {TRAIN: 0.55, VALIDATION: 0.2, TEST: 0.25}
_MAX_ATTEMPTS = 4


def count_real(clips: Sequence[Clip], split: str) -> int:
    return sum(clip.split == split and clip.label == "real" for clip in clips)


def count_forged(clips: Sequence[Clip], split: str) -> int:
    return sum(clip.split == split and clip.label != "real" for clip in clips)


def split_calls(clips: Sequence[Clip], false_alarm_rate: float | None, seed: int) -> list[Clip]:
    """Split by speaker and recording. A generator may be in every split, since adapting to it is the purpose."""
    required_counts = dict(MIN_REAL_COUNTS)
    real_count = sum(clip.label == "real" for clip in clips)
    if real_count < (min_count := sum(required_counts.values())):
        raise DataError(f"finetune requires at least {min_count} real recordings or channels, got {real_count}")
    if false_alarm_rate is not None:
        try:
            check_real_count(real_count - required_counts[TRAIN] - required_counts[TEST], false_alarm_rate)
        except DataError as error:
            raise DataError(f"the validation split is too small: {error}") from error
        required_counts[VALIDATION] = max(required_counts[VALIDATION], count_required_recordings(false_alarm_rate))

    target_counts = dict(required_counts)
    for attempt in range(_MAX_ATTEMPTS):
        shares = {split: max(DEFAULT_SHARES[split], target_counts[split] / real_count) for split in SPLITS[1:]}
        fractions = max(1 - sum(shares.values()), target_counts[TRAIN] / real_count), *shares.values()
        assigned = split_clips(clips, fractions, seed + attempt, by_generator=False)
        deficits = {split: required_counts[split] - count_real(assigned, split) for split in SPLITS}
        if max(deficits.values()) <= 0:
            return assigned
        # Whole speakers are assigned, and some channels are unused, so a split can fall short of its share.
        target_counts = {split: target_counts[split] + max(deficits[split], 0) for split in SPLITS}
    split = max(SPLITS, key=deficits.__getitem__)
    has_splits = any(clip.split for clip in clips)
    hint = "change or remove the manifest's 'split' values" if has_splits else "add recordings of other speakers"
    raise DataError(
        f"the split '{split}' requires {required_counts[split]} real recordings or channels, "
        f"got {count_real(assigned, split)}; {hint}"
    )
