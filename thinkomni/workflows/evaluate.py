"""Evaluate a model on the clips of a manifest."""

import logging
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.audio.io import SAMPLE_RATE, AudioSource, read_audio
from thinkomni.detector import Detector
from thinkomni.errors import AnswerError, AudioError, DataError
from thinkomni.inference.decision import Judge
from thinkomni.manifest import SPLIT_ALIASES, Clip
from thinkomni.profile import Mode
from thinkomni.result import Result
from thinkomni.text.answer import LABELS
from thinkomni.utils.assets import DEFAULT_BUNDLE
from thinkomni.utils.iterables import sample_balanced
from thinkomni.utils.parsing import error_location
from thinkomni.utils.progress import tqdm
from thinkomni.utils.result_journal import ResultJournal, open_result_journal
from thinkomni.workflows.evaluate_predictions import parse_result, to_saved_row, write_scores
from thinkomni.workflows.evaluate_report import EvaluationReport
from thinkomni.workflows.evaluate_score import (
    NO_ANSWER_RESULT,
    Results,
    build_clip_records,
    compare_results,
    get_answered_mask,
    score,
    summarize_system,
)

logger = logging.getLogger(__name__)

ScreenFunction = Callable[..., Result]
"""`Detector.screen` with its options bound. It takes a path, or 16 kHz samples and their `sample_rate`."""


def select_clips(
    clips: Sequence[Clip], split: str | None = None, limit: int | None = None, seed: int = 0
) -> list[Clip]:
    """Return the clips of `split` in manifest order, or a class-balanced random sample of `limit` of them."""
    candidates = [clip for clip in clips if not split or clip.split == SPLIT_ALIASES.get(split.lower(), split)]
    if not candidates:
        names = ", ".join(sorted({clip.split for clip in clips if clip.split})) or "none"
        raise DataError(f"split '{split}' has no clips; the manifest's splits are: {names}")
    order = random.Random(seed).sample(range(len(candidates)), len(candidates))
    indices = sample_balanced(order, lambda index: candidates[index].label, limit, LABELS)
    return [candidates[index] for index in sorted(indices)]


def predict_with_bundle(
    clips: Sequence[Clip],
    bundle: Path | None,
    device: str,
    mode: Mode | None,
    judge: Judge,
    channel: str | None,
    seed: int,
    journal_path: Path | None,
    threshold: float | None = None,
) -> list[Result | None]:
    """Screen `clips` after degrading them with `channel`, if given. Resume from `journal_path`, if given."""
    detector = Detector(bundle, device, threshold)
    screen: ScreenFunction = partial(detector.screen, sample_rate=SAMPLE_RATE, mode=mode, judge=judge)
    options: dict[str, Any] = {"device": device, "mode": mode, "judge": judge, "channel": channel, "seed": seed}
    if threshold is not None:  # the default is omitted, so that stored headers still match
        options["threshold"] = threshold
    model_directory = bundle or DEFAULT_BUNDLE
    model_ids = (
        (compute_model_fingerprint(model_directory), _get_legacy_model_id(model_directory)) if journal_path else ()
    )
    headers = [{"model": model_id} | options for model_id in model_ids]
    return predict_clips(clips, _add_channel(screen, channel, seed) if channel else screen, journal_path, headers)


def predict_clips(
    clips: Sequence[Clip], screen: ScreenFunction, journal_path: Path | None, headers: Sequence[dict[str, Any]]
) -> list[Result | None]:
    """Resume from `journal_path`, if given. `headers` has the settings, then the same as 0.3.1 stored them."""
    keys = {"label", "error"}
    with open_result_journal(journal_path, keys, headers[0], headers) if journal_path else nullcontext() as journal:
        predict = partial(_predict_or_resume, journal) if journal else predict_clip
        return [predict(clip, screen) for clip in tqdm(clips, "evaluate", unit=" clips", disable=None)]


