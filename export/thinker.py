"""Quantise the Thinker layer by layer, and write its weights to a bundle."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.bundle_layout import PROJECTIONS, ResidualBlock
from thinkomni.artifacts.metadata import Quantization
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.artifacts.thinker_weights import TABLE_BITS, ThinkerLayer, save_tensors
from thinkomni.calibration.activations import Activations
from thinkomni.export.quantize import compensate_drift, quantize_gptq, round_to_nearest
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import WeightLoader, load_parameters, release_parameters
from thinkomni.utils.progress import tqdm

_PARAMETER_NAMES = {bundle_layout.EMBEDDING: "decoder.embed_tokens.weight", bundle_layout.HEAD: "lm_head.weight"}


def write_layers(
    root: Path, model: ThinkOmni, loader: WeightLoader, scheme: Quantization, inputs: Activations | None, device: str
) -> None:
    """Write one file per layer under `root`, reusing existing files. If `inputs` is None, round to nearest."""
    for index in tqdm(range(len(model.decoder.layers)), "quantising the Thinker", unit="layer", disable=None):
        is_written = (root / bundle_layout.get_layer_path(index)).exists()
        if is_written and inputs is None:
            continue
        layer = load_parameters(model, loader, f"decoder.layers.{index}", device=device)
        if is_written:  # resume: the next layer's inputs must still pass through the stored weights
            matrices = ThinkerLayer.load(root, index, scheme.bits).matrices
            for _, group in _iterate_groups(inputs, index):
                _set_weights(layer, group, matrices[group])
        else:
            _quantize_layer(layer, scheme, inputs, index).save(root, index)
        release_parameters(layer)


def _quantize_layer(layer: nn.Module, scheme: Quantization, inputs: Activations | None, index: int) -> ThinkerLayer:
    def quantize_group(weight: torch.Tensor, block: ResidualBlock, group: str) -> QuantizedMatrix:
        if inputs is None:
            return round_to_nearest(weight, scheme.bits, scheme.group_size)
        if group == block.input_group:
            return quantize_gptq(weight, inputs.compute_input_hessian(index, block), scheme.bits, scheme.group_size)
        hessian, drift = inputs.compute_hessian_and_drift(index, block)
        return quantize_gptq(compensate_drift(weight, hessian, drift), hessian, scheme.bits, scheme.group_size)

    vectors = {name: layer.get_parameter(f"{name}.weight").data for name in bundle_layout.NORMS}
    vectors["bias"] = torch.cat([layer.get_parameter(f"{name}.bias") for name in PROJECTIONS["qkv"]])
    matrices = {}
    for block, group in _iterate_groups(inputs, index):
        matrices[group] = quantize_group(torch.cat(_get_weights(layer, group)), block, group)
        if inputs:
            _set_weights(layer, group, matrices[group])
    return ThinkerLayer(matrices, {name: vector.half().cpu().numpy() for name, vector in vectors.items()})


def _iterate_groups(inputs: Activations | None, index: int) -> Iterator[tuple[ResidualBlock, str]]:
    """Yield the projection groups of layer `index`, propagating `inputs` before and after each block is quantised."""
    for block in bundle_layout.BLOCKS:
        if inputs:
            inputs.forward_reference(index, block)
        yield from ((block, block.input_group), (block, block.output_group))
        if inputs:
            inputs.forward_quantized(index, block)


def _get_weights(layer: nn.Module, group: str) -> list[torch.Tensor]:
    return [layer.get_parameter(f"{name}.weight") for name in PROJECTIONS[group]]


def _set_weights(layer: nn.Module, group: str, matrix: QuantizedMatrix) -> None:
    weights = _get_weights(layer, group)
    for weight, rows in zip(weights, torch.from_numpy(matrix.dequantize()).split([*map(len, weights)]), strict=True):
        weight.data = rows.to(weight.device)


def write_tables(root: Path, model: ThinkOmni, loader: WeightLoader, group_size: int) -> None:
    """Write the final norm, and in 8 bits the embedding table and an untied output head."""

    def load_weight(name: str) -> torch.Tensor:
        return loader(name, model.get_parameter(name).shape)

    tensors = {bundle_layout.FINAL_NORM: load_weight("decoder.norm.weight").half().numpy()}
    for name in bundle_layout.list_table_names(model.profile):
        tensors |= round_to_nearest(load_weight(_PARAMETER_NAMES[name]), TABLE_BITS, group_size).to_tensors(name)
    save_tensors(root / bundle_layout.TABLES_FILE, tensors)
