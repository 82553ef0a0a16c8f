"""Convert job results to the rows that `bench --json` prints."""

import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, cast

import numpy as np

from thinkomni.artifacts.metadata import Bundle
from thinkomni.benchmarks.harness.jobs import Job, JobResult, Timing
from thinkomni.edge.backends.onnx_runtime import get_thread_count
from thinkomni.errors import ModelError
from thinkomni.workflows.evaluate_score import compare_results, score


class BenchmarkRow(TypedDict, total=False):
    """Timed rows also have `<stage>_s`, and the keys of `_compute_accuracy` with and without the prefix `thinker_`."""

    name: str
    mode: str
    profile: str
    weights: str
    hardware: str
    precision: str
    error: str
    clip_s: float
    runs: int
    latency_p50_s: float | None
    latency_p95_s: float
    real_time_factor: float
    audio_hours_per_hour: float
    prompt_tokens: float
    answer_tokens: float
    decoder_passes: float
    tokens_per_s: float | None
    passes_per_s: float | None
    concurrency: int
    clips_per_s: float
    speedup: float | None
    load_s: float
    peak_memory_gib: float | None
    disk_gib: float | None
    scored_clips: int
    strict_map: float | None
    bits: int
    group_size: int
    encoder_layers: int
    pareto: bool


Outcome = tuple[Job, JobResult | ModelError]

UNMEASURED: BenchmarkRow = {"latency_p50_s": None, "peak_memory_gib": None, "strict_map": None}
_METRIC_NAMES = ("strict_map", "paper_map", "strict_map_partial", "accuracy", "eer", "inconclusive")


def describe_hardware(device: str) -> str:
    if device == "cuda":
        gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", f"--id={gpu_id}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.partition("\n")[0]
    import cpuinfo

    cpu = cpuinfo.get_cpu_info()
    simd_flags = [flag for flag in ("amx_int8", "avx512_vnni", "avx512f", "avx2") if flag in cpu.get("flags", ())]
    fields = [cpu.get("brand_raw", platform.machine()), *simd_flags[:1], f"{get_thread_count()} threads"]
    return ", ".join(filter(None, fields))


def build_rows(outcomes: Sequence[Outcome]) -> list[BenchmarkRow]:
    """Return a row per variant, mode and clip duration, with the baseline first."""
    results = {job.name: result for job, result in outcomes if isinstance(result, JobResult)}
    hardware, rows = describe_hardware(outcomes[0][0].device), list[BenchmarkRow]()
    for job, result in sorted(outcomes, key=lambda outcome: outcome[0].name != "baseline"):
        for mode in job.modes:
            labels: BenchmarkRow = {"name": job.name, "mode": mode, "profile": job.model.profile.name}
            labels |= {"weights": "trained" if job.model.checkpoint else "random", "hardware": hardware}
            if isinstance(result, ModelError):
                rows.append({**labels, **UNMEASURED, "error": str(result)})
                continue
            baseline = results.get("baseline")
            summary = _summarize_job(job, result, baseline, mode)
            for duration_s in dict.fromkeys(case.duration_s for case in job.cases[1:]):
                timings = _select_timings(job, result.timings[mode], duration_s)
                speedup = None
                if baseline:
                    baseline_timings = _select_timings(job, baseline.timings[mode], duration_s)
                    speedup = _compute_median_latency(baseline_timings) / _compute_median_latency(timings)
                rows.append({**labels, **_summarize_timings(timings, duration_s), "speedup": speedup, **summary})
    return list(map(_round_floats, rows))


def build_throughput_rows(outcomes: Sequence[Outcome], first_row: BenchmarkRow) -> list[BenchmarkRow]:
    """Return a row per variant and concurrency. `speedup` is relative to the baseline's highest throughput."""
    measured = [(job, result) for job, result in outcomes if isinstance(result, JobResult) and result.throughputs]
    baseline_rates = (max(result.throughputs.values()) for job, result in measured if job.name == "baseline")
    max_rate = max(baseline_rates, default=None)
    return [
        _round_floats(
            {"name": job.name, "mode": "throughput", "clip_s": job.cases[1].duration_s, "precision": result.precision}
            | {key: first_row.get(key) for key in ("profile", "weights", "hardware")}
            | {"concurrency": concurrency, "clips_per_s": rate, "speedup": max_rate and rate / max_rate, **UNMEASURED}
            | {"audio_hours_per_hour": rate * job.cases[1].duration_s}
        )
        for job, result in measured
        for concurrency, rate in result.throughputs.items()
    ]


