"""Convert a bundle's Thinker to a standard GPTQ checkpoint of a Qwen2 language model, which other tools can load."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.artifacts import bundle_layout, thinker_weights
from thinkomni.artifacts.metadata import Bundle, require_empty_directory
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.inference.prompt import TOKENIZER_FILE, read_tokenizer
from thinkomni.utils.files import write_atomically
from thinkomni.utils.progress import tqdm

_TRANSFORMERS_VERSION = "5.21.0"  # without a version, transformers warns about a Mistral tokenizer


def write_gptq_checkpoint(bundle_directory: Path, output_directory: Path) -> None:
    """The layers are converted without loss. The 8-bit embedding and output tables are expanded to float16."""
    require_empty_directory(output_directory)
    bundle = Bundle.load(bundle_directory)
    bundle.verify_files(bundle_directory)
    weight_map: dict[str, str] = {}
    with write_atomically(output_directory.resolve()) as directory:

        def save_shard(file_name: str, tensors: dict[str, np.ndarray]) -> int:
            thinker_weights.save_tensors(directory / file_name, tensors)
            weight_map.update(dict.fromkeys(tensors, file_name))
            return sum(tensor.nbytes for tensor in tensors.values())

        total_size = save_shard(bundle_layout.GPTQ_TABLES_NAME, _read_tables(bundle_directory, bundle))
        for index in tqdm(range(bundle.profile.decoder["num_hidden_layers"]), "converting", unit="layer", disable=None):
            tensors = _convert_layer(bundle_directory, index, bundle.quantization.bits)
            total_size += save_shard(bundle_layout.get_gptq_shard_name(index), tensors)
        tokenizer = read_tokenizer(bundle_directory / TOKENIZER_FILE)
        tokenizer.save(str(directory / TOKENIZER_FILE), pretty=False)
        end_token_id = tokenizer.encode(bundle.profile.prompt.end, add_special_tokens=False).ids[0]
        contents = _build_configs(bundle, end_token_id, tokenizer.id_to_token(end_token_id))
        contents["model.safetensors.index"] = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        for name, content in contents.items():
            (directory / f"{name}.json").write_text(json.dumps(content, indent=1))
        for path in directory.glob("*.safetensors"):
            path.chmod((directory / "config.json").stat().st_mode)  # safetensors ignores the umask


def _read_tables(bundle_directory: Path, bundle: Bundle) -> dict[str, np.ndarray]:
    names = bundle_layout.list_table_names(bundle.profile)
    tables = {name: thinker_weights.read_table(bundle_directory, name) for name in names}
    return tables | {bundle_layout.FINAL_NORM: thinker_weights.read_final_norm(bundle_directory)}


def _convert_layer(bundle_directory: Path, index: int, bits: int) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for name, value in thinker_weights.ThinkerLayer.load(bundle_directory, index, bits).iterate_parameters():
        key = f"model.layers.{index}.{name}"
        tensors |= value.to_gptq(key.removesuffix(".weight")) if isinstance(value, QuantizedMatrix) else {key: value}
    return tensors


def _build_configs(bundle: Bundle, end_token_id: int, end_token: str | None) -> dict[str, dict[str, Any]]:
    """Describe the checkpoint as plain Qwen2, which is exact for text because its three rotary positions are equal."""
    decoder, scheme = bundle.profile.decoder, bundle.quantization
    gptq_config: dict[str, Any] = {"bits": scheme.bits, "group_size": scheme.group_size, "sym": True, "desc_act": False}
    gptq_config |= {"quant_method": "gptq", "checkpoint_format": "gptq"}
    config = {key: value for key, value in decoder.items() if key != "rope_parameters"} | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "dtype": "float16",
        "eos_token_id": end_token_id,
        "transformers_version": _TRANSFORMERS_VERSION,
        "rope_theta": decoder["rope_parameters"]["rope_theta"],
        "quantization_config": gptq_config,
    }
    special_tokens = {"eos_token": end_token, "pad_token": end_token}
    return {
        "config": config,
        "quantize_config": gptq_config,
        "generation_config": {"eos_token_id": end_token_id, "pad_token_id": end_token_id},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens},
    }
