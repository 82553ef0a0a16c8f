"""The workflows of `bench`: run each model variant on the same clips and answers, or measure streaming capacity."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from thinkomni import manifest
from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.benchmarks.harness import result_rows, worker, workload
from thinkomni.benchmarks.harness.jobs import BenchmarkModel, Job, run_in_subprocess
from thinkomni.benchmarks.harness.llama_cpp import measure_decoding
from thinkomni.detector import Detector
from thinkomni.edge.backends import cuda_device
from thinkomni.edge.backends.onnx_runtime import onnxruntime
from thinkomni.errors import ModelError
from thinkomni.manifest import TEST, TRAIN, Clip
from thinkomni.profile import Mode, load_profile
from thinkomni.text.grammar import Grammar
from thinkomni.utils.assets import DEFAULT_BUNDLE, DEFAULT_CHECKPOINT, PACKAGED_SPEECH
from thinkomni.utils.cache import get_cache_directory
from thinkomni.workflows.evaluate import select_clips

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options of `bench`. None selects the default that `bench --help` describes."""

    profile_name: str | None = None
    checkpoint: Path | None = None
    bundles: Sequence[Path] = ()
    device: str = "cpu"
    modes: Sequence[Mode] | None = None
    durations_s: Sequence[float] | None = None
    run_count: int | None = None
    manifest_path: Path | None = None
    max_clip_count: int = 150
    answers_path: Path = workload.DEFAULT_ANSWERS
    tokenizer_path: Path | None = None
    frontier: bool = False
    bit_widths: Sequence[int] = ()
    group_sizes: Sequence[int] = ()
    encoder_depth: int | None = None
    without_drafts: bool = False
    concurrencies: Sequence[int] | None = None
    no_baseline: bool = False
    llama_bench: Path | None = None

    @property
    def has_grid(self) -> bool:
        return bool(self.bit_widths or self.group_sizes)


def make_temporary_directory() -> TemporaryDirectory[str]:
    """Use the cache directory, because the system's temporary directory may be in RAM and a bundle can be 10 GiB."""
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix="bench-", dir=get_cache_directory())


def run_benchmark(options: BenchmarkOptions, work_directory: Path) -> list[result_rows.BenchmarkRow]:
    """Export any missing bundles to `work_directory`, and run every variant. A failed variant's rows have `error`."""
    model, bundles, has_float_weights = resolve_model(options)
    profile, device, is_trained = model.profile, options.device, model.checkpoint is not None
    clips = manifest.read(options.manifest_path) if options.manifest_path and is_trained else []
    test_clips = _select_test_clips(clips, options.max_clip_count) if clips else []
    modes: tuple[Mode, ...] = tuple(dict.fromkeys(options.modes or (profile.modes if is_trained else ["explain"])))
    if unsupported := [mode for mode in modes if mode not in profile.modes]:
        raise ModelError(f"--mode must be one of {', '.join(profile.modes)} for this model, got {unsupported[0]!r}")
    durations_s = options.durations_s or ([5, 20] if profile.window_s >= 20 else [min(5, profile.window_s)])
    run_count = options.run_count or (6 if is_trained else 1)
    concurrencies = (1, 8, 32) if options.concurrencies is None and device == "cuda" else options.concurrencies or ()
    cases = workload.make_cases(profile, durations_s, run_count)
    if not is_trained:
        texts = workload.read_answers(options.answers_path)
        tokenizer = workload.load_tokenizer(options.tokenizer_path, texts, profile)
        model = replace(model, tokenizer=tokenizer.to_str())
        workload.assign_forced_tokens(cases, run_count, texts, Grammar(profile, tokenizer))

    # All exports finish before any timing starts, so that they do not compete for the CPU.
    variants = _prepare_bundles(options, model, bundles, clips, work_directory)
    calibration = Bundle.load(variants["edge"]).calibration
    edge_job = Job("edge", "bundle", model, variants["edge"], device, modes, cases, test_clips, calibration)
    if device == "cuda" and cuda_device.PROVIDER not in onnxruntime.get_available_providers():
        logger.warning("ONNX Runtime has no CUDA provider, so only the Thinker is timed.")
        edge_job = replace(edge_job, use_encoders=False, clips=[])
    edge_result = run_in_subprocess(worker.run_job, replace(edge_job, concurrencies=concurrencies))
    if answers := edge_result.answer_tokens:
        cases = [replace(case, forced_tokens=tokens) for case, tokens in zip(cases, answers, strict=True)]

    jobs = [replace(edge_job, name="edge-no-drafts", use_drafts=False)] if options.without_drafts else []
    jobs += [replace(edge_job, name=name, bundle=directory) for name, directory in variants.items() if name != "edge"]
    float_job = replace(edge_job, kind="float", bundle=None, cases=cases)
    if has_float_weights and not options.no_baseline:
        jobs.append(replace(float_job, name="baseline", concurrencies=concurrencies))
    if options.frontier and not options.has_grid:
        jobs.append(replace(float_job, name="nf4", kind="nf4"))
    outcomes = [(edge_job, edge_result), *map(_run_optional_job, jobs)]
    rows = result_rows.build_rows(outcomes)
    if executable := options.llama_bench:
        edge_rows = {row["clip_s"]: row for row in rows if row["name"] == "edge" and row.get("tokens_per_s")}
        rows += [measure_decoding(executable, profile, device, work_directory, row) for row in edge_rows.values()]
    return rows + result_rows.build_throughput_rows(outcomes, rows[0])


