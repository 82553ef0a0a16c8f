"""The server's resource limits. Each field is also an option of `thinkomni serve`."""

import math
from dataclasses import dataclass, field

from thinkomni.errors import ThinkOmniError


@dataclass(frozen=True)
class Limits:
    max_upload_mb: float = field(default=100.0, metadata={"help": "maximum request size"})
    max_seconds: float = field(default=3600.0, metadata={"help": "maximum decoded duration of an upload or stream"})
    workers: int = field(default=2, metadata={"help": "uploads screened concurrently"})
    queue: int = field(default=64, metadata={"help": "maximum queued uploads; further ones get status 429"})
    max_streams: int = field(default=4, metadata={"help": "maximum concurrent streams"})
    timeout: float = field(default=120.0, metadata={"help": "upload timeout and stream idle timeout, in seconds"})

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            comparison = ">=" if name in ("queue", "max_streams") else ">"
            if not (0 < value < math.inf or (value == 0 and comparison == ">=")):
                raise ThinkOmniError(f"--{name.replace('_', '-')} must be finite and {comparison} 0, got {value}")

    @property
    def max_upload_bytes(self) -> float:
        return self.max_upload_mb * 1e6
