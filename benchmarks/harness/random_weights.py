"""Random weights, for benchmarking a profile whose pretrained weights are unavailable."""

import zlib

import torch

from thinkomni.model.weights import WeightLoader, initialize_parameter


def create_random_loader() -> WeightLoader:
    """Large matrices tile one random pool, because sampling 9e9 values takes minutes."""
    pool = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))

    def load_weight(name: str, shape: torch.Size) -> torch.Tensor:
        if shape.numel() < len(pool):
            return initialize_parameter(name, shape, 0)
        scaled = pool.roll(zlib.crc32(name.encode()) % len(pool)) * 0.5 * shape[1:].numel() ** -0.5
        return scaled.repeat(-(-shape.numel() // len(pool)))[: shape.numel()].view(shape)

    return load_weight
