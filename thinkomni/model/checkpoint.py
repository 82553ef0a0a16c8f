"""Save the trained tensors as a checkpoint, and load them with the LoRA adapters merged."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from thinkomni.artifacts.metadata import Checkpoint
from thinkomni.inference.prompt import TOKENIZER_FILE, read_tokenizer
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import WeightLoader, create_initial_loader, load_parameters, read_tensors
from thinkomni.text.draft_table import DRAFTS_FILE, DraftTable
from thinkomni.utils.files import write_atomically


@dataclass(frozen=True)
class LazyCheckpoint:
    """A checkpoint whose weights are read on demand by `weight_loader`."""

    metadata: Checkpoint
    weight_loader: WeightLoader
    tokenizer: Tokenizer
    draft_table: DraftTable

    def load(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> ThinkOmni:
        model = ThinkOmni(self.metadata.profile)
        load_parameters(model, self.weight_loader, dtype=dtype, device=device)
        return model


def get_trained_tensors(model: ThinkOmni) -> dict[str, Tensor]:
    """Return the LoRA adapters and the parameters that have no pretrained weights."""
    is_scratch = model.profile.is_scratch
    return {name: value for name, value in model.named_parameters() if ".lora_" in name or is_scratch(name)}


def save_checkpoint(
    directory: Path, metadata: Checkpoint, model: ThinkOmni, tokenizer: Tokenizer, drafts: DraftTable
) -> None:
    with write_atomically(directory) as staging_directory:
        staging_directory.mkdir()
        tensors = {name: value.detach().to("cpu", torch.float16) for name, value in get_trained_tensors(model).items()}
        save_file(tensors, staging_directory / Checkpoint.WEIGHTS_FILE)
        tokenizer.save(str(staging_directory / TOKENIZER_FILE), pretty=False)
        drafts.save(staging_directory / DRAFTS_FILE)
        metadata.save_with_checksums(staging_directory)


def read_trained_checkpoint(directory: Path) -> LazyCheckpoint:
    """Read a checkpoint that `train` wrote. Its loader merges the LoRA adapters into the pretrained weights."""
    directory = Checkpoint.resolve_directory(directory)
    metadata = Checkpoint.load(directory)
    metadata.verify_files(directory)
    lora_scale = metadata.profile.training.lora_alpha / metadata.profile.training.lora_rank
    trained_tensors = read_tensors(directory / Checkpoint.WEIGHTS_FILE)
    load_initial_weight = create_initial_loader(metadata.profile)

    def load_weight(name: str, shape: torch.Size) -> Tensor:
        if name in trained_tensors:
            return trained_tensors[name]()
        weight = load_initial_weight(name, shape)
        down, up = (f"{name.removesuffix('.weight')}.lora_{side}.default.weight" for side in "AB")
        if down not in trained_tensors:
            return weight
        return weight.float().addmm(trained_tensors[up]().float(), trained_tensors[down]().float(), alpha=lora_scale)

    tokenizer = read_tokenizer(directory / TOKENIZER_FILE)
    return LazyCheckpoint(metadata, load_weight, tokenizer, DraftTable.load(directory / DRAFTS_FILE))
