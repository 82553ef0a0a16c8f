"""Adapt a model to labelled recordings, export and calibrate it, and compare it with the initial model."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from itertools import compress
from pathlib import Path

from thinkomni import manifest
from thinkomni.artifacts.metadata import Bundle, Checkpoint, compute_model_fingerprint, require_empty_directory
from thinkomni.calibration.clips import select_calibration_clips
from thinkomni.data.forge import ForgeSettings
from thinkomni.data.neural_vocoders import find_neural_vocoders
from thinkomni.data.rationales.measured import annotate_clips
from thinkomni.data.vocoders import VOCODERS
from thinkomni.errors import DataError, ModelError
from thinkomni.export.bundle import ExportSettings, export_bundle
from thinkomni.manifest import TEST, TRAIN, VALIDATION, Clip
from thinkomni.model.checkpoint import read_trained_checkpoint
from thinkomni.model.devices import require_device
from thinkomni.profile import Profile
from thinkomni.train.adaptation import adapt_checkpoint
from thinkomni.utils.assets import PACKAGED_SPEECH
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.hashing import compute_fingerprint, hash_file
from thinkomni.utils.outputs import OutputFormat, check_output_file
from thinkomni.workflows.calibrate import calibrate_bundle
from thinkomni.workflows.evaluate import predict_with_bundle
from thinkomni.workflows.finetune_data import SIMULATED_SOURCE, prepare_clips
from thinkomni.workflows.finetune_report import (
    HELD_OUT,
    PACKAGED,
    SIMULATED,
    Comparison,
    format_comparisons,
    get_deciding_title,
)
from thinkomni.workflows.finetune_split import count_forged, split_calls

logger = logging.getLogger(__name__)

_STATE_FILE = "finetune.json"
_STATE_FORMAT = OutputFormat.from_header("the state file of finetune", r'\{"fingerprint": "\w+"\}')
_MIN_STEP_COUNT, _CLIPS_PER_STEP = 200, 2
_CLIPS_PER_THINKER_CLIP, _MAX_GPTQ_CLIPS = 4, 36


@dataclass(frozen=True)
class FinetuneSettings:
    checkpoint: Path
    bundle: Path | None = None  # exported from `checkpoint`; None selects a matching "bundle" beside it, if any
    fakes: Path | None = None
    vocoders: Path | None = None
    clips: int | None = None  # the number of forged training clips; None scales it with the recordings
    steps: int | None = None  # of the frame head; None scales it with the training clips
    false_alarm_rate: float | None = None
    cpu_only: bool = False
    device: str = "cpu"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (("clips", 3), ("steps", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise DataError(f"--{name} must be at least {minimum}, got {value}")
        if self.false_alarm_rate is not None and not 0 < self.false_alarm_rate < 1:
            raise DataError(f"--false-alarm-rate must be between 0 and 1, got {self.false_alarm_rate:g}")


def finetune_model(clips: Sequence[Clip], output_directory: Path, settings: FinetuneSettings) -> str:
    """Write `output_directory / "bundle"`, and return the report. Calling again with the same input resumes."""
    root = output_directory.absolute()
    settings, profile = _resolve_model(settings)
    require_device(settings.device)
    fakes = _read_fakes(settings.fakes) if settings.fakes else []
    vocoder_paths = find_neural_vocoders(settings.vocoders, None)
    calls = split_calls(clips, settings.false_alarm_rate, settings.seed)
    logger.info("%s", manifest.format_summary(calls))
    if not (fakes or vocoder_paths or count_forged(calls, TRAIN)):
        logger.warning("warning: without --fakes or --vocoders, the only forgeries are from signal-processing vocoders")
    weight_paths = [path for paths in vocoder_paths.values() for path in paths]
    fingerprint = _compute_run_fingerprint(calls, fakes, weight_paths, settings)
    _claim_directory(root, fingerprint)

    training_path, held_out_path = root / "train.jsonl", root / "held-out.jsonl"
    if not held_out_path.exists():
        manifest.write(root / "split.jsonl", calls)
        forge_settings = ForgeSettings(
            settings.clips, synthesisers=(*VOCODERS, *vocoder_paths), vocoders=settings.vocoders, seed=settings.seed
        )
        data = prepare_clips(calls, fakes, root / "clips", profile.window_s, forge_settings)
        manifest.write(training_path, _annotate_thinker_clips(data.training_clips, profile))
        manifest.write(
            held_out_path, [call for call in calls if call.split in (VALIDATION, TEST)] + data.simulated_clips
        )
    held_out_clips = manifest.read(held_out_path)
    if not (root / "bundle").exists():
        _build_bundle(manifest.read(training_path), held_out_clips, root, fingerprint, settings)
    comparisons = _compare_models([clip for clip in held_out_clips if clip.split == TEST], root, settings)
    outcome = comparisons[get_deciding_title(comparisons)].outcome
    report = {"outcome": outcome, "sets": {title: asdict(comparison) for title, comparison in comparisons.items()}}
    write_text_atomically(root / "report.json", json.dumps(report, indent=1) + "\n")
    return f"{format_comparisons(comparisons)}\nThe adapted bundle is {output_directory / 'bundle'}"


def _resolve_model(settings: FinetuneSettings) -> tuple[FinetuneSettings, Profile]:
    directory = Checkpoint.resolve_directory(settings.checkpoint)
    checkpoint = Checkpoint.load(directory)
    if not checkpoint.profile.has_frame_head:
        raise ModelError(f"{directory}: has no frame head, which finetune adapts; use 'thinkomni train'")

    def is_export(bundle_directory: Path) -> bool:
        return Bundle.load(bundle_directory).provenance.get("fingerprint") == checkpoint.provenance.get("fingerprint")

    if settings.bundle and not is_export(settings.bundle):
        raise ModelError(f"{settings.bundle}: was not exported from {directory}")
    sibling = directory.absolute().with_name("bundle")
    bundle = settings.bundle or (sibling if Bundle.exists_in(sibling) and is_export(sibling) else None)
    return replace(settings, checkpoint=directory, bundle=bundle), checkpoint.profile


def _read_fakes(path: Path) -> list[Clip]:
    if not (fakes := [clip for clip in manifest.read(path) if clip.label == "fake" and clip.split in (TRAIN, None)]):
        raise DataError(f"{path}: --fakes requires clips labelled fake whose split is '{TRAIN}' or unset")
    return [replace(fake, split=None) for fake in fakes]


def _compute_run_fingerprint(
    calls: Sequence[Clip], fakes: Sequence[Clip], weight_paths: Sequence[Path], settings: FinetuneSettings
) -> str:
    """Raise `DataError` for a packaged clip, or for a recording that would leak into another split."""
    get_checksum = cache(hash_file)
    packaged_checksums = {hash_file(clip.audio) for clip in manifest.read(PACKAGED_SPEECH)}
    for clip in [*(call for call in calls if call.split == TRAIN), *fakes]:
        if get_checksum(clip.audio) in packaged_checksums:
            raise DataError(f"{clip.audio}: is a packaged clip, which the report needs as test data; remove its row")
    first_calls: dict[str, Clip] = {}
    for call in (call for call in calls if call.split in manifest.SPLITS):
        if (first := first_calls.setdefault(get_checksum(call.audio), call)).split != call.split:
            raise DataError(
                f"{call.audio} in '{call.split}' has the same audio as {first.audio} in '{first.split}'; "
                "remove one, or give both the same 'split'"
            )
    rows = [(clip, get_checksum(clip.audio)) for clip in (*calls, *fakes)]
    models = [compute_model_fingerprint(path) for path in (settings.checkpoint, settings.bundle) if path]
    options = replace(settings, checkpoint=Path(), bundle=None, fakes=None, vocoders=None)
    return compute_fingerprint(version("thinkomni"), rows, models, list(map(hash_file, weight_paths)), options)


def _claim_directory(root: Path, fingerprint: str) -> None:
    path, state = root / _STATE_FILE, json.dumps({"fingerprint": fingerprint})
    check_output_file(path, _STATE_FORMAT)
    if not path.exists():
        require_empty_directory(root)
        write_text_atomically(path, state)
    elif path.read_text("utf-8") != state:
        raise DataError(f"{root}: was built from other recordings, options or another model; pass a different --out")


def _select_thinker_clips(clips: Sequence[Clip]) -> list[Clip]:
    """The Thinker only has to follow the frame head, so a class-balanced sample is enough."""
    return select_calibration_clips(clips, max(len(clips) // _CLIPS_PER_THINKER_CLIP, 3))


def _annotate_thinker_clips(clips: Sequence[Clip], profile: Profile) -> list[Clip]:
    """Training on answers without rationales would make the Thinker forget how to write them."""
    selected = _select_thinker_clips(clips) if profile.rationale == "measured" else []
    annotated = {clip.audio: clip for clip in annotate_clips(selected)}
    return [annotated.get(clip.audio, clip) for clip in clips]


def _build_bundle(
    training_clips: Sequence[Clip],
    held_out_clips: Sequence[Clip],
    root: Path,
    fingerprint: str,
    settings: FinetuneSettings,
) -> None:
    checkpoint, uncalibrated = root / "checkpoint", root / "uncalibrated"
    thinker_clips = _select_thinker_clips(training_clips)
    if not checkpoint.exists():
        step_count = settings.steps or max(len(training_clips) // _CLIPS_PER_STEP, _MIN_STEP_COUNT)
        logger.info("adapting on %d clips for %d steps", len(training_clips), step_count)
        adapt_checkpoint(settings.checkpoint, training_clips, thinker_clips, root, fingerprint, step_count)
    shutil.rmtree(root / "cache", ignore_errors=True)
    if not uncalibrated.exists():
        logger.info("exporting")
        export_settings = ExportSettings(max_clips=_MAX_GPTQ_CLIPS, device=settings.device, cpu_only=settings.cpu_only)
        if settings.bundle:
            scheme = Bundle.load(settings.bundle).quantization.model_dump(exclude={"encoder_bits"})
            export_settings = replace(
                export_settings, encoders_from=settings.bundle, changed_graphs=("acoustic",), **scheme
            )
        export_bundle(read_trained_checkpoint(checkpoint), uncalibrated, thinker_clips, export_settings)
    logger.info("calibrating")
    validation_clips = [clip for clip in held_out_clips if clip.split == VALIDATION]
    rate, device = settings.false_alarm_rate, settings.device
    report = calibrate_bundle(validation_clips, uncalibrated, root / "bundle", rate, device=device, is_adapted=True)
    logger.info("%s", report.summary)
    shutil.rmtree(uncalibrated)


def _compare_models(test_clips: Sequence[Clip], root: Path, settings: FinetuneSettings) -> dict[str, Comparison]:
    logger.info("comparing with the initial model")
    clips = [*test_clips, *manifest.read(PACKAGED_SPEECH)]
    models = {"before": settings.bundle or settings.checkpoint, "after": root / "bundle"}
    before, after = (
        predict_with_bundle(clips, model, settings.device, None, "both", None, 0, root / f"{name}.jsonl")
        for name, model in models.items()
    )
    masks = {HELD_OUT: [clip.source != SIMULATED_SOURCE for clip in test_clips]}
    if not all(masks[HELD_OUT]):
        masks[SIMULATED] = [clip.source == SIMULATED_SOURCE or clip.label == "real" for clip in test_clips]
    masks[PACKAGED] = [index >= len(test_clips) for index in range(len(clips))]
    return {
        title: Comparison.compute(
            list(compress(clips, mask)), list(compress(before, mask)), list(compress(after, mask))
        )
        for title, mask in masks.items()
    }
