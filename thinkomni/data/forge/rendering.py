"""Render the audio and the manifest row of one planned clip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.data import tts
from thinkomni.data.channel import apply_random_channel, apply_source_codec, set_level
from thinkomni.data.forge.analysis import AnalyzedClip
from thinkomni.data.forge.planning import PIPER, ClipPlan
from thinkomni.data.neural_vocoders import NEURAL_VOCODERS
from thinkomni.data.signal_processing import STEP_SAMPLES, compute_rms
from thinkomni.data.splice import match_acoustics, splice
from thinkomni.data.vocoders import VOCODERS
from thinkomni.manifest import Clip
from thinkomni.utils.intervals import clip_spans


@dataclass(frozen=True)
class RenderResources:
    clean_fraction: float
    noise_paths: Sequence[Path]
    room_paths: Sequence[Path]
    voice_paths: Sequence[Path]
    vocoder_paths: Mapping[str, Sequence[Path]]  # the weight files of each neural vocoder


def _read_crop(analyzed: AnalyzedClip, start: int, step_count: int) -> np.ndarray:
    # Wrap around, because the lag of an aligned fake can move the crop slightly out of bounds.
    indices = np.arange(start * STEP_SAMPLES, (start + step_count) * STEP_SAMPLES)
    return analyzed.clip.read_samples().take(indices, mode="wrap")


def _synthesize_speech(
    synthesiser: str, reference: np.ndarray, host_path: Path, model_path: Path | None, rng: np.random.Generator
) -> np.ndarray:
    """Return fake speech with the length and level of `reference`, and the codec of the file at `host_path`."""
    if model_path is None:
        speech = VOCODERS[synthesiser](reference, rng)
    elif synthesiser == PIPER:
        speech = match_acoustics(tts.speak(model_path, len(reference), rng), reference, rng)
    else:
        speech = NEURAL_VOCODERS[synthesiser].resynthesize(set_level(reference, -24), model_path, rng)
    speech = apply_source_codec(set_level(speech, -26), host_path)
    return speech * (compute_rms(reference) / compute_rms(speech))


def render_clip(plan: ClipPlan, resources: RenderResources, seed: Sequence[int], path: Path) -> tuple[np.ndarray, Clip]:
    """Return the samples, and the `Clip` that describes them once saved at `path`. A plan group shares one `seed`."""
    rng = np.random.default_rng([*seed, *plan.label.encode()])
    host, synthesiser = plan.host.clip, plan.synthesiser
    samples = _read_crop(plan.host, plan.start, plan.step_count)
    offset, duration = plan.start * STEP_SAMPLES / SAMPLE_RATE, len(samples) / SAMPLE_RATE
    spans = [(0.0, duration)] if plan.label == "fake" else clip_spans(host.segments, offset, offset + duration)

    donor = None
    if plan.donor and plan.edit == "aligned":
        donor = _read_crop(plan.donor, plan.start + plan.lag, plan.step_count)
    elif plan.donor:
        donor_steps = min(plan.donor.step_count, 2 * plan.step_count)
        donor = _read_crop(plan.donor, plan.donor.sample_crop_start(donor_steps, rng), donor_steps)

    fake_clip = plan.donor.clip if plan.donor and plan.label == "partial" else host
    generator, family = (None, None) if plan.label == "real" else (fake_clip.generator, fake_clip.family)
    if synthesiser:
        model_path, generator, family = None, synthesiser, "vocoder"
        if synthesiser == PIPER:
            model_path = resources.voice_paths[rng.choice(len(tts.VOICES), p=list(tts.VOICES.values()))]
            generator, family = f"{PIPER}-{model_path.stem}", "tts"
        elif synthesiser in NEURAL_VOCODERS:
            model_path = resources.vocoder_paths[synthesiser][0].parent
        if plan.label == "partial":
            donor = samples
        else:
            samples = _synthesize_speech(synthesiser, samples, host.audio, model_path, rng)
        if donor is not None:
            donor = _synthesize_speech(synthesiser, donor, host.audio, model_path, rng)

    if plan.edit and donor is not None:
        samples, donor_spans = splice(samples, donor, plan.edit, rng)
        if plan.label == "partial":
            spans = donor_spans

    # Reseed without the label, so that every clip of the group gets the same channel and level.
    rng = np.random.default_rng(seed)
    level_dbfs, is_degraded = rng.uniform(-36, -20), bool(rng.random() >= resources.clean_fraction)
    if is_degraded:
        samples = apply_random_channel(set_level(samples, -26), rng, resources.noise_paths, resources.room_paths)
    return set_level(samples, level_dbfs), Clip(
        path,
        plan.label,
        duration,
        tuple((round(start, 4), round(end, 4)) for start, end in spans),
        source=host.source,
        generator=generator,
        family=family,
        speaker=host.speaker,
        language=host.language,
        split=host.split,
        extra={"edit": plan.edit, "degraded": is_degraded},
    )
