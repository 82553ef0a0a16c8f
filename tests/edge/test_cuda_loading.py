"""Opening a bundle on a GPU. Without one, the kernels are interpreted and the encoders run in the CPU provider."""

import ctypes
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from thinkomni import Detector
from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.artifacts.metadata import Bundle
from thinkomni.audio.io import read_audio
from thinkomni.edge import loading
from thinkomni.edge.backends import cuda_decoder, cuda_device, cuda_encoders, memory_estimates
from thinkomni.edge.backends.cuda_decoder import CudaDecoder
from thinkomni.edge.backends.cuda_encoders import Float16Encoders, Float32Encoders
from thinkomni.edge.backends.onnx_encoders import run_session
from thinkomni.edge.backends.onnx_runtime import onnxruntime, open_session
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.export.parity import compute_relative_error
from thinkomni.inference.encoding import encode_media_tokens
from thinkomni.model.network import ThinkOmni
from thinkomni.profile import load_profile
from thinkomni.utils.assets import PACKAGED_SPEECH

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter, for padding rows
HAS_GPU = torch.cuda.is_available()
HAS_PROVIDER = HAS_GPU and cuda_device.PROVIDER in onnxruntime.get_available_providers()


@pytest.fixture
def set_free_memory(monkeypatch):
    """Call it with the GPU's free bytes. It returns the list to which each opened encoder is appended."""
    opened_graphs = []

    def open_graph(bundle_directory, graph, is_batched):
        opened_graphs.append(graph)
        if HAS_PROVIDER:
            return cuda_encoders.open_on_cuda(bundle_directory, graph, is_batched)
        return open_session(bundle_directory / get_encoder_path(graph, "batched" if is_batched else "float"))

    def set_free_bytes(free_bytes):
        monkeypatch.setattr(
            cuda_device, "require_cuda_device", lambda: cuda_device.CudaDeviceInfo("GPU", (8, 6), free_bytes)
        )
        return opened_graphs

    monkeypatch.setattr(loading, "open_on_cuda", open_graph)
    if not HAS_PROVIDER:
        monkeypatch.setattr(cuda_device, "require_provider", lambda: None)
        monkeypatch.setattr(cuda_encoders, "run_session", lambda session, inputs, _: run_session(session, inputs))
        monkeypatch.setattr(loading, "Float16Encoders", partial(Float16Encoders, device="cpu"))
    if not HAS_GPU:
        monkeypatch.setattr(cuda_decoder, "CudaDecoder", partial(CudaDecoder, device="cpu"))
    return set_free_bytes


@pytest.fixture(scope="module")
def estimate(tiny_bundle):
    profile = Bundle.load(tiny_bundle).profile
    return memory_estimates.estimate_memory(profile, profile.group_size)


def encode(engine, clip):
    window = engine.encode_window(read_audio(clip.audio))
    return encode_media_tokens(engine.encoders, engine.profile, window.samples, window.acoustic_outputs)


def predict(engine, clip, explain=HAS_GPU):
    prediction = engine.run_thinker(engine.encode_window(read_audio(clip.audio)), explain, "thinker")
    return prediction.classification.label, prediction.spans


@pytest.mark.parametrize(
    ("budget", "encoders_class", "open_count"),
    [("batched_bytes", Float16Encoders, 4), ("resident_bytes", Float32Encoders, 4), ("min_bytes", Float32Encoders, 8)],
)
def test_free_memory_selects_the_encoders(
    set_free_memory, estimate, tiny_bundle, training_clips, budget, encoders_class, open_count
):
    opened_graphs = set_free_memory(getattr(estimate, budget))
    engine, cpu_engine = open_engine(tiny_bundle, "cuda"), open_engine(tiny_bundle)
    for clip in training_clips[:2]:
        assert max(map(compute_relative_error, encode(engine, clip), encode(cpu_engine, clip))) < 0.03
    assert (engine.device, type(engine.encoders), len(opened_graphs)) == ("cuda", encoders_class, open_count)


def test_gpu_back_end_gives_the_cpu_answer(set_free_memory, tiny_bundle, training_clips):
    set_free_memory(8 * memory_estimates.GIB)
    engine, clip = open_engine(tiny_bundle, "cuda"), training_clips[-1]
    assert predict(engine, clip) == predict(open_engine(tiny_bundle), clip)
    assert (clip.label, engine.concurrency) == ("partial", 64)


@pytest.mark.skipif(not os.environ.get("THINKOMNI_SLOW_TESTS"), reason="takes minutes; set THINKOMNI_SLOW_TESTS=1")
def test_default_model_gives_the_cpu_label_for_each_class(set_free_memory):
    set_free_memory(8 * memory_estimates.GIB)
    detectors = Detector(device="cuda"), Detector()
    for name in ("real-00", "fake-00", "partial-00"):
        actual, expected = (
            item.screen(PACKAGED_SPEECH.with_name(f"{name}.flac"), mode="verdict") for item in detectors
        )
        print(name, actual.score, expected.score)
        assert actual.label == expected.label and actual.score == pytest.approx(expected.score, abs=0.05)


