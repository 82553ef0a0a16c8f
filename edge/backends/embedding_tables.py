"""The Thinker's embedding table and output head, read from disk by row because an answer uses few rows."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open

from thinkomni.artifacts.bundle_layout import EMBEDDING, HEAD
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.artifacts.thinker_weights import TABLE_BITS, find_tables_path, locate_tensors


class EmbeddingTables:
    def __init__(self, directory: Path) -> None:
        # Not memory-mapped: the kernel would keep 64 kB resident around every accessed row.
        self._file = (path := find_tables_path(directory)).open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._locations = locate_tensors(path)
        self._head_name = HEAD if HEAD in self._locations else EMBEDDING
        with safe_open(path, "np") as tables:  # a float16 table has no scales
            self._scales = {name: tables.get_tensor(name) for name in self._locations if name.endswith(".scales")}

    def embed(self, tokens: Sequence[int]) -> np.ndarray:
        return self._read_rows(EMBEDDING, tokens)

    def compute_logits(self, state: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        return np.einsum("tw,w->t", self._read_rows(self._head_name, tokens), state)

    def _read_rows(self, table_name: str, tokens: Sequence[int]) -> np.ndarray:
        (table_offset, (_, width)), scales = self._locations[table_name], self._scales.get(f"{table_name}.scales")
        rows = np.empty((len(tokens), width), np.float16 if scales is None else np.uint8)
        for row, token in zip(rows, tokens, strict=True):
            self._file.seek(table_offset + int(token) * row.nbytes)
            self._file.readinto(row.data)
        if scales is None:
            return rows.astype(np.float32)
        return QuantizedMatrix(rows, scales[list(tokens)], TABLE_BITS).dequantize()
