"""Build the Thinker's ONNX graph node by node over its stored weights. Tracing would load all weights at once."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from thinkomni.artifacts import bundle_layout, thinker_weights
from thinkomni.export.quantize import round_to_nearest
from thinkomni.profile import Profile

_MS_DOMAIN = "com.microsoft"
_INT8_LEVEL = 4  # the MatMulNBits `accuracy_level` that quantises activations to int8
_CHUNK_ROWS = 1 << 14  # bounds peak memory: loading copies each matrix, and the output head loads last


class _GraphWriter:
    """Builds an ONNX graph whose large weights are external data in the safetensors files next to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._graph = helper.make_graph([], path.stem, [], [])

    def add_input(self, name: str, shape: Sequence[int | str], dtype: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def add_output(self, name: str, shape: Sequence[int | str]) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def add_weight(self, array: np.ndarray) -> str:
        name = f"weight.{len(self._graph.initializer)}"
        array = array.astype(np.float32) if array.dtype == np.float16 else array
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def add_external_weight(self, path: Path, offset: int, shape: Sequence[int], dtype: int) -> str:
        name, length = f"weight.{len(self._graph.initializer)}", math.prod(shape)
        length *= helper.tensor_dtype_to_np_dtype(dtype).itemsize
        tensor = self._graph.initializer.add(name=name, data_type=dtype, dims=shape, data_location="EXTERNAL")
        for key, value in (("location", path.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        return name

    def add_node(self, op: str, inputs: list[str], outputs: Sequence[str | None] = (None,), **kwargs: Any) -> list[str]:
        """Return the output names. An output of None gets a generated name, and an output of "" is omitted."""
        names = [f"{op}.{len(self._graph.node)}.{i}" if name is None else name for i, name in enumerate(outputs)]
        self._graph.node.append(helper.make_node(op, inputs, names, **kwargs))
        return [name for name in names if name]

    def add_matmul(self, states: str, path: Path, name: str, bits: int, bias: np.ndarray | None = None) -> str:
        """Multiply by the `QuantizedMatrix` that is stored as `name` in the file at `path`."""
        locations = thinker_weights.locate_tensors(path)
        data, scales = locations[name], locations[f"{name}.scales"]
        (row_count, group_count), row_bytes = scales.shape, data.shape[1]
        blocks_shape = row_count, group_count, row_bytes // group_count
        half_scales = self.add_external_weight(path, scales.offset, scales.shape, TensorProto.FLOAT16)
        inputs = [states, self.add_external_weight(path, data.offset, blocks_shape, TensorProto.UINT8)]
        inputs += self.add_node("Cast", [half_scales], to=TensorProto.FLOAT)
        inputs += [] if bias is None else ["", "", self.add_weight(bias)]
        sizes = {"N": row_count, "K": row_bytes * 8 // bits, "bits": bits, "block_size": blocks_shape[2] * 8 // bits}
        return self.add_node("MatMulNBits", inputs, [None], domain=_MS_DOMAIN, accuracy_level=_INT8_LEVEL, **sizes)[0]

    def save(self) -> None:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MS_DOMAIN, 1)]
        onnx.save(helper.make_model(self._graph, opset_imports=opsets, ir_version=10), self._path)


def write_decoder(directory: Path, profile: Profile, bits: int) -> None:
    """Write the graph from embeddings to final states. `CpuDecoder` binds each KV cache input and output in place."""
    shape = bundle_layout.DecoderShape.from_profile(profile)
    graph = _GraphWriter(directory / bundle_layout.DECODER_GRAPH)
    residual, update = graph.add_input("embeddings", [1, "new", shape.width]), None
    rotary = [graph.add_input(name, ["capacity", shape.head_size // 2]) for name in ("cos", "sin")]
    lengths = [graph.add_input("last_place", [1], TensorProto.INT32), graph.add_input("length", [], TensorProto.INT32)]
    slice_start = graph.add_input("first_kept", [1], TensorProto.INT64)
    slice_end, slice_axis = graph.add_weight(np.array([2**31])), graph.add_weight(np.array([1]))
    cache_shape: list[int | str] = [1, shape.kv_head_count, "capacity", shape.head_size]
    final_states = graph.add_output("states", [1, "kept", shape.width])
    attributes = {"do_rotary": 1, "num_heads": shape.head_count, "kv_num_heads": shape.kv_head_count}

    def add_norm(residual: str, update: str | None, weight: np.ndarray, output: str | None = None) -> list[str]:
        """Add `update` to `residual`, and return the RMS-normalised sum and the sum."""
        op, scale = "SimplifiedLayerNormalization", graph.add_weight(weight)
        if update is None:
            return [*graph.add_node(op, [residual, scale], epsilon=shape.epsilon), residual]
        outputs = [output, "", "", None]
        return graph.add_node(f"Skip{op}", [residual, update, scale], outputs, domain=_MS_DOMAIN, epsilon=shape.epsilon)

    for index in range(shape.layer_count):
        path = directory / bundle_layout.get_layer_path(index)
        vectors = thinker_weights.ThinkerLayer.load(directory, index, bits).vectors
        attention_norm, mlp_norm = (vectors[name] for name in bundle_layout.NORMS)

        normed, residual = add_norm(residual, update, attention_norm)
        past = [graph.add_input(f"past.{index}.{name}", cache_shape) for name in ("key", "value")]
        outputs = [None, *(graph.add_output(f"present.{index}.{name}", cache_shape) for name in ("key", "value"))]
        inputs = [graph.add_matmul(normed, path, "qkv", bits, vectors["bias"]), "", "", *past, *lengths, *rotary]
        attended = graph.add_node("GroupQueryAttention", inputs, outputs, domain=_MS_DOMAIN, **attributes)[0]
        if index == shape.layer_count - 1:  # the KV cache is complete, so drop the positions before `first_kept`
            attended = graph.add_node("Slice", [attended, slice_start, slice_end, slice_axis])[0]
            residual = graph.add_node("Slice", [residual, slice_start, slice_end, slice_axis])[0]
        normed, residual = add_norm(residual, graph.add_matmul(attended, path, "out", bits), mlp_norm)
        gate_up = graph.add_matmul(normed, path, "gate_up", bits)
        gate, up = graph.add_node("Split", [gate_up], [None, None], axis=-1, num_outputs=2)
        silu = graph.add_node("QuickGelu", [gate], domain=_MS_DOMAIN, alpha=1.0)
        update = graph.add_matmul(graph.add_node("Mul", [*silu, up])[0], path, "down", bits)

    add_norm(residual, update, thinker_weights.read_final_norm(directory), final_states)
    graph.save()


def write_head(directory: Path, group_size: int) -> None:
    """Write a 4-bit output head. It only selects the top-k candidates, which the 8-bit rows then rerank."""
    weight = torch.from_numpy(thinker_weights.read_table(directory, bundle_layout.HEAD))
    chunks = {f"rows.{index}": rows for index, rows in enumerate(weight.split(_CHUNK_ROWS))}
    path = (directory / bundle_layout.HEAD_GRAPH).with_suffix(".safetensors")
    tensors: dict[str, np.ndarray] = {}
    for name, rows in chunks.items():
        tensors |= round_to_nearest(rows, 4, group_size).to_tensors(name)
    thinker_weights.save_tensors(path, tensors)
    graph = _GraphWriter(directory / bundle_layout.HEAD_GRAPH)
    states = graph.add_input("states", ["rows", weight.shape[1]])
    logits = [graph.add_matmul(states, path, name, 4) for name in chunks]
    graph.add_node("Concat", logits, [graph.add_output("logits", ["rows", len(weight)])], axis=1)
    graph.save()