@pytest.mark.skipif(not HAS_GPU, reason="requires a GPU")
def test_concurrent_clips_get_their_labels_and_the_cpu_spans(set_free_memory, tiny_bundle, training_clips):
    set_free_memory(8 * memory_estimates.GIB)
    expected = [predict(open_engine(tiny_bundle), clip) for clip in training_clips]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(partial(predict, open_engine(tiny_bundle, "cuda")), training_clips * 16)) == expected * 16
    assert [label for label, _ in expected] == [clip.label for clip in training_clips]


def test_a_bundle_without_batched_graphs_uses_the_float32_encoders(set_free_memory, training_clips, caplog):
    set_free_memory(8 * memory_estimates.GIB)
    stored = Path(__file__).parents[1] / "stored" / "format-2" / "bundle"
    engine = open_engine(stored, "cuda")
    assert type(engine.encoders) is Float32Encoders and "has no float16 encoder graphs" in caplog.text
    actual, expected = (encode(item, training_clips[0]) for item in (engine, open_engine(stored)))
    assert max(map(compute_relative_error, actual, expected)) < 0.03


def test_slot_count_follows_free_memory():
    estimate = memory_estimates.estimate_memory(load_profile("paper"), 128)
    free_bytes = estimate.min_bytes, estimate.batched_bytes + 6 * estimate.slot_bytes, 80 * memory_estimates.GIB
    assert list(map(estimate.count_slots, free_bytes)) == [1, 4, 64]


def test_a_small_gpu_scans_and_reports_what_the_thinker_needs(set_free_memory, estimate, tiny_bundle, training_clips):
    set_free_memory(estimate.min_bytes - 1)
    engine = open_engine(tiny_bundle, "cuda")
    window = engine.encode_window(read_audio(training_clips[0].audio))
    assert engine.classify_frames(window).classification.label == training_clips[0].label
    with pytest.raises(ModelError, match=rf"needs about {estimate.min_bytes / 2**30:.1f} GiB.*use --mode scan"):
        engine.run_thinker(window, False)
    assert isinstance(loading.open_cuda_thinker(tiny_bundle).decoder, CudaDecoder)
    set_free_memory(1 << 20)
    for open_model in (partial(open_engine, device="cuda"), loading.open_cuda_thinker):
        with pytest.raises(ModelError, match=r"needs about .* has 0\.0 free.*--device cpu"):
            open_model(tiny_bundle)


@pytest.mark.skipif(not HAS_GPU, reason="requires a GPU")
def test_memory_taken_by_another_allocation_is_a_one_line_error(tiny_bundle):
    torch.cuda.empty_cache()
    allocation = torch.empty(torch.cuda.mem_get_info()[0] - (256 << 20), dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(ModelError, match=r"needs about .* GiB.*--device cpu"):
            loading.open_cuda_thinker(tiny_bundle)
    finally:
        del allocation
        torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["paper", "paper-3b"])
def test_estimated_parameter_count_matches_the_model(name):
    profile = load_profile(name)
    expected = sum(value.numel() for value in ThinkOmni(profile).parameters())
    assert memory_estimates.count_parameters(profile) == pytest.approx(expected, rel=0.01)


def test_an_8_bit_bundle_is_rejected(tiny_bundle, tmp_path):
    bundle_directory = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    metadata = json.loads((bundle_directory / "bundle.json").read_text())
    metadata["quantization"]["bits"] = 8
    (bundle_directory / "bundle.json").write_text(json.dumps(metadata))
    with pytest.raises(ModelError, match=r"8-bit Thinker.*--bits 4"):
        open_engine(bundle_directory, "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_missing_cuda_raises_instead_of_falling_back_to_the_cpu(tiny_bundle):
    with pytest.raises(ModelError, match="cannot use cuda: "):
        open_engine(tiny_bundle, "cuda")
    with pytest.raises(ModelError, match=r"CUDA provider|cannot load it"):
        cuda_encoders.open_on_cuda(tiny_bundle, "acoustic", is_batched=True)


def test_a_gpu_below_the_minimum_capability_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return_values = {"init": None, "get_device_name": "T4", "get_device_capability": (7, 5), "mem_get_info": (1, 1)}
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    with pytest.raises(ModelError, match=r"T4 has compute capability 7\.5.*needs 8\.0"):
        cuda_device.require_cuda_device()


@pytest.mark.parametrize(("output", "message"), [("", "cuDNN 9"), ("Failed to load libcublas.so.13: no", "libcublas")])
def test_a_listed_provider_without_its_libraries_is_rejected(monkeypatch, capsys, output, message):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda_device.PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print(output))
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: load(f"absent-{name}"))
    with pytest.raises(ModelError, match=f"{message}.*pip install"):
        cuda_device.require_provider()
    assert not capsys.readouterr().out
