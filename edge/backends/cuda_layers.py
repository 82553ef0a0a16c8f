"""The Thinker's layers and output head as launches of the fused kernels. Nothing here reads a tensor on the host."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.bundle_layout import DecoderShape
from thinkomni.artifacts.thinker_weights import ThinkerLayer
from thinkomni.edge.backends import cuda_kernels as kernels
from thinkomni.edge.backends.cuda_batch import Field
from thinkomni.edge.backends.cuda_int4 import Int4Matrix
from thinkomni.inference.protocols import SHORTLIST_SIZE

_ATTENTION_BLOCK_KEYS, _MAX_ATTENTION_SPLITS = 64, 8
_ELEMENTWISE_BLOCK = 1024


def add_rms_norm(
    residual: Tensor, partial_sums: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype = torch.float16
) -> Tensor:
    """Add `partial_sums` to `residual` in place, and return the normalised result."""
    output, (row_count, width) = torch.empty_like(residual, dtype=dtype), residual.shape
    addend, split_count = (residual, 0) if partial_sums is None else (partial_sums, len(partial_sums))
    kernels.add_rms_norm[(row_count,)](
        residual, addend, weight, output, epsilon, width, next_power_of_2(width), split_count, num_warps=16
    )
    return output


class DecoderLayer:
    def __init__(
        self,
        bundle_directory: Path,
        index: int,
        shape: DecoderShape,
        prefix_cache: Tensor,
        prefix_length: int,
        create_matrix: Callable[[int, int], Int4Matrix],
    ) -> None:
        """`prefix_cache` is [indices, layers, 2 * KV heads, head size]. Slots are addressed relative to it."""
        layer, device = ThinkerLayer.load(bundle_directory, index, 4), prefix_cache.device
        self.matrices: dict[str, Int4Matrix] = {}
        for group, stored in layer.matrices.items():
            data, scales = (torch.tensor(array, device=device) for array in (stored.data, stored.scales))
            matrix = self.matrices[group] = create_matrix(*stored.shape)
            matrix.load_packed(data, scales / kernels.SWIGLU_SCALE.value if group == "down" else scales)
        self._bias, *self._norms = (
            torch.tensor(layer.vectors[name], device=device).float() for name in ("bias", *bundle_layout.NORMS)
        )
        self._shape, self._cache, self._prefix_length = shape, prefix_cache[:, index], prefix_length
        self._head_constants = shape.head_count, shape.kv_head_count, shape.head_size, prefix_cache.stride(0)

    def forward(
        self,
        residual: Tensor,
        partial_sums: Tensor | None,
        table: Tensor,
        rotation: tuple[Tensor, Tensor],
        tile_count: int,
    ) -> Tensor:
        """Take the previous layer's partial sums, which are not in `residual` yet, and return this layer's."""
        shape, matrices, row_count = self._shape, self.matrices, len(residual)
        qkv = matrices["qkv"].multiply(add_rms_norm(residual, partial_sums, self._norms[0], shape.epsilon))
        queries = residual.new_empty(row_count, shape.width, dtype=torch.float16)
        kernels.apply_rope_and_cache[row_count, cdiv(shape.head_count + 2 * shape.kv_head_count, 8)](
            qkv, self._bias, *rotation, table[Field.SLOT_OFFSETS], table[Field.CACHE_INDICES], queries, self._cache,
            *self._head_constants, 8, len(qkv),
        )  # fmt: skip
        attention = matrices["out"].multiply(self._compute_attention(queries, table, tile_count))
        gate_up = matrices["gate_up"].multiply(add_rms_norm(residual, attention, self._norms[1], shape.epsilon))
        hidden = queries.new_empty(row_count, hidden_width := matrices["down"].in_features)
        kernels.apply_swiglu[row_count, cdiv(hidden_width, _ELEMENTWISE_BLOCK)](
            gate_up, hidden, hidden_width, _ELEMENTWISE_BLOCK, len(gate_up)
        )
        return matrices["down"].multiply(hidden)

    def _compute_attention(self, queries: Tensor, table: Tensor, tile_count: int) -> Tensor:
        shape, row_count = self._shape, len(queries)
        # Few rows give few tiles, so the cache is split to occupy the multiprocessors.
        split_count = min(max(512 // next_power_of_2(row_count), 1), _MAX_ATTENTION_SPLITS)
        partial_outputs = queries.new_empty(row_count, shape.head_count, split_count, shape.head_size)
        log_sums = queries.new_empty(partial_outputs.shape[:3], dtype=torch.float32)
        kernels.attend_split[split_count, shape.kv_head_count, tile_count](
            queries, self._cache, table[Field.TILE_STARTS], table[Field.TILE_SIZES], table[Field.SLOT_OFFSETS],
            table[Field.CACHE_INDICES], table[Field.CAUSAL_LENGTHS], table[Field.ANCESTOR_MASKS], partial_outputs,
            log_sums, self._prefix_length, *self._head_constants,
            max(next_power_of_2(shape.head_count // shape.kv_head_count), 2), _ATTENTION_BLOCK_KEYS, num_stages=2,
        )  # fmt: skip
        if split_count == 1:
            return partial_outputs.flatten(1)
        output = torch.empty_like(queries)
        kernels.merge_attention[row_count, cdiv(shape.head_count, 8)](
            partial_outputs, log_sums, output, shape.head_count, shape.head_size, 8, split_count
        )
        return output


class OutputHead:
    """A 4-bit copy of the head finds each row's shortlist, and the 16-bit rows in host memory give its exact logits."""

    def __init__(self, table: Tensor, create_matrix: Callable[[int, int], Int4Matrix]) -> None:
        self._table, self.matrix = table, create_matrix(len(table), table.shape[1])
        self.matrix.load_float(table)

    def compute_shortlists(self, states: Tensor, is_output: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their logits, both [rows, SHORTLIST_SIZE]."""
        partial_sums, block_size = self.matrix.multiply(states.half()), math.gcd(len(self._table), 256)
        blocks = (partial_sums[0] if len(partial_sums) == 1 else partial_sums.sum(0)).unflatten(1, (-1, block_size))
        # The top k tokens lie in the k blocks with the highest maxima. Two short top-k are faster than one long one.
        top_blocks = blocks.amax(2).topk(min(SHORTLIST_SIZE, blocks.shape[1]), sorted=False).indices
        candidates = blocks.gather(1, top_blocks[..., None].expand(-1, -1, block_size)).flatten(1)
        indices = candidates.topk(SHORTLIST_SIZE, sorted=False).indices
        tokens = top_blocks.gather(1, indices // block_size) * block_size + indices % block_size
        logits, width = torch.empty_like(tokens, dtype=torch.float32), states.shape[1]
        kernels.score_tokens[(len(states),)](
            states, tokens, is_output, self._table, logits, width, next_power_of_2(width), SHORTLIST_SIZE, num_warps=16
        )
        return tokens, logits
