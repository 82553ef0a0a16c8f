"""Quantise one weight matrix to 4 or 8 bits, with llmcompressor's GPTQ solver or by rounding to nearest."""

import os
from typing import Any

import torch
from torch import Tensor

from thinkomni.artifacts.quantized_matrix import QuantizedMatrix

DAMPENING = 0.05
RIDGE = 0.1
_CHUNK_ROWS = 512  # bounds peak memory: the observer's scale search makes many copies of its input


def round_to_nearest(weight: Tensor, bits: int, group_size: int) -> QuantizedMatrix:
    scales = torch.cat([rows.unflatten(1, (-1, group_size)).abs().amax(dim=2) for rows in weight.split(_CHUNK_ROWS)])
    return _pack_matrix(weight, _round_scales(scales.float() / (2 ** (bits - 1) - 0.5)), bits)


def quantize_gptq(weight: Tensor, hessian: Tensor, bits: int, group_size: int) -> QuantizedMatrix:
    """Quantise `weight` with MSE-optimal scales. Overwrites `hessian`."""
    scheme = _build_scheme(bits, group_size)
    from llmcompressor.observers import Observer

    observer = Observer.load_from_registry("memoryless_mse", base_name="weight", args=scheme)
    scales = _round_scales(torch.cat([observer(rows).get_qparams()["scale"] for rows in weight.split(_CHUNK_ROWS)]))
    return _pack_matrix(solve_gptq(weight, hessian, scales, bits), scales, bits)


def compensate_drift(weight: Tensor, hessian: Tensor, drift: Tensor) -> Tensor:
    """Correct `weight` by ridge regression, to cancel the quantisation error accumulated in the hidden states.

    GPTQ minimises each layer's own error, but the errors accumulate with depth and bias the label logits.
    """
    damped = hessian.clone()
    damped.diagonal().add_(RIDGE * hessian.diagonal().mean().clamp(min=1e-12))
    damped = torch.linalg.cholesky(damped)
    return weight + torch.cholesky_solve(drift, damped).T


def solve_gptq(weight: Tensor, hessian: Tensor, scales: Tensor, bits: int, dampening: float = DAMPENING) -> Tensor:
    """Round `weight` to the grid of `scales`, [outputs, groups], minimising output error. Overwrites `hessian`."""
    scheme = _build_scheme(bits, weight.shape[1] // scales.shape[1])
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    batch = weight.clone()[None], hessian[None], scales[None], torch.zeros_like(scales[None], dtype=torch.int8)
    return quantize_weight(*batch, None, scheme, percdamp=dampening)[0][0]


def _build_scheme(bits: int, group_size: int) -> Any:
    """Static activation ordering keeps each group's columns contiguous, which fast kernels require."""
    os.environ.setdefault("LLM_COMPRESSOR_LOG_DISABLED", "true")  # llmcompressor logs to stdout on import
    from compressed_tensors.quantization import QuantizationArgs

    return QuantizationArgs(num_bits=bits, strategy="group", group_size=group_size, symmetric=True, actorder="static")


def _round_scales(scales: Tensor) -> Tensor:
    """Round `scales` to float16, their stored type, so that the solver also compensates for that rounding."""
    return scales.clamp(min=2**-24).half().float()


def _pack_matrix(weight: Tensor, scales: Tensor, bits: int) -> QuantizedMatrix:
    levels = torch.empty(weight.shape, dtype=torch.uint8)
    for start in range(0, len(weight), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        groups = weight[rows].unflatten(1, (scales.shape[1], -1)) / scales[rows, :, None]
        levels[rows].copy_(groups.round_().add_(2 ** (bits - 1)).clamp_(0, 2**bits - 1).flatten(1))
    return QuantizedMatrix.from_levels(levels.numpy(), scales.half().cpu().numpy(), bits)
