"""A bundle's encoders in ONNX Runtime's CUDA provider."""

import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.edge.backends.batched_encoders import BatchedEncoders
from thinkomni.edge.backends.cuda_device import CAPTURE_LOCK, PROVIDER, make_cuda_error, translate_cuda_errors
from thinkomni.edge.backends.onnx_encoders import run_session
from thinkomni.edge.backends.onnx_runtime import onnxruntime, open_session
from thinkomni.errors import ModelError
from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import EncoderBackend, GraphName
from thinkomni.profile import Profile

logger = logging.getLogger(__name__)

_PROVIDER_OPTIONS = {
    "arena_extend_strategy": "kSameAsRequested",  # the default doubles the arena
    "cudnn_conv_algo_search": "HEURISTIC",  # the default tries every algorithm again for each clip length
    "cudnn_conv_use_max_workspace": "0",
    "use_tf32": "0",  # the default rounds float32 operands to 10 bits
}
_BATCHED_PROVIDER_OPTIONS = {"enable_cuda_graph": "1"}
_BATCHED_SESSION_CONFIG = {
    "ep.cuda.fpa_intb_gemm": "1",  # multiplies float16 by int8 directly; the default dequantises in every run
    "ep.cuda.fpa_intb_profile_m": "256,1024",
    "session.use_device_allocator_for_initializers": "1",  # or the arena would keep the weights from before packing
}


class Float32Encoders:
    """The graphs for CPUs, one clip at a time. Each frees its working memory, so the peak is that of the largest."""

    def __init__(self, open_graph: Callable[[GraphName], Any], is_resident: bool) -> None:
        """Unless `is_resident`, only the graph in use has its weights on the GPU."""
        self._open_graph, self._is_resident = open_graph, is_resident
        self._sessions: dict[GraphName, Any] = {}
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        with CAPTURE_LOCK, translate_cuda_errors(f"the {graph} encoder"):
            if graph not in self._sessions:
                if not self._is_resident:
                    self._sessions.clear()
                self._sessions[graph] = self._open_graph(graph)
            return run_session(self._sessions[graph], inputs, self._options)


class Float16Encoders:
    """The batched graphs, replayed from CUDA graphs. `fallback` takes a clip that overflows, and a graph that fails."""

    def __init__(
        self, profile: Profile, open_graph: Callable[[GraphName], Any], fallback: EncoderBackend, device: str = "cuda"
    ) -> None:
        from thinkomni.edge.backends.cuda_graph_session import CudaGraphSession

        @cache
        def get_session(graph: GraphName) -> CudaGraphSession:
            with CAPTURE_LOCK:
                return CudaGraphSession(open_graph(graph), device)

        def run_graph(graph: GraphName, batch: Arrays) -> Arrays:
            with translate_cuda_errors(f"the {graph} encoder"):
                return get_session(graph).run(batch)

        self._batched, self._fallback = BatchedEncoders(profile, run_graph), fallback
        self._failed_graphs: set[GraphName] = set()

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        if graph not in self._failed_graphs:
            try:
                outputs = self._batched.run(graph, inputs)
            except ModelError as error:
                self._failed_graphs.add(graph)
                logger.warning("%s; using the slower float32 graph from now on", error)
            else:
                if all(np.isfinite(value).all() for value in outputs.values()):
                    return outputs
        return self._fallback.run(graph, inputs)


def open_on_cuda(bundle_directory: Path, graph: GraphName, is_batched: bool) -> Any:
    # The integer variant's product has no CUDA kernel.
    path = bundle_directory / get_encoder_path(graph, "batched" if is_batched else "float")
    providers = ((PROVIDER, _PROVIDER_OPTIONS | (_BATCHED_PROVIDER_OPTIONS if is_batched else {})),)
    session = open_session(path, 1, providers, _BATCHED_SESSION_CONFIG if is_batched else None)
    if PROVIDER not in session.get_providers():
        raise make_cuda_error(f"ONNX Runtime could not start its CUDA provider for {path}; run thinkomni doctor")
    return session
