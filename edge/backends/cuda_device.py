"""CUDA availability checks for torch and ONNX Runtime. Each error message includes a hint for the fix."""

import ctypes
import io
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec

from thinkomni.errors import ModelError, summarize_error
from thinkomni.utils.extras import format_install_hint

PROVIDER = "CUDAExecutionProvider"
MIN_CAPABILITY = (8, 0)
CAPTURE_LOCK = threading.Lock()
"""An allocation or synchronisation in any thread invalidates a CUDA graph capture that is in progress."""

_CUDNN_LIBRARY = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
_LIBRARIES_HINT = 'run pip install "onnxruntime-gpu[cuda,cudnn]"'


@dataclass(frozen=True)
class CudaDeviceInfo:
    name: str
    capability: tuple[int, int]
    free_bytes: int
    """Measured after torch has created its CUDA context."""


def make_cuda_error(message: str) -> ModelError:
    return ModelError(f"cannot use cuda: {message}")


def require_cuda_device() -> CudaDeviceInfo:
    """Return torch's current GPU. Raise `ModelError` if it cannot run the int4 kernel."""
    install_hint = format_install_hint("gpu")
    try:
        import torch
    except (ImportError, OSError) as error:
        raise make_cuda_error(f"cannot import torch ({summarize_error(error)}); {install_hint}") from error
    if not torch.version.cuda:
        hint = "install a CUDA build, on Linux with pip install --force-reinstall torch"
        raise make_cuda_error(f"torch {torch.__version__} was built without CUDA; {hint}")
    try:
        torch.cuda.init()
        name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        free_bytes, _ = torch.cuda.mem_get_info()
    except RuntimeError as error:
        hint = f"check that nvidia-smi shows a GPU and CUDA {torch.version.cuda} or later"
        raise make_cuda_error(f"{summarize_error(error).rstrip('.')}; {hint}") from error
    if capability < MIN_CAPABILITY:
        actual, minimum = ("{}.{}".format(*version) for version in (capability, MIN_CAPABILITY))
        raise make_cuda_error(f"{name} has compute capability {actual}, but int4 needs {minimum}; use --device cpu")
    if not find_spec("triton"):
        raise make_cuda_error(f"Triton is not installed; {install_hint}")
    return CudaDeviceInfo(name, capability, free_bytes)


def require_provider() -> None:
    """Load the CUDA provider's libraries, because ONNX Runtime lists the provider even if they are missing."""
    from thinkomni.edge.backends.onnx_runtime import onnxruntime

    if PROVIDER not in onnxruntime.get_available_providers():
        raise make_cuda_error(f"this build of ONNX Runtime has no CUDA provider; {format_install_hint('gpu')}")
    with redirect_stdout(io.StringIO()) as stdout:  # `preload_dlls` reports failures only on stdout
        onnxruntime.preload_dlls()
    if failures := [line for line in stdout.getvalue().splitlines() if line.startswith("Failed")]:
        raise make_cuda_error(f"ONNX Runtime cannot load a library ({failures[0]}); {_LIBRARIES_HINT}")
    try:
        ctypes.CDLL(_CUDNN_LIBRARY)  # ONNX Runtime treats cuDNN as optional, but its convolutions require it
    except OSError as error:
        raise make_cuda_error(f"cannot load cuDNN 9 ({summarize_error(error)}); {_LIBRARIES_HINT}") from error


@contextmanager
def translate_cuda_errors(component: str = "the Thinker") -> Iterator[None]:
    """Re-raise a failure on the GPU as a one-line `ModelError`. Another process may take memory at any time."""
    import torch

    try:
        yield
    except ModelError:
        raise
    except torch.OutOfMemoryError as error:
        raise ModelError("the GPU is out of memory; stop its other processes, or use --device cpu") from error
    except Exception as error:  # the errors of torch, Triton and ONNX Runtime share no narrower base class
        raise ModelError(f"{component} failed on the GPU: {summarize_error(error)}") from error
