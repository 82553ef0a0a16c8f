"""The Thinker on a GPU. Each forward pass replays one CUDA graph, which includes its copies to and from the host."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from thinkomni.artifacts import bundle_layout, thinker_weights
from thinkomni.edge.backends import cuda_batch, cuda_kernels
from thinkomni.edge.backends.cuda_batch import FIELD_COUNT, Field
from thinkomni.edge.backends.cuda_device import CAPTURE_LOCK, translate_cuda_errors
from thinkomni.edge.backends.cuda_graphs import capture_graph, copy_to_pinned_memory
from thinkomni.edge.backends.cuda_int4 import Int4Matrix, select_matrix_class
from thinkomni.edge.backends.cuda_layers import DecoderLayer, OutputHead, add_rms_norm
from thinkomni.edge.backends.cuda_tuning import tune_matrices
from thinkomni.inference.prompt import compute_rotary_angles
from thinkomni.inference.protocols import PREFIX_SLOT, SHORTLIST_SIZE, SequenceInput, SequenceOutput
from thinkomni.profile import Profile

GRAPH_ROW_COUNTS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 512)
"""A graph has fixed shapes, so a pass is padded to the next of these."""

_MOVE_BLOCK = 2048


class CudaDecoder:
    """With `device="cpu"` and TRITON_INTERPRET=1, the same kernels run in Triton's interpreter, without graphs."""

    max_row_count = GRAPH_ROW_COUNTS[-1]
    max_output_count = 192
    max_draft_tokens = 31  # one bit each of an ancestor mask
    draft_cost = 0.005
    chain_costs: Sequence[float] = ()

    def __init__(
        self,
        bundle_directory: Path,
        profile: Profile,
        prefix_length: int,
        capacity: int,
        group_size: int,
        slot_count: int = 1,
        device: str = "cuda",
    ) -> None:
        """`capacity` is the longest sequence, including the prefix. A slot is allocated when it is first used."""
        self.slot_count, self._device = slot_count, torch.device(device)
        self._shape = shape = bundle_layout.DecoderShape.from_profile(profile)
        self._prefix_length, self._slot_length = prefix_length, capacity - prefix_length
        self._slots: dict[int, Tensor] = {}
        self._slot_offsets = {PREFIX_SLOT: 0}
        with CAPTURE_LOCK, translate_cuda_errors():
            entry_shape = shape.layer_count, 2 * shape.kv_head_count, shape.head_size
            # Never empty, because the kernels address every slot from its first element.
            self._prefix_cache = torch.zeros(prefix_length + 1, *entry_shape, dtype=torch.float16, device=device)
            self._load_weights(bundle_directory, profile, group_size)
            self._tables = {
                count: self._allocate_host(FIELD_COUNT, count, dtype=torch.int64) for count in GRAPH_ROW_COUNTS
            }
            self._embeddings = self._allocate_host(self.max_row_count, shape.width)
            self._states = self._allocate_host(self.max_output_count, shape.width)
            self._shortlist_tokens = self._allocate_host(self.max_output_count, SHORTLIST_SIZE, dtype=torch.int64)
            self._shortlist_logits = self._allocate_host(self.max_output_count, SHORTLIST_SIZE)
            self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
            if self._device.type == "cuda":
                self._capture_graphs()

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return self._embedding_table.numpy()[list(tokens)].astype(np.float32)

    def compute_logits(self, state: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        return np.einsum("tw,w->t", self._head_table.numpy()[list(tokens)].astype(np.float32), state)

    def run_forward_pass(self, sequences: Sequence[SequenceInput]) -> list[SequenceOutput]:
        column_count = cuda_batch.count_columns(sequences)
        row_count = next(count for count in GRAPH_ROW_COUNTS if count >= column_count)
        with CAPTURE_LOCK, translate_cuda_errors():
            table = self._tables[row_count].numpy()
            cuda_batch.fill_table(table, self._embeddings.numpy(), sequences, self._get_slot_offset)
            if self._graphs:
                with torch.cuda.stream(self._stream):
                    self._graphs[row_count].replay()
                self._stream.synchronize()
            else:
                self._forward(row_count)
        outputs, first_row, states = [], 0, self._states.numpy()
        shortlists = partial(_read_shortlist, self._shortlist_tokens.numpy(), self._shortlist_logits.numpy())
        for sequence in sequences:
            end_row = first_row + 1 + len(sequence.drafts.tokens)
            outputs.append(SequenceOutput(states[first_row:end_row], partial(shortlists, first_row)))
            first_row = end_row
        return outputs

    def _load_weights(self, bundle_directory: Path, profile: Profile, group_size: int) -> None:
        matrix_class = select_matrix_class(self._device, group_size)

        def create_matrix(out_features: int, in_features: int) -> Int4Matrix:
            return matrix_class(out_features, in_features, group_size, self._device)

        self._final_norm = torch.tensor(thinker_weights.read_final_norm(bundle_directory), device=self._device).float()
        # The 16-bit tables stay in host memory, where the kernels read the few rows that a pass needs.
        copy = copy_to_pinned_memory if self._device.type == "cuda" else torch.clone
        names = bundle_layout.list_table_names(profile)
        tables = [copy(torch.from_numpy(thinker_weights.read_table(bundle_directory, name))) for name in names]
        self._embedding_table, self._head_table = tables[0], tables[-1]
        # Only free text needs the whole vocabulary.
        self._head = OutputHead(self._head_table, create_matrix) if profile.rationale == "free" else None
        self._layers = [
            DecoderLayer(bundle_directory, index, self._shape, self._prefix_cache, self._prefix_length, create_matrix)
            for index in range(self._shape.layer_count)
        ]
        # Row i has the frequencies of the band that rotates with position i, and zeros elsewhere.
        self._frequencies = torch.from_numpy(compute_rotary_angles(np.eye(3), profile)).to(self._device)

    def _capture_graphs(self) -> None:
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for group in bundle_layout.PROJECTIONS:
                tune_matrices([layer.matrices[group] for layer in self._layers], GRAPH_ROW_COUNTS)
            if self._head:
                tune_matrices(
                    [self._head.matrix], [count for count in GRAPH_ROW_COUNTS if count <= self.max_output_count]
                )
            pool = torch.cuda.graph_pool_handle()
            # Largest first, so that the smaller graphs fit in the memory pool that they all share.
            for row_count in reversed(GRAPH_ROW_COUNTS):
                torch.cuda.empty_cache()
                cuda_batch.clear_table(self._tables[row_count].numpy())
                self._graphs[row_count] = capture_graph(partial(self._forward, row_count), pool)
        self._stream.synchronize()
        torch.cuda.empty_cache()

    def _forward(self, row_count: int) -> None:
        """Reads and writes only the host buffers and the KV cache, so that it can be captured."""
        shape, entry_size = self._shape, self._prefix_cache.stride(0)
        table = self._tables[row_count].to(self._device, non_blocking=True)
        cuda_kernels.move_cache_entries[row_count, cdiv(entry_size, _MOVE_BLOCK)](
            self._prefix_cache, *table[Field.MOVE_COUNTS : Field.MOVE_TARGETS + 1], entry_size, _MOVE_BLOCK
        )
        residual = torch.empty(row_count, shape.width, device=self._device)
        cuda_kernels.load_embeddings[(row_count,)](
            table[Field.TOKENS],
            self._embedding_table,
            self._embeddings,
            residual,
            shape.width,
            next_power_of_2(shape.width),
        )
        angles = (table[: Field.TOKENS, :, None] * self._frequencies[:, None]).sum(0)
        rotation, partial_sums = (angles.cos(), angles.sin()), None
        # Each sequence can end in a partial tile.
        tile_count = min(row_count, row_count // cuda_kernels.ATTENTION_TILE_ROWS.value + self.slot_count)
        for layer in self._layers:
            partial_sums = layer.forward(residual, partial_sums, table, rotation, tile_count)
        states = add_rms_norm(residual, partial_sums, self._final_norm, shape.epsilon, torch.float32)
        states = states.index_select(0, table[Field.OUTPUT_ROWS, : self.max_output_count])
        self._states[: len(states)].copy_(states, non_blocking=True)
        if self._head:
            tokens, logits = self._head.compute_shortlists(states, table[Field.IS_OUTPUT])
            self._shortlist_tokens[: len(states)].copy_(tokens, non_blocking=True)
            self._shortlist_logits[: len(states)].copy_(logits, non_blocking=True)

    def _get_slot_offset(self, slot: int) -> int:
        """The distance from the prefix's cache to where index 0 of `slot` would be, in `SLOT_OFFSET_UNIT`."""
        if slot not in self._slot_offsets:
            prefix = self._prefix_cache
            cache = self._slots[slot] = prefix.new_empty(self._slot_length, *prefix.shape[1:])
            element_offset = (cache.data_ptr() - prefix.data_ptr()) // prefix.element_size()
            element_offset -= self._prefix_length * prefix.stride(0)
            self._slot_offsets[slot] = element_offset // cuda_kernels.SLOT_OFFSET_UNIT.value
        return self._slot_offsets[slot]

    def _allocate_host(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=self._device.type == "cuda")


def _read_shortlist(tokens: np.ndarray, logits: np.ndarray, first_row: int, row: int) -> dict[int, float]:
    return dict(zip(tokens[first_row + row].tolist(), logits[first_row + row].tolist(), strict=True))
