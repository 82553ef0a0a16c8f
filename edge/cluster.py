"""Distributed batch screening on a Dask cluster."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from distributed import Client, KilledWorker
from distributed.client import FutureCancelledError

from thinkomni.edge.batch import SubmitFunction
from thinkomni.errors import ThinkOmniError, reraise_as
from thinkomni.result import ResultRecord

_CONNECT_TIMEOUT_S = 10
# Results are collected in order, so a deep queue keeps the workers busy while one long recording blocks the output.
_PREFETCH_PER_THREAD, _MIN_PREFETCH = 16, 256


@contextmanager
def connect_cluster(address: str, job: Callable[[Path, str], ResultRecord]) -> Iterator[tuple[SubmitFunction, int]]:
    """Yield a function that submits `job(path, name)`, and a prefetch count. Dask retries a dead worker's jobs."""
    with reraise_as(ThinkOmniError, f"{address}: cannot connect to a Dask scheduler", OSError, ValueError):
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)

    def submit_job(name: str) -> Callable[[], ResultRecord]:
        future = client.submit(job, Path(name).absolute(), name, pure=False)

        def wait_for_result() -> ResultRecord:
            try:
                with reraise_as(ThinkOmniError, f"{address}: lost the scheduler connection", FutureCancelledError):
                    return future.result()
            except KilledWorker:
                return {"audio": name, "error": f"{name}: several workers died while screening it"}

        return wait_for_result

    with client:
        if not (thread_count := sum(client.nthreads().values())):
            logging.getLogger(__name__).warning("%s has no workers yet; waiting for one", address)
        yield submit_job, max(_PREFETCH_PER_THREAD * thread_count, _MIN_PREFETCH)
