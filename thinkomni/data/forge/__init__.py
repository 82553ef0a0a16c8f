"""Generate a training set with equal numbers of real, fake and partially fake clips, labelled with exact spans."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, delayed

from thinkomni import manifest
from thinkomni.audio.discovery import find_audio_files
from thinkomni.audio.io import SAMPLE_RATE, write_audio
from thinkomni.data import tts
from thinkomni.data.forge.analysis import AnalyzedClip, analyze_clip
from thinkomni.data.forge.planning import PIPER, ClipPlan, Planner
from thinkomni.data.forge.rendering import RenderResources, render_clip
from thinkomni.data.neural_vocoders import NEURAL_VOCODERS, find_neural_vocoders
from thinkomni.data.signal_processing import STEP_SAMPLES
from thinkomni.data.vocoders import VOCODERS
from thinkomni.errors import DataError, ModelError
from thinkomni.manifest import Clip
from thinkomni.utils.extras import format_install_hint
from thinkomni.utils.files import write_atomically
from thinkomni.utils.hashing import compute_fingerprint, compute_recording_fingerprint, hash_file
from thinkomni.utils.iterables import group_by
from thinkomni.utils.progress import tqdm

SYNTHESISERS = (*VOCODERS, *NEURAL_VOCODERS, PIPER)
T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForgeSettings:
    count: int | None = None  # Clips for the largest split; other splits are proportional. None keeps the input sizes.
    max_seconds: float = 8.0
    clean_share: float = 0.35  # Fraction of clips with no channel degradation.
    seam_share: float = 0.45  # Fraction of real and fake clips that are spliced with a donor of the same class.
    synthesisers: tuple[str, ...] | None = None  # None selects every available one.
    noise: Path | None = None
    rooms: Path | None = None
    vocoders: Path | None = None  # Directory with the weights of neural vocoders.
    seed: int = 0
    workers: int | None = None  # None starts one process per core. Does not affect the output.

    def __post_init__(self) -> None:
        for name, minimum in (("count", 3), ("max_seconds", 1), ("seed", 0), ("workers", 1)):
            value = getattr(self, name)
            if value is not None and not minimum <= value < math.inf:
                raise DataError(f"{name} must be finite and >= {minimum}, got {value}")
        for name in ("clean_share", "seam_share"):
            if not 0 <= (fraction := getattr(self, name)) <= 1:
                raise DataError(f"{name} must be between 0 and 1, got {fraction}")
        if self.synthesisers is not None and not (self.synthesisers and set(self.synthesisers) <= set(SYNTHESISERS)):
            raise DataError(f"synthesisers must be among {', '.join(SYNTHESISERS)}, got {list(self.synthesisers)}")


def forge(clips: list[Clip], out: Path, settings: ForgeSettings = ForgeSettings()) -> list[Clip]:
    """Write forged clips and `manifest.jsonl` to the directory `out`. Calling again with the same input resumes."""
    noise_paths, room_paths = _find_recordings(settings.noise), _find_recordings(settings.rooms)
    vocoder_paths = find_neural_vocoders(settings.vocoders and settings.vocoders.absolute(), settings.synthesisers)
    voice_paths = _download_voices(settings)
    resources = RenderResources(settings.clean_share, noise_paths, room_paths, voice_paths, vocoder_paths)
    available_names = {*VOCODERS, *vocoder_paths, *[PIPER] * bool(voice_paths)}
    synthesisers = [name for name in settings.synthesisers or SYNTHESISERS if name in available_names]
    analysis_jobs = [(clip,) for clip in clips if clip.split != manifest.UNUSED]
    inputs = list(filter(None, _run_parallel(analyze_clip, analysis_jobs, "analysing", settings.workers)))
    if skipped_count := len(analysis_jobs) - len(inputs):
        logger.warning("Skipped %d clips that are silent or have less than 0.5 s of speech.", skipped_count)
    clip_directory = out.absolute() / _compute_run_fingerprint(inputs, resources, settings)

    render_jobs = []
    splits = _group_by_split(inputs)
    max_split_size = max(map(len, splits))
    for index, split in enumerate(splits):
        clip_count = round(settings.count * len(split) / max_split_size) if settings.count else len(split)
        planner = Planner(split, synthesisers, settings.seam_share, np.random.default_rng([settings.seed, index]))
        for plan in planner.plan_clips(max(clip_count, 3), int(settings.max_seconds * SAMPLE_RATE) // STEP_SAMPLES):
            path = clip_directory / f"{index}-{plan.group:06d}-{plan.label}.flac"
            render_jobs.append((plan, resources, (settings.seed, index, plan.group + 1), path))
    forged_clips = _run_parallel(_ensure_clip, render_jobs, "forging", settings.workers)
    manifest.write(out / "manifest.jsonl", forged_clips)
    return forged_clips


def _ensure_clip(plan: ClipPlan, resources: RenderResources, seed: Sequence[int], path: Path) -> Clip:
    row_path = path.with_suffix(".jsonl")  # Written last, so it marks the clip as complete.
    if "hifigan" in resources.vocoder_paths:
        import_module("torch")  # joblib restarts a worker whose memory grows after its first job
    if not (row_path.exists() and path.exists()):
        samples, clip = render_clip(plan, resources, seed, path)
        with write_atomically(path) as temporary_path:
            write_audio(temporary_path, samples)
        manifest.write(row_path, [clip])
    return manifest.read(row_path)[0]


def _run_parallel(function: Callable[..., T], jobs: Sequence[Any], title: str, worker_count: int | None) -> list[T]:
    results = Parallel(worker_count or -1, return_as="generator")(delayed(function)(*job) for job in jobs)
    with warnings.catch_warnings():
        # Loading a voice triggers joblib's memory leak detection, which restarts the worker without losing jobs.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        return list(tqdm(results, title, len(jobs), unit="clip", disable=None))


def _group_by_split(inputs: Sequence[AnalyzedClip]) -> list[list[AnalyzedClip]]:
    if not inputs:
        raise DataError("the manifest has no clips with enough speech to forge from")
    splits = group_by(inputs, lambda analyzed: analyzed.clip.split)
    for name, split in splits.items():
        if not any(analyzed.clip.label == "real" for analyzed in split):
            raise DataError(f"{f'split {name!r}' if name else 'the manifest'} has no real speech to forge from")
    return list(splits.values())


def _find_recordings(directory: Path | None) -> list[Path]:
    paths = [Path(path) for path in find_audio_files(directory.absolute())] if directory else []
    if directory and not paths:
        raise DataError(f"{directory}: expected a directory that contains audio files")
    return paths


def _download_voices(settings: ForgeSettings) -> list[Path]:
    if PIPER not in (settings.synthesisers or SYNTHESISERS):
        return []
    try:
        if not find_spec("piper"):
            raise ModelError(f"Piper (GPL) is not installed: {format_install_hint('tts')}")
        return [tts.download_voice(name) for name in tts.VOICES]
    except ModelError as error:
        if settings.synthesisers:
            raise
        logger.warning("Forging without text-to-speech. %s", error)
        return []


def _compute_run_fingerprint(inputs: list[AnalyzedClip], resources: RenderResources, settings: ForgeSettings) -> str:
    """Hash everything that affects the output, so that a run never reuses clips from other inputs or settings."""
    clips = [replace(analyzed.clip, audio=Path(analyzed.checksum)) for analyzed in inputs]
    noises, rooms = (
        list(map(compute_recording_fingerprint, paths)) for paths in (resources.noise_paths, resources.room_paths)
    )
    weights = list(map(hash_file, chain(resources.voice_paths, *resources.vocoder_paths.values())))
    settings = replace(settings, workers=None, noise=None, rooms=None, vocoders=None)
    return compute_fingerprint(settings, clips, noises, rooms, weights)[:12]
