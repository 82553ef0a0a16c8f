"""Opening a bundle on a device."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.metadata import Bundle
from thinkomni.edge.backends import cuda_device
from thinkomni.edge.backends.cpu_decoder import CpuDecoder
from thinkomni.edge.backends.cuda_encoders import Float16Encoders, Float32Encoders, open_on_cuda
from thinkomni.edge.backends.memory_estimates import GIB, MemoryEstimate, estimate_memory
from thinkomni.edge.backends.onnx_encoders import ContentionAwareEncoders, OnnxEncoders, open_on_cpu
from thinkomni.edge.backends.onnx_runtime import get_thread_count
from thinkomni.edge.decoding import Thinker, get_cache_lengths
from thinkomni.edge.engine import Engine
from thinkomni.inference.prompt import TOKENIZER_FILE, read_tokenizer
from thinkomni.inference.protocols import DecoderBackend, EncoderBackend, GraphName
from thinkomni.text.draft_table import DRAFTS_FILE, DraftTable

logger = logging.getLogger(__name__)

_MAX_CPU_WORKERS = 8  # the Python code between the graphs holds the global interpreter lock
_MAX_SMALL_MODEL_BYTES = 1 << 30  # a larger model keeps all cores busy within one graph
_GRAPH_PREFIXES = tuple(path.removesuffix("onnx") for path in (bundle_layout.DECODER_GRAPH, bundle_layout.HEAD_GRAPH))
_LAYER_PREFIXES = bundle_layout.LAYER_PREFIX, f"{bundle_layout.GPTQ_DIRECTORY}/{bundle_layout.GPTQ_LAYER_PREFIX}"
_TABLES_FILES = bundle_layout.TABLES_FILE, f"{bundle_layout.GPTQ_DIRECTORY}/{bundle_layout.GPTQ_TABLES_NAME}"
_SMALLER_PROFILE_HINT = "a smaller profile (thinkomni doctor lists them)"


def open_bundle(bundle_directory: Path, device: str = "cpu", thread_count: int | None = None) -> Engine:
    bundle = Bundle.load(bundle_directory)
    verify_encoder = cache(lambda graph: bundle.verify_files(bundle_directory, bundle_layout.get_encoder_prefix(graph)))
    if device == "cuda":
        return _open_on_gpu(bundle_directory, bundle, verify_encoder)
    thread_count = thread_count or get_thread_count()

    def open_graph(graph_thread_count: int, graph: GraphName) -> Any:
        verify_encoder(graph)
        return open_on_cpu(bundle_directory, graph, graph_thread_count)

    def open_decoder(prefix_length: int, capacity: int) -> CpuDecoder:
        bundle.verify_files(bundle_directory, _GRAPH_PREFIXES)
        bundle.verify_shards(bundle_directory, bundle_layout.LAYER_PREFIX)
        decoder = CpuDecoder(bundle_directory, bundle.profile, capacity, thread_count)
        decoder.tune_draft_length()
        return decoder

    open_thinker = partial(_open_thinker, bundle_directory, bundle, open_decoder)
    encoders: EncoderBackend = OnnxEncoders(partial(open_graph, thread_count))
    worker_count = 1
    if thread_count > 1 and sum(record.size for record in bundle.files.values()) <= _MAX_SMALL_MODEL_BYTES:
        worker_count = min(thread_count, _MAX_CPU_WORKERS)
        encoders = ContentionAwareEncoders(encoders, OnnxEncoders(partial(open_graph, 1)))
    return Engine(bundle.profile, bundle.calibration, encoders, open_thinker, device, worker_count)


def open_cuda_thinker(folder: Path) -> Thinker:
    """Open only the Thinker on the GPU, which needs no CUDA provider in ONNX Runtime."""
    bundle = Bundle.load(folder)
    gpu, estimate = _inspect_gpu(folder, bundle)
    _require_memory(gpu, estimate.thinker_bytes, "the Thinker", _SMALLER_PROFILE_HINT)
    return _open_cuda_thinker(folder, bundle, estimate.count_slots(gpu.free_bytes))


def _open_on_gpu(bundle_directory: Path, bundle: Bundle, verify_encoder: Callable[[GraphName], None]) -> Engine:
    gpu, estimate = _inspect_gpu(bundle_directory, bundle)
    cuda_device.require_provider()
    profile, hint, slot_count = bundle.profile, _SMALLER_PROFILE_HINT, estimate.count_slots(gpu.free_bytes)
    if profile.has_frame_head:
        # `scan` never opens the Thinker, so it also runs on a GPU that is too small for that.
        _require_memory(gpu, estimate.get_encoder_bytes("acoustic"), "--mode scan", hint)
        hint = f"--mode scan ({estimate.get_encoder_bytes('acoustic') / GIB:.1f} GiB), {hint}"
    else:
        _require_memory(gpu, estimate.min_bytes, "this bundle", hint)

    def open_graph(graph: GraphName, is_batched: bool = False) -> Any:
        verify_encoder(graph)
        return open_on_cuda(bundle_directory, graph, is_batched)

    def open_thinker() -> Thinker:
        _require_memory(gpu, estimate.min_bytes, "this bundle", hint)
        return _open_cuda_thinker(bundle_directory, bundle, slot_count)

    encoders: EncoderBackend = Float32Encoders(open_graph, is_resident=gpu.free_bytes >= estimate.resident_bytes)
    has_batched_graphs = all(
        bundle_layout.get_encoder_path(graph, "batched") in bundle.files for graph in estimate.weights
    )
    if not has_batched_graphs:
        logger.warning("%s has no float16 encoder graphs, which are faster; export it again", bundle_directory)
    elif gpu.free_bytes >= estimate.batched_bytes:
        encoders = Float16Encoders(profile, partial(open_graph, is_batched=True), fallback=encoders)
    return Engine(profile, bundle.calibration, encoders, open_thinker, "cuda", concurrency=slot_count)


def _inspect_gpu(bundle_directory: Path, bundle: Bundle) -> tuple[cuda_device.CudaDeviceInfo, MemoryEstimate]:
    quantization = bundle.quantization
    if quantization.bits != 4:
        raise cuda_device.make_cuda_error(
            f"{bundle_directory} has a {quantization.bits}-bit Thinker; export it with --bits 4, or use --device cpu"
        )
    estimate = estimate_memory(bundle.profile, quantization.group_size, quantization.encoder_bits)
    return cuda_device.require_cuda_device(), estimate


def _require_memory(gpu: cuda_device.CudaDeviceInfo, required_bytes: int, component: str, hint: str) -> None:
    if gpu.free_bytes < required_bytes:
        raise cuda_device.make_cuda_error(
            f"{component} needs about {required_bytes / GIB:.1f} GiB, and {gpu.name} has "
            f"{gpu.free_bytes / GIB:.1f} free; use {hint}, or --device cpu"
        )


def _open_cuda_thinker(bundle_directory: Path, bundle: Bundle, slot_count: int) -> Thinker:
    from thinkomni.edge.backends.cuda_decoder import CudaDecoder

    bundle.verify_files(bundle_directory, _LAYER_PREFIXES)
    group_size = bundle.quantization.group_size
    open_decoder = partial(CudaDecoder, bundle_directory, bundle.profile, group_size=group_size, slot_count=slot_count)
    return _open_thinker(bundle_directory, bundle, open_decoder)


def _open_thinker(
    bundle_directory: Path, bundle: Bundle, open_decoder: Callable[[int, int], DecoderBackend]
) -> Thinker:
    bundle.verify_files(bundle_directory, (TOKENIZER_FILE, DRAFTS_FILE, *_TABLES_FILES))
    tokenizer = read_tokenizer(bundle_directory / TOKENIZER_FILE)
    decoder = open_decoder(*get_cache_lengths(bundle.profile, tokenizer))
    return Thinker(decoder, bundle.profile, tokenizer, DraftTable.load(bundle_directory / DRAFTS_FILE))
