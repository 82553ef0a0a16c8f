"""Dynamic batching for the encoders: concurrent clips of one length bucket share a run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from thinkomni.inference.features import Arrays
from thinkomni.inference.padding import PaddedClip, pad_clip, run_batch
from thinkomni.inference.protocols import GraphName
from thinkomni.profile import Profile

MAX_BATCH_SIZE = 8
MAX_BATCH_LENGTH = 2400
"""The sum of `PaddedClip.padded_length` in a batch of several clips, which bounds its working memory."""


class BatchedEncoders:
    """No clip waits for a batch to fill: a batch has the clips that were queued during the previous run."""

    def __init__(self, profile: Profile, run_graph: Callable[[GraphName, Arrays], Arrays]) -> None:
        """`run_graph` runs a `BatchedEncoderGraph`. It is always called from the same thread."""
        self._profile, self._run_graph = profile, run_graph
        self._queue: dict[Future[Arrays], PaddedClip] = {}
        self._executor = ThreadPoolExecutor(1, "encoders")
        self._lock = threading.Lock()

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        future, clip = Future[Arrays](), pad_clip(graph, inputs, self._profile)
        with self._lock:
            self._queue[future] = clip
        self._executor.submit(self._run_next_batch)
        return future.result()

    def _run_next_batch(self) -> None:
        with self._lock:
            if not self._queue:
                return
            oldest = next(iter(self._queue.values()))
            futures = [future for future, clip in self._queue.items() if clip.batch_key == oldest.batch_key]
            max_size = min(len(futures), MAX_BATCH_SIZE, max(MAX_BATCH_LENGTH // oldest.padded_length, 1))
            # A power of two, because each batch size needs a separate CUDA graph.
            futures = futures[: 1 << max_size.bit_length() - 1]
            clips = [self._queue.pop(future) for future in futures]
        try:
            outputs = run_batch(clips, self._run_graph)
        except BaseException as error:  # a caller would otherwise wait forever
            for future in futures:
                future.set_exception(error)
        else:
            for future, output in zip(futures, outputs, strict=True):
                future.set_result(output)