def run_stream_benchmark(options: BenchmarkOptions, stream_count: int) -> Iterator[dict[str, Any]]:
    """Yield the metrics of `stream_count` concurrent live calls, for each mode."""
    from thinkomni.benchmarks.scenarios.streams import measure_streams

    if options.profile_name:
        raise ModelError(f"--streams needs a trained model, such as --bundle, got --profile {options.profile_name}")
    detector = Detector(next(iter(options.bundles), options.checkpoint), options.device)
    clips = _select_test_clips(manifest.read(options.manifest_path or PACKAGED_SPEECH), options.max_clip_count)
    for mode in options.modes or (None,):
        yield measure_streams(detector, clips, stream_count, (options.durations_s or [60])[0], mode)


def _run_optional_job(job: Job) -> result_rows.Outcome:
    try:
        return job, run_in_subprocess(worker.run_job, job)
    except ModelError as error:
        return job, error


def _select_test_clips(clips: list[Clip], max_count: int) -> list[Clip]:
    return select_clips(clips, TEST if any(clip.split == TEST for clip in clips) else None, max_count)


def resolve_model(options: BenchmarkOptions) -> tuple[BenchmarkModel, Sequence[Path], bool]:
    """Return the model, its existing bundles, and whether its float weights are available for a baseline."""
    model, bundles, has_float_weights = _find_model(options)
    if (depth := options.encoder_depth) is None:
        if options.frontier and not has_float_weights:
            raise ModelError(f"--frontier exports more bundles, so it requires the --checkpoint of {bundles[0]}")
        return model, bundles, has_float_weights
    if model.checkpoint:
        raise ModelError(
            "--encoder-layers requires random weights, because a trained head needs the layers that it was trained on; "
            "train a model for each depth, and repeat --checkpoint"
        )
    if not 0 <= depth <= (layer_count := model.profile.acoustic["num_hidden_layers"]):
        raise ModelError(f"--encoder-layers must be from 0 to {layer_count} for this profile, got {depth}")
    layers = [*(index for index in model.profile.acoustic_layers if index < depth), depth]
    return replace(model, profile=model.profile.apply_overrides({"acoustic_layers": layers})), bundles, True


def _find_model(options: BenchmarkOptions) -> tuple[BenchmarkModel, Sequence[Path], bool]:
    bundles = options.bundles
    if options.checkpoint:
        from thinkomni.model.loading import read_checkpoint

        directory = Checkpoint.resolve_directory(options.checkpoint)
        return BenchmarkModel(read_checkpoint(directory).metadata.profile, directory), bundles, True
    default = Checkpoint.load(DEFAULT_CHECKPOINT)
    if bundles:
        bundle = Bundle.load(bundles[0])
        if bundle.provenance.get("fingerprint") != default.provenance["fingerprint"] or not find_spec("transformers"):
            # A bundle has no float weights; a baseline requires its checkpoint and transformers.
            return BenchmarkModel(bundle.profile, bundles[0]), bundles, False
    elif options.profile_name is not None and options.profile_name != default.profile.name:
        return BenchmarkModel(load_profile(options.profile_name)), [], True
    return BenchmarkModel(default.profile, DEFAULT_CHECKPOINT), bundles or [DEFAULT_BUNDLE], True


def _prepare_bundles(
    options: BenchmarkOptions, model: BenchmarkModel, bundles: Sequence[Path], clips: list[Clip], work_directory: Path
) -> dict[str, Path]:
    """Return each variant's bundle directory, by variant name. Exports calibrate on the training split of `clips`."""
    variants = {}
    for index, directory in enumerate(bundles):
        if Bundle.load(directory).profile != model.profile:
            raise ModelError(f"{directory}: the bundle's profile differs from the benchmarked model's")
        variants[f"edge-{index + 1}-{directory.name}" if index else "edge"] = directory
    method = "gptq" if model.checkpoint else "rtn"
    exports: dict[str, dict[str, Any]] = {} if bundles else {"edge": {"method": method}}
    if options.has_grid:
        edge = Bundle.load(bundles[0]).quantization if bundles else None
        edge_point = (edge.method, edge.bits, edge.group_size) if edge else (method, 4, model.profile.group_size)
        for bits, size in product(options.bit_widths or [4], options.group_sizes or [model.profile.group_size]):
            if (method, bits, size) != edge_point:
                exports[f"{method}-{bits}bit-g{size}"] = {"method": method, "bits": bits, "group_size": size}
    elif options.frontier:
        exports |= {"rtn-4bit": {"method": "rtn"}} if model.checkpoint else {}
        group_size = 64 if model.profile.group_size == 32 else 32
        exports[f"{method}-4bit-g{group_size}"] = {"method": method, "group_size": group_size}
        exports[f"{method}-8bit"] = {"method": method, "bits": 8}
    calibration_clips = [clip for clip in clips if clip.split == TRAIN] or None
    for name, settings in exports.items():
        directory = work_directory / f"{name}-{options.device}-{model.compute_digest()}"
        if not directory.exists():
            logger.info("Exporting %s to %s", name, directory)
            # The variants differ only in their Thinker, so they reuse the encoders of "edge".
            settings |= {"device": options.device, "encoders_from": variants.get("edge")}
            settings["cpu_only"] = options.device == "cpu"
            run_in_subprocess(worker.build_bundle, model, directory, calibration_clips, settings)
        variants[name] = directory
    return variants
