"""An encoder's graph for GPUs: float16, on padded batches, sharing the 8-bit weights of the graph for CPUs."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import onnx
import onnx_ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from thinkomni.export.int8 import Int8Linear
from thinkomni.export.tracing import trace_graph
from thinkomni.inference.features import Arrays
from thinkomni.inference.padding import PaddedClip, pad_clip, run_batch, stack_clips
from thinkomni.inference.protocols import GraphName
from thinkomni.model.graphs import BatchedEncoderGraph, EncoderGraph
from thinkomni.profile import Profile

# ONNX Runtime's CUTLASS kernel for float16 by int8 takes only this block size, and sides that are multiples of 64.
_BLOCK_SIZE, _ALIGNMENT = 32, 64
# Every input varies along its first two axes, clips and length. These vary along one more.
_EXTRA_DYNAMIC_AXIS = {"mel": 3, "valid": 2, "alignment": 2}


class WeightOnlyLinear(nn.Module):
    """For tracing only. The operations on `levels` and `scale` are constant, so ONNX Runtime folds them at load."""

    def __init__(self, linear: Int8Linear) -> None:
        super().__init__()
        self.levels, self.scale, self.bias = nn.Buffer(linear.levels), nn.Buffer(linear.scale), linear.bias

    def forward(self, states: Tensor) -> Tensor:
        in_features, out_features = self.levels.shape
        in_padding, out_padding = -in_features % _ALIGNMENT, -out_features % _ALIGNMENT
        inner, outer = in_features + in_padding, out_features + out_padding
        weights = functional.pad(self.levels.to(torch.uint8), (0, out_padding, 0, in_padding))
        weights = (weights ^ 128).T.reshape(outer, -1, _BLOCK_SIZE)  # from two's complement to an offset of 128
        scales = functional.pad(self.scale, (0, out_padding))[:, None].expand(-1, inner // _BLOCK_SIZE)
        product = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (functional.pad(states, (0, in_padding)) if in_padding else states, weights, scales),
            {"K": inner, "N": outer, "bits": 8, "block_size": _BLOCK_SIZE},
            dtype=states.dtype,
            shape=(*states.shape[:-1], outer),
            version=1,
        )[..., :out_features]
        return product if self.bias is None else product + self.bias


def write_batched_graph(
    module: EncoderGraph, case: Arrays, output_names: list[str], path: Path, cpu_path: Path
) -> None:
    """Converts `module` to float16 in place, except the frame head, which subtracts nearly equal sums."""
    encoder = module.model.get_submodule(module.graph)
    for name, child in list(encoder.named_modules()):
        if isinstance(child, Int8Linear):
            encoder.set_submodule(name, WeightOnlyLinear(child))
    for name, value in (*encoder.named_parameters(), *encoder.named_buffers()):
        if value.is_floating_point() and not name.endswith("inv_freq"):  # rotary angles need float32
            value.data = value.data.half()
    batch = stack_clips([pad_clip(module.graph, case, module.model.profile)] * 2)
    axes = {name: (0, 1, _EXTRA_DYNAMIC_AXIS.get(name, 1)) for name in batch}
    program = trace_graph(BatchedEncoderGraph(module.model, module.graph), batch, output_names, axes)

    shared = {
        tensor.name: tensor
        for tensor in onnx.load(cpu_path, load_external_data=False).graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and tensor.name in program.model.graph.initializers
    }
    for name in shared:
        program.model.graph.initializers[name].const_value = onnx_ir.tensor([0], name=name)
    program.save(path, external_data=True)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        if tensor.name in shared:
            tensor.CopyFrom(shared[tensor.name])
    onnx.save(model, path)


def run_in_batches(
    graph: GraphName, cases: Sequence[Arrays], profile: Profile, run_graph: Callable[[GraphName, Arrays], Arrays]
) -> list[Arrays]:
    """Run each case as the last clip of a batch, after a case of the same bucket, which may be itself."""
    clips = [pad_clip(graph, case, profile) for case in cases]
    neighbors: dict[Hashable, PaddedClip] = {clip.batch_key: clip for clip in clips}
    return [run_batch([neighbors[clip.batch_key], clip], run_graph)[1] for clip in clips]
