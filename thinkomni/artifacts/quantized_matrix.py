"""A quantised matrix, its tensors in a bundle, and its conversion to and from the standard GPTQ layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class QuantizedMatrix:
    """Symmetric quantisation: weight = (level - 2 ** (bits - 1)) * scale."""

    data: np.ndarray
    """uint8 [outputs, inputs * bits / 8], low nibble first, as ONNX Runtime's MatMulNBits expects."""
    scales: np.ndarray
    """float16 [outputs, groups]"""
    bits: int

    @classmethod
    def from_levels(cls, levels: np.ndarray, scales: np.ndarray, bits: int) -> "QuantizedMatrix":
        return cls(levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4, scales, bits)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1] * 8 // self.bits

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def dequantize(self) -> np.ndarray:
        levels = self.data if self.bits == 8 else np.stack([self.data & 15, self.data >> 4], axis=-1)
        groups = levels.reshape(*self.scales.shape, self.group_size).astype(np.float32) - 2 ** (self.bits - 1)
        return (groups * self.scales[..., None]).reshape(self.shape)

    def slice_rows(self, start: int, end: int) -> "QuantizedMatrix":
        return QuantizedMatrix(self.data[start:end], self.scales[start:end], self.bits)

    def to_tensors(self, name: str) -> dict[str, np.ndarray]:
        return {name: self.data, f"{name}.scales": self.scales}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], name: str, bits: int) -> "QuantizedMatrix":
        return cls(tensors[name], tensors[f"{name}.scales"], bits)

    def to_gptq(self, name: str) -> dict[str, np.ndarray]:
        output_count, input_count = self.shape
        zero_points = 0x77777777 if self.bits == 4 else 0x7F7F7F7F  # GPTQ stores each zero point minus 1
        return {
            f"{name}.qweight": np.ascontiguousarray(np.ascontiguousarray(self.data).view("<i4").T),
            f"{name}.scales": np.ascontiguousarray(self.scales.T),
            f"{name}.qzeros": np.full((self.scales.shape[1], output_count * self.bits // 32), zero_points, np.int32),
            f"{name}.g_idx": np.arange(input_count, dtype=np.int32) // self.group_size,
        }

    @classmethod
    def from_gptq(cls, tensors: Mapping[str, np.ndarray], names: Sequence[str], bits: int) -> "QuantizedMatrix":
        """Concatenate the matrices `names` along the output dimension."""
        packed, scales = (
            np.ascontiguousarray(np.concatenate([tensors[f"{name}.{suffix}"] for name in names], axis=1).T)
            for suffix in ("qweight", "scales")
        )
        return cls(packed.view(np.uint8), scales, bits)
