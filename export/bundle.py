"""Bundle export. Files are written to a staging directory, so an interrupted export is atomic and can resume."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock, Timeout

from thinkomni import manifest
from thinkomni.artifacts.bundle_layout import TABLES_FILE, get_encoder_prefix
from thinkomni.artifacts.metadata import (
    FORMAT_VERSION,
    Bundle,
    Quantization,
    compute_model_fingerprint,
    require_empty_directory,
)
from thinkomni.calibration.activations import Activations
from thinkomni.calibration.clips import select_calibration_clips
from thinkomni.data.examples import Example, make_example
from thinkomni.data.rationales.measured import annotate_clips
from thinkomni.edge.backends.onnx_encoders import OnnxEncoders, open_on_cpu
from thinkomni.errors import ModelError
from thinkomni.export import decoder_graph, thinker
from thinkomni.export.encoders import write_encoder
from thinkomni.export.parity import check_decoder
from thinkomni.inference.prompt import TOKENIZER_FILE
from thinkomni.inference.protocols import GraphName
from thinkomni.manifest import Clip
from thinkomni.model import devices, weights
from thinkomni.model.checkpoint import LazyCheckpoint
from thinkomni.model.graphs import list_graphs
from thinkomni.model.network import ThinkOmni
from thinkomni.profile import Profile
from thinkomni.text.draft_table import DRAFTS_FILE
from thinkomni.utils.assets import PACKAGED_SPEECH
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.hashing import compute_fingerprint
from thinkomni.utils.progress import tqdm

GROUP_SIZES = (32, 64, 128, 256)


@dataclass(frozen=True)
class ExportSettings:
    bits: Literal[4, 8] = 4
    group_size: int | None = None  # None selects the profile's
    method: Literal["gptq", "rtn"] = "gptq"
    encoder_bits: Literal[8, 32] = 8
    max_clips: int = 96  # maximum number of calibration clips
    device: str = "cpu"  # for GPTQ
    encoders_from: Path | None = None  # a bundle of the same checkpoint, from which the encoders are copied
    changed_graphs: tuple[GraphName, ...] = ()  # exported again, since their weights differ from `encoders_from`
    cpu_only: bool = False  # omits the batched encoder graphs


@torch.no_grad()
def export_bundle(
    checkpoint: LazyCheckpoint,
    output_directory: Path,
    calibration_clips: Sequence[Clip] | None = None,
    settings: ExportSettings = ExportSettings(),
) -> Bundle:
    """If `calibration_clips` is None, calibrate on the packaged clips."""
    require_empty_directory(output_directory)
    devices.require_device(settings.device)
    metadata, loader = checkpoint.metadata, checkpoint.weight_loader
    profile, calibration = metadata.profile, metadata.calibration
    scheme = _resolve_quantization(profile, settings)
    examples = _make_examples(profile, calibration_clips, settings.max_clips) if scheme.method == "gptq" else []
    example_fingerprints = [example.compute_fingerprint() for example in examples]
    # `metadata` names these models, but does not have their checksums.
    sources = [*(Path(base.source) for base in profile.pretrained.values()), settings.encoders_from]
    source_fingerprints = [compute_model_fingerprint(source) for source in sources if source]
    versions = version("thinkomni"), FORMAT_VERSION
    resume_key = compute_fingerprint(
        versions, metadata, scheme, settings.cpu_only, example_fingerprints, source_fingerprints
    )
    output_directory = output_directory.resolve()
    staging_path = output_directory.with_name(f".{output_directory.name}.partial")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(staging_path.with_suffix(".lock"), blocking=False):
            state_path = staging_path / f"{resume_key}.json"
            parity_errors = _load_resume_state(state_path)
            for graph in tqdm(list_graphs(profile), "exporting encoders", unit="graph", disable=None):
                if graph in parity_errors:
                    continue
                if settings.encoders_from and graph not in settings.changed_graphs:
                    parity_error = _copy_encoder(settings.encoders_from, staging_path, graph)
                else:
                    parity_error = write_encoder(
                        staging_path, profile, loader, graph, scheme.encoder_bits, settings.cpu_only
                    )
                parity_errors[graph] = round(parity_error, 5)
                write_text_atomically(state_path, json.dumps(parity_errors))
            _write_thinker(staging_path, checkpoint, scheme, examples, settings.device)
            parity_errors["decoder"] = round(check_decoder(staging_path, profile, scheme.bits), 5)
            checkpoint.tokenizer.save(str(staging_path / TOKENIZER_FILE), pretty=False)
            checkpoint.draft_table.save(staging_path / DRAFTS_FILE)
            state_path.unlink()
            provenance = metadata.provenance | {
                "thinkomni": version("thinkomni"),
                "calibration_clips": len(examples),
                "errors_against_torch": parity_errors,
            }
            bundle = Bundle(profile=profile, calibration=calibration, provenance=provenance, quantization=scheme)
            bundle = bundle.save_with_checksums(staging_path)
            staging_path.replace(output_directory)
    except Timeout as error:
        raise ModelError(f"{output_directory}: is locked by another export") from error
    return bundle


def _load_resume_state(state_path: Path) -> dict[str, float]:
    """Return the parity error of each exported encoder. If `state_path` does not exist, clear its directory."""
    if not state_path.exists():
        shutil.rmtree(state_path.parent, ignore_errors=True)
        state_path.parent.mkdir()
        return {}
    for temporary_path in list(state_path.parent.rglob(".*")):  # left by interrupted atomic writes
        temporary_path.unlink()
    return json.loads(state_path.read_bytes())


def _resolve_quantization(profile: Profile, settings: ExportSettings) -> Quantization:
    widths = profile.decoder["hidden_size"], profile.decoder["intermediate_size"]
    valid_sizes = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if (size := settings.group_size or profile.group_size) not in valid_sizes:
        raise ModelError(f"group size {size} is not supported for layer widths {widths}; choose from {valid_sizes}")
    source = Bundle.load(settings.encoders_from).quantization if settings.encoders_from else settings
    return Quantization(bits=settings.bits, group_size=size, method=settings.method, encoder_bits=source.encoder_bits)


def _copy_encoder(source_directory: Path, staging_path: Path, graph: GraphName) -> float:
    """Return the encoder's parity error, as recorded in the source bundle."""
    bundle, prefix = Bundle.load(source_directory), get_encoder_prefix(graph)
    bundle.verify_files(source_directory, prefix)
    (staging_path / prefix).parent.mkdir(exist_ok=True)
    for name in bundle.files:
        if name.startswith(prefix):
            shutil.copyfile(source_directory / name, staging_path / name)
    return bundle.provenance["errors_against_torch"][graph]


