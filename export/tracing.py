"""Tracing an encoder module to ONNX."""

import logging
import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from thinkomni.export.int8 import OPSET
from thinkomni.inference.features import Arrays
from thinkomni.model.network import as_tensors


def trace_graph(
    module: nn.Module, case: Arrays, output_names: list[str], dynamic_axes: Mapping[str, Iterable[int]]
) -> torch.onnx.ONNXProgram:
    inputs = as_tensors(case)
    # An axis of length 1 cannot be traced as dynamic. The single audio block of `compact` is such an axis.
    shapes = {
        name: {axis: torch.export.Dim.DYNAMIC for axis in dynamic_axes[name] if value.shape[axis] > 1}
        for name, value in inputs.items()
    }
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module, kwargs={"inputs": inputs}, input_names=list(inputs), output_names=output_names,
            dynamic_shapes=(shapes,), opset_version=OPSET, verbose=False,
        )  # fmt: skip
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program
