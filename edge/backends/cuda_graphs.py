"""CUDA graph capture, and host memory that kernels read directly."""

import mmap
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def capture_graph(function: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Capture `function` on the current stream, which must not be the default one."""
    function()  # compiles and loads the kernels, which is not allowed during a capture
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        function()
    finally:
        graph.capture_end()
    return graph


def copy_to_pinned_memory(tensor: Tensor) -> Tensor:
    """Return a copy in page-locked memory. `Tensor.pin_memory` would round a 1.02 GiB table up to 2 GiB."""
    pages, runtime = mmap.mmap(-1, tensor.nbytes), torch.cuda.cudart()
    pinned = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    torch.cuda.check_error(runtime.cudaHostRegister(address := pinned.data_ptr(), pinned.nbytes, 0))
    # The callback holds `pages`, so that they are unregistered before they are unmapped.
    weakref.finalize(pinned, lambda _: runtime.cudaHostUnregister(address), pages).atexit = False
    return pinned
