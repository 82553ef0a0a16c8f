"""The evaluation report's schema, which docs/evaluation.md defines key by key."""

from typing import NotRequired, TypedDict

from thinkomni.text.answer import LABELS

INCONCLUSIVE = "inconclusive"
FORGED_LABELS = LABELS[1:]
PREDICTED_LABELS = (*LABELS, INCONCLUSIVE)  # the labels of a result that has a score
GROUP_METRICS = ("miss", "false_alarm", INCONCLUSIVE, "accuracy", "strict_map", "eer")
SYSTEM_METRICS = (*GROUP_METRICS, "eer_fake", "eer_partial", "min_dcf")
COST_METRICS = ("min_dcf", "act_dcf", "cllr")
NO_ANSWER = "no_answer"  # the key in `unjudged`, and in an error row, for a clip on which the model failed
FAILED = "failed"  # the key in `unjudged` for a clip that is unreadable or has no prediction
ERROR_KINDS = ("miss", "false_alarm", "wrong_class", NO_ANSWER)

Metric = float | None
"""A percentage, except for `COST_METRICS`. None if the metric is undefined for the clips."""


class _CommonMetrics(TypedDict):
    accuracy: Metric
    strict_map: Metric
    eer: Metric
    false_alarm: Metric
    miss: Metric
    inconclusive: Metric
    intervals: dict[str, list[float]]


class GroupReport(_CommonMetrics):
    clips: int


class ClipMetrics(_CommonMetrics):
    inconclusive_real: Metric
    inconclusive_fake: Metric
    inconclusive_partial: Metric
    f1: Metric
    paper_map: Metric
    strict_map_partial: Metric
    eer_fake: Metric
    eer_partial: Metric
    min_dcf: Metric
    act_dcf: Metric
    cllr: Metric
    faithfulness: Metric


class ThresholdRow(TypedDict):
    threshold: float
    current: bool
    false_alarm_count: int
    miss_count: int
    inconclusive_count: int
    false_alarm: Metric
    miss: Metric
    intervals: dict[str, list[float]]


class WrongClip(TypedDict):
    kind: str  # one of `ERROR_KINDS`
    audio: str
    channel: int | None
    label: str
    predicted: str
    score: float | None


# Keys that are not identifiers require the functional syntax.
_Precision = TypedDict("_Precision", {"ap@0.5": Metric, "ap@0.75": Metric, "ap@0.9": Metric, "ap@0.95": Metric})
_Recall = TypedDict("_Recall", {"ar@1": Metric, "ar@5": Metric, "ar@10": Metric, "ar@20": Metric, "ar@50": Metric})


class EvaluationReport(GroupReport, ClipMetrics, _Precision, _Recall):
    frame_eer_20ms: Metric
    frame_eer_160ms: Metric
    claims: int
    unjudged: dict[str, int]
    confusion: dict[str, dict[str, int]]
    by_source: NotRequired[dict[str, GroupReport]]
    by_generator: NotRequired[dict[str, GroupReport]]
    by_condition: NotRequired[dict[str, GroupReport]]
    by: NotRequired[dict[str, dict[str, GroupReport]]]
    thresholds: NotRequired[list[ThresholdRow]]
    wrong: NotRequired[list[WrongClip]]
    systems: NotRequired[dict[str, GroupReport]]  # each has `SYSTEM_METRICS`
    difference: NotRequired[ClipMetrics]
