"""Export each encoder to ONNX, and compare it with torch at input lengths other than the traced one."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch.nn.utils import parametrize

from thinkomni import manifest
from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.calibration.activations import collect_hessians
from thinkomni.calibration.clips import select_calibration_clips
from thinkomni.edge.backends.onnx_encoders import run_session
from thinkomni.edge.backends.onnx_runtime import open_session
from thinkomni.errors import ModelError
from thinkomni.export import int8
from thinkomni.export.batched_encoders import run_in_batches, write_batched_graph
from thinkomni.export.parity import compute_relative_error
from thinkomni.export.tracing import trace_graph
from thinkomni.inference import encoding, features
from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import GraphName
from thinkomni.model.graphs import EncoderGraph
from thinkomni.model.network import ThinkOmni, as_tensors
from thinkomni.model.weights import WeightLoader, load_parameters
from thinkomni.profile import Profile
from thinkomni.utils.assets import PACKAGED_SPEECH

# The first is traced. The others test a partial second block of 2 s, exactly one block, and less than one block.
TRACE_DURATIONS_S = (4.5, 2.73, 2.0, 0.31)
IMAGE_SIZES = ((224, 168), (168, 56), (112, 112), (56, 28))

# The maximum error, relative to the output's root mean square, for each bit width.
TOLERANCE = {32: 2e-3, 16: 0.02, 8: 0.2}

GPTQ_LAYER_COUNT = 25  # six convolutions, the projection and three transformer layers
GPTQ_CLIP_COUNT = 18

_DYNAMIC_AXES = {"mel": (0, 2), "valid": (0, 1)}  # for every other input, only axis 0 is dynamic


def write_encoder(
    bundle_directory: Path,
    profile: Profile,
    weight_loader: WeightLoader,
    graph: GraphName,
    bits: int,
    cpu_only: bool = False,
) -> float:
    """Write each variant of `graph` that is within `TOLERANCE` of torch. Return the CPU variant's relative error."""
    module = _load_graph(profile, weight_loader, graph)
    traced_case, *cases = _build_cases(profile, graph, bundle_directory)
    expected = [{name: value.numpy() for name, value in module(as_tensors(case)).items()} for case in cases]
    if bits == 8:
        hessians = _collect_acoustic_hessians(module.model) if graph == "acoustic" else {}
        int8.quantize_linears(module.model.get_submodule(graph), hessians)
    float_path, integer_path, batched_path = (
        bundle_directory / get_encoder_path(graph, variant) for variant in ("float", "integer", "batched")
    )
    float_path.parent.mkdir(exist_ok=True)
    axes = {name: _DYNAMIC_AXES.get(name, (0,)) for name in traced_case}
    trace_graph(module, traced_case, list(expected[0]), axes).save(float_path, external_data=True)
    if not cpu_only:
        write_batched_graph(module, traced_case, list(expected[0]), batched_path, float_path)
    del module
    if bits == 8:
        model = onnx.load(float_path, load_external_data=False)
        for path in (float_path, integer_path):
            onnx.save(int8.inline_int8_product(model, integer=path == integer_path), path)

    def measure_error(path: Path) -> float:
        session = open_session(path)
        if path == batched_path:
            outputs = run_in_batches(graph, cases, profile, lambda _, batch: run_session(session, batch))
        else:
            outputs = [run_session(session, case) for case in cases]
        pairs = zip(outputs, expected, strict=True)
        return max(compute_relative_error(actual[key], reference[key]) for actual, reference in pairs for key in actual)

    if (error := measure_error(float_path)) > TOLERANCE[bits]:
        hint = "; try --encoder-bits 32" if bits == 8 else ""
        raise ModelError(f"the exported {graph} graph differs from torch by {error:.1%}{hint}")
    if not cpu_only and measure_error(batched_path) > max(TOLERANCE[bits], TOLERANCE[16]):
        batched_path.unlink()
    if bits == 8:
        if (integer_error := measure_error(integer_path)) <= TOLERANCE[bits]:
            return integer_error
        integer_path.unlink()
    return error


def _load_graph(profile: Profile, weight_loader: WeightLoader, graph: GraphName) -> EncoderGraph:
    module = EncoderGraph(ThinkOmni(profile), graph)
    for name, _ in list(module.model.named_children()):
        if name in module.submodule_names:
            load_parameters(module.model, weight_loader, name)
        else:
            delattr(module.model, name)
    for submodule in list(module.modules()):
        if parametrize.is_parametrized(submodule):
            parametrize.remove_parametrizations(submodule, "weight")
    return module.requires_grad_(False).eval()


def _collect_acoustic_hessians(model: ThinkOmni) -> dict[str, torch.Tensor]:
    """Return GPTQ Hessians for the first layers, where round-to-nearest would degrade the forgery artefacts."""
    model.acoustic.convert_convs_to_linear()
    linears = [(name, child) for name, child in model.acoustic.named_modules() if isinstance(child, torch.nn.Linear)]
    unpadded_profile = model.profile.apply_overrides({"acoustic_pad_s": 0})
    with collect_hessians(dict(linears[:GPTQ_LAYER_COUNT])) as hessians:
        for clip in select_calibration_clips(manifest.read(PACKAGED_SPEECH), GPTQ_CLIP_COUNT):
            model.acoustic(**as_tensors(features.build_waveform_input(clip.read_samples(), unpadded_profile)))
    return hessians


def _build_cases(profile: Profile, graph: GraphName, bundle_directory: Path) -> list[Arrays]:
    speech = read_audio(PACKAGED_SPEECH.with_name("real-00.flac"))
    clips = [np.resize(speech, round(duration_s * SAMPLE_RATE)) for duration_s in TRACE_DURATIONS_S]
    if graph == "vision":
        return [features.build_vision_input(clip, size) for clip, size in zip(clips, IMAGE_SIZES, strict=True)]
    semantic = [features.build_semantic_input(clip, profile) for clip in clips]
    # At most 3 s of padding, because the profile's padding would give every case the same length.
    padded_durations_s = [min(profile.acoustic_pad_s, duration_s + 3) for duration_s in TRACE_DURATIONS_S]
    profiles = [profile.apply_overrides({"acoustic_pad_s": duration_s}) for duration_s in padded_durations_s]
    acoustic = list(map(features.build_acoustic_input, clips, profiles))
    if graph != "fusion":
        return semantic if graph == "semantic" else acoustic

    def run_exported_graph(name: GraphName, cases: list[Arrays]) -> list[Arrays]:
        session = open_session(bundle_directory / get_encoder_path(name, "float"))
        return [run_session(session, case) for case in cases]

    semantic_tokens = [outputs["tokens"] for outputs in run_exported_graph("semantic", semantic)]
    return list(map(encoding.build_fusion_input, semantic_tokens, run_exported_graph("acoustic", acoustic)))
