"""The float back end: a checkpoint in torch, under the same runtime as a bundle."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import DynamicCache

from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import (
    PREFIX_SLOT,
    SHORTLIST_SIZE,
    GraphName,
    SequenceInput,
    SequenceOutput,
    create_lazy_output,
)
from thinkomni.model.graphs import BatchedEncoderGraph, EncoderGraph
from thinkomni.model.network import ThinkOmni, as_tensors


class FloatBackend:
    """The reference for the other back ends. It runs a pass's sequences one by one, so batching changes no rounding."""

    slot_count = 8
    max_row_count = max_output_count = 1 << 20
    max_draft_tokens = 7
    draft_cost = 0.15
    chain_costs: Sequence[float] = ()

    def __init__(self, model: ThinkOmni) -> None:
        self._model = model
        self._dtype, self._device = model.decoder.norm.weight.dtype, model.decoder.norm.weight.device
        self._caches = {PREFIX_SLOT: DynamicCache()}

    @torch.inference_mode()
    def run(self, graph: GraphName, inputs: Arrays, is_batch: bool = False) -> Arrays:
        module = (BatchedEncoderGraph if is_batch else EncoderGraph)(self._model, graph)
        return {name: _to_numpy(value) for name, value in module(as_tensors(inputs, self._device, self._dtype)).items()}

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return _to_numpy(self._model.decoder.embed_tokens.weight[list(tokens)])

    def run_forward_pass(self, sequences: Sequence[SequenceInput]) -> list[SequenceOutput]:
        return [create_lazy_output(self, self._compute_states(item), self._find_top_tokens) for item in sequences]

    def compute_logits(self, state: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        return np.einsum("tw,w->t", _to_numpy(self._model.lm_head.weight[list(tokens)]), state)

    @torch.inference_mode()
    def _compute_states(self, sequence: SequenceInput) -> np.ndarray:
        start, accepted, draft_count = sequence.start, sequence.accepted_indices, len(sequence.drafts.tokens)
        is_new = start <= self._caches[PREFIX_SLOT].get_seq_length()
        retained = [*range(start - len(accepted)), *accepted]
        layers = self._caches[PREFIX_SLOT if is_new else sequence.slot] if retained else ()
        entries = [(keys[:, :, retained], values[:, :, retained]) for keys, values, *_ in layers]
        cache = self._caches[sequence.slot] = DynamicCache(entries or None)
        mask = None
        if draft_count:
            mask = (
                torch.ones(1, 1, sequence.row_count, start + sequence.row_count, device=self._device).tril(start).bool()
            )
            ancestors = torch.tensor(sequence.get_ancestor_masks())[:, None] >> torch.arange(draft_count) & 1
            mask[0, 0, -draft_count:, -draft_count:] = ancestors.bool()
        positions = torch.tensor(sequence.positions, device=self._device)[:, None]
        embeddings = self._to_torch(sequence.embed_rows(self))[None]
        return _to_numpy(self._model.decoder.compute_states(embeddings, positions, cache, mask)[0, -1 - draft_count :])

    @torch.inference_mode()
    def _find_top_tokens(self, states: np.ndarray) -> np.ndarray:
        return self._model.lm_head(self._to_torch(states)).topk(SHORTLIST_SIZE).indices.cpu().numpy()

    def _to_torch(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=self._dtype, device=self._device)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()
