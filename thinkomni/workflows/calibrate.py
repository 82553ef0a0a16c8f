"""Score and threshold calibration of a bundle on labelled audio."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from thinkomni.artifacts.metadata import Bundle, compute_model_fingerprint, require_empty_directory
from thinkomni.calibration import alerts, scores, summary, thresholds
from thinkomni.calibration.recordings import ObservedRecording, observe_recording, read_blocks, to_scored_recordings
from thinkomni.calibration.scores import MIN_SAMPLES_PER_CLASS, Observation
from thinkomni.calibration.thresholds import ScoredRecording
from thinkomni.detector import Detector
from thinkomni.edge.engine import Engine
from thinkomni.errors import DataError, ModelError
from thinkomni.inference.decision import MIN_LONG_DURATION_S, Calibration, Judge
from thinkomni.manifest import VALIDATION, Clip
from thinkomni.profile import Mode
from thinkomni.utils.extras import format_install_hint
from thinkomni.utils.files import write_atomically
from thinkomni.utils.iterables import group_by
from thinkomni.utils.progress import tqdm
from thinkomni.workflows.evaluate_predictions import read_predictions

_JUDGE_TITLES: dict[Judge, str] = {"frames": "mode scan", "both": "other modes", "thinker": "the Thinker alone"}
# A stream scans each second about five times, so audio is streamed only until this many alerts are expected in it.
_MAX_EXPECTED_ALERTS = 12

_ScoresByJudge = dict[Judge, list[ScoredRecording]]


@dataclass(frozen=True)
class CalibrationOptions:
    """The options of `thinkomni calibrate`, other than the false-alarm target."""

    miss_rate: float = thresholds.DEFAULT_MISS_RATE
    stream_alerts_an_hour: float = alerts.DEFAULT_ALERTS_PER_HOUR
    conditions: tuple[str, ...] = ()  # keys of `thinkomni.data.channel.CONDITIONS`, or chains such as "a+b"
    rotate_conditions: bool = False
    mode: Mode | None = None
    predictions: Path | None = None

    def __post_init__(self) -> None:
        if not 0 < self.miss_rate < 1:
            raise DataError(f"--miss-rate must be between 0 and 1, got {self.miss_rate:g}")
        if not 0 < self.stream_alerts_an_hour < math.inf:
            raise DataError(f"--stream-alerts-an-hour must be positive, got {self.stream_alerts_an_hour:g}")
        if self.rotate_conditions and not self.conditions:
            raise DataError("--rotate-conditions requires --conditions")
        if self.conditions and self.predictions:
            raise DataError("--conditions requires running the model, so it cannot be combined with --predictions")
        if self.conditions:
            from thinkomni.data.channel import CONDITIONS

            if unknown := [name for name in "+".join(self.conditions).split("+") if name not in CONDITIONS]:
                raise DataError(f"unknown condition {unknown[0]!r}; choose from {', '.join(CONDITIONS)}")


@dataclass(frozen=True)
class CalibrationReport:
    calibration: Calibration
    summary: str


def select_validation_clips(clips: Sequence[Clip]) -> list[Clip]:
    """Return the validation split, or else the clips without a split. Scores of training clips are overconfident."""
    for split in (VALIDATION, None):
        if selected_clips := [clip for clip in clips if clip.split == split]:
            return selected_clips
    raise DataError(f"the manifest has no clips in the split '{VALIDATION}', and none without a split")


def resolve_false_alarm_rate(
    clips: Sequence[Clip], rate: float | None, count_per_hour: float | None, fits_weights: bool = True
) -> float | None:
    """Return the target false-alarm rate per recording, if any. Raise before inference if calibration cannot work."""
    real_durations = [clip.duration for clip in clips if clip.label == "real"]
    real_count, forged_count = len(real_durations), len(clips) - len(real_durations)
    if count_per_hour is not None and real_count:
        rate = count_per_hour * sum(real_durations) / 3600 / real_count
    if fits_weights and forged_count >= MIN_SAMPLES_PER_CLASS and not find_spec("sklearn"):
        raise ModelError(f"calibration on forged clips requires scikit-learn: {format_install_hint('calibrate')}")
    if rate is not None:
        if not 0 < rate < 1:
            raise DataError(f"the target false-alarm rate per recording must be between 0 and 1, got {rate:g}")
        thresholds.check_real_count(real_count, rate)
    elif min(real_count, forged_count) < MIN_SAMPLES_PER_CLASS:
        raise DataError(
            f"calibration requires {MIN_SAMPLES_PER_CLASS} real and {MIN_SAMPLES_PER_CLASS} forged clips, got "
            f"{real_count} and {forged_count}; with only real clips, pass --false-alarm-rate"
        )
    return rate


def calibrate_bundle(
    clips: Sequence[Clip],
    bundle: Path,
    output_directory: Path,
    false_alarm_rate: float | None = None,
    false_alarms_per_hour: float | None = None,
    device: str = "cpu",
    options: CalibrationOptions | None = None,
    is_adapted: bool = False,
) -> CalibrationReport:
    """Write a calibrated copy of `bundle`. With only real clips or with saved predictions, fit only the thresholds.

    `is_adapted` means that the model was trained for audio like `clips`, so its scores for other audio are unknown.
    """
    require_empty_directory(output_directory)
    metadata, options = Bundle.load(bundle), options or CalibrationOptions()
    if options.mode and options.mode not in metadata.profile.modes:
        raise ModelError(f"this model has no mode {options.mode!r}; it has {', '.join(metadata.profile.modes)}")
    rate = resolve_false_alarm_rate(clips, false_alarm_rate, false_alarms_per_hour, not options.predictions)

    if options.predictions:
        judge = _resolve_prediction_judge(options.predictions, options.mode, metadata)
        scores_by_judge = {judge: _read_scores(options.predictions, clips, bundle, metadata.calibration, judge)}
        fitted = _fit_thresholds(scores_by_judge, metadata.calibration, rate, options)
        notes = ["the other thresholds are unchanged, including the stream's"]
    else:
        engine = Detector(bundle, device).engine
        fitted, scores_by_judge = _fit_model(engine, clips, rate, options)
        notes = ["the thresholds of the other modes are unchanged"] if options.mode == "scan" else []
        if engine.profile.has_frame_head:
            if alert_fit := _fit_alerts(engine, fitted, clips, options.stream_alerts_an_hour):
                fitted = fitted.model_copy(update={"alert_threshold": alert_fit.threshold})
            notes.append(summary.describe_alerts(alert_fit, options.stream_alerts_an_hour))
    if is_adapted:
        rules = {
            judge: thresholds.disable_other_bandwidths(scored, fitted.rules[judge])
            for judge, scored in scores_by_judge.items()
        }
        fitted = fitted.model_copy(update={"rules": fitted.rules | rules})
    real_count = sum(clip.label == "real" for clip in clips)
    fitted_on = f"{real_count} real and {len(clips) - real_count} forged recordings"
    fitted = fitted.model_copy(update={"fitted_on": fitted_on})

    with write_atomically(output_directory) as staging_directory:
        for name in metadata.files:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle / name, staging_directory / name)
        metadata.model_copy(update={"calibration": fitted}).save(staging_directory)
    lines = [f"{output_directory}: fitted on {fitted_on}"]
    for judge, scored in scores_by_judge.items():
        if judge != "thinker" or len(scores_by_judge) == 1:
            table = summary.describe_thresholds(
                scored, fitted.rules[judge], rate or thresholds.DEFAULT_FALSE_ALARM_RATE
            )
            lines += [f"{_JUDGE_TITLES[judge]}, on these recordings:", *(f"  {line}" for line in table)]
    return CalibrationReport(fitted, "\n".join(lines + notes))


def _fit_model(
    engine: Engine, clips: Sequence[Clip], rate: float | None, options: CalibrationOptions
) -> tuple[Calibration, _ScoresByJudge]:
    judges: list[Judge] = ["frames", "thinker", "both"] if engine.profile.has_frame_head else ["thinker"]
    judges = ["frames"] if options.mode == "scan" else judges
    with tempfile.TemporaryFile() as spool:
        recordings = [
            observe_recording(
                engine, clips[index], index, read_blocks(clips[index], condition, index), "thinker" in judges, spool
            )
            for index, condition in tqdm(list(_plan_passes(clips, options)), "calibrating", unit="clip", disable=None)
        ]
        # A few forged clips can have many windows and simulated copies, but too little variety to fit weights.
        forged_count = sum(clip.label != "real" for clip in clips)
        has_enough_forged = forged_count >= MIN_SAMPLES_PER_CLASS
        has_few_clips = min(forged_count, len(clips) - forged_count) < scores.MIN_REWEIGHTING_CLIPS
        rescale_only = has_few_clips and engine.calibration.fitted_on is not None
        fitting_set = [recording for recording in recordings if has_enough_forged or not recording.is_forged]
        if not (observations := _list_observations(fitting_set)):
            raise DataError(f"none of the {len(clips)} clips contains speech")
        engine.calibration = fitted = scores.fit_calibration(observations, engine.calibration, judges, rescale_only)
        for recording in tqdm(recordings, "rescoring spans", unit="clip", disable=None):
            recording.rescore_spans(engine, spool)
    observations, rules = _list_observations(fitting_set), dict(fitted.rules)
    for judge in set(judges) - {"thinker"}:
        rules[judge] = scores.fit_span_weight(observations, rules[judge])
    weighted = fitted.model_copy(update={"rules": rules})

    def compute_scores(calibration: Calibration, judge: Judge, may_skip: bool = False) -> list[ScoredRecording]:
        return [score for recording in recordings for score in recording.compute_scores(calibration, judge, may_skip)]

    scores_by_judge = {judge: compute_scores(weighted, judge) for judge in judges}
    if "both" in judges:
        # `clearly_real` depends on the thresholds, which must then also hold for the windows that `cascade` skips.
        cascade = scores.fit_cascade(observations, _fit_thresholds(scores_by_judge, weighted, rate, options))
        weighted = weighted.model_copy(update={"clearly_real": cascade.clearly_real})
        scores_by_judge["both"] = compute_scores(weighted, "both", may_skip=True)
    return _fit_thresholds(scores_by_judge, weighted, rate, options), scores_by_judge


def _plan_passes(clips: Sequence[Clip], options: CalibrationOptions) -> Iterator[tuple[int, str | None]]:
    """Yield the clip index and the simulated condition of each pass. None is the audio as it was recorded."""
    conditions = [None, *(name for name in options.conditions if name != "clean")]
    # Rotating within each group gives every condition the same class proportions.
    groups = group_by(range(len(clips)), lambda index: (clips[index].label, _is_long(clips[index])))
    for (_, is_long), indices in groups.items():
        for position, index in enumerate(indices):
            if not options.rotate_conditions or len(conditions) == 1:
                selected = conditions
            elif is_long:
                selected = [None, conditions[1 + position % (len(conditions) - 1)]]
            else:
                selected = [conditions[position % len(conditions)]]
            yield from ((index, condition) for condition in selected)


def _fit_thresholds(
    scores_by_judge: _ScoresByJudge, calibration: Calibration, rate: float | None, options: CalibrationOptions
) -> Calibration:
    rules = dict(calibration.rules)
    for judge, scored in scores_by_judge.items():
        if all(recording.is_forged for recording in scored):
            raise DataError("none of the real recordings has a score, since they contain no speech")
        rules[judge] = thresholds.fit_thresholds(scored, rules[judge], rate, options.miss_rate)
    return calibration.model_copy(update={"rules": rules})


def _fit_alerts(
    engine: Engine, calibration: Calibration, clips: Sequence[Clip], alerts_per_hour: float
) -> alerts.AlertFit | None:
    engine.calibration = calibration.model_copy(update={"alert_threshold": None})
    logs: list[alerts.ScanLog] = []
    long_clips = [clip for clip in clips if clip.label == "real" and _is_long(clip)]
    for clip in tqdm(long_clips, "streaming", unit="clip", disable=None):
        if sum(log.duration for log in logs) / 3600 * alerts_per_hour < _MAX_EXPECTED_ALERTS:
            logs.append(alerts.record_scans(engine, read_blocks(clip)))
    return alerts.fit_alert_threshold(logs, alerts_per_hour) if any(log.duration for log in logs) else None


def _resolve_prediction_judge(path: Path, mode: Mode | None, metadata: Bundle) -> Judge:
    """Use the mode and judge in the header that `evaluate --save` writes, or else `mode`."""
    with path.open("rb") as file:
        first_line = file.readline()
    try:
        header = dict(json.loads(first_line)["settings"])
    except (ValueError, KeyError, TypeError):
        header = {"mode": mode}
    if mode and (mode == "scan") != (header.get("mode") == "scan"):
        raise DataError(f"{path}: was saved with --mode {header.get('mode') or 'cascade'}, got --mode {mode}")
    if header.get("judge") == "thinker" or not metadata.profile.has_frame_head:
        return "thinker"
    return "frames" if header.get("judge") == "frames" or header.get("mode") == "scan" else "both"


def _read_scores(
    path: Path, clips: Sequence[Clip], bundle: Path, calibration: Calibration, judge: Judge
) -> list[ScoredRecording]:
    fingerprint, scored = compute_model_fingerprint(bundle), []
    for index, (clip, result) in enumerate(zip(clips, read_predictions(path, clips), strict=True)):
        if result is None:
            raise DataError(f"{path}: has no prediction for {clip.audio}")
        if result.score is None:
            continue
        if result.model != fingerprint:
            raise DataError(f"{path}: was not saved from {bundle} by this release; run 'thinkomni evaluate' again")
        channel_scores = [
            (item.condition, item.score) for item in result.channels if item.condition and item.score is not None
        ]
        if len(set(channel_scores)) > 1 and not calibration.rules[judge].conditions:
            raise DataError(f"{path}: {bundle} pools the channels of {clip.audio}; calibrate without --predictions")
        if result.condition and (clip.channel is not None or not channel_scores):
            channel_scores = [(result.condition, result.score)]
        scored += to_scored_recordings(index, clip.label != "real", result.duration, channel_scores)
    return scored


def _is_long(clip: Clip) -> bool:
    return clip.duration >= MIN_LONG_DURATION_S


def _list_observations(recordings: Sequence[ObservedRecording]) -> list[Observation]:
    return [observation for recording in recordings for observation in recording.observations.values()]
