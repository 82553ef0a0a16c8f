"""Thread pool sizes and wait policies."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_ROOT, _PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# A thread that spin-waits for a descheduled one wastes its whole time slice, at every barrier.
_WAIT_POLICY_VARIABLES = {
    "OMP_WAIT_POLICY": "PASSIVE",  # torch, MKL and scikit-learn
    "OPENBLAS_THREAD_TIMEOUT": "4",  # NumPy and SciPy; log2 of the cycles to spin, and 4 is the minimum
}


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is set, or else the physical core count, limited by the CPU affinity and quota."""
    if (requested_count := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(requested_count):
        return int(requested_count)
    available_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(psutil.cpu_count(logical=False) or available_count, available_count, *_read_cpu_quotas())


def _read_cpu_quotas() -> Iterator[int]:
    """Yield the CPU quota, rounded up to whole CPUs, of each cgroup that contains this process and has one."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, names = _CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, names = _CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = PurePosixPath(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            with suppress(OSError):  # a container mounts only its own group, as the root
                quota, period = " ".join((root / ancestor / name).read_text() for name in names).split()
                if quota.isdecimal():  # "max" or -1 if unlimited
                    yield math.ceil(int(quota) / int(period))


@contextmanager
def configure_thread_pools() -> Iterator[None]:
    """Set the variables that OpenMP and BLAS read on import, here and in subprocesses, unless they are already set."""
    defaults = _WAIT_POLICY_VARIABLES | {"OMP_NUM_THREADS": str(get_thread_count())}
    variables = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
