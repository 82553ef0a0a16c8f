"""Weight loading. Tensors are read one at a time, so that export never has the entire model in memory."""

import json
import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn

from thinkomni.errors import ModelError, reraise_as
from thinkomni.inference.prompt import SPECIAL_TOKEN_PATTERN, TOKENIZER_FILE, read_tokenizer, train_tokenizer
from thinkomni.profile import Pretrained, Profile

WeightLoader = Callable[[str, torch.Size], Tensor]
"""Returns a parameter's value, given its name and shape."""

LazyTensors = dict[str, Callable[[], Tensor]]

_TORCH_ERRORS = (UnpicklingError, RuntimeError, OSError)
# Checkpoints such as XLS-R's predate torch's parametrised weight norm, and use the legacy names.
_LEGACY_NAMES = {".weight_g": ".parametrizations.weight.original0", ".weight_v": ".parametrizations.weight.original1"}


def load_parameters(
    model: nn.Module,
    loader: WeightLoader,
    submodule_name: str = "",
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> nn.Module:
    """Load the meta-device parameters of `submodule_name`, by default the entire model, and return that module."""
    module = model.get_submodule(submodule_name)
    for name, parameter in list(module.named_parameters(prefix=submodule_name)):
        if not parameter.is_meta:
            continue
        if (value := loader(name, parameter.shape)).shape != parameter.shape:
            raise ModelError(f"tensor {name} has shape {tuple(value.shape)}, expected {tuple(parameter.shape)}")
        parent_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent_name), attribute, nn.Parameter(value.to(device, dtype), requires_grad=False))
    return module.to(device)


def load_nf4_decoder(model: nn.Module, loader: WeightLoader, dtype: torch.dtype, device: torch.device | str) -> None:
    """Load the decoder one layer at a time, and quantise its linear layers to NF4 with bitsandbytes."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for index, _ in model.get_submodule("decoder.layers").named_children():
        layer = load_parameters(model, loader, f"decoder.layers.{index}", dtype)
        for name, linear in list(layer.named_modules()):
            if isinstance(linear, nn.Linear):
                packed = Linear4bit(
                    linear.in_features, linear.out_features, False, dtype, quant_type="nf4", device="meta"
                )
                packed.weight = Params4bit(linear.weight.data, requires_grad=False, quant_type="nf4", module=packed)
                packed.bias = linear.bias
                layer.set_submodule(name, packed.to(device))


def release_parameters(module: nn.Module) -> None:
    """Move the parameters of `module` to the meta device; `load_parameters` can load them again."""
    for submodule in module.modules():
        for name, value in list(submodule.named_parameters(recurse=False)):
            setattr(submodule, name, nn.Parameter(value.to("meta"), requires_grad=False))


class _DelayedTqdm(tqdm):
    """Appears after one second, so that cached files show no progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})


def resolve_model_directory(source: str, revision: str | None, patterns: list[str]) -> Path:
    """Return `source` if it is a directory. Otherwise download the files that match `patterns` from the hub."""
    if Path(source).is_dir():
        return Path(source)
    # The errors of the hub, its HTTP client and its Xet client share no narrower base class.
    with reraise_as(ModelError, f"{source}: not a directory, and the download failed", Exception):
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, tqdm_class=_DelayedTqdm))


def read_tensors(path: Path) -> LazyTensors:
    """Return a lazy reader for each tensor of a safetensors or PyTorch file."""

    def read_tensor(name: str) -> Tensor:
        # Reopening the file for each tensor unmaps the pages of the previous ones.
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    with reraise_as(ModelError, f"{path}: cannot be read as weights", SafetensorError, *_TORCH_ERRORS):
        if path.suffix == ".bin":
            return {name: value.clone for name, value in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
        with safe_open(path, "pt") as file:
            return {name: partial(read_tensor, name) for name in file.keys()}  # noqa: SIM118


def read_pretrained_tensors(source: str, revision: str | None) -> LazyTensors:
    """Return a lazy reader for each tensor of a model in transformers' layout, single-file or sharded."""
    directory = resolve_model_directory(source, revision, ["model*.safetensors", "model.safetensors.index.json"])
    if (index_path := directory / "model.safetensors.index.json").exists():
        with reraise_as(ModelError, f"{index_path}: invalid shard index", ValueError, KeyError):
            paths = {directory / name for name in json.loads(index_path.read_bytes())["weight_map"].values()}
    elif (directory / "model.safetensors").exists():
        paths = {directory / "model.safetensors"}
    else:
        paths = {resolve_model_directory(source, revision, ["pytorch_model.bin"]) / "pytorch_model.bin"}
    tensors = {}
    for path in paths:
        for name, read_tensor in read_tensors(path).items():
            stem, dot, attribute = name.rpartition(".")
            tensors[stem + _LEGACY_NAMES.get(dot + attribute, dot + attribute)] = read_tensor
    return tensors


def resolve_pretrained_key(profile: Profile, name: str) -> tuple[Pretrained, str]:
    """Return the pretrained model with the longest key prefix that matches `name`, and the tensor's name in it."""
    matches = [(key, base) for base in profile.pretrained.values() for key in base.keys if name.startswith(key)]
    if not matches:
        raise ModelError(f"profile {profile.name}: {name} is neither under `pretrained` nor in `scratch`")
    prefix, base = max(matches, key=lambda match: len(match[0]))
    return base, base.keys[prefix] + name.removeprefix(prefix)


def create_initial_loader(profile: Profile) -> WeightLoader:
    """Return a loader of the weights before training: pretrained, or initialised from `profile.training.seed`."""
    get_tensors = cache(read_pretrained_tensors)

    def load_weight(name: str, shape: torch.Size) -> Tensor:
        if profile.is_scratch(name):
            return initialize_parameter(name, shape, profile.training.seed)
        base, key = resolve_pretrained_key(profile, name)
        if read_tensor := get_tensors(base.source, base.revision).get(key):
            return read_tensor()
        if name.endswith(base.zeros):
            return torch.zeros(shape)
        raise ModelError(f"{base.source}: has no tensor {key}")

    return load_weight


def initialize_parameter(name: str, shape: torch.Size, seed: int) -> Tensor:
    if name.endswith(("bias", "centre", "to_thinker.weight")):
        return torch.zeros(shape)
    if len(shape) == 1 or name.endswith(("mix", "original0")):
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
    return nn.init.xavier_uniform_(torch.empty(shape), generator=generator)


def load_initial_tokenizer(profile: Profile) -> Tokenizer:
    if profile.is_scratch("decoder."):
        return train_tokenizer([], profile.decoder["vocab_size"])
    base = profile.pretrained["thinker"]
    tokenizer = read_tokenizer(resolve_model_directory(base.source, base.revision, [TOKENIZER_FILE]) / TOKENIZER_FILE)
    # An unknown special token would be tokenised as plain text, which the pretrained model was not trained on.
    for marker in re.findall(SPECIAL_TOKEN_PATTERN, "".join(profile.prompt.model_dump().values())):
        if tokenizer.token_to_id(marker) is None:
            raise ModelError(f"{base.source}: the tokenizer has no {marker}, which the profile's prompt uses")
    return tokenizer
