"""Compute the evaluation report from clips and their results."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np

from thinkomni import metrics
from thinkomni.manifest import Clip
from thinkomni.result import Result, ResultLabel
from thinkomni.text.answer import LABELS
from thinkomni.utils.intervals import FRAME_S, to_frame_mask
from thinkomni.utils.iterables import group_by
from thinkomni.workflows.evaluate_groups import get_group_names
from thinkomni.workflows.evaluate_report import (
    COST_METRICS,
    FAILED,
    FORGED_LABELS,
    GROUP_METRICS,
    NO_ANSWER,
    PREDICTED_LABELS,
    SYSTEM_METRICS,
    ClipMetrics,
    EvaluationReport,
    GroupReport,
    Metric,
)
from thinkomni.workflows.evaluate_thresholds import count_errors_by_threshold, list_wrong_clips

BOOTSTRAP_ROUNDS = 500

Results = Sequence[Result | None]
"""One result per clip; None if its audio is unreadable, and `NO_ANSWER_RESULT` if the model failed."""

NO_ANSWER_RESULT = Result("", 0.0, cast(ResultLabel, NO_ANSWER), None)

_REAL, _FAKE, _PARTIAL, _INCONCLUSIVE = range(len(PREDICTED_LABELS))
_NO_PREDICTION = -1
_EER_LABELS = {"eer": (_FAKE, _PARTIAL), "eer_fake": (_FAKE,), "eer_partial": (_PARTIAL,)}
_RECORD_FIELDS = [
    *((name, int) for name in ("label", "predicted", "correct", "claim_count", "confirmed_count")),
    *((name, float) for name in ("score", "localisation")),
]

_MetricFunction = Callable[[np.ndarray, np.ndarray], metrics.MetricValue]
"""Takes the clip records and their bootstrap counts."""


def get_answered_mask(records: np.ndarray) -> np.ndarray:
    return records["predicted"] != _NO_PREDICTION


def _find_indices(records: np.ndarray, *labels: int) -> np.ndarray:
    """Return the indices of the clips that have one of `labels` and a prediction."""
    return np.flatnonzero(np.isin(records["label"], labels) & get_answered_mask(records))


def _restrict_to(metric: _MetricFunction, *labels: int) -> _MetricFunction:
    return lambda records, counts: metric(records[indices := _find_indices(records, *labels)], counts.take(indices, -1))


def _compare_real_with(metric: Callable[..., metrics.MetricValue], *labels: int) -> _MetricFunction:
    def compute_metric(records: np.ndarray, counts: np.ndarray) -> metrics.MetricValue:
        real, forged = _find_indices(records, _REAL), _find_indices(records, *labels)
        return metric(records["score"][real], records["score"][forged], counts.take(np.append(real, forged), -1))

    return compute_metric


def _compute_strict_map(records: np.ndarray, counts: np.ndarray) -> metrics.MetricValue:
    return metrics.strict_map(records["correct"], records["localisation"], counts)


def _compute_partial_strict_map(records: np.ndarray, counts: np.ndarray) -> metrics.MetricValue:
    return _compute_strict_map(records[is_partial := records["label"] == _PARTIAL], counts[..., is_partial])


def _count_clips(records: np.ndarray, labels: Sequence[int]) -> int:
    return len(_find_indices(records, *labels))


def _count_smaller_class(records: np.ndarray, labels: Sequence[int]) -> int:
    return min(_count_clips(records, [_REAL]), _count_clips(records, labels))


def _measure_predictions(*predicted_labels: int) -> _MetricFunction:
    return lambda records, counts: metrics.mean(np.isin(records["predicted"], predicted_labels), counts)


# For each rate: the predicted labels that it counts, and the true labels of the clips that it covers.
_RATE_LABELS = {
    "miss": ((_REAL,), (_FAKE, _PARTIAL)),
    "false_alarm": ((_FAKE, _PARTIAL), (_REAL,)),
    "inconclusive": ((_INCONCLUSIVE,), (_REAL, _FAKE, _PARTIAL)),
    **{f"inconclusive_{label}": ((_INCONCLUSIVE,), (index,)) for index, label in enumerate(LABELS)},
}

# In the order of the report. `paper_map` ignores misclassified clips, so it follows the metrics that count them.
_CLIP_METRICS: dict[str, _MetricFunction] = {
    **{name: _restrict_to(_measure_predictions(*counted), *labels) for name, (counted, labels) in _RATE_LABELS.items()},
    "accuracy": lambda records, counts: metrics.mean(records["correct"], counts),
    "f1": lambda records, counts: metrics.weighted_f1(records["label"], records["predicted"], counts),
    "strict_map": _compute_strict_map,
    "strict_map_partial": _compute_partial_strict_map,
    "paper_map": lambda records, counts: metrics.paper_map(records["correct"], records["localisation"], counts),
    **{name: _compare_real_with(metrics.eer, *labels) for name, labels in _EER_LABELS.items()},
    **{name: _compare_real_with(getattr(metrics, name), _FAKE, _PARTIAL) for name in COST_METRICS},
    "faithfulness": lambda records, counts: metrics.ratio(records["confirmed_count"], records["claim_count"], counts),
}

_BINOMIAL_METRICS = (*_RATE_LABELS, "accuracy")
# The number of trials behind each rate, for its binomial interval.
_TRIAL_COUNTS: dict[str, Callable[[np.ndarray], int]] = {
    **{name: partial(_count_clips, labels=labels) for name, (_, labels) in _RATE_LABELS.items()},
    **dict.fromkeys(("accuracy", "f1", "strict_map"), len),
    "strict_map_partial": lambda records: np.sum(records["label"] == _PARTIAL),
    "paper_map": lambda records: records["correct"].sum(),
    **{name: partial(_count_smaller_class, labels=labels) for name, labels in _EER_LABELS.items()},
    "faithfulness": lambda records: records["claim_count"].sum(),
}


def score(
    clips: Sequence[Clip],
    results: Results,
    rounds: int = BOOTSTRAP_ROUNDS,
    seed: int = 0,
    groups: bool = True,
    by: Sequence[str] = (),
) -> EvaluationReport:
    """Compute every metric. `rounds=0` omits the intervals, and `by` names more manifest columns to group by.

    `groups=False` omits the groups, the thresholds and the list of wrong clips.

    An inconclusive clip counts as misclassified, but not as a miss or a false alarm, and keeps its score.
    A clip that failed, had no speech or was too short counts as predicted real with score 0. A clip without an
    answer from the model counts as misclassified, and is left out of the error rates and of the metrics of scores.
    """
    records = build_clip_records(clips, results)
    label_counts = Counter(result.label if result else FAILED for result in results)
    confusion = Counter(zip(records["label"].tolist(), records["predicted"].tolist(), strict=True))
    report = _summarize_records(records, tuple(_CLIP_METRICS), rounds, seed)
    has_scores = not np.isnan(records["score"]).any()
    report |= _compute_segment_metrics(clips, results, has_scores)
    report["claims"] = int(records["claim_count"].sum())
    report["unjudged"] = {reason: label_counts[reason] for reason in ("no_speech", "too_short", FAILED)}
    if label_counts[NO_ANSWER]:
        report["unjudged"][NO_ANSWER] = label_counts[NO_ANSWER]
    predicted_labels = PREDICTED_LABELS if _INCONCLUSIVE in records["predicted"] else LABELS
    report["confusion"] = {
        label: {predicted: confusion[row, column] for column, predicted in enumerate(predicted_labels)}
        for row, label in enumerate(LABELS)
    }
    if groups:
        summarize = partial(_summarize_groups, records, rounds=rounds, seed=seed)
        generators = [None if clip.label == "real" else clip.generator for clip in clips]
        report["by_source"] = summarize([clip.source for clip in clips])
        report["by_generator"] = summarize(generators, shares_real_clips=True)
        report["by_condition"] = summarize([result.condition if result else None for result in results])
        report["by"] = {column: summarize(get_group_names(clips, column), shares_real_clips=True) for column in by}
        answered = records[is_answered := get_answered_mask(records)]
        outcomes = answered["label"] == _REAL, answered["score"], list(compress(results, is_answered))
        report["thresholds"] = count_errors_by_threshold(*outcomes, has_intervals=rounds > 0) if has_scores else []
        report["wrong"] = list_wrong_clips(clips, results)
    return cast(EvaluationReport, report)


def summarize_system(clips: Sequence[Clip], results: Results, rounds: int, seed: int) -> GroupReport:
    """Return the `SYSTEM_METRICS` of `results`."""
    return cast(GroupReport, _summarize_records(build_clip_records(clips, results), SYSTEM_METRICS, rounds, seed))


def _summarize_groups(
    records: np.ndarray, names: Sequence[str | None], rounds: int, seed: int, shares_real_clips: bool = False
) -> dict[str, dict[str, Any]]:
    """With `shares_real_clips`, the EER of a group that has no real clips compares it with all real clips."""
    indices, real_records = group_by(range(len(names)), names.__getitem__), records[records["label"] == _REAL]
    reports = {}
    for name in sorted(filter(None, indices)):
        group = records[indices[name]]
        needs_real_clips = shares_real_clips and _REAL not in group["label"]
        reports[name] = _summarize_records(
            group, GROUP_METRICS, rounds, seed, real_records if needs_real_clips else None
        )
    return reports


def compare_results(
    clips: Sequence[Clip], first: Results, second: Results, rounds: int = BOOTSTRAP_ROUNDS, seed: int = 0
) -> ClipMetrics:
    """Return each clip-level metric of `first` minus that of `second`, with paired bootstrap intervals."""
    names = tuple(_CLIP_METRICS)
    records = build_clip_records(clips, first), build_clip_records(clips, second)
    statistics = _make_statistic(records[0], names), _make_statistic(records[1], names)
    bounds = metrics.paired_bootstrap(*statistics, records[0]["label"], rounds, seed) if rounds else None
    counts = np.ones(len(clips), int)
    return cast(ClipMetrics, _round_metrics(names, np.subtract(statistics[0](counts), statistics[1](counts)), bounds))


def build_clip_records(clips: Sequence[Clip], results: Results) -> np.ndarray:
    """Return a structured array of `_RECORD_FIELDS`. Every `score` is NaN if any classified clip lacks one."""
    rows = []
    for clip, result in zip(clips, results, strict=True):
        localisation = metrics.localisation(clip.segments, [span for _, span in _get_proposals(clip, result)])
        label, predicted, claims, clip_score = LABELS.index(clip.label), _REAL, tuple[bool, ...](), 0.0
        if result and result.label in PREDICTED_LABELS:
            predicted, claims = PREDICTED_LABELS.index(result.label), result.claims
            clip_score = math.nan if result.score is None else result.score
        elif result == NO_ANSWER_RESULT:
            predicted = _NO_PREDICTION
        rows.append((label, predicted, label == predicted, len(claims), sum(claims), clip_score, localisation))
    records = np.array(rows, _RECORD_FIELDS)
    if np.isnan(records["score"]).any():
        records["score"] = math.nan
    return records


def _get_proposals(clip: Clip, result: Result | None) -> list[metrics.Proposal]:
    if not result or result.label not in FORGED_LABELS:
        return []
    if result.label == "fake" and not result.segments:
        return [(1.0 if result.score is None else result.score, (0.0, clip.duration))]
    return [(segment.score, (segment.start, segment.end)) for segment in result.segments]


def _make_statistic(records: np.ndarray, names: Sequence[str], group_size: int | None = None) -> metrics.Statistic:
    """Records after the first `group_size` are outside the group, and count only in the EER."""
    return lambda counts: [
        _CLIP_METRICS[name](*((records, counts) if name == "eer" else (records[:group_size], counts[..., :group_size])))
        for name in names
    ]


def _summarize_records(
    group: np.ndarray, names: Sequence[str], rounds: int, seed: int, real_records: np.ndarray | None = None
) -> dict[str, Any]:
    """`real_records` supplies the real class for the EER of a group that has only forged clips."""
    records = group if real_records is None else np.concatenate([group, real_records])
    statistic = _make_statistic(records, names, len(group))
    values, bounds = np.asarray(statistic(np.ones(len(records), int))), None
    if rounds:
        bounds = metrics.bootstrap(statistic, records["label"], rounds, seed)
        for index, name in enumerate(names):
            # If all clips of each class have the same outcome, so do all resamples, and the bootstrap has no width.
            if name in _BINOMIAL_METRICS or math.isclose(*bounds[:, index], abs_tol=1e-9):
                trial_count = 0 if name in COST_METRICS else _TRIAL_COUNTS[name](records if name == "eer" else group)
                bounds[:, index] = metrics.binomial_interval(values[index], trial_count)
    return {"clips": len(group)} | _round_metrics(names, values, bounds)


def _round_metrics(names: Sequence[str], values: np.ndarray, bounds: np.ndarray | None) -> dict[str, Any]:
    pairs = zip(names, () if bounds is None else bounds.T, strict=False)
    intervals = {name: [_round_metric(name, end) for end in pair] for name, pair in pairs if not np.isnan(pair).any()}
    return dict(zip(names, map(_round_metric, names, values), strict=True)) | {"intervals": intervals}


def _round_metric(name: str, value: float) -> Metric:
    if math.isnan(value):
        return None
    return round(float(value), 4) if name in COST_METRICS else round(100 * float(value), 2)


def _compute_segment_metrics(clips: Sequence[Clip], results: Results, has_scores: bool) -> dict[str, Metric]:
    spans = [clip.segments for clip in clips]
    proposals = list(map(_get_proposals, clips, results))
    masks = [to_frame_mask(clip.segments, max(math.ceil(round(clip.duration / FRAME_S, 6)), 1)) for clip in clips]
    scores = list(map(_get_frame_scores, results, proposals, map(len, masks)))
    is_answered = [result != NO_ANSWER_RESULT for result in results]
    masks, scores = list(compress(masks, is_answered)), list(compress(scores, is_answered))
    has_scores &= any(is_answered)
    values = {
        f"frame_eer_{ms}ms": metrics.frame_eer(masks, scores, round(ms / 1000 / FRAME_S)) if has_scores else math.nan
        for ms in (20, 160)
    }
    values |= {f"ap@{iou}": metrics.average_precision(spans, proposals, iou) for iou in (0.5, 0.75, 0.9, 0.95)}
    values |= {f"ar@{top_k}": metrics.average_recall(spans, proposals, top_k) for top_k in (1, 5, 10, 20, 50)}
    return {name: _round_metric(name, value) for name, value in values.items()}


def _get_frame_scores(result: Result | None, proposals: list[metrics.Proposal], frame_count: int) -> np.ndarray:
    """Return the model's frame scores, edge-padded to `frame_count`, or else the scores of `proposals`."""
    if result and result.label in PREDICTED_LABELS and result.frames is not None and len(result.frames):
        return result.frames[np.minimum(np.arange(frame_count), len(result.frames) - 1)]
    scores = np.zeros(frame_count, np.float32)
    for confidence, span in sorted(proposals):
        scores[to_frame_mask([span], frame_count)] = confidence
    return scores
