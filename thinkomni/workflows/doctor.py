"""Diagnoses the installation and suggests fixes. It must run with no extras installed."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata

import psutil
from packaging.requirements import Requirement

from thinkomni.edge.backends import cuda_device
from thinkomni.edge.backends.memory_estimates import GIB, count_parameters, estimate_memory
from thinkomni.errors import ModelError, summarize_error
from thinkomni.profile import load_profile
from thinkomni.utils.extras import RUNTIME_PACKAGES, format_install_hint, is_installed

PROFILES = ("compact", "paper-3b", "paper", "authors")


@dataclass(frozen=True)
class CheckResult:
    name: str
    works: bool
    detail: str  # the detected configuration, or the error and a hint


@dataclass(frozen=True)
class MemoryFit:
    """Memory estimates for one profile, and the devices that have enough free memory for its bundle."""

    profile: str
    bundle_gib: float
    least_card_gib: float
    float_weights_gib: float
    bundle_fits: tuple[str, ...]


@dataclass(frozen=True)
class Diagnosis:
    machine: str
    checks: tuple[CheckResult, ...]
    profiles: tuple[MemoryFit, ...]

    @property
    def can_screen(self) -> bool:
        return any(check.works for check in self.checks if check.name == "ONNX Runtime")


def run_diagnostics() -> Diagnosis:
    free_bytes = {"cpu": psutil.virtual_memory().available}

    def check_gpu() -> str:
        gpu = cuda_device.require_cuda_device()
        import torch

        from thinkomni.edge.backends.cuda_int4 import select_matrix_class

        kernel = select_matrix_class(torch.device("cuda")).__name__.removesuffix("Int4Matrix")
        free_bytes["cuda"] = gpu.free_bytes
        return (
            f"{gpu.name}, compute capability {'.'.join(map(str, gpu.capability))}, "
            f"CUDA {torch.version.cuda}, {gpu.free_bytes / GIB:.1f} GiB free; the {kernel} int4 kernel is correct"
        )

    def check_provider() -> str:
        cuda_device.require_provider()
        return "ONNX Runtime's CUDA libraries and cuDNN load"

    # As when a bundle is opened, torch is imported first, because it loads libraries that ONNX Runtime can use.
    gpu_checks = _run_check("CUDA Thinker", check_gpu, "gpu"), _run_check("CUDA encoders", check_provider, "gpu")
    if not all(check.works for check in gpu_checks):
        free_bytes.pop("cuda", None)
    machine = (
        f"thinkomni {metadata.version('thinkomni')}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} CPUs, {free_bytes['cpu'] / GIB:.1f} GiB free"
    )
    checks = (_run_check("ONNX Runtime", _check_onnx_runtime, "cpu"), *gpu_checks, *_check_extras())
    return Diagnosis(machine, checks, tuple(_estimate_fit(name, free_bytes) for name in PROFILES))


def format_diagnosis(diagnosis: Diagnosis) -> str:
    lines = [diagnosis.machine, ""]
    lines += [f"{check.name:<17}{'ok' if check.works else 'no':<4}{check.detail}" for check in diagnosis.checks]
    lines += ["", f"{'estimated GiB':<17}{'bundle':>7}{'GPU minimum':>17}{'16-bit weights':>16}  bundle fits"]
    for fit in diagnosis.profiles:
        sizes = f"{fit.bundle_gib:>7}{fit.least_card_gib:>17}{fit.float_weights_gib:>16}"
        lines.append(f"{fit.profile:<17}{sizes}  {', '.join(fit.bundle_fits) or 'no device'}")
    return "\n".join(lines)


def _run_check(name: str, check: Callable[[], str], extra: str) -> CheckResult:
    try:
        return CheckResult(name, True, check())
    except (ImportError, OSError) as error:
        return CheckResult(name, False, f"{summarize_error(error)}; {format_install_hint(extra)}")
    except (ModelError, RuntimeError) as error:
        return CheckResult(name, False, summarize_error(error).removeprefix(str(cuda_device.make_cuda_error(""))))


def _check_onnx_runtime() -> str:
    if all(map(is_installed, RUNTIME_PACKAGES)):
        hint = f"run pip uninstall {' '.join(RUNTIME_PACKAGES)}, then install one"
        raise ModelError(f"{' and '.join(RUNTIME_PACKAGES)} overwrite each other; {hint}")
    from thinkomni.edge.backends.onnx_runtime import onnxruntime

    return f"{onnxruntime.__version__}, with {', '.join(onnxruntime.get_available_providers())}"


def _check_extras() -> Iterator[CheckResult]:
    missing_packages: dict[str, list[str]] = {}
    requirements = list(map(Requirement, metadata.requires("thinkomni") or ()))
    for extra in metadata.metadata("thinkomni").get_all("Provides-Extra") or ():
        names = [item.name for item in requirements if item.marker and item.marker.evaluate({"extra": extra})]
        if extra != "dev":
            missing_packages[extra] = [name for name in names if not is_installed(name)]
    if any(map(is_installed, RUNTIME_PACKAGES)):
        missing_packages["cpu"] = []  # either package runs on a CPU, and installing both breaks them
    for extra, names in missing_packages.items():
        detail = f"missing {', '.join(names)}; {format_install_hint(extra)}" if names else "installed"
        yield CheckResult(f"extra {extra}", not names, detail)


def _estimate_fit(name: str, free_bytes: dict[str, int]) -> MemoryFit:
    profile = load_profile(name)
    estimate = estimate_memory(profile, profile.group_size)
    required_bytes = {"cpu": estimate.host_bytes, "cuda": estimate.min_bytes}
    cpu_gib, gpu_gib = (round(size / GIB, 1) for size in required_bytes.values())
    devices = tuple(device for device, size in free_bytes.items() if size >= required_bytes[device])
    return MemoryFit(name, cpu_gib, gpu_gib, round(2 * count_parameters(profile) / GIB, 1), devices)
