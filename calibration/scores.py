"""Probability calibration: fits the rules that map raw model outputs to scores and spans."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from thinkomni import metrics
from thinkomni.audio.condition import DEFAULT_CONDITION, Condition
from thinkomni.inference import decision
from thinkomni.inference.decision import FEATURES, JUDGE_COLUMNS, Calibration, Classification, DecisionRule, Judge
from thinkomni.text.answer import Label
from thinkomni.utils.intervals import Span

MIN_SAMPLES_PER_CLASS = 10
MIN_REWEIGHTING_CLIPS = 50  # per class; weights that are fitted on fewer can rank other audio in reverse
CASCADE_MISS_RATE = 0.01  # fraction of the full model's true positives for which `cascade` may skip the Thinker
_FRAME_LOGIT_CANDIDATES = np.arange(-3, 4.01, 0.25)
_SPAN_WEIGHT_CANDIDATES = np.arange(61) / 20


@dataclass(frozen=True)
class Observation:
    """One window's ground truth and the model's outputs for it."""

    label: Label
    spans: tuple[Span, ...]
    duration: float
    features: np.ndarray
    local_logits: np.ndarray | None
    thinker_spans: tuple[Span, ...]
    span_logit: float = 0.0
    condition: Condition = DEFAULT_CONDITION

    def classify(self, calibration: Calibration, judge: Judge) -> Classification:
        """Classify the window as screening would with `calibration`."""
        return calibration.classify(judge, self.features, self.span_logit, self.condition)


def fit_calibration(
    windows: Sequence[Observation], initial: Calibration, judges: Sequence[Judge], rescale_only: bool = False
) -> Calibration:
    """Fit the decision rules and span settings. Any with too few `windows` of a class keeps its value in `initial`.

    With `rescale_only`, each rule of `initial` gets a new scale and bias, and so keeps its ranking.
    """
    features = np.stack([window.features for window in windows])
    labels = np.array([window.label for window in windows])
    is_forged, rules = labels != "real", dict(initial.rules)
    fit_weights = partial(_fit_logistic, rescale_only=rescale_only)
    for judge in judges:
        rule = rules[judge]
        if forged_weights := fit_weights(features, is_forged, judge, rule.forged):
            span_weight = rule.span_weight if rescale_only else 1.0
            rules[judge] = DecisionRule(forged=forged_weights, whole=rule.whole, span_weight=span_weight)
        if fully_fake_weights := fit_weights(features[is_forged], labels[is_forged] == "fake", judge, rule.whole):
            rules[judge] = rules[judge].model_copy(update={"whole": fully_fake_weights})
    fitted = initial.model_copy(update={"rules": rules})
    edited = [window for window in windows if window.label == "partial"]
    return _fit_spans(edited, fitted) if "frames" in judges and len(edited) >= MIN_SAMPLES_PER_CLASS else fitted


def fit_span_weight(windows: Sequence[Observation], rule: DecisionRule) -> DecisionRule:
    """Fit `span_weight` by logistic regression. The other weights determine the span logits, so they stay fixed."""
    is_forged = np.array([window.label != "real" for window in windows])
    span_logits = np.array([window.span_logit for window in windows])
    if min(is_forged.sum(), (~is_forged).sum()) < MIN_SAMPLES_PER_CLASS or not span_logits.any():
        return rule
    logits = np.array([window.features @ rule.forged for window in windows])
    signs, class_weights = np.where(is_forged, -1, 1), 0.5 / np.where(is_forged, is_forged.mean(), 1 - is_forged.mean())

    def compute_loss(weight: float) -> float:
        # The last term is a standard normal prior around the current weight, since few windows may have a span.
        losses = np.logaddexp(0, signs * (logits + weight * span_logits))
        return class_weights @ losses + (weight - rule.span_weight) ** 2 / 2

    return rule.model_copy(update={"span_weight": min(_SPAN_WEIGHT_CANDIDATES.tolist(), key=compute_loss)})


def fit_cascade(windows: Sequence[Observation], calibration: Calibration) -> Calibration:
    """Fit `clearly_real`, the frame head score below which `cascade` skips the Thinker."""
    forged = [(window, window.classify(calibration, "both")) for window in windows if window.label != "real"]
    true_positives = [window for window, result in forged if result.label != "real" or result.is_inconclusive]
    if len(true_positives) < MIN_SAMPLES_PER_CLASS:
        return calibration
    scores = decision.sigmoid(np.array([window.classify(calibration, "frames").logit for window in true_positives]))
    return calibration.model_copy(update={"clearly_real": float(np.quantile(scores, CASCADE_MISS_RATE))})


def _fit_logistic(
    features: np.ndarray, is_positive: np.ndarray, judge: Judge, initial_weights: tuple[float, ...], rescale_only: bool
) -> tuple[float, ...] | None:
    if min(is_positive.sum(), (~is_positive).sum()) < MIN_SAMPLES_PER_CLASS:
        return None
    from sklearn.linear_model import LogisticRegression

    # Balanced class weights make the probability independent of the manifest's class proportions.
    model = LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
    if rescale_only:
        model.set_params(C=1).fit((features @ initial_weights)[:, None], is_positive)
        if (scale := model.coef_.item()) <= 0:
            return initial_weights
        weights = scale * np.array(initial_weights)
    else:
        weights = np.zeros(len(FEATURES))
        weights[JUDGE_COLUMNS[judge]] = model.fit(features[:, JUDGE_COLUMNS[judge]], is_positive).coef_[0]
    weights[0] += model.intercept_[0]
    return tuple(weights.tolist())


def _fit_spans(windows: Sequence[Observation], calibration: Calibration) -> Calibration:
    def score_spans(logit: float, prefer_thinker: bool = False) -> float:
        def predict_spans(window: Observation) -> Sequence[Span]:
            assert window.local_logits is not None
            thinker_spans = window.thinker_spans if prefer_thinker else ()
            return thinker_spans or decision.find_forged_spans(window.local_logits, logit, window.duration)

        return metrics.mean([metrics.localisation(window.spans, predict_spans(window)) for window in windows])

    logit = max(sorted(_FRAME_LOGIT_CANDIDATES.tolist(), key=abs), key=score_spans)
    source = "thinker" if score_spans(logit, prefer_thinker=True) > score_spans(logit) else "frames"
    return calibration.model_copy(update={"frame_logit": logit, "spans_from": source})
