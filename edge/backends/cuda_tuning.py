"""Autotuning of the 4-bit product's tile sizes, once for each GPU model, Triton version and matrix shape."""

import logging
import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
import triton

from thinkomni.edge.backends import cuda_kernels
from thinkomni.edge.backends.cuda_graphs import capture_graph
from thinkomni.edge.backends.cuda_int4 import Int4Matrix, TileConfig, TritonInt4Matrix
from thinkomni.edge.backends.tuning_cache import load_or_measure

logger = logging.getLogger(__name__)

# For each block_m: (block_n, warp_count, stage_count).
_TILES = {
    16: ((64, 4, 4), (64, 4, 6), (128, 4, 4), (128, 8, 4)),
    32: ((64, 4, 4), (64, 4, 6), (128, 4, 4), (128, 8, 4)),
    64: ((64, 4, 2), (64, 4, 3), (64, 4, 4), (128, 4, 3), (128, 8, 4)),
    128: ((64, 4, 3), (128, 4, 2), (128, 4, 3), (128, 8, 3)),
    256: ((128, 8, 3),),
}
_MAX_SPLIT_COUNT = 8
_MAX_PROGRAMS_PER_MULTIPROCESSOR = 10
_CONSUMER_BYTES_PER_MS = 2e9  # the rate at which the next kernel reads the partial sums


def estimate_shared_memory(config: TileConfig, group_size: int) -> int:
    """An upper bound in bytes: each pipeline stage holds one group of inputs, weights and scales."""
    return config.stage_count * (2 * config.block_m * group_size + config.block_n * (group_size // 2 + 4))


def list_tile_configs(row_count: int, group_size: int, shared_memory_bytes: int) -> list[TileConfig]:
    block_sizes = [size for size in _TILES if min(row_count, 64) <= size < 2 * row_count]
    configs = (TileConfig(block_m, *tile) for block_m in block_sizes for tile in _TILES[block_m])
    return [config for config in configs if estimate_shared_memory(config, group_size) <= shared_memory_bytes]


def tune_matrices(all_matrices: Sequence[Int4Matrix], row_counts: Sequence[int]) -> None:
    """Set the `tile_configs` of matrices of one shape. Timing them all sequentially keeps them out of the L2 cache."""
    if not (matrices := [matrix for matrix in all_matrices if isinstance(matrix, TritonInt4Matrix)]):
        return
    first = matrices[0]
    shape = first.out_features, first.in_features, first.group_size
    key = [torch.cuda.get_device_name(), triton.__version__, cuda_kernels.multiply_int4.src, shape, row_counts]

    def measure_configs() -> list[Any]:
        logger.info("Tuning the %d x %d product for %s. This is done once.", *shape[:2], key[0])
        return [astuple(_find_fastest_config(matrices, row_count)) for row_count in row_counts]

    configs = [TileConfig(*values) for values in load_or_measure(key, measure_configs)]
    for matrix in matrices:
        matrix.tile_configs = dict(zip(row_counts, configs, strict=True))


def _find_fastest_config(matrices: Sequence[TritonInt4Matrix], row_count: int) -> TileConfig:
    first = matrices[0]
    gpu: Any = torch.cuda.get_device_properties()  # torch's stub lacks `shared_memory_per_block_optin`
    inputs = torch.randn(row_count, first.in_features, dtype=torch.float16, device="cuda")
    group_count, pool, graphs = first.in_features // first.group_size, torch.cuda.graph_pool_handle(), []
    expected = first.multiply(inputs, TileConfig()).sum(0)  # the configuration that passed the self-test

    def measure_ms(config: TileConfig) -> float:
        try:
            if not (first.multiply(inputs, config).sum(0) - expected).norm() <= 1e-3 * expected.norm():
                return math.inf
        except triton.OutOfResources:
            return math.inf

        def multiply_all() -> None:
            for matrix in matrices:
                matrix.multiply(inputs, config)

        graphs.append(graph := capture_graph(multiply_all, pool))  # a pool lives only as long as one of its graphs
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        partial_sum_bytes = 4 * config.split_count * row_count * first.out_features
        product_ms = min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(matrices)
        return product_ms + partial_sum_bytes / _CONSUMER_BYTES_PER_MS

    candidates = [TileConfig()]
    for config in list_tile_configs(row_count, first.group_size, gpu.shared_memory_per_block_optin):
        program_count = triton.cdiv(row_count, config.block_m) * triton.cdiv(first.out_features, config.block_n)
        max_split_count = _MAX_PROGRAMS_PER_MULTIPROCESSOR * gpu.multi_processor_count // program_count
        split_counts = range(1, min(max(max_split_count, 1), _MAX_SPLIT_COUNT) + 1)
        candidates += [replace(config, split_count=count) for count in split_counts if group_count % count == 0]
    return min(candidates, key=measure_ms)
