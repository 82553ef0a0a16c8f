"""Detection and localisation metrics. Higher scores mean forged, rates are fractions, and undefined values are NaN."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thinkomni.utils.intervals import Span, compute_iou

IOU_THRESHOLDS = np.arange(10, 20) / 20

Proposal = tuple[float, Span]
"""A predicted span, preceded by its confidence."""

Counts = np.ndarray | None
"""[..., clips]: each clip's bootstrap count (default: 1). Real clips come first if a metric takes both classes."""

MetricValue = Any
"""A float, or an array with one value per row of the counts."""

Statistic = Callable[[np.ndarray], ArrayLike]
"""Maps counts of shape [rounds, clips] to metric values of shape [..., rounds]."""

# ASVspoof 5: accepting a fake costs 10 times as much as rejecting real speech, and 5% of trials are fake.
_FALSE_ALARM_COST = 1.9
_MIN_PROBABILITY = 1e-12
_NORMAL_QUANTILE = 1.959964  # at 97.5%
_MAX_BATCH_ELEMENTS = 1 << 17  # a batch of bootstrap counts fits in the CPU cache


def ratio(parts: ArrayLike, wholes: ArrayLike, counts: Counts = None) -> MetricValue:
    """The sum of `parts` divided by the sum of `wholes`, each weighted by `counts`."""
    parts, wholes = np.broadcast_arrays(np.asarray(parts, float), np.asarray(wholes, float))
    counts = _resolve_counts(counts, len(parts))
    with np.errstate(invalid="ignore"):
        return (counts @ parts) / (counts @ wholes)


def mean(values: ArrayLike, counts: Counts = None) -> MetricValue:
    return ratio(np.ravel(values), 1, counts)


def error_curve(real_scores: ArrayLike, fake_scores: ArrayLike, counts: Counts = None) -> tuple[np.ndarray, np.ndarray]:
    """The false-alarm and miss rates at each distinct threshold, from the highest threshold to the lowest."""
    classes = _split_by_class(real_scores, fake_scores, counts)
    thresholds = np.unique(np.concatenate([scores for scores, _ in classes]))[::-1]
    if not all(len(scores) for scores, _ in classes) or np.isnan(thresholds[0]):
        undefined = np.full((*classes[0][1].shape[:-1], 1), math.nan)
        return undefined, undefined
    counts_below = []
    for scores, class_counts in classes:
        order = scores.argsort()
        totals = np.zeros((*class_counts.shape[:-1], len(scores) + 1), int)
        class_counts.take(order, -1).cumsum(-1, out=totals[..., 1:])
        counts_below.append(totals.take(np.append(len(scores), scores[order].searchsorted(thresholds)), -1))
    real, fake = counts_below
    return (real[..., :1] - real) / real[..., :1], fake / fake[..., :1]


def eer(real_scores: ArrayLike, fake_scores: ArrayLike, counts: Counts = None) -> MetricValue:
    """The mean of the two error rates where they are closest, as in ASVspoof. Tied scores share a threshold."""
    rates = error_curve(real_scores, fake_scores, counts)
    closest = np.abs(np.subtract(*rates)).argmin(-1, keepdims=True)
    return np.add(*(np.take_along_axis(rate, closest, -1) for rate in rates)).sum(-1) / 2


def min_dcf(real_scores: ArrayLike, fake_scores: ArrayLike, counts: Counts = None) -> MetricValue:
    """ASVspoof 5's normalised detection cost at the best threshold."""
    false_alarms, misses = error_curve(real_scores, fake_scores, counts)
    return (_FALSE_ALARM_COST * false_alarms + misses).min(-1)


