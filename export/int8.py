"""Linear layers with 8-bit weights. Each is traced as one ONNX node, with an integer and a float implementation."""

import copy

import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from thinkomni.export.quantize import solve_gptq

DOMAIN = "thinkomni"
OPSET = 21

# Without VNNI, x86 adds pairs of products in 16 bits. Weights of 7 bits cannot overflow that sum.
_WEIGHT_BITS = 7
_DAMPENING = 0.01

_FUNCTION_HEADER = f"""<domain: "{DOMAIN}", opset_import: ["": {OPSET}, "com.microsoft": 1]>
Int8Product (x, weight, scale, sums) => (y)"""

# Activations are quantised per row, so that an outlier frame does not reduce the precision of the others. The kernel
# has no per-row zero points, so their contribution is subtracted afterwards, using the column sums of the weights.
_INTEGER_BODY = """{
    axis = Constant<value_ints = [1]>()
    max_level = Constant<value_float = 255.0>()
    epsilon = Constant<value_float = 1e-12>()
    row_max = ReduceMax(x, axis)
    row_min = ReduceMin(x, axis)
    negated_min = Neg(row_min)
    positive_range = Max(row_max, epsilon)
    negative_range = Max(negated_min, epsilon)
    range = Add(positive_range, negative_range)
    row_scale = Div(range, max_level)
    unrounded_zero_point = Div(negative_range, row_scale)
    zero_point = Round(unrounded_zero_point)
    zero_point_uint8 = Cast<to = 2>(zero_point)
    row_scales = Squeeze(row_scale, axis)
    zero_points = Squeeze(zero_point_uint8, axis)
    quantized = QuantizeLinear<axis = 0>(x, row_scales, zero_points)
    product = com.microsoft.MatMulIntegerToFloat(quantized, weight, row_scale, scale)
    offset = Mul(zero_point, row_scale)
    y = Gemm<alpha = -1.0>(offset, sums, product)
}"""

# `unit_scale` depends on x, or ONNX Runtime could dequantise the weights of all layers before running the first.
_FLOAT_BODY = """{
    one = Constant<value_float = 1.0>()
    size = Size(x)
    count = Cast<to = 1>(size)
    unit_scale = Min(count, one)
    float_weight = DequantizeLinear(weight, unit_scale)
    product = MatMul(x, float_weight)
    y = Mul(product, scale)
}"""


class Int8Linear(nn.Module):
    """`forward` emits a symbolic node, so it is only valid during ONNX tracing."""

    def __init__(self, linear: nn.Linear, hessian: Tensor | None) -> None:
        super().__init__()
        weight: Tensor = linear.weight
        scale = weight.abs().amax(dim=1).clamp(min=1e-12) / (2 ** (_WEIGHT_BITS - 1) - 1)
        if hessian is not None:
            weight = solve_gptq(weight, hessian, scale[:, None], _WEIGHT_BITS, _DAMPENING)
        self.levels = nn.Buffer((weight / scale[:, None]).round().to(torch.int8).T.contiguous())
        self.sums = nn.Buffer(self.levels.sum(dim=0, keepdim=True) * scale)
        self.scale, self.bias = nn.Buffer(scale), linear.bias

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, -2)
        inputs, shape = (rows, self.levels, self.scale, self.sums), (rows.shape[0], len(self.scale))
        product = torch.onnx.ops.symbolic(f"{DOMAIN}::Int8Product", inputs, dtype=rows.dtype, shape=shape, version=1)
        return (product if self.bias is None else product + self.bias).reshape(*states.shape[:-1], len(self.scale))


def quantize_linears(module: nn.Module, hessians: dict[str, Tensor]) -> None:
    """Quantise the layers in `hessians` with GPTQ, and the others by rounding to nearest."""
    for name in [name for name, child in module.named_modules() if isinstance(child, nn.Linear)]:
        module.set_submodule(name, Int8Linear(module.get_submodule(name), hessians.get(name)))  # type: ignore[arg-type]


def inline_int8_product(traced: onnx.ModelProto, integer: bool) -> onnx.ModelProto:
    """Inline at export time: ONNX Runtime schedules the nodes that it inlines last, keeping their inputs alive."""
    model = copy.deepcopy(traced)
    model.functions.append(onnx.parser.parse_function(_FUNCTION_HEADER + (_INTEGER_BODY if integer else _FLOAT_BODY)))
    if not any(opset.domain == "com.microsoft" for opset in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return onnx.inliner.inline_local_functions(model)
