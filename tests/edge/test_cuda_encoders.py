"""The batched float16 encoders. Without onnxruntime-gpu, the same graphs and bindings run in the CPU provider."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.artifacts.metadata import Bundle
from thinkomni.audio.io import read_audio
from thinkomni.edge.backends import cuda_device
from thinkomni.edge.backends.batched_encoders import BatchedEncoders
from thinkomni.edge.backends.cuda_encoders import Float16Encoders, open_on_cuda
from thinkomni.edge.backends.onnx_encoders import OnnxEncoders
from thinkomni.edge.backends.onnx_runtime import onnxruntime, open_session
from thinkomni.export.batched_encoders import run_in_batches
from thinkomni.export.parity import compute_relative_error
from thinkomni.inference import features
from thinkomni.inference.encoding import build_fusion_input, encode_media_tokens, run_acoustic_encoder
from thinkomni.model.float_backend import FloatBackend
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import load_parameters
from thinkomni.profile import load_profile

HAS_PROVIDER = torch.cuda.is_available() and cuda_device.PROVIDER in onnxruntime.get_available_providers()
STORED_BUNDLE = Path(__file__).parents[1] / "stored" / "format-2-batched" / "bundle"
TINY = load_profile("tiny")
PROFILES = {
    "paper": TINY,
    "whisper": TINY.apply_overrides({"acoustic": {"model_type": "whisper"}, "acoustic_layers": [0, 2]}),
    "compact": TINY.apply_overrides(
        {"acoustic": {"feat_extract_norm": "group", "do_stable_layer_norm": False}, "semantic": {"n_window": 1500}}
    ),
    "authors": TINY.apply_overrides({"acoustic_pad_s": 9.01, "frame_head": False}),
    "concat": TINY.apply_overrides({"fusion": "concat", "image_size": [140, 84]}),
}


@pytest.fixture(scope="module")
def speech(packaged_clips):
    return np.concatenate([read_audio(clip.audio) for clip in packaged_clips[:4]])


@pytest.fixture(scope="module", params=PROFILES)
def random_backend(request):
    profile, generator = PROFILES[request.param], torch.Generator().manual_seed(0)

    def load_weight(name, shape):
        return torch.randn(shape, generator=generator) * (0.5 if len(shape) == 1 else shape[1:].numel() ** -0.5)

    return profile, FloatBackend(load_parameters(ThinkOmni(profile), load_weight))


@settings(derandomize=True, deadline=None, max_examples=8)
@given(sample_count=st.integers(1600, 128_000), difference=st.integers(0, 8000))
def test_padding_and_batching_change_no_output(random_backend, speech, sample_count, difference):
    profile, backend = random_backend
    clips = speech[:sample_count], speech[-max(sample_count - difference, 1600) :]
    cases = {
        "acoustic": [features.build_acoustic_input(clip, profile) for clip in clips],
        "semantic": [features.build_semantic_input(clip, profile) for clip in clips],
        "vision": [features.build_vision_input(clip, profile.image_size) for clip in clips],
    }
    cases["fusion"] = [
        build_fusion_input(backend.run("semantic", semantic)["tokens"], backend.run("acoustic", acoustic))
        for semantic, acoustic in zip(cases["semantic"], cases["acoustic"], strict=True)
    ]
    for graph, inputs in cases.items():
        outputs = run_in_batches(graph, inputs, profile, partial(backend.run, is_batch=True))
        for case, actual in zip(inputs, outputs, strict=True):
            for name, expected in backend.run(graph, case).items():
                assert compute_relative_error(actual[name], expected) < 1e-4, (graph, name)


def open_encoders(bundle_directory, fallback=None):
    def open_on_cpu(variant, graph):
        return open_session(bundle_directory / get_encoder_path(graph, variant))

    profile = Bundle.load(bundle_directory).profile
    open_graph = (
        partial(open_on_cuda, bundle_directory, is_batched=True) if HAS_PROVIDER else partial(open_on_cpu, "batched")
    )
    float16 = Float16Encoders(profile, open_graph, fallback, "cuda" if HAS_PROVIDER else "cpu")
    return profile, float16, OnnxEncoders(partial(open_on_cpu, "float"))


@pytest.mark.parametrize("is_stored", [False, True])
def test_concurrent_clips_match_the_float32_graphs(tiny_bundle, speech, is_stored):
    profile, float16, float32 = open_encoders(STORED_BUNDLE if is_stored else tiny_bundle)

    def encode(encoders, samples):
        acoustic = run_acoustic_encoder(encoders, profile, samples)
        return *acoustic.values(), *encode_media_tokens(encoders, profile, samples, acoustic)

    clips = [speech[1000 * index :][: 6000 * index] for index in range(1, 22)]
    with ThreadPoolExecutor(12) as pool:
        for samples, actual in zip(clips, pool.map(partial(encode, float16), clips), strict=True):
            assert max(map(compute_relative_error, actual, encode(float32, samples))) < 0.01


def test_a_clip_that_overflows_float16_runs_in_float32(tiny_bundle, speech):
    profile, _, float32 = open_encoders(tiny_bundle)
    inputs = features.build_vision_input(speech, profile.image_size)
    inputs["patches"][0, 0] = np.inf if not HAS_PROVIDER else 1e6  # the CPU provider computes in float32
    actual = open_encoders(tiny_bundle, float32)[1].run("vision", inputs)["tokens"]
    assert np.array_equal(actual, float32.run("vision", inputs)["tokens"], equal_nan=True)


def test_a_graph_that_fails_runs_in_float32_after_one_warning(tiny_bundle, speech, caplog):
    profile, _, float32 = open_encoders(tiny_bundle)
    encoders = Float16Encoders(profile, lambda _: open_session(tiny_bundle / "missing.onnx"), float32, "cpu")
    inputs = features.build_semantic_input(speech[:16_000], profile)
    for _ in range(2):
        assert np.array_equal(encoders.run("semantic", inputs)["tokens"], float32.run("semantic", inputs)["tokens"])
    assert caplog.text.count("using the slower float32 graph") == 1


def test_clips_that_arrive_during_a_run_form_batches_by_bucket(speech, wait_until):
    batch_shapes, release = [], threading.Event()

    def run_graph(graph, batch):
        batch_shapes.append(batch["waveform"].shape)
        release.wait()
        return {"mix": batch["waveform"]}

    encoders = BatchedEncoders(TINY, run_graph)
    with ThreadPoolExecutor(8) as pool:
        clips = [speech[index : index + size] for index, size in enumerate([8000] * 6 + [40_000] * 2)]
        futures = [pool.submit(encoders.run, "acoustic", {"waveform": clips[0]})]
        wait_until(lambda: batch_shapes)
        futures += [pool.submit(encoders.run, "acoustic", {"waveform": clip}) for clip in clips[1:]]
        wait_until(lambda: len(encoders._queue) == 7)
        release.set()
    assert sorted(batch_shapes) == [(1, 32_000), (1, 32_000), (2, 64_000), (4, 32_000)]
    assert all(
        np.array_equal(future.result()["mix"][:20], clip[:20]) for future, clip in zip(futures, clips, strict=True)
    )
