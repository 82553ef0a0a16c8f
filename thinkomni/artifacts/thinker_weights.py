"""The Thinker's weights in a bundle. They are stored once, in the layout that the ONNX decoder maps into memory.

A bundle of format 3 or earlier also has a GPTQ checkpoint with 16-bit tables. This module then reads that.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.bundle_layout import EMBEDDING, FINAL_NORM, GPTQ_DIRECTORY, NORMS, PROJECTIONS
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.utils.files import write_atomically

TABLE_BITS = 8
_CHUNK_ROWS = 1 << 10  # bounds the float32 copy that dequantisation makes


class TensorLocation(NamedTuple):
    offset: int  # in bytes from the start of the file
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ThinkerLayer:
    matrices: dict[str, QuantizedMatrix]  # for each group of `PROJECTIONS`
    vectors: dict[str, np.ndarray]  # float16: each of `NORMS`, and the "bias" of the group "qkv"

    def save(self, bundle_directory: Path, index: int) -> None:
        tensors = self.vectors.copy()
        for group, matrix in self.matrices.items():
            tensors |= matrix.to_tensors(group)
        save_tensors(bundle_directory / bundle_layout.get_layer_path(index), tensors)

    @classmethod
    def load(cls, bundle_directory: Path, index: int, bits: int) -> "ThinkerLayer":
        if (path := bundle_directory / bundle_layout.get_layer_path(index)).exists():
            tensors = load_file(path)
            matrices = {group: QuantizedMatrix.from_tensors(tensors, group, bits) for group in PROJECTIONS}
            return cls(matrices, {name: tensors[name] for name in (*NORMS, "bias")})
        shard = load_file(bundle_directory / GPTQ_DIRECTORY / bundle_layout.get_gptq_shard_name(index))
        tensors = {name.removeprefix(f"model.layers.{index}."): tensor for name, tensor in shard.items()}
        matrices = {group: QuantizedMatrix.from_gptq(tensors, names, bits) for group, names in PROJECTIONS.items()}
        bias = np.concatenate([tensors[f"{name}.bias"] for name in PROJECTIONS["qkv"]])
        return cls(matrices, {name: tensors[f"{name}.weight"] for name in NORMS} | {"bias": bias})

    def iterate_parameters(self) -> Iterator[tuple[str, QuantizedMatrix | np.ndarray]]:
        """Yield the parameters of the Qwen2 layer by name, with each group split into its projections."""
        yield from ((f"{name}.weight", self.vectors[name]) for name in NORMS)
        for group, names in PROJECTIONS.items():
            matrix = self.matrices[group]
            row_count, width = matrix.shape
            edges = np.linspace(0, row_count, len(names) + 1, dtype=int).tolist()
            if group == "qkv":  # the query is as wide as the input, and the key and the value share the rest
                edges = [0, width, (width + row_count) // 2, row_count]
            for name, start, end in zip(names, edges, edges[1:], strict=False):
                yield f"{name}.weight", matrix.slice_rows(start, end)
                if group == "qkv":
                    yield f"{name}.bias", self.vectors["bias"][start:end]


def find_tables_path(bundle_directory: Path) -> Path:
    path = bundle_directory / bundle_layout.TABLES_FILE
    return path if path.exists() else bundle_directory / GPTQ_DIRECTORY / bundle_layout.GPTQ_TABLES_NAME


def read_final_norm(bundle_directory: Path) -> np.ndarray:
    with safe_open(find_tables_path(bundle_directory), "np") as tables:
        return tables.get_tensor(FINAL_NORM)


def read_table(bundle_directory: Path, name: str) -> np.ndarray:
    """Return `EMBEDDING` or `HEAD` in float16. A tied output head is the embedding table."""
    with safe_open(find_tables_path(bundle_directory), "np") as tables:
        names = tables.keys()
        name = name if name in names else EMBEDDING
        if f"{name}.scales" not in names:
            return tables.get_tensor(name)
        matrix = QuantizedMatrix(tables.get_tensor(name), tables.get_tensor(f"{name}.scales"), TABLE_BITS)
    table = np.empty(matrix.shape, np.float16)
    for start in range(0, len(table), _CHUNK_ROWS):
        table[start : start + _CHUNK_ROWS] = matrix.slice_rows(start, start + _CHUNK_ROWS).dequantize()
    return table


def locate_tensors(path: Path) -> dict[str, TensorLocation]:
    """Parse the header of a safetensors file. The library does not expose the offsets."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    return {
        name: TensorLocation(8 + header_size + entry["data_offsets"][0], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def save_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with write_atomically(path) as temporary_path:
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(contiguous, temporary_path, metadata={"format": "pt"})
