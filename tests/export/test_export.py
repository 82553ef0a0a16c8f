"""Quantisation, the GPTQ layout, the ONNX graphs, and errors for corrupted bundles."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni.artifacts.bundle_layout import TABLES_FILE
from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.audio.io import read_audio, write_audio
from thinkomni.calibration.clips import select_calibration_clips
from thinkomni.cli import main
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.export import bundle, encoders, quantize, thinker
from thinkomni.export.parity import compute_relative_error, create_dequantizing_loader
from thinkomni.inference.encoding import encode_media_tokens, run_acoustic_encoder
from thinkomni.inference.prompt import Prompt
from thinkomni.model.float_backend import FloatBackend
from thinkomni.model.loading import read_checkpoint
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import load_parameters


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.sampled_from([4, 8]), st.sampled_from([32, 64]), st.integers(0, 1000))
def test_gptq_layout_matches_reference_unpacking(bits, group_size, seed):
    weight = torch.randn(16, 128, generator=torch.Generator().manual_seed(seed))
    matrix = quantize.round_to_nearest(weight, bits, group_size)
    tensors = matrix.to_gptq("w")
    shifts, mask = np.arange(0, 32, bits), 2**bits - 1
    levels = (tensors["w.qweight"][:, None] >> shifts[:, None] & mask).reshape(128, 16)
    zeros = (tensors["w.qzeros"][..., None] >> shifts & mask).reshape(-1, 16) + 1
    scales = tensors["w.scales"][tensors["w.g_idx"]].astype(np.float32)
    unpacked = ((levels - zeros[tensors["w.g_idx"]]) * scales).T
    np.testing.assert_allclose(QuantizedMatrix.from_gptq(tensors, ["w"], bits).dequantize(), unpacked, rtol=1e-6)
    assert (np.abs(unpacked - weight.numpy()) <= 0.57 * scales.T).all()


@torch.no_grad()
def test_gptq_has_lower_error_than_round_to_nearest(
    tiny_checkpoint, tiny_bundle, packaged_clips, training_clips, tmp_path
):
    checkpoint, scheme = read_checkpoint(tiny_checkpoint), Bundle.load(tiny_bundle).quantization
    model = checkpoint.load()
    thinker.write_tables(tmp_path, ThinkOmni(model.profile), checkpoint.weight_loader, scheme.group_size)
    thinker.write_layers(tmp_path, ThinkOmni(model.profile), checkpoint.weight_loader, scheme, None, "cpu")
    decoders = [ThinkOmni(model.profile) for _ in range(2)]
    for decoder, directory in zip(decoders, (tiny_bundle, tmp_path), strict=True):
        load_parameters(decoder, create_dequantizing_loader(directory, 4), "decoder")

    training_paths = {clip.audio for clip in training_clips}
    backend, prompt, errors = FloatBackend(model), Prompt(model.profile, checkpoint.tokenizer, True), []
    for clip in [clip for clip in packaged_clips if clip.audio not in training_paths][::5]:
        samples = read_audio(clip.audio)
        media = encode_media_tokens(
            backend, model.profile, samples, run_acoustic_encoder(backend, model.profile, samples)
        )
        embeddings, positions = model.embed_sequence(prompt, *map(torch.from_numpy, media), [])
        expected, *actual = (
            network.decoder.compute_states(embeddings[None], positions[:, None]).numpy()
            for network in (model, *decoders)
        )
        errors.append([compute_relative_error(states, expected) for states in actual])
    gptq_error, rounding_error = np.mean(errors, axis=0)
    assert gptq_error < 0.8 * rounding_error


def test_compensate_drift_cancels_linear_drift():
    generator = torch.Generator().manual_seed(0)
    inputs, weight, weight_error = (torch.randn(shape, generator=generator) for shape in ((2000, 32), (8, 32), (8, 32)))
    drift = inputs @ weight_error.T
    compensated = quantize.compensate_drift(weight, inputs.T @ inputs, inputs.T @ drift)
    assert compute_relative_error((inputs @ (compensated - weight).T).numpy(), drift.numpy()) < 1.2 * quantize.RIDGE


def test_chunked_prefill_matches_unchunked_prefill(tiny_bundle):
    decoder = open_engine(tiny_bundle).thinker.decoder
    embeddings, positions = decoder.embed(range(40, 140)), np.tile(np.arange(100), (3, 1))
    expected = decoder.compute_states(embeddings, positions, 0, 3)
    decoder.chunk_size = 7
    assert compute_relative_error(decoder.compute_states(embeddings, positions, 0, 3), expected) < 0.02


@torch.no_grad()
def test_write_encoder_raises_when_parity_check_fails(tiny_checkpoint, tmp_path, monkeypatch):
    checkpoint = read_checkpoint(tiny_checkpoint)
    args = tmp_path, checkpoint.metadata.profile, checkpoint.weight_loader, "semantic", 32
    trace_graph = encoders.trace_graph

    def trace_perturbed_graph(module, *args):
        module.model.semantic.conv1.weight.mul_(1.1)
        return trace_graph(module, *args)

    monkeypatch.setattr(encoders, "trace_graph", trace_perturbed_graph)
    with pytest.raises(ModelError, match="semantic graph differs from torch"):
        encoders.write_encoder(*args)


def test_interrupted_export_resumes_to_identical_bundle(
    tiny_checkpoint, tiny_bundle, training_clips, tmp_path, monkeypatch
):
    args = read_checkpoint(tiny_checkpoint), tmp_path / "out", training_clips
    export_settings = bundle.ExportSettings(encoders_from=tiny_bundle)
    layer_indices, quantize_layer = [], thinker._quantize_layer

    def interrupt_second_layer_once(layer, scheme, activations, index):
        layer_indices.append(index)
        if layer_indices == [0, 1]:
            raise KeyboardInterrupt
        return quantize_layer(layer, scheme, activations, index)

    monkeypatch.delattr(bundle, "write_encoder")
    monkeypatch.setattr(thinker, "_quantize_layer", interrupt_second_layer_once)
    with pytest.raises(KeyboardInterrupt):
        bundle.export_bundle(*args, export_settings)
    assert not (tmp_path / "out").exists()
    monkeypatch.delattr(bundle, "_copy_encoder")
    monkeypatch.setattr(Checkpoint, "__repr__", lambda self: "Renamed()")  # must not change the resume key
    exported = bundle.export_bundle(*args, export_settings)
    assert layer_indices == [0, 1, 1]
    assert exported.files == Bundle.load(tiny_bundle).files


def test_export_restarts_when_calibration_audio_is_replaced(tiny_checkpoint, training_clips, tmp_path, monkeypatch):
    clip = replace(training_clips[0], audio=shutil.copyfile(training_clips[0].audio, tmp_path / "clip.flac"))
    write_encoder = mock.Mock(return_value=0.0)
    monkeypatch.setattr(bundle, "write_encoder", write_encoder)
    monkeypatch.setattr(bundle, "_write_thinker", mock.Mock(side_effect=KeyboardInterrupt))

    def count_exported_encoders():
        write_encoder.reset_mock()
        with pytest.raises(KeyboardInterrupt):
            bundle.export_bundle(read_checkpoint(tiny_checkpoint), tmp_path / "out", [clip])
        return write_encoder.call_count

    assert [count_exported_encoders(), count_exported_encoders()] == [4, 0]
    write_audio(clip.audio, read_audio(clip.audio)[::-1])
    assert count_exported_encoders() == 4


def test_export_rejects_non_empty_directory_and_invalid_group_size(tiny_checkpoint, tiny_bundle, tmp_path, capsys):
    assert main(["export", str(tiny_checkpoint), "--out", str(tiny_bundle)]) == 1
    assert main(["export", str(tiny_checkpoint), "--out", str(tmp_path / "new"), "--group-size", "128"]) == 1
    directory_error, group_size_error = capsys.readouterr().err.splitlines()
    assert "already exists" in directory_error and "choose from [32, 64]" in group_size_error


def test_select_calibration_clips_balances_labels(packaged_clips):
    selected = select_calibration_clips(packaged_clips[:14] + packaged_clips[-2:], 6)
    assert sorted(clip.label for clip in selected) == ["fake", "fake", "partial", "partial", "real", "real"]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        ("bundle.json", lambda path: path.unlink(), "has no bundle.json"),
        ("bundle.json", lambda path: path.write_text("{"), "corrupt"),
        ("bundle.json", lambda path: path.write_text('{"format": 99}'), "newer release"),
        ("tokenizer.json", lambda path: path.unlink(), "missing"),
        ("decoder/decoder.onnx", lambda path: path.write_bytes(b"x"), "1 bytes where"),
        ("encoders/acoustic.onnx.data", flip_last_byte, "checksum"),
        ("decoder/layer-01.safetensors", flip_last_byte, "checksum"),
        (TABLES_FILE, flip_last_byte, "checksum"),
    ],
)
def test_screen_reports_corrupted_bundle_in_one_line(
    tiny_bundle, training_clips, tmp_path, capsys, name, corrupt_file, message
):
    bundle_copy = shutil.copytree(tiny_bundle, tmp_path / "copy")
    corrupt_file(bundle_copy / name)
    assert main(["screen", str(training_clips[0].audio), "--bundle", str(bundle_copy), "--mode", "explain"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and name in line


def test_screen_runs_without_training_dependencies(tiny_bundle, training_clips):
    blocked_modules = ("torch", "transformers", "scipy", "sklearn", "onnx", "huggingface_hub", "matplotlib", "joblib")
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules})); "
    script += "from thinkomni.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "screen", training_clips[-1].audio, "--bundle", tiny_bundle, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["label"] == "partial" and result["segments"]


def test_weights_and_metadata_have_same_file_permissions(tiny_checkpoint, tiny_bundle):
    for directory in (tiny_checkpoint, tiny_bundle):
        assert len({path.stat().st_mode for path in directory.rglob("*") if path.is_file()}) == 1
