"""The only module that imports ONNX Runtime and creates its sessions."""

import os
from pathlib import Path
from typing import Any

from thinkomni.errors import ModelError, reraise_as
from thinkomni.utils.threads import get_thread_count

# Telemetry is enabled by default and starts on import, before the API can disable it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["get_thread_count", "onnxruntime", "open_session"]

# Sessions run sequentially, so they share one memory arena. Separate arenas would each retain their peak size.
_CPU_MEMORY_INFO = onnxruntime.OrtMemoryInfo(
    "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
)
onnxruntime.create_and_register_allocator(_CPU_MEMORY_INFO, onnxruntime.OrtArenaCfg({}))


def open_session(
    path: Path,
    thread_count: int | None = None,
    providers: tuple[Any, ...] = ("CPUExecutionProvider",),
    config: dict[str, str] | None = None,
    model: bytes | None = None,
) -> Any:
    """Load the graph at `path`, or the serialised `model` if given."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or get_thread_count()
    options.log_severity_level = 4  # errors are raised as exceptions, so do not log them too
    # Sessions share the same cores, so idle threads must not spin-wait during another session's run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # This only bridges the gap between two nodes. A longer spin is no faster, and is slower on contended cores.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
    options.enable_mem_pattern = False  # one pattern is cached per input length, without bound
    options.enable_mem_reuse = False  # a buffer that is reserved for reuse is unavailable to the arena
    # Run nodes in graph order. The default, depth-first order keeps many more intermediate tensors alive.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    for key, value in {"session.use_env_allocators": "1", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    # ONNX Runtime's errors share no narrower base class.
    with reraise_as(ModelError, f"{path}: ONNX Runtime cannot load it", Exception):
        # By default, ONNX Runtime silently falls back to the CPU when a provider fails.
        return onnxruntime.InferenceSession(model or path, options, providers=list(providers), enable_fallback=False)
