"""The options of a layer study."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ProbeOptions:
    encoder: str = "microsoft/wavlm-base"
    device: str = "cpu"
    tolerance: float = 1.0  # in percentage points of development EER
    tsne_layers: Sequence[int] = ()
    seed: int = 0
