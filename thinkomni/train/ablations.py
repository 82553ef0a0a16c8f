"""Profile overrides for `train --ablate`. Each disables one component of the method."""

from typing import Any

from thinkomni.profile import TokenWeights

ABLATIONS: dict[str, dict[str, Any]] = {
    "joint": {"training": {"stages": ["joint"]}},
    "concat": {"fusion": "concat"},
    "cross-entropy": {"training": {"token_weights": TokenWeights().model_dump(), "localization_weight": 0}},
    "no-localization-loss": {"training": {"localization_weight": 0}},
    "no-rationale": {"rationale": "none"},
    "no-filter": {},  # changes the clips' rationales, not the profile
    "no-frame-head": {"frame_head": False},
    "no-rationale-dropout": {"training": {"rationale_dropout": 0}},
}
