"""Time the 4-bit matrix products of several libraries on the CPU, at the width of the full-size Thinker's MLP.

python -m thinkomni.benchmarks.int4_kernels

Prints one JSON object per kernel, with the milliseconds per product for each row count. It requires `openvino`.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from timeit import repeat

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from thinkomni.edge.backends.onnx_runtime import get_thread_count, open_session

Product = Callable[[np.ndarray], object]

IN_FEATURES, OUT_FEATURES = 3584, 4 * 18944  # four matrices of a layer's size, which together exceed the CPU's cache
ROW_COUNTS = (1, 2, 3, 4, 8, 32, 200)


def create_onnx_product(data: np.ndarray, group_size: int, accuracy_level: int) -> Product:
    blocks = data.reshape(OUT_FEATURES, -1, group_size // 2)
    weights = numpy_helper.from_array(blocks, "w"), numpy_helper.from_array(np.ones(blocks.shape[:2], np.float32), "s")
    sizes = {"N": OUT_FEATURES, "K": IN_FEATURES, "bits": 4, "block_size": group_size, "accuracy_level": accuracy_level}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], None, None, "com.microsoft", None, **sizes)
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = open_session(Path("product"), model=model.SerializeToString())
    return lambda rows: session.run(None, {"x": rows})


def create_torch_product(data: np.ndarray, group_size: int) -> Product:
    scales = torch.ones(IN_FEATURES // group_size, OUT_FEATURES, 2, dtype=torch.bfloat16)
    multiply, packed = torch.ops.aten._weight_int4pack_mm_for_cpu, torch.from_numpy(data)  # any bytes are valid levels
    return lambda rows: multiply(torch.from_numpy(rows).bfloat16(), packed, group_size, scales)


def create_openvino_product(data: np.ndarray, group_size: int) -> Product:
    import openvino
    import openvino.opset13 as ops

    shape = [OUT_FEATURES, IN_FEATURES // group_size, group_size]
    levels = ops.convert(ops.constant(openvino.Tensor(data.ravel(), openvino.Shape(shape), openvino.Type.u4)), "f32")
    zero_point = ops.convert(ops.constant(np.uint8(8)), "f32")
    weight = ops.multiply(ops.subtract(levels, zero_point), np.full((*shape[:2], 1), 0.01, np.float32))
    rows = ops.parameter([-1, IN_FEATURES], np.float32)
    product = ops.matmul(rows, ops.reshape(weight, [OUT_FEATURES, IN_FEATURES], False), False, True)
    config = {"INFERENCE_NUM_THREADS": get_thread_count(), "DYNAMIC_QUANTIZATION_GROUP_SIZE": group_size}
    return openvino.compile_model(openvino.Model([product], [rows]), "CPU", config)


def list_kernels() -> Iterator[tuple[str, int, Callable[[np.ndarray, int], Product]]]:
    for group_size in (32, 128, 256):
        yield "ONNX Runtime, int8 activations", group_size, partial(create_onnx_product, accuracy_level=4)
    yield "ONNX Runtime, float32 activations", 128, partial(create_onnx_product, accuracy_level=1)
    yield "OpenVINO, int8 activations", 128, create_openvino_product
    yield "torch, bfloat16 activations", 128, create_torch_product


def main() -> None:
    rng = np.random.default_rng(0)
    data = rng.integers(256, size=(OUT_FEATURES, IN_FEATURES // 2), dtype=np.uint8)
    for name, group_size, create_product in list_kernels():
        multiply, times_ms = create_product(data, group_size), {}
        for row_count in ROW_COUNTS:
            call = partial(multiply, rng.standard_normal((row_count, IN_FEATURES), np.float32))
            times_ms[row_count] = round(1000 * min(repeat(call, number=1, repeat=max(16 // row_count, 2))), 1)
        print(json.dumps({"kernel": name, "group_size": group_size, "ms": times_ms}), flush=True)


if __name__ == "__main__":
    main()