def predict_clip(clip: Clip, screen: ScreenFunction) -> Result | None:
    """Return None if the audio is unreadable, and `NO_ANSWER_RESULT` if the model fails on it."""
    try:
        if clip.channel is None:
            result = screen(clip.audio)
        else:
            result = screen(read_audio(clip.audio, clip.channel), sample_rate=SAMPLE_RATE)
    except AudioError as error:
        logger.warning("warning: %s", error)
        return None
    except AnswerError as error:
        logger.warning("warning: %s: %s", clip.audio, error)
        return NO_ANSWER_RESULT
    for warning in result.warnings:
        logger.warning("warning: %s: %s", clip.audio, warning)
    return replace(result, audio=str(clip.audio))


def _predict_or_resume(journal: ResultJournal, clip: Clip, screen: ScreenFunction) -> Result | None:
    key = journal.compute_key(str(clip.audio), clip.channel)
    if row := journal.find_result(key):
        with error_location(f"the saved result of {key.name}"):
            return parse_result(row)
    result = predict_clip(clip, screen)
    error_row = {"audio": key.name, "error": f"{key.name}: cannot be read as audio"}
    journal.add_result(key, to_saved_row(key.name, result) if result else error_row)
    return result


def build_report(
    clips: Sequence[Clip],
    results: Results,
    baseline: Results | None,
    rounds: int,
    seed: int,
    by: Sequence[str] = (),
    systems: Mapping[str, Results] | None = None,
) -> EvaluationReport:
    """`by` names manifest columns to group by. `systems` has the results to compare side by side, by name."""
    if all(result in (None, NO_ANSWER_RESULT) for result in results):
        raise DataError(f"all {len(clips)} clips failed, so there is nothing to score")
    if failure_count := results.count(None):
        logger.warning("warning: %d of %d clips have no result and count as predicted real", failure_count, len(clips))
    if incomplete_count := sum(not result.complete for result in results if result):
        logger.warning("warning: %d of %d clips have audio that was not examined", incomplete_count, len(clips))
    report = score(clips, results, rounds, seed, by=by)
    if systems:
        report["systems"] = {name: summarize_system(clips, items, rounds, seed) for name, items in systems.items()}
    if baseline:
        report["difference"] = compare_results(clips, results, baseline, rounds, seed)
    return report


def write_outputs(
    clips: Sequence[Clip], systems: Mapping[str, Results], plot_directory: Path | None, score_directory: Path | None
) -> None:
    """The score files describe the first of `systems`. The plots omit any other system that has no scores."""
    records = {name: build_clip_records(clips, results) for name, results in systems.items()}
    first_records = next(iter(records.values()))
    if np.isnan(first_records["score"]).any():
        raise DataError("--plots and --scores require a score for every prediction")
    if plot_directory:
        from thinkomni.workflows.evaluate_plots import write_plots

        for name in [name for name, items in records.items() if np.isnan(items["score"]).any()]:
            logger.warning("warning: %s is not plotted, because some of its predictions have no score", name)
            del records[name]
        write_plots(plot_directory, {name: items[get_answered_mask(items)] for name, items in records.items()})
    if score_directory:
        is_answered = get_answered_mask(first_records)
        write_scores(score_directory, list(compress(clips, is_answered)), first_records["score"][is_answered])


def _get_legacy_model_id(bundle: Path) -> str:
    """Return the `model` that releases up to 0.3.1 wrote in a `--save` header."""
    files = [file for pattern in ("*.onnx", "*.safetensors", "bundle.json") for file in bundle.rglob(pattern)]
    return f"{bundle.resolve()} {max((file.stat().st_mtime_ns for file in files), default=0)}"


def _add_channel(screen: ScreenFunction, channel: str, seed: int) -> ScreenFunction:
    from thinkomni.data.channel import CONDITIONS

    if channel not in CONDITIONS:
        raise DataError(f"unknown channel '{channel}'; choose from {', '.join(CONDITIONS)}")

    def screen_degraded(source: AudioSource | np.ndarray, sample_rate: int = SAMPLE_RATE) -> Result:
        samples = source if isinstance(source, np.ndarray) else read_audio(source)
        # Seeding with the samples' checksum gives a clip the same noise in any order, subset or resumed run.
        rng = np.random.default_rng([seed, zlib.crc32(samples.tobytes())])
        return screen(CONDITIONS[channel](samples, rng), sample_rate=sample_rate)

    return screen_degraded
