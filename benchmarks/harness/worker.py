"""Measure one variant in a separate process, which isolates its peak memory."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.benchmarks.harness.jobs import (
    BenchmarkModel,
    Job,
    JobResult,
    TimingCase,
    get_peak_memory_gib,
    start_gpu_monitor,
)
from thinkomni.benchmarks.harness.replay import ReplayThinker
from thinkomni.benchmarks.harness.stage_timer import StageTimer, measure_throughput, warm_up
from thinkomni.detector import Detector
from thinkomni.edge.backends.batched_encoders import BatchedEncoders
from thinkomni.edge.engine import Engine
from thinkomni.edge.loading import open_cuda_thinker
from thinkomni.engine_factory import create_float_engine, open_engine
from thinkomni.inference.decision import Judge
from thinkomni.inference.features import Arrays, count_acoustic_frames
from thinkomni.inference.protocols import EncoderBackend, GraphName
from thinkomni.manifest import Clip
from thinkomni.profile import Profile
from thinkomni.result import Result
from thinkomni.text.draft_table import DraftTable
from thinkomni.utils.progress import tqdm
from thinkomni.workflows.evaluate import predict_clip

if TYPE_CHECKING:
    from thinkomni.benchmarks.harness.baseline import StockThinker
    from thinkomni.model.checkpoint import LazyCheckpoint

_CLIPS_PER_THREAD = 8
_MAX_BASELINE_BATCH_FACTOR, _MIN_BASELINE_GAIN = 16, 1.1


def open_checkpoint(model: BenchmarkModel) -> "LazyCheckpoint":
    from thinkomni.benchmarks.harness.random_weights import create_random_loader
    from thinkomni.model.checkpoint import LazyCheckpoint
    from thinkomni.model.loading import read_checkpoint

    if model.checkpoint:
        return read_checkpoint(model.checkpoint)
    metadata = Checkpoint(profile=model.profile, provenance={"weights": "random"})
    return LazyCheckpoint(metadata, create_random_loader(), Tokenizer.from_str(model.tokenizer), DraftTable({}))


def build_bundle(model: BenchmarkModel, directory: Path, clips: list[Clip] | None, settings: dict[str, Any]) -> None:
    from thinkomni.export.bundle import ExportSettings, export_bundle

    export_bundle(open_checkpoint(model), directory, clips, ExportSettings(**settings))


def run_job(job: Job) -> JobResult:
    get_peak_gib = start_gpu_monitor() if job.device == "cuda" else get_peak_memory_gib
    start_time = time.perf_counter()
    engine, thinker, precision = _open_bundle(job, job.bundle) if job.bundle else _open_float_model(job)
    engine.calibration = job.calibration
    if not job.use_encoders:
        engine.encoders, precision = _NoEncoders(engine.profile), f"{precision}; Thinker alone"
    warm_up_case, *cases = job.cases
    warm_up(engine, thinker.generate, warm_up_case)
    result = JobResult(precision, time.perf_counter() - start_time)
    if job.device == "cuda":
        # The first clip of a length selects kernels and captures CUDA graphs.
        for case in {case.duration_s: case for case in cases}.values():
            StageTimer(engine, thinker.generate, case).generate_tokens(explain=not engine.profile.supports_verdict_mode)
    for mode in job.modes:
        progress = tqdm(cases, f"timing {job.name}, {mode}", unit="clip", disable=None)
        result.timings[mode] = [StageTimer(engine, thinker.generate, case).time_case(mode) for case in progress]
    result.peak_memory_gib = get_peak_gib()
    if job.concurrencies:
        first_cases = [case for case in cases if case.duration_s == cases[0].duration_s]
        result.throughputs = _measure_throughputs(engine, thinker, first_cases, job.concurrencies)
    if not warm_up_case.forced_tokens:
        timers = [StageTimer(engine, thinker.generate, case) for case in job.cases]
        result.answer_tokens = [
            {explain: timer.generate_tokens(explain) for explain in (True, False)} for timer in timers
        ]
    if job.clips:
        result.results = _screen_clips(engine, job)
    return result


def _measure_throughputs(
    engine: Engine, thinker: "ReplayThinker | StockThinker", cases: list[TimingCase], concurrencies: Sequence[int]
) -> dict[int, float]:
    measure = partial(measure_throughput, engine, thinker.generate, cases)
    throughputs: dict[int, float] = {}
    if isinstance(thinker, ReplayThinker):
        for concurrency in concurrencies:
            measure(concurrency, 2 * concurrency)  # allocates the slots, and captures the encoders' batch sizes
            throughputs[concurrency] = measure(concurrency, max(_CLIPS_PER_THREAD * concurrency, len(cases)))
        return throughputs
    # The baseline's best batch size: double it until the gain is small or memory runs out.
    thinker.batch_size, max_rate = max(concurrencies), 0.0
    with suppress(MemoryError, RuntimeError):
        while thinker.batch_size <= _MAX_BASELINE_BATCH_FACTOR * max(concurrencies):
            throughputs[thinker.batch_size] = measure(thinker.batch_size, thinker.batch_size)
            if throughputs[thinker.batch_size] < _MIN_BASELINE_GAIN * max_rate:
                break
            thinker.batch_size, max_rate = 2 * thinker.batch_size, throughputs[thinker.batch_size]
    thinker.batch_size = 1
    return throughputs


def _open_bundle(job: Job, bundle_directory: Path) -> tuple[Engine, ReplayThinker, str]:
    """Return the engine for accuracy, the Thinker to time, and a description of the weights' precision."""
    quantization = Bundle.load(bundle_directory).quantization
    engine = open_engine(bundle_directory, job.device if job.use_encoders else "cpu")
    thinker = engine.thinker if job.use_encoders else open_cuda_thinker(bundle_directory)
    precision = f"{quantization.method} {quantization.bits}-bit, group {quantization.group_size}"
    return engine, ReplayThinker(thinker, job.use_drafts), precision


