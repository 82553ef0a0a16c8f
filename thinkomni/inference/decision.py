"""The decision rule: maps one window's frame head and Thinker logits to a probability, a label and forged spans."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from thinkomni.audio.condition import DEFAULT_CONDITION, Condition
from thinkomni.profile import Settings
from thinkomni.text.answer import Label
from thinkomni.utils.intervals import FRAME_S, Span, find_runs, merge_spans

Judge = Literal["both", "frames", "thinker"]

# A constant, three frame logit statistics, the Thinker's two log-odds, and a comb head's two window-level logits.
FEATURES = ("bias", "frames_mean", "frames_peak", "frames_floor", "thinker_forged", "thinker_whole", "summary", "comb")
JUDGE_COLUMNS: dict[Judge, list[int]] = {"frames": [1, 2, 3, 6, 7], "thinker": [4, 5], "both": [1, 2, 3, 4, 5, 6, 7]}
_FORMAT_1_FEATURE_COUNT = 6

# The columns of a frame head's logits. Only a comb head has the last three.
FORGED, BOUNDARY, SUMMARY, COMB, LOCAL = range(5)

MIN_SPAN_S = 0.1
MIN_LONG_DURATION_S = 20.0  # a longer recording has more windows in which a false alarm can occur
_FEATURE_SMOOTHING_FRAMES = 15
_SPAN_SMOOTHING_FRAMES = 5
_MAX_LOGIT = 12.0


def sigmoid(logit: float | np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(np.asarray(logit) / 2)


def _smooth_logits(logits: np.ndarray, kernel_size: int) -> np.ndarray:
    return np.convolve(np.pad(logits, kernel_size // 2, mode="edge"), np.full(kernel_size, 1 / kernel_size), "valid")


def get_local_logits(head_logits: np.ndarray) -> np.ndarray:
    """Return the logits for localisation. A comb head's FORGED column has window-level terms, which blur edges."""
    return head_logits[:, LOCAL if head_logits.shape[1] > LOCAL else FORGED]


def build_feature_vector(head_logits: np.ndarray | None, label_logits: np.ndarray | None) -> np.ndarray:
    """Return FEATURES from `head_logits`, [speech frames, columns], and `label_logits`. A None input gives zeros."""
    features = np.eye(len(FEATURES))[0]
    if head_logits is not None:
        smoothed = _smooth_logits(head_logits[:, FORGED], _FEATURE_SMOOTHING_FRAMES)
        features[1:4] = smoothed.mean(), smoothed.max(), np.quantile(smoothed, 0.2)
        if head_logits.shape[1] > COMB:
            features[6:] = head_logits[:, [SUMMARY, COMB]].mean(axis=0)
    if label_logits is not None:
        real, fake, partial = label_logits
        features[4:6] = np.logaddexp(fake, partial) - real, fake - partial
    return features.clip(-_MAX_LOGIT, _MAX_LOGIT)


@dataclass(frozen=True)
class Classification:
    label: Label
    logit: float  # log-odds that any part of the window is forged
    is_fully_fake: bool  # conditional on the window being forged
    is_inconclusive: bool = False  # the label is then "real", since the window has no forged spans

    @property
    def probability(self) -> float:
        return float(sigmoid(self.logit))


class Thresholds(NamedTuple):
    real: float  # a lower score is real
    forged: float  # this score or a higher one is forged; never below `real`

    def is_inconclusive(self, score: float) -> bool:
        return self.real <= score < self.forged


class ConditionThresholds(Settings):
    """The thresholds that were fitted for one channel condition."""

    forged: float = Field(ge=0, le=1)
    real: float | None = Field(default=None, ge=0, le=1)  # None disables `inconclusive`, and 0 disables `real`
    long_forged: float = Field(default=0, ge=0, le=1)  # a lower bound on `forged`, from MIN_LONG_DURATION_S


