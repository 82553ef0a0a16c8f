"""The clips of `finetune`: windows of the user's recordings, and forgeries that pass through the same channel."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from thinkomni.audio.channels import find_distinct_channels
from thinkomni.audio.io import SAMPLE_RATE, decode_blocks, write_audio
from thinkomni.audio.timeline import concatenate_blocks
from thinkomni.calibration.scores import MIN_SAMPLES_PER_CLASS
from thinkomni.data.call_channel import CallChannel
from thinkomni.data.forge import ForgeSettings, forge
from thinkomni.data.splice import match_acoustics
from thinkomni.data.split import split_clips
from thinkomni.edge.screening.window_encoding import split_at_pauses
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, TEST, TRAIN, VALIDATION, Clip
from thinkomni.text.answer import LABELS, Label
from thinkomni.utils.files import write_atomically
from thinkomni.utils.intervals import FRAME_S, clip_spans, get_total_duration
from thinkomni.utils.iterables import sample_balanced
from thinkomni.utils.progress import tqdm
from thinkomni.workflows.finetune_split import DEFAULT_SHARES, count_forged

logger = logging.getLogger(__name__)

SIMULATED_SOURCE = "finetune-simulation"
# A held-out split with fewer forged recordings gets simulated ones. Calibration needs enough in each condition.
MIN_FORGED_COUNTS = {VALIDATION: 2 * MIN_SAMPLES_PER_CLASS, TEST: 5}
SIMULATED_COUNT = 16
_MIN_WINDOW_S = 0.5
_MIN_CLIP_COUNT, _MAX_CLIP_COUNT = 300, 6000
_TRAINING_CLIP_S = 4.0  # the frame head trains on crops of 3.2 s, so longer clips would mostly add cost
_UNDEGRADED_SHARE = 0.6


@dataclass(frozen=True)
class TrainingData:
    training_clips: list[Clip]
    simulated_clips: list[Clip]  # fully fake, in the validation and test splits


def prepare_clips(
    calls: Sequence[Clip], fakes: Sequence[Clip], directory: Path, window_s: float, settings: ForgeSettings
) -> TrainingData:
    """Write the clips under `directory`. `fakes` is fake speech from any channel, and `calls` have splits."""
    splits = [TRAIN, *(split for split, count in MIN_FORGED_COUNTS.items() if count_forged(calls, split) < count)]
    windows, channels = cut_windows([call for call in calls if call.split in splits], directory / "windows", window_s)
    for split in splits:
        if not any(window.split == split and window.label == "real" for window in windows):
            raise DataError(f"the real recordings of the split '{split}' contain no speech")
    if fakes:
        shares = [DEFAULT_SHARES[split] * (split in splits) for split in SPLITS]
        fakes = split_clips(fakes, shares, settings.seed, by_generator=False)

    training_windows = [window for window in windows if window.split == TRAIN]
    clip_count = settings.count or min(max(2 * len(training_windows), _MIN_CLIP_COUNT), _MAX_CLIP_COUNT)
    training_settings = replace(settings, count=clip_count, max_seconds=_TRAINING_CLIP_S, clean_share=_UNDEGRADED_SHARE)
    held_out_settings = replace(
        settings, count=len(LABELS) * SIMULATED_COUNT, max_seconds=window_s, clean_share=1, seam_share=0
    )
    clips = {}
    for split in splits:
        logger.info("forging for the split '%s'", split)
        hosts = [window for window in windows if window.split == split]
        donors = [fake for fake in fakes if fake.split == split]
        split_settings = training_settings if split == TRAIN else held_out_settings
        rng = np.random.default_rng([settings.seed, SPLITS.index(split)])
        donors = _match_fakes(donors, hosts, split_settings.count, directory / "scratch" / split, window_s, rng)
        forged = forge(hosts + donors, directory / "scratch" / split, split_settings)
        forged = [clip for clip in forged if split == TRAIN or clip.label == "fake"]
        clips[split] = [_apply_channel(clip, channels[clip.source], directory / split, rng) for clip in forged]
    shutil.rmtree(directory / "scratch")
    simulated_clips = [replace(clip, source=SIMULATED_SOURCE) for split in splits[1:] for clip in clips[split]]
    return TrainingData(training_windows + clips[TRAIN], simulated_clips)


def cut_windows(
    calls: Sequence[Clip], directory: Path, window_s: float
) -> tuple[list[Clip], dict[str | None, CallChannel]]:
    """Write all speech in `calls` as labelled windows. Each window's `source` is the key of its measured channel."""
    windows: list[Clip] = []
    channels: dict[str | None, CallChannel] = {}
    for call_index, call in enumerate(tqdm(calls, "cutting windows", unit="recording", disable=None)):
        key, pieces = f"{call_index:06d}", list(_iter_speech(call, window_s))
        if not pieces:
            part = "the recording" if call.channel is None else f"channel {call.channel}"
            logger.warning("warning: %s: %s has no speech, and is not used for adaptation", call.audio, part)
            continue
        channels[key] = CallChannel.measure(call.audio, np.concatenate([samples for _, samples in pieces]))
        for index, (start, samples) in enumerate(pieces):
            duration = len(samples) / SAMPLE_RATE
            spans = clip_spans(call.segments, start, start + duration)
            label: Label = "partial" if spans else "real"
            if call.label == "fake" or get_total_duration(spans) > duration - FRAME_S:
                label, spans = "fake", [(0.0, duration)]
            path = _save_audio(directory / f"{key}-{index:05d}.flac", samples)
            generator = None if label == "real" else call.generator
            windows.append(Clip(path, label, duration, tuple(spans), key, generator, speaker=key, split=call.split))
    return windows, channels


