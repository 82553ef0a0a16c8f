"""Device check and dtype selection for the unquantised model."""

import psutil
import torch

from thinkomni.errors import ModelError
from thinkomni.model.network import ThinkOmni
from thinkomni.profile import Profile

_MEMORY_SAFETY_FACTOR = 1.25


def require_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        reason = "detects no CUDA device" if torch.version.cuda else "was built without CUDA"
        raise ModelError(f"cannot use cuda: torch {torch.__version__} {reason}")


def select_dtype(profile: Profile, device: str) -> torch.dtype:
    """Return float16 on CUDA. On a CPU, return float32 if the weights fit in memory, and otherwise bfloat16."""
    require_device(device)
    if device == "cuda":
        return torch.float16
    min_gib = 2 * sum(parameter.numel() for parameter in ThinkOmni(profile).parameters()) / 2**30  # in 16 bits
    free_gib = psutil.virtual_memory().available / 2**30
    if min_gib > free_gib:
        raise ModelError(f"the float model requires {min_gib:.1f} GiB, {free_gib:.1f} GiB are free; use its bundle")
    return torch.float32 if 2 * min_gib * _MEMORY_SAFETY_FACTOR < free_gib else torch.bfloat16
