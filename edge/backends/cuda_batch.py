"""The integer table that describes one forward pass to the kernels. It reaches the GPU in a single copy."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from thinkomni.edge.backends.cuda_kernels import ATTENTION_TILE_ROWS
from thinkomni.inference.protocols import SequenceInput


class Field(IntEnum):
    """The rows of the table. Its columns are input rows, attention tiles, cache moves or outputs, by field."""

    POSITIONS = 0  # three rows
    TOKENS = 3  # -1 where the row's embedding is given
    SLOT_OFFSETS = 4
    CACHE_INDICES = 5  # -1 for padding
    CAUSAL_LENGTHS = 6
    ANCESTOR_MASKS = 7
    TILE_STARTS = 8
    TILE_SIZES = 9
    MOVE_COUNTS = 10
    MOVE_SLOT_OFFSETS = 11
    MOVE_SOURCES = 12
    MOVE_TARGETS = 13
    OUTPUT_ROWS = 14
    IS_OUTPUT = 15


FIELD_COUNT = max(Field) + 1


def count_columns(sequences: Sequence[SequenceInput]) -> int:
    return max(sum(item.row_count for item in sequences), sum(len(item.accepted_indices) for item in sequences))


def fill_table(
    table: np.ndarray, embeddings: np.ndarray, sequences: Sequence[SequenceInput], get_slot_offset: Callable[[int], int]
) -> None:
    """Describe `sequences` in `table`, and copy their given embeddings to the matching rows of `embeddings`."""
    fields: defaultdict[Field, list[int]] = defaultdict(list)
    first_row, tile_size = 0, ATTENTION_TILE_ROWS.value
    for sequence in sequences:
        start, row_count, draft_count = sequence.start, sequence.row_count, len(sequence.drafts.tokens)
        end_row, first_draft_index = first_row + row_count, start + row_count - draft_count
        slot_offset = get_slot_offset(sequence.slot)
        if len(sequence.embeddings):
            embeddings[first_row : first_row + len(sequence.embeddings)] = sequence.embeddings
        fields[Field.TOKENS] += [*[-1] * len(sequence.embeddings), *sequence.tokens, *sequence.drafts.tokens]
        fields[Field.SLOT_OFFSETS] += [slot_offset] * row_count
        fields[Field.CACHE_INDICES] += range(start, start + row_count)
        fields[Field.CAUSAL_LENGTHS] += [*range(start + 1, first_draft_index + 1), *[first_draft_index] * draft_count]
        fields[Field.ANCESTOR_MASKS] += [0] * (row_count - draft_count) + sequence.get_ancestor_masks()
        fields[Field.TILE_STARTS] += (tile_starts := range(first_row, end_row, tile_size))
        fields[Field.TILE_SIZES] += [min(tile_size, end_row - row) for row in tile_starts]
        fields[Field.OUTPUT_ROWS] += range(end_row - draft_count - 1, end_row)
        if move_count := len(sequence.accepted_indices):
            fields[Field.MOVE_COUNTS] += [move_count, *[0] * (move_count - 1)]
            fields[Field.MOVE_SLOT_OFFSETS] += [slot_offset] * move_count
            fields[Field.MOVE_SOURCES] += sequence.accepted_indices
            fields[Field.MOVE_TARGETS] += range(start - move_count, start)
        first_row = end_row
    clear_table(table)
    table[: Field.TOKENS, :first_row] = np.concatenate([sequence.positions for sequence in sequences], axis=1)
    table[Field.IS_OUTPUT, : len(fields[Field.OUTPUT_ROWS])] = 1
    for field, values in fields.items():
        table[field, : len(values)] = values


def clear_table(table: np.ndarray) -> None:
    """Make every row padding, which neither reads nor writes the KV cache."""
    table[:] = 0
    table[Field.CACHE_INDICES] = -1