def log_odds(probabilities: ArrayLike) -> np.ndarray:
    """The logit, finite even at 0 and 1. It is the log-likelihood ratio if the model is calibrated at equal priors."""
    bounded = np.clip(np.asarray(probabilities, np.float64), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return np.log(bounded) - np.log1p(-bounded)


def act_dcf(real_probabilities: ArrayLike, fake_probabilities: ArrayLike, counts: Counts = None) -> MetricValue:
    """ASVspoof 5's normalised detection cost at the Bayes threshold."""
    (real, real_counts), (fake, fake_counts) = _split_by_class(real_probabilities, fake_probabilities, counts)
    threshold = math.log(_FALSE_ALARM_COST)
    false_alarms = mean(np.heaviside(log_odds(real) - threshold, 0), real_counts)
    return _FALSE_ALARM_COST * false_alarms + mean(np.heaviside(threshold - log_odds(fake), 1), fake_counts)


def cllr(real_probabilities: ArrayLike, fake_probabilities: ArrayLike, counts: Counts = None) -> MetricValue:
    """The log loss in bits, with both classes weighted equally. A constant probability of 0.5 scores 1."""
    (real, real_counts), (fake, fake_counts) = _split_by_class(real_probabilities, fake_probabilities, counts)
    real_loss = mean(np.log1p(np.exp(log_odds(real))), real_counts)
    return (real_loss + mean(np.log1p(np.exp(-log_odds(fake))), fake_counts)) / (2 * math.log(2))


def weighted_f1(truth: ArrayLike, predicted: ArrayLike, counts: Counts = None) -> MetricValue:
    """The F1 of each class, weighted by its frequency in `truth`."""
    truth, predicted = np.asarray(truth), np.asarray(predicted)
    f1 = 0.0 if truth.size else math.nan
    for label in np.unique(truth):
        is_true, is_predicted = truth == label, predicted == label
        f1 += mean(is_true, counts) * ratio(2 * (is_true & is_predicted), 1.0 * is_true + is_predicted, counts)
    return f1


def localisation(truth: Sequence[Span], predicted: Sequence[Span]) -> float:
    """The fraction of the thresholds 0.5, 0.55 ... 0.95 that a clip's temporal IoU reaches."""
    return mean(round(compute_iou(truth, predicted), 9) >= IOU_THRESHOLDS)


def paper_map(correct: ArrayLike, localisations: ArrayLike, counts: Counts = None) -> MetricValue:
    """The paper's mAP: the mean `localisation` of correctly classified clips. Always predicting real scores 1."""
    return ratio(np.where(correct, localisations, 0.0), correct, counts)


def strict_map(correct: ArrayLike, localisations: ArrayLike, counts: Counts = None) -> MetricValue:
    """The mean `localisation` of all clips, with 0 for a misclassified clip."""
    return mean(np.where(correct, localisations, 0.0), counts)


def frame_eer(marks: Sequence[np.ndarray], scores: Sequence[np.ndarray], pool: int = 1) -> float:
    """The EER over all clips' frames, after max-pooling `marks` and `scores` in groups of `pool` frames."""
    forged, score = (
        np.concatenate([np.maximum.reduceat(frames, np.arange(0, len(frames), pool)) for frames in clips])
        for clips in (marks, scores)
    )
    return eer(score[~forged], score[forged])


def average_precision(truths: Sequence[Sequence[Span]], proposals: Sequence[Sequence[Proposal]], above: float) -> float:
    """The area under the precision envelope of all clips' proposals, where a match has an IoU greater than `above`."""
    span_count = sum(map(len, truths))
    true_positives: list[float] = []
    false_positives: list[float] = []
    for spans, candidates in zip(truths, proposals, strict=True):
        unmatched = sorted(candidates, reverse=True)
        for span in spans:
            if match := next((item for item in unmatched if _compute_proposal_iou(span, item) > above), None):
                unmatched.remove(match)
                true_positives.append(match[0])
        false_positives += [confidence for confidence, _ in unmatched]
    if not span_count:
        return math.nan
    # Proposals of equal confidence share a threshold, so the order of the clips does not matter.
    thresholds, hit_counts = np.unique(true_positives, return_counts=True)
    cumulative_hits = hit_counts[::-1].cumsum()[::-1]
    cumulative_errors = len(false_positives) - np.sort(false_positives).searchsorted(thresholds)
    precision = cumulative_hits / (cumulative_hits + cumulative_errors)
    return float(np.maximum.accumulate(precision) @ hit_counts / span_count)


def average_recall(truths: Sequence[Sequence[Span]], proposals: Sequence[Sequence[Proposal]], top: int) -> float:
    """The fraction of true spans matched by their clip's `top` proposals, averaged over IoU 0.5 to 0.95."""
    best_ious = [
        max((_compute_proposal_iou(span, item) for item in sorted(candidates, reverse=True)[:top]), default=0.0)
        for spans, candidates in zip(truths, proposals, strict=True)
        for span in spans
    ]
    return mean(np.greater.outer(best_ious, IOU_THRESHOLDS))


def _compute_proposal_iou(span: Span, proposal: Proposal) -> float:
    return round(compute_iou([span], [proposal[1]]), 9)


def binomial_interval(rate: float, trial_count: int) -> np.ndarray:
    """Return the 95% Wilson score interval of `rate`. Unlike a bootstrap interval, it has a width at 0 and 1."""
    if not trial_count:
        return np.full(2, math.nan)
    weight = _NORMAL_QUANTILE**2 / trial_count
    half_width = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
    return np.clip((rate + weight / 2 + np.array([-half_width, half_width])) / (1 + weight), 0, 1)


def bootstrap(statistic: Statistic, strata: ArrayLike, rounds: int = 1000, seed: int = 0) -> np.ndarray:
    """Return the [2, ...] bounds of each metric's 95% percentile interval, resampling within each of `strata`."""
    rng = np.random.default_rng(seed)
    _, classes, class_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    order, clip_count = classes.argsort(kind="stable"), len(classes)
    offsets, sizes = np.repeat(class_sizes.cumsum() - class_sizes, class_sizes), np.repeat(class_sizes, class_sizes)
    batches, batch_size = [], max(_MAX_BATCH_ELEMENTS // clip_count, 1)
    for start in range(0, rounds, batch_size):
        resamples = order[offsets + rng.integers(sizes, size=(min(batch_size, rounds - start), clip_count))]
        batches.append(statistic(np.array([np.bincount(indices, minlength=clip_count) for indices in resamples])))
    values = np.concatenate(batches, axis=-1)
    # nanquantile warns if a metric is NaN in every round.
    is_undefined = np.isnan(values).all(axis=-1, keepdims=True)
    bounds = np.nanquantile(np.where(is_undefined, 0.0, values), [0.025, 0.975], axis=-1, keepdims=True)
    return np.where(is_undefined, math.nan, bounds)[..., 0]


def paired_bootstrap(
    first: Statistic, second: Statistic, strata: ArrayLike, rounds: int = 1000, seed: int = 0
) -> np.ndarray:
    """Return the bootstrap interval of `first` minus `second`, both evaluated on the same resamples."""
    return bootstrap(lambda counts: np.subtract(first(counts), second(counts)), strata, rounds, seed)


def _resolve_counts(counts: Counts, clip_count: int) -> np.ndarray:
    return np.ones(clip_count, int) if counts is None else counts


def _split_by_class(real: ArrayLike, fake: ArrayLike, counts: Counts) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the scores and counts of the real clips, then those of the forged clips."""
    real, fake = np.ravel(real), np.ravel(fake)
    counts = _resolve_counts(counts, len(real) + len(fake))
    return [(real, counts[..., : len(real)]), (fake, counts[..., len(real) :])]
