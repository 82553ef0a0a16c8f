"""Parity check of the ONNX decoder against torch with the same quantised weights."""

from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import torch

from thinkomni.artifacts.bundle_layout import BLOCKS, EMBEDDING, FINAL_NORM
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.artifacts.thinker_weights import ThinkerLayer, read_final_norm, read_table
from thinkomni.edge.backends.cpu_decoder import CpuDecoder
from thinkomni.errors import ModelError
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import WeightLoader, load_parameters, release_parameters
from thinkomni.profile import Profile

_TOLERANCE = 0.15  # the ONNX graph quantises activations to 8 bits, and torch does not
_PASS_LENGTHS = (17, 1, 4, 2)


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def create_dequantizing_loader(directory: Path, bits: int) -> WeightLoader:
    """Return a loader for the parameters of the decoder in the bundle at `directory`."""
    read_layer = lru_cache(1)(lambda index: dict(ThinkerLayer.load(directory, index, bits).iterate_parameters()))

    def load_tensor(name: str, _: torch.Size) -> torch.Tensor:
        if (key := "model." + name.removeprefix("decoder.")) in (EMBEDDING, FINAL_NORM):
            return torch.from_numpy(read_table(directory, key) if key == EMBEDDING else read_final_norm(directory))
        *_prefix, index, parameter_name = key.split(".", 3)
        value = read_layer(int(index))[parameter_name]
        return torch.from_numpy(value.dequantize() if isinstance(value, QuantizedMatrix) else value)

    return load_tensor


def check_decoder(directory: Path, profile: Profile, bits: int) -> float:
    """Return the relative error over a prefill and several cached passes, with positions that differ on each axis."""
    length, rng = sum(_PASS_LENGTHS), np.random.default_rng(0)
    positions = np.arange(length) + rng.integers(4, size=(3, length))
    decoder = CpuDecoder(directory, profile, length)
    embeddings = decoder.embed(rng.integers(256, size=length).tolist())
    actual = np.empty_like(embeddings)
    for start, end in pairwise(accumulate(_PASS_LENGTHS, initial=0)):
        actual[start:end] = decoder.compute_states(embeddings[start:end], positions[:, start:end], start, end - start)
    del decoder

    model, loader = ThinkOmni(profile), create_dequantizing_loader(directory, bits)
    states = torch.from_numpy(embeddings)[None]
    for index in range(len(model.decoder.layers)):
        layer = load_parameters(model, loader, f"decoder.layers.{index}")
        for block in BLOCKS:
            states = model.decoder.forward_block(index, block, states, torch.from_numpy(positions)[:, None])
        release_parameters(layer)
    expected = load_parameters(model, loader, "decoder.norm")(states)[0].numpy()
    if (error := compute_relative_error(actual, expected)) > _TOLERANCE:
        raise ModelError(f"the exported decoder graph differs from torch by {error:.1%}; the limit is {_TOLERANCE:.0%}")
    return error
