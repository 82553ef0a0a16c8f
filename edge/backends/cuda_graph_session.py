"""An ONNX Runtime session that replays one CUDA graph for each set of input shapes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinkomni.edge.backends.cuda_device import CAPTURE_LOCK
from thinkomni.edge.backends.onnx_runtime import onnxruntime
from thinkomni.inference.features import Arrays

_NO_CAPTURE = -1


@dataclass(frozen=True)
class _CapturedRun:
    binding: Any
    options: Any
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class CudaGraphSession:
    """ONNX Runtime keeps its CUDA graphs per thread, so only one thread may call `run`."""

    def __init__(self, session: Any, device: str = "cuda") -> None:
        self._session, self._device = session, torch.device(device)
        self._runs: dict[Hashable, _CapturedRun] = {}
        self._buffers: dict[str, Tensor] = {}

    def run(self, inputs: Arrays) -> Arrays:
        key = tuple(value.shape for value in inputs.values())
        if key in self._runs:
            return self._execute(self._runs[key], inputs)
        with CAPTURE_LOCK:
            run = self._bind_buffers(inputs)
            outputs = self._execute(run, inputs)  # the first run with a graph id captures it
        self._runs[key] = run
        return outputs

    def _execute(self, run: _CapturedRun, inputs: Arrays) -> Arrays:
        for name, buffer in run.inputs.items():
            buffer.copy_(torch.from_numpy(inputs[name]))
        self._session.run_with_iobinding(run.binding, run.options)
        return {name: buffer.cpu().numpy() for name, buffer in run.outputs.items()}

    def _bind_buffers(self, inputs: Arrays) -> _CapturedRun:
        """A graph reads and writes fixed addresses. One run without capture gives the shapes of its outputs."""
        session = self._session
        inputs = {node.name: inputs[node.name] for node in session.get_inputs()}
        names = [node.name for node in session.get_outputs()]
        outputs = dict(zip(names, session.run(names, inputs, _create_run_options(_NO_CAPTURE)), strict=True))
        run = _CapturedRun(session.io_binding(), _create_run_options(len(self._runs) + 1), {}, {})
        for arrays, buffers, bind in (
            (inputs, run.inputs, run.binding.bind_input),
            (outputs, run.outputs, run.binding.bind_output),
        ):
            for name, array in arrays.items():
                buffers[name] = self._get_buffer(name, array)
                bind(name, self._device.type, 0, array.dtype, array.shape, buffers[name].data_ptr())
        return run

    def _get_buffer(self, name: str, array: np.ndarray) -> Tensor:
        """The graphs run one at a time, so they share a buffer wherever it is large enough."""
        if name not in self._buffers or len(self._buffers[name]) < array.size:
            size = 2 ** math.ceil(math.log2(array.size))
            self._buffers[name] = torch.empty(size, dtype=torch.from_numpy(array).dtype, device=self._device)
        return self._buffers[name][: array.size].view(array.shape)


def _create_run_options(graph_id: int) -> Any:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