def _iter_speech(call: Clip, window_s: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the start and samples of each window. As in screening, channels are separate and long pauses are cut."""
    if call.channel is None and call.label == "real" and (blocks := list(decode_blocks(call.audio).unmixed_blocks)):
        rows = [row for _, row in find_distinct_channels(concatenate_blocks(blocks))]
    else:
        rows = [call.read_samples()]
    for row in rows:
        start = 0
        for samples in np.array_split(row, math.ceil(len(row) / (window_s * SAMPLE_RATE))):
            for offset, region, _ in split_at_pauses(np.ascontiguousarray(samples), []):
                if len(region) >= _MIN_WINDOW_S * SAMPLE_RATE:
                    yield (start + offset) / SAMPLE_RATE, region
            start += len(samples)


def _match_fakes(
    fakes: Sequence[Clip],
    windows: Sequence[Clip],
    max_count: int | None,
    directory: Path,
    window_s: float,
    rng: np.random.Generator,
) -> list[Clip]:
    """Give a sample of `fakes` the long-term spectrum, the noise floor and the `source` of random real `windows`."""
    real_windows, matched = [window for window in windows if window.label == "real"], []
    shuffled = [fakes[index] for index in rng.permutation(len(fakes))]
    for index, fake in enumerate(sample_balanced(shuffled, lambda clip: clip.generator, max_count)):
        window = real_windows[rng.integers(len(real_windows))]
        samples = match_acoustics(fake.read_samples()[: round(window_s * SAMPLE_RATE)], window.read_samples(), rng)
        path, duration = _save_audio(directory / f"fake-{index:05d}.flac", samples), len(samples) / SAMPLE_RATE
        matched.append(
            Clip(path, "fake", duration, ((0.0, duration),), window.source, fake.generator, split=window.split)
        )
    return matched


def _apply_channel(clip: Clip, channel: CallChannel, directory: Path, rng: np.random.Generator) -> Clip:
    """Real clips pass through the channel again too, so that a second encoding does not predict the label."""
    return replace(clip, audio=_save_audio(directory / clip.audio.name, channel.apply(clip.read_samples(), rng)))


def _save_audio(path: Path, samples: np.ndarray) -> Path:
    with write_atomically(path) as temporary_path:
        write_audio(temporary_path, samples)
    return path