def _select_timings(job: Job, timings: Sequence[Timing], duration_s: float) -> list[Timing]:
    return [timing for case, timing in zip(job.cases[1:], timings, strict=True) if case.duration_s == duration_s]


def _compute_median_latency(timings: Sequence[Timing]) -> float:
    return float(np.median([timing.latency_s for timing in timings]))


def _summarize_timings(timings: Sequence[Timing], duration_s: float) -> BenchmarkRow:
    stages = dict.fromkeys(stage for timing in timings for stage in timing.stages)
    mean_times = {f"{stage}_s": float(np.mean([timing.stages.get(stage, 0) for timing in timings])) for stage in stages}
    decode_s = sum(timing.stages.get("decode", 0) for timing in timings)
    pass_count = sum(timing.pass_count for timing in timings)
    token_count = sum(timing.token_count for timing in timings)
    return {
        "clip_s": duration_s,
        "runs": len(timings),
        "latency_p50_s": _compute_median_latency(timings),
        "latency_p95_s": float(np.quantile([timing.latency_s for timing in timings], 0.95)),
        "real_time_factor": _compute_median_latency(timings) / duration_s,
        "audio_hours_per_hour": duration_s / float(np.mean([timing.latency_s for timing in timings])),
        "prompt_tokens": float(np.mean([timing.prompt_length for timing in timings])),
        "answer_tokens": token_count / len(timings),
        "decoder_passes": pass_count / len(timings),
        "tokens_per_s": token_count / decode_s if pass_count else None,
        "passes_per_s": pass_count / decode_s if pass_count else None,
        **cast(BenchmarkRow, mean_times),
    }


def _summarize_job(job: Job, result: JobResult, baseline: JobResult | None, mode: str) -> BenchmarkRow:
    """Return the fields that do not depend on the clip duration."""
    bundle = Bundle.load(job.bundle) if job.bundle else None
    disk_gib = sum(record.size for record in bundle.files.values()) / 2**30 if bundle else None
    row: BenchmarkRow = {"precision": result.precision, "load_s": result.load_s}
    row |= {"peak_memory_gib": result.peak_memory_gib, "disk_gib": disk_gib, "scored_clips": len(job.clips)}
    if job.model.profile.has_acoustic:
        row["encoder_layers"] = job.model.profile.acoustic_layers[-1]
    if bundle:
        row |= {"bits": bundle.quantization.bits, "group_size": bundle.quantization.group_size}
    for key, prefix in ((mode, ""), ("thinker", "thinker_")):
        metrics = _compute_accuracy(job, result, None if baseline is result else baseline, key)
        row |= cast(BenchmarkRow, {prefix + name: value for name, value in metrics.items()})
    return row


def _compute_accuracy(job: Job, result: JobResult, baseline: JobResult | None, key: str) -> dict[str, Any]:
    """Score `result.results[key]` in percent. `*_change` subtracts the baseline, with a paired bootstrap interval."""
    if not (predictions := result.results.get(key)):
        return {"strict_map": None}
    reference = baseline.results.get(key) if baseline else None
    report = score(job.clips, predictions, groups=False)
    metrics = {name: report.get(name) for name in _METRIC_NAMES}
    change = compare_results(job.clips, predictions, reference) if reference else None
    metrics["eer_interval"] = report["intervals"].get("eer")
    for name in ("strict_map", "paper_map"):
        metrics[f"{name}_interval"] = report["intervals"].get(name)
        if change:
            metrics |= {f"{name}_change": change[name], f"{name}_change_interval": change["intervals"].get(name)}
    if reference:
        pairs = zip(predictions, reference, strict=True)
        matches = [(actual and actual.label) == (expected and expected.label) for actual, expected in pairs]
        metrics["agreement"] = 100 * float(np.mean(matches))
    return metrics


def _round_floats(row: Mapping[str, Any]) -> BenchmarkRow:
    rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()}
    return cast(BenchmarkRow, rounded)
