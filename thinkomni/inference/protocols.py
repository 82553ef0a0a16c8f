"""The interfaces between the runtime and a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, Protocol

import numpy as np

from thinkomni.inference.features import Arrays
from thinkomni.text.draft_table import ROOT, DraftTree

GraphName = Literal["acoustic", "semantic", "fusion", "vision"]

SHORTLIST_SIZE = 8
PREFIX_SLOT = -1
"""Holds the prompt's constant prefix, with which the sequence in every other slot begins."""


class EncoderBackend(Protocol):
    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        """Thread-safe. `thinkomni.model.graphs` lists each graph's inputs and outputs."""


@dataclass(frozen=True)
class SequenceInput:
    """The rows that one sequence appends to its KV cache slot in a pass: `embeddings`, `tokens`, then `drafts`."""

    slot: int
    start: int
    """The cache index of the first row. Entries from this index on are discarded (KV cache rollback)."""
    embeddings: np.ndarray
    positions: np.ndarray
    """The rotary positions of all rows, [3, row_count]."""
    tokens: Sequence[int] = ()
    drafts: DraftTree = field(default_factory=DraftTree)
    accepted_indices: Sequence[int] = ()
    """The cache indices of the previous pass's accepted drafts. They move to the indices just before `start`."""

    @property
    def row_count(self) -> int:
        return self.positions.shape[1]

    def embed_rows(self, decoder: "DecoderBackend") -> np.ndarray:
        return np.concatenate([self.embeddings, decoder.embed([*self.tokens, *self.drafts.tokens])])

    def get_ancestor_masks(self) -> list[int]:
        """For each draft, an integer whose bit i is set if draft i is that draft or one of its ancestors."""
        masks: list[int] = []
        for index, parent in enumerate(self.drafts.parents):
            masks.append(1 << index | (0 if parent == ROOT else masks[parent]))
        return masks


@dataclass(frozen=True)
class SequenceOutput:
    states: np.ndarray
    """The final states of the last row before the drafts, and of each draft. Valid until the next pass."""
    get_shortlist: Callable[[int], dict[int, float]]
    """Maps an index of `states` to the logits of the `SHORTLIST_SIZE` most probable tokens in the vocabulary."""


class DecoderBackend(Protocol):
    """The Thinker's language model and its KV cache. Only the scheduler's thread calls it."""

    slot_count: int
    max_row_count: int
    """In one pass, over all sequences."""
    max_output_count: int
    """Likewise, for the rows whose states are returned."""
    max_draft_tokens: int
    draft_cost: float
    """The time that one more row adds to a pass, as a fraction of the pass. Less probable drafts are not proposed."""
    chain_costs: Sequence[float]
    """The time of a pass of 1, 2, ... rows, relative to the first. If not empty, drafts form a chain, not a tree."""

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        """[len(tokens), width]"""

    def run_forward_pass(self, sequences: Sequence[SequenceInput]) -> list[SequenceOutput]: ...

    def compute_logits(self, state: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """The logits of `tokens` only, which is all that a constrained step of the grammar needs."""


def create_lazy_output(
    decoder: DecoderBackend, states: np.ndarray, find_top_tokens: Callable[[np.ndarray], np.ndarray]
) -> SequenceOutput:
    """Defer the product with the whole output head, `find_top_tokens(states)`, until free text needs it."""
    get_top_tokens = cache(lambda: find_top_tokens(states).tolist())

    def get_shortlist(row: int) -> dict[int, float]:
        tokens = get_top_tokens()[row]
        return dict(zip(tokens, decoder.compute_logits(states[row], tokens).tolist(), strict=True))

    return SequenceOutput(states, get_shortlist)