def _make_examples(profile: Profile, clips: Sequence[Clip] | None, max_count: int) -> list[Example]:
    clips = select_calibration_clips(manifest.read(PACKAGED_SPEECH) if clips is None else clips, max_count)
    if profile.rationale != "none" and not any(clip.rationale for clip in clips):
        clips = annotate_clips(clips)
    return [make_example(clip, profile) for clip in clips]


def _write_thinker(
    staging_path: Path, checkpoint: LazyCheckpoint, scheme: Quantization, examples: list[Example], device: str
) -> None:
    model, loader, activations = ThinkOmni(checkpoint.metadata.profile), checkpoint.weight_loader, None
    if not (staging_path / TABLES_FILE).exists():
        thinker.write_tables(staging_path, model, loader, scheme.group_size)
    if examples:
        embedding = weights.load_parameters(model, loader, "decoder.embed_tokens", device=device)
        model.decoder.rotary_emb.to(device)
        open_graph = partial(open_on_cpu, staging_path)
        activations = Activations(model, checkpoint.tokenizer, OnnxEncoders(open_graph), examples)
        weights.release_parameters(embedding)
    thinker.write_layers(staging_path, model, loader, scheme, activations, device)
    decoder_graph.write_decoder(staging_path, model.profile, scheme.bits)
    decoder_graph.write_head(staging_path, scheme.group_size)
