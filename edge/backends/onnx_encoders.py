"""A bundle's encoders in ONNX Runtime."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.edge.backends.onnx_runtime import open_session
from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import EncoderBackend, GraphName

_CONTENTION_HOLD_S = 1.0  # bridges the gaps between the runs of busy callers


def run_session(session: Any, inputs: Arrays, options: Any = None) -> Arrays:
    names = (output.name for output in session.get_outputs())
    return dict(zip(names, session.run(None, inputs, options), strict=True))


class OnnxEncoders:
    """Loads each graph on first use, so `scan` loads only the acoustic encoder."""

    def __init__(self, open_graph: Callable[[GraphName], Any]) -> None:
        self._open_graph = open_graph
        self._sessions: dict[GraphName, Any] = {}
        self._lock = threading.Lock()

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        if graph not in self._sessions:
            with self._lock:
                if graph not in self._sessions:
                    self._sessions[graph] = self._open_graph(graph)
        return run_session(self._sessions[graph], inputs)


class ContentionAwareEncoders:
    """Runs on `parallel` while there is one caller, and otherwise on `serial`, whose sessions have one thread.

    One thread per caller avoids the synchronisation after every node. Both give identical outputs.
    """

    def __init__(self, parallel: EncoderBackend, serial: EncoderBackend) -> None:
        self._parallel, self._serial = parallel, serial
        self._active_count, self._contended_until, self._lock = 0, 0.0, threading.Lock()

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        if graph != "acoustic":
            return self._parallel.run(graph, inputs)
        with self._lock:
            if self._active_count:
                self._contended_until = time.monotonic() + _CONTENTION_HOLD_S
            self._active_count += 1
        try:
            return (self._serial if time.monotonic() < self._contended_until else self._parallel).run(graph, inputs)
        finally:
            with self._lock:
                self._active_count -= 1


def open_on_cpu(directory: Path, graph: GraphName, thread_count: int | None = None) -> Any:
    # Export omits the integer graph if it fails the parity check against torch.
    path = directory / get_encoder_path(graph, "integer")
    return open_session(path if path.exists() else directory / get_encoder_path(graph, "float"), thread_count)