def _open_float_model(job: Job) -> tuple[Engine, "StockThinker", str]:
    # The command makes OpenMP threads sleep, which could slow the baseline. torch reads this when it is imported.
    os.environ.pop("OMP_WAIT_POLICY", None)
    from thinkomni.benchmarks.harness.baseline import StockThinker, select_fastest_dtype
    from thinkomni.model.float_backend import FloatBackend
    from thinkomni.model.network import ThinkOmni
    from thinkomni.model.weights import load_nf4_decoder, load_parameters

    checkpoint, profile = open_checkpoint(job.model), job.model.profile
    model, dtype = ThinkOmni(profile), select_fastest_dtype(profile, job.device)
    if job.kind == "nf4":
        load_nf4_decoder(model, checkpoint.weight_loader, dtype, job.device)
    load_parameters(model, checkpoint.weight_loader, dtype=dtype, device=job.device)
    engine = create_float_engine(checkpoint, model.eval())
    if job.device == "cuda":
        # Concurrent clips share the baseline's encoder runs as they share the bundle's.
        engine.encoders = BatchedEncoders(profile, partial(FloatBackend(model).run, is_batch=True))
    name = str(dtype).removeprefix("torch.")
    return engine, StockThinker(model, checkpoint.tokenizer), f"nf4, {name}" if job.kind == "nf4" else name


class _NoEncoders:
    """Returns constant outputs of the right shapes, for timing the Thinker alone."""

    def __init__(self, profile: Profile) -> None:
        self._width = profile.decoder["hidden_size"]

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        if graph == "acoustic":
            return {"logits": np.zeros((count_acoustic_frames(len(inputs["waveform"])), 2), np.float32)}
        if graph == "fusion":
            return {"tokens": inputs["semantic"]}
        token_count = len(inputs["pairs"]) if graph == "semantic" else len(inputs["patches"]) // 4
        return {"tokens": np.ones((token_count, self._width), np.float32)}


class _CachingEncoders:
    """Reuses each graph's last outputs, because every mode encodes the same clip."""

    def __init__(self, encoders: EncoderBackend) -> None:
        self._encoders = encoders
        self._last_runs: dict[GraphName, tuple[Arrays, Arrays]] = {}

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        last_run = self._last_runs.get(graph)
        if not last_run or not all(np.array_equal(value, last_run[0][name]) for name, value in inputs.items()):
            last_run = self._last_runs[graph] = inputs, self._encoders.run(graph, inputs)
        return last_run[1]


def _screen_clips(engine: Engine, job: Job) -> dict[str, list[Result | None]]:
    """Return the results of `predict_clip` in each mode, and under "thinker" those of the Thinker alone."""
    engine.encoders = _CachingEncoders(engine.encoders)
    detector = Detector.from_engine(engine)
    settings: dict[str, tuple[str, Judge]] = {mode: (mode, "both") for mode in job.modes}
    settings["thinker"] = "verdict" if engine.profile.supports_verdict_mode else "explain", "thinker"
    results: dict[str, list[Result | None]] = {name: [] for name in settings}
    for clip in tqdm(job.clips, f"scoring {job.name}", unit="clip", disable=None):
        for name, (mode, judge) in settings.items():
            results[name].append(predict_clip(clip, partial(detector.screen, mode=mode, judge=judge)))
    return results
