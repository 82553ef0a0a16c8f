"""4-bit matrices on the GPU: in the layout of `cuda_kernels.multiply_int4`, or in that of torch's slower kernel."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import triton
from torch import Tensor
from torch.nn import functional

from thinkomni.edge.backends import cuda_kernels
from thinkomni.edge.backends.cuda_device import make_cuda_error
from thinkomni.errors import summarize_error

logger = logging.getLogger(__name__)

MAX_BLOCK_N = 128
_TILE_ROWS = cuda_kernels.WEIGHT_TILE_ROWS.value
_LOAD_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class TileConfig:
    block_m: int = 16
    block_n: int = MAX_BLOCK_N
    warp_count: int = 4
    stage_count: int = 2
    split_count: int = 1


def get_run_length(capability: tuple[int, int]) -> int:
    """The number of consecutive columns that one thread holds of an MMA operand. Only speed depends on it."""
    return 2 if capability[0] == 9 else 4


def pack_weights(levels: Tensor, group_size: int, run_length: int) -> Tensor:
    """uint8 [outputs, inputs] to int32 [outputs / 16, groups, 16, group_size / 8].

    Four threads share a row of a group. Each gets consecutive words, whose low and high halves hold its even and odd
    columns, so that one mask extracts a pair of float16 values.
    """
    by_run = levels.view(-1, _TILE_ROWS, levels.shape[1] // group_size, group_size // 4 // run_length, 4, run_length)
    by_thread = by_run.permute(0, 2, 1, 4, 3, 5).flatten(3)
    nibbles = by_thread.unflatten(3, (-1, 4, 2)).transpose(4, 5).flatten(3)
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


class Int4Matrix(ABC):
    """Symmetric weights: (level - 8) * scale. They are loaded in chunks, so that the GPU never holds a second copy."""

    def __init__(self, out_features: int, in_features: int, group_size: int, device: torch.device) -> None:
        self.out_features, self.in_features, self.group_size = out_features, in_features, group_size
        self._device, self._padded_out_features = device, triton.cdiv(out_features, MAX_BLOCK_N) * MAX_BLOCK_N

    @abstractmethod
    def multiply(self, inputs: Tensor) -> Tensor:
        """float16 [rows, in_features] to float32 partial sums [splits, rows, out_features]."""

    @abstractmethod
    def _store_rows(self, start: int, levels: Tensor, scales: Tensor) -> None:
        """`levels` is uint8 [rows, in_features] and `scales` is [rows, groups], for a multiple of 16 rows."""

    def load_packed(self, data: Tensor, scales: Tensor) -> None:
        """Load the `data` and `scales` of a `QuantizedMatrix`."""
        for start in range(0, self.out_features, _LOAD_CHUNK_ROWS):
            rows = slice(start, start + _LOAD_CHUNK_ROWS)
            levels = torch.stack([data[rows] & 15, data[rows] >> 4], dim=2).flatten(1)
            self._store_rows(start, *_pad_rows(levels, scales[rows]))

    def load_float(self, weights: Tensor) -> None:
        """Round `weights`, [outputs, inputs], to the nearest level."""
        for start in range(0, self.out_features, _LOAD_CHUNK_ROWS):
            groups = weights[start : start + _LOAD_CHUNK_ROWS].to(self._device).float()
            groups = groups.unflatten(1, (-1, self.group_size))
            scales = (groups.abs().amax(dim=2) / 7.5).clamp(min=2**-24).half()
            levels = (groups / scales[..., None]).round_().add_(8).clamp_(0, 15).byte().flatten(1)
            self._store_rows(start, *_pad_rows(levels, scales))


class TritonInt4Matrix(Int4Matrix):
    def __init__(self, out_features: int, in_features: int, group_size: int, device: torch.device) -> None:
        super().__init__(out_features, in_features, group_size, device)
        self.tile_configs: dict[int, TileConfig] = {}
        """By row count. `cuda_tuning` fills it."""
        self._run_length = get_run_length(torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0))
        shape = self._padded_out_features // _TILE_ROWS, in_features // group_size, _TILE_ROWS
        self._words = torch.zeros(*shape, group_size // 8, dtype=torch.int32, device=device)
        # In float32, because the compiler prefetches only loads of at least 4 bytes per thread.
        self._scales = torch.zeros(shape, device=device)

    def multiply(self, inputs: Tensor, config: TileConfig | None = None) -> Tensor:
        row_count = len(inputs)
        config = config or self.tile_configs.get(row_count) or TileConfig(min(triton.next_power_of_2(row_count), 256))
        output = inputs.new_empty(config.split_count, row_count, self.out_features, dtype=torch.float32)
        grid = triton.cdiv(row_count, config.block_m), triton.cdiv(self.out_features, config.block_n), len(output)
        cuda_kernels.multiply_int4[grid](
            inputs, self._words, self._scales, output, row_count, self.out_features,
            self.in_features // self.group_size, self.group_size, self._run_length, inputs.is_cuda,
            config.block_m, config.block_n, num_warps=config.warp_count, num_stages=config.stage_count,
        )  # fmt: skip
        return output

    def _store_rows(self, start: int, levels: Tensor, scales: Tensor) -> None:
        tiles = slice(start // _TILE_ROWS, (start + len(levels)) // _TILE_ROWS)
        self._words[tiles] = pack_weights(levels, self.group_size, self._run_length)
        self._scales[tiles] = scales.unflatten(0, (-1, _TILE_ROWS)).transpose(1, 2)


class TorchInt4Matrix(Int4Matrix):
    """The fallback. Its kernel takes bfloat16, and reads the weights again for every 16 rows."""

    def __init__(self, out_features: int, in_features: int, group_size: int, device: torch.device) -> None:
        super().__init__(out_features, in_features, group_size, device)
        self._inner_tile_count = count = next(count for count in (8, 4, 2) if in_features % (16 * count) == 0)
        shape = self._padded_out_features // 8, in_features // (16 * count), 32, count // 2
        self._tiles = torch.zeros(shape, dtype=torch.int32, device=device)
        # Pairs of a scale and an offset. Symmetric weights have no offset.
        scale_shape = in_features // group_size, self._padded_out_features, 2
        self._scales = torch.zeros(scale_shape, dtype=torch.bfloat16, device=device)

    def multiply(self, inputs: Tensor) -> Tensor:
        product = torch._weight_int4pack_mm(inputs.bfloat16(), self._tiles, self.group_size, self._scales)
        return product[None, :, : self.out_features].float().contiguous()

    def _store_rows(self, start: int, levels: Tensor, scales: Tensor) -> None:
        tiles = torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], self._inner_tile_count)
        self._tiles[start // 8 : start // 8 + len(tiles)] = tiles
        self._scales[:, start : start + len(scales), 0] = scales.T


def select_matrix_class(device: torch.device, group_size: int = 128) -> type[Int4Matrix]:
    """Return the fastest implementation that compiles on this GPU and gives the exact result of a test product."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(-7, 8, (MAX_BLOCK_N, 2 * group_size), generator=generator).float()
    levels[:, ::group_size] = -7.5  # sets each scale to 1, and rounds to level -8
    inputs = torch.randint(-1, 2, (16, 2 * group_size), generator=generator).float()
    for matrix_class in (TritonInt4Matrix, TorchInt4Matrix):
        try:
            matrix = matrix_class(MAX_BLOCK_N, 2 * group_size, group_size, device)
            matrix.load_float(levels)
            product = matrix.multiply(inputs.to(device, torch.float16))[0].cpu()
        except Exception as error:  # Triton's and torch's errors share no narrower base class
            logger.warning("%s is unavailable: %s", matrix_class.__name__, summarize_error(error))
            continue
        if torch.equal(product.bfloat16(), (inputs @ levels.round().T).bfloat16()):
            return matrix_class
        logger.warning("%s gives a wrong result on this GPU", matrix_class.__name__)
    versions = f"Triton {triton.__version__} and torch {torch.__version__}"
    raise make_cuda_error(f"no 4-bit kernel passes its self-test under {versions}; use --device cpu")


def _pad_rows(*matrices: Tensor) -> list[Tensor]:
    return [functional.pad(matrix, (0, 0, 0, -len(matrix) % _TILE_ROWS)) for matrix in matrices]