class DecisionRule(Settings):
    """Weights over FEATURES of two logistic models: real or `forged`, and if forged, partial or `whole`."""

    forged: tuple[float, ...] = Field(min_length=len(FEATURES), max_length=len(FEATURES))
    whole: tuple[float, ...] = Field(min_length=len(FEATURES), max_length=len(FEATURES))
    threshold: float = Field(default=0.5, ge=0, le=1)
    # The weight of `EncodedWindow.span_logit`. The default is not serialised, so stored fingerprints do not change.
    span_weight: float = Field(default=1.0, ge=0, allow_inf_nan=False, exclude_if=lambda weight: weight == 1)
    # Replaces `threshold`, unless it is empty.
    conditions: dict[Condition, ConditionThresholds] = Field(default={}, exclude_if=lambda conditions: not conditions)

    @field_validator("forged", "whole", mode="before")
    @classmethod
    def _pad_format_1_weights(cls, weights: Any) -> Any:
        is_format_1 = isinstance(weights, list | tuple) and len(weights) == _FORMAT_1_FEATURE_COUNT
        return [*weights, 0, 0] if is_format_1 else weights

    def get_thresholds(self, condition: Condition, duration: float = 0.0) -> Thresholds:
        """Return the thresholds for a recording of `duration` seconds, or by default for one window."""
        if not self.conditions:
            return Thresholds(self.threshold, self.threshold)
        fitted = self.conditions.get(condition) or ConditionThresholds(forged=self.threshold, real=0)
        forged = max(fitted.forged, fitted.long_forged if duration >= MIN_LONG_DURATION_S else 0)
        return Thresholds(forged if fitted.real is None else min(fitted.real, forged), forged)

    def override_threshold(self, threshold: float) -> "DecisionRule":
        """Return this rule with `threshold` as the minimum score of a forgery in every condition."""
        conditions = {
            condition: ConditionThresholds(forged=threshold, real=fitted.real)
            for condition, fitted in self.conditions.items()
        }
        return self.model_copy(update={"threshold": threshold, "conditions": conditions})

    def classify(
        self, features: np.ndarray, span_logit: float = 0.0, condition: Condition = DEFAULT_CONDITION
    ) -> Classification:
        logit = float(features @ self.forged) + self.span_weight * span_logit
        is_fully_fake = bool(features @ self.whole > 0)
        score, thresholds = float(sigmoid(logit)), self.get_thresholds(condition)
        label: Label = ("fake" if is_fully_fake else "partial") if score >= thresholds.forged else "real"
        return Classification(label, logit, is_fully_fake, thresholds.is_inconclusive(score))


class Calibration(Settings):
    """Score and threshold calibration. The defaults use the raw logits; `thinkomni calibrate` fits them to data."""

    rules: dict[Judge, DecisionRule] = {
        "frames": DecisionRule(forged=(0, 0, 1, 0, 0, 0, 0, 0), whole=(0, 0, 0, 1, 0, 0, 0, 0)),
        "thinker": DecisionRule(forged=(0, 0, 0, 0, 1, 0, 0, 0), whole=(0, 0, 0, 0, 0, 1, 0, 0)),
        "both": DecisionRule(forged=(0, 0, 0.5, 0, 0.5, 0, 0, 0), whole=(0, 0, 0, 0.5, 0, 0.5, 0, 0)),
    }
    clearly_real: float = 0.2  # `cascade` skips the Thinker if the frame head's probability is below this
    frame_logit: float = 0.0  # threshold for forged frames within a `partial` window
    spans_from: Literal["frames", "thinker"] = "frames"
    fitted_on: str | None = None
    # The minimum frame head score of a stream alert. If None, every forged window raises an alert.
    alert_threshold: float | None = Field(default=None, ge=0, le=1, exclude_if=lambda threshold: threshold is None)

    def classify(
        self, judge: Judge, features: np.ndarray, span_logit: float, condition: Condition = DEFAULT_CONDITION
    ) -> Classification:
        """Span rescoring uses the frame head, so it does not apply to `judge="thinker"`."""
        return self.rules[judge].classify(features, 0.0 if judge == "thinker" else span_logit, condition)


def find_forged_spans(frame_logits: np.ndarray, threshold: float, duration: float) -> list[Span]:
    """Localise the forgery in a window classified as `partial`. Always return at least one span."""
    smoothed = _smooth_logits(frame_logits, _SPAN_SMOOTHING_FRAMES)
    # A weak forgery may not reach `threshold`, so cap it midway between the peak and the background level.
    threshold = min(threshold, (smoothed.max() + min(np.median(smoothed), threshold)) / 2, smoothed.max())
    frame_times = [*(round(index * FRAME_S, 2) for index in range(len(smoothed))), duration]
    runs = find_runs(smoothed >= threshold)
    spans = merge_spans(((frame_times[start], frame_times[end]) for start, end in runs), gap=MIN_SPAN_S)
    min_duration = min(MIN_SPAN_S, max(end - start for start, end in spans))
    return [(start, end) for start, end in spans if end - start >= min_duration]
