"""The schema of `probe.json`. Every EER is in percent, and a list of EERs has one value per probe."""

from typing import Any, TypedDict


class GroupEer(TypedDict):
    clips: int
    eer: list[float]


class SplitEers(TypedDict):
    overall: list[float]
    labels: dict[str, GroupEer]
    families: dict[str, GroupEer]
    attacks: dict[str, GroupEer]


class SubsetResult(TypedDict):
    layers: tuple[int, ...]
    development_eer: float
    evaluation_eer: float
    evaluation_eer_by_label: dict[str, float]


class SearchResult(TypedDict):
    method: str
    subsets: int
    seconds: float
    training_clips: int
    development_clips: int
    recommended: SubsetResult
    all_layers: SubsetResult
    best: list[SubsetResult]
    by_depth: list[SubsetResult]


class AlignmentResult(TypedDict):
    clips: int
    components: int
    chance: float  # expected squared correlation with an unrelated feature
    features: tuple[str, ...]
    squared_correlation: list[list[float]]  # [layers, features]
    pwcca: list[float]


class TsneRun(TypedDict):
    layer: int
    perplexity: int
    seed: int
    purity: float  # fraction of nearest neighbours with the same class
    points: list[list[float]]


class TsneResult(TypedDict):
    attacks: list[str | None]  # per clip; None for a real clip
    runs: list[TsneRun]


class StudyResult(TypedDict):
    options: dict[str, Any]
    cache: str
    layers: int
    clips: dict[str, dict[str, int]]
    penalty: float
    eer: dict[str, SplitEers]
    search: SearchResult
    alignment: AlignmentResult | None
    tsne: TsneResult
