"""The inputs and results of one variant's benchmark job. Each job runs in a separate process."""

import multiprocessing
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.errors import ModelError, reraise_as, summarize_error
from thinkomni.inference.decision import Calibration
from thinkomni.manifest import Clip
from thinkomni.profile import Mode, Profile
from thinkomni.result import Result
from thinkomni.text.draft_table import DraftTable
from thinkomni.utils.hashing import compute_fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class BenchmarkModel:
    """The model under test: a checkpoint, or a profile with random weights."""

    profile: Profile
    checkpoint: Path | None = None
    tokenizer: str = ""
    """The serialised tokenizer, used only with random weights."""

    def compute_digest(self) -> str:
        model_fingerprint = self.checkpoint and compute_model_fingerprint(self.checkpoint)
        return compute_fingerprint(self.profile, self.checkpoint, self.tokenizer, model_fingerprint)[:10]


@dataclass
class TimingCase:
    duration_s: float
    samples: np.ndarray
    forced_tokens: dict[bool, list[int]] = field(default_factory=dict)
    """The answer's tokens with the rationale (key True) and without it (key False)."""
    draft_table: DraftTable | None = None
    """With random weights, the table that is learned from the other answers."""


@dataclass(frozen=True)
class Job:
    name: str
    kind: Literal["bundle", "float", "nf4"]
    model: BenchmarkModel
    bundle: Path | None
    device: str
    modes: tuple[Mode, ...]
    cases: list[TimingCase]
    """The first is the warm-up case, and is not timed."""
    clips: list[Clip]
    """The clips on which accuracy is measured."""
    calibration: Calibration
    use_drafts: bool = True
    use_encoders: bool = True
    """If False, only the Thinker is timed, on placeholder audio and image tokens."""
    concurrencies: Sequence[int] = ()
    """The numbers of concurrent clips at which to measure throughput."""


@dataclass(frozen=True)
class Timing:
    latency_s: float
    stages: dict[str, float]
    token_count: int
    """Answer tokens, including those that the grammar forces."""
    pass_count: int
    """Decoder forward passes after the prefill."""
    prompt_length: int


@dataclass
class JobResult:
    precision: str
    load_s: float
    peak_memory_gib: float = 0.0
    answer_tokens: list[dict[bool, list[int]]] = field(default_factory=list)
    """A trained bundle's answer for each case, which the baseline replays."""
    timings: dict[Mode, list[Timing]] = field(default_factory=dict)
    throughputs: dict[int, float] = field(default_factory=dict)
    """Clips per second, keyed by the number of concurrent clips."""
    results: dict[str, list[Result | None]] = field(default_factory=dict)
    """Keyed by mode, and by "thinker" for the results with `judge="thinker"`."""


def run_in_subprocess(function: Callable[..., T], *arguments: Any) -> T:
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool as error:
        raise ModelError("the benchmark subprocess was killed, probably because it ran out of memory") from error
    except (MemoryError, RuntimeError) as error:  # torch's out-of-memory errors are RuntimeErrors
        raise ModelError(summarize_error(error)) from error


def get_peak_memory_gib() -> float:
    """Return this process's peak resident set size."""
    if sys.platform == "linux":
        # getrusage would report the parent's peak if that were higher.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def start_gpu_monitor() -> Callable[[], float]:
    """Call before CUDA starts. The returned function stops monitoring, and returns the peak GPU memory in GiB."""
    import pynvml

    with reraise_as(ModelError, "cannot use cuda", pynvml.NVMLError):
        pynvml.nvmlInit()
    gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]

    def get_used_bytes() -> int:
        # Per GPU, not per process, because process ids in a container differ from the driver's.
        return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus)

    initial_bytes = peak_bytes = get_used_bytes()
    stop_event = threading.Event()

    def poll_memory() -> None:
        nonlocal peak_bytes
        while not stop_event.wait(0.02):
            peak_bytes = max(peak_bytes, get_used_bytes())

    def stop_monitor() -> float:
        stop_event.set()
        return (max(peak_bytes, get_used_bytes()) - initial_bytes) / 2**30

    threading.Thread(target=poll_memory, daemon=True).start()
    return stop_monitor
