"""Load a frame head that another run trained, with the trained parameters of its acoustic encoder."""

from pathlib import Path

import torch

from thinkomni.artifacts.metadata import Checkpoint
from thinkomni.errors import ModelError
from thinkomni.model.checkpoint import get_trained_tensors
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import read_tensors

_PREFIXES = ("frame_head.", "acoustic.")
_THINKER_PREFIXES = ("frame_head.to_thinker.", "acoustic.mix")  # trained with the Thinker, so specific to it


def resolve_weights_path(source: Path) -> Path:
    """`source` is a safetensors file, a checkpoint, or the output directory of `train`."""
    path = Checkpoint.resolve_directory(source) / Checkpoint.WEIGHTS_FILE if source.is_dir() else source
    if not path.is_file():
        raise ModelError(f"{path}: no such file")
    return path


@torch.no_grad()
def load_frame_weights(model: ThinkOmni, path: Path) -> None:
    if not model.profile.has_frame_head:
        raise ModelError(f"{path}: cannot be loaded, because profile {model.profile.name} has no frame head")
    readers = read_tensors(path)
    source, parameters = (
        {name for name in tensors if name.startswith(_PREFIXES) and not name.startswith(_THINKER_PREFIXES)}
        for tensors in (readers, get_trained_tensors(model))
    )
    if missing := parameters - source:
        raise ModelError(f"{path}: lacks the tensor {min(missing)}")
    if unknown := source - parameters:
        raise ModelError(f"{path}: has the tensor {min(unknown)}, which profile {model.profile.name} does not train")
    for name in sorted(parameters):
        value, parameter = readers[name](), model.get_parameter(name)
        if value.shape != parameter.shape:
            raise ModelError(f"{path}: tensor {name} has shape {tuple(value.shape)}, expected {tuple(parameter.shape)}")
        parameter.copy_(value)
