"""Seed rationales: request them from an endpoint for a class-balanced sample of the clips."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from joblib import Parallel, delayed

from thinkomni import manifest
from thinkomni.data.rationales.endpoint import Endpoint, NoRationaleError
from thinkomni.errors import AudioError, DataError
from thinkomni.manifest import TRAIN, Clip
from thinkomni.utils.iterables import sample_balanced
from thinkomni.utils.progress import tqdm

MODEL_LABELLED = "model-labelled"
_SAVE_INTERVAL_S = 30
_get_ground_truth = attrgetter("audio", "channel", "label", "segments")
logger = logging.getLogger(__name__)


def is_model_labelled(clip: Clip) -> bool:
    return bool(clip.rationale) and (clip.rationale_method or "").startswith(MODEL_LABELLED)


def select_seeds(clips: Sequence[Clip], count: int, seed: int) -> list[int]:
    """Return the indices of up to `count` class-balanced training clips. A larger `count` extends the same sample."""
    shuffled_indices = random.Random(seed).sample(range(len(clips)), len(clips))
    training_indices = [index for index in shuffled_indices if clips[index].split in (None, TRAIN)]
    return sample_balanced(training_indices, lambda index: clips[index].label, count)


def write_seeds(
    clips: Sequence[Clip], endpoint: Endpoint, output_path: Path, count: int, seed: int = 0, worker_count: int = 4
) -> tuple[list[Clip], int]:
    """Write all `clips` to `output_path`, `count` of them with rationales. Return them and the number of failures.

    Requests cost money, so the manifest is saved periodically and a second call resumes from it.
    """
    output_clips = manifest.read(output_path) if output_path.exists() else list(clips)
    if list(map(_get_ground_truth, output_clips)) != list(map(_get_ground_truth, clips)):
        raise DataError(f"{output_path}: exists and lists different clips; pass a different --out")
    if not (seed_indices := select_seeds(clips, count, seed)):
        raise DataError("the manifest has no training clips to sample seeds from")

    def annotate_clip(index: int) -> None:
        try:
            rationale = endpoint.request_rationale(output_clips[index])
        except (NoRationaleError, AudioError) as error:
            logger.warning("%s", error)
        else:
            method = f"{MODEL_LABELLED} by {endpoint.model}"
            output_clips[index] = replace(output_clips[index], rationale=rationale, rationale_method=method)

    jobs = [delayed(annotate_clip)(index) for index in seed_indices if not is_model_labelled(output_clips[index])]
    parallel = Parallel(worker_count, backend="threading", return_as="generator_unordered")
    last_save_time = -float("inf")
    try:
        for _ in tqdm(parallel(jobs), "requesting rationales", len(jobs), unit="clip", disable=None):
            if time.monotonic() > last_save_time + _SAVE_INTERVAL_S:
                manifest.write(output_path, output_clips)
                last_save_time = time.monotonic()
    finally:
        manifest.write(output_path, output_clips)
    return output_clips, sum(not is_model_labelled(output_clips[index]) for index in seed_indices)
