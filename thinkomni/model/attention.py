"""Multi-head attention, shared by the three encoders."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def compute_attention(query: Tensor, key: Tensor, value: Tensor, head_count: int, mask: Tensor | None = None) -> Tensor:
    """Compute attention on [batch, length, width] inputs.

    An int32 `mask` is 0 for the keys to ignore. A floating-point one, [1, keys], is added to each key's scores.
    """
    is_bias = mask is not None and mask.is_floating_point()
    if torch.onnx.is_in_onnx_export():
        # ONNX Runtime's fused operator does not materialise the score matrix, which takes 14 GB at 15,000 frames.
        inputs: tuple[Tensor | None, ...] = (query, key, value)
        if mask is not None:
            inputs += (None, None, mask.expand(1, 1, query.shape[1], -1)) if is_bias else (None, mask)
        operator, dtype, shape = "com.microsoft::MultiHeadAttention", query.dtype, query.shape
        return torch.onnx.ops.symbolic(operator, inputs, {"num_heads": head_count}, dtype=dtype, shape=shape, version=1)
    query, key, value = (tensor.unflatten(-1, (head_count, -1)).transpose(1, 2) for tensor in (query, key, value))
    mask = None if mask is None else (mask if is_bias else mask.bool())[:, None, None]
    return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def apply_self_attention(module: Any, states: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = module.q_proj(states), module.k_proj(states), module.v_proj(states)
    return module.out_proj(compute_attention(query, key, value, module.num_heads, mask))
