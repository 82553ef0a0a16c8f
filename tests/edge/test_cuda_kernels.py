"""The fused decoder against the float model. Without a GPU, the kernels run in Triton's interpreter."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.metadata import Quantization
from thinkomni.artifacts.quantized_matrix import QuantizedMatrix
from thinkomni.artifacts.thinker_weights import read_table
from thinkomni.edge.backends import cuda_int4, cuda_layers, cuda_tuning
from thinkomni.edge.backends.cuda_decoder import CudaDecoder
from thinkomni.edge.backends.cuda_int4 import TileConfig, TorchInt4Matrix, TritonInt4Matrix
from thinkomni.errors import ModelError
from thinkomni.export import thinker
from thinkomni.export.parity import compute_relative_error, create_dequantizing_loader
from thinkomni.inference.protocols import PREFIX_SLOT, SequenceInput
from thinkomni.model.float_backend import FloatBackend
from thinkomni.model.network import ThinkOmni
from thinkomni.model.weights import load_parameters
from thinkomni.profile import load_profile
from thinkomni.text.draft_table import DraftTree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter warns about the uninitialised values of padding rows, which nothing reads.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="requires a GPU")
PREFIX_LENGTH = 5
# Three query heads to a KV head, as in `compact`, which is not a power of two.
SMALL = load_profile("tiny").apply_overrides(
    {"decoder": {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 2}}
)
FULL_WIDTH = load_profile("paper").apply_overrides({"decoder": {"num_hidden_layers": 2, "vocab_size": 4096}})


def write_random_thinker(directory, profile, outlier_gain=1):
    """`outlier_gain` scales one SwiGLU channel of the first layer, and through it one channel of the residual."""

    def load_weight(name, shape):
        # Seeded by name, so that the weights do not depend on the order in which export reads them.
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) == 1:
            return 0.2 * weight + ("norm" in name)
        weight /= shape[1] ** 0.5
        if name.endswith(("0.mlp.gate_proj.weight", "0.mlp.up_proj.weight")):
            weight[0] *= outlier_gain
        if name.endswith("0.mlp.down_proj.weight"):
            weight[0, 0] = 1
        return weight

    model = ThinkOmni(profile)
    quantization = Quantization(bits=4, group_size=profile.group_size, method="rtn", encoder_bits=8)
    thinker.write_tables(directory, model, load_weight, profile.group_size)
    thinker.write_layers(directory, model, load_weight, quantization, None, "cpu")


def open_decoders(directory, profile, outlier_gain=1, tolerance=0.01):
    """The fused decoder, and the float back end with the same quantised weights. Both hold the same prefix."""
    write_random_thinker(directory, profile, outlier_gain)
    model, head = ThinkOmni(profile), torch.from_numpy(read_table(directory, bundle_layout.HEAD))
    load_parameters(model, create_dequantizing_loader(directory, 4), "decoder", device=DEVICE)
    load_parameters(model, lambda *_: head, "lm_head", device=DEVICE)
    decoders = CudaDecoder(directory, profile, PREFIX_LENGTH, 1200, profile.group_size, 4, DEVICE), FloatBackend(model)
    compare_pass(decoders, [make_input(profile, PREFIX_SLOT, 0, PREFIX_LENGTH)], tolerance)
    return decoders, model


def make_input(profile, slot, start, embedding_count=0, token_count=0, parents=(), accepted_indices=()):
    rng = np.random.default_rng([slot + 1, start])
    row_count = embedding_count + token_count + len(parents)
    return SequenceInput(
        slot,
        start,
        rng.normal(size=(embedding_count, profile.decoder["hidden_size"])).astype(np.float32),
        start + np.arange(row_count) + rng.integers(4, size=(3, row_count)),
        rng.integers(256, size=token_count).tolist(),
        DraftTree(rng.integers(256, size=len(parents)).tolist(), list(parents)),
        accepted_indices,
    )


def compare_pass(decoders, sequences, tolerance=0.01):
    for actual, expected in zip(*(decoder.run_forward_pass(sequences) for decoder in decoders), strict=True):
        assert actual.states.shape == expected.states.shape
        assert max(map(compute_relative_error, actual.states, expected.states)) < tolerance
        for row in range(len(expected.states)):
            token, logit = max(expected.get_shortlist(row).items(), key=lambda item: item[1])
            assert actual.get_shortlist(row)[token] == pytest.approx(logit, abs=3 * tolerance)


@pytest.mark.parametrize("run_length", [2, 4])
@pytest.mark.parametrize(
    ("shape", "group_size", "split_count"), [((16, 96), 32, 3), ((192, 576), 64, 1), ((21, 512), 256, 2)]
)
def test_product_equals_the_dequantized_gptq_matrix(monkeypatch, shape, group_size, split_count, run_length):
    monkeypatch.setattr(cuda_int4, "get_run_length", lambda _: run_length)
    check_products(shape, group_size, 17, [TileConfig(16, 64, 4, 2, split_count)])


@requires_gpu
@pytest.mark.parametrize("row_count", [16, 32, 192])
def test_every_tile_config_is_correct_at_full_size(row_count):
    shared_memory_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    configs = cuda_tuning.list_tile_configs(row_count, 128, shared_memory_bytes)
    check_products((3584, 18944), 128, row_count, configs)


def check_products(shape, group_size, row_count, configs):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.01, 0.1, (shape[0], shape[1] // group_size)).astype(np.float16)
    stored = QuantizedMatrix.from_levels(rng.integers(16, size=shape, dtype=np.uint8), scales, 4)
    matrix = TritonInt4Matrix(*shape, group_size, torch.device(DEVICE))
    matrix.load_packed(torch.tensor(stored.data, device=DEVICE), torch.tensor(scales, device=DEVICE))
    inputs = rng.normal(size=(row_count, shape[1])).astype(np.float16)
    expected = inputs.astype(np.float32) @ stored.dequantize().T
    for config in configs:
        actual = matrix.multiply(torch.tensor(inputs, device=DEVICE), config).sum(0)
        assert compute_relative_error(actual.cpu().numpy(), expected) < 1e-3, config


@pytest.fixture
def torch_kernel(monkeypatch):
    """Without a GPU, emulate the interface of torch's CUDA kernel on its CPU kernel."""

    def pack(data, inner_tile_count):
        shape = torch.ops.aten._convert_weight_to_int4pack(data.to("meta"), inner_tile_count).shape
        return data.view(torch.int32).view(shape)

    def multiply(inputs, tiles, group_size, scales):
        data = tiles.view(torch.uint8).view(8 * len(tiles), -1)
        levels = torch.stack([data >> 4, data & 15], dim=2).flatten(1).int()
        return torch._weight_int4pack_mm_for_cpu(
            inputs, torch._convert_weight_to_int4pack_for_cpu(levels, 2), group_size, scales
        )

    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "_convert_weight_to_int4pack", pack)
        monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)


@pytest.mark.parametrize("pack_weights", [lambda *args, pack=cuda_int4.pack_weights: pack(*args).flip(3), None])
def test_self_test_falls_back_when_the_product_is_wrong_or_unavailable(torch_kernel, monkeypatch, pack_weights):
    assert cuda_int4.select_matrix_class(torch.device(DEVICE)) is TritonInt4Matrix
    monkeypatch.setattr(cuda_int4, "pack_weights", pack_weights)
    assert cuda_int4.select_matrix_class(torch.device(DEVICE)) is TorchInt4Matrix
    monkeypatch.setattr(torch, "_weight_int4pack_mm", None)
    with pytest.raises(ModelError, match="no 4-bit kernel passes its self-test"):
        cuda_int4.select_matrix_class(torch.device(DEVICE))


def test_decoder_on_the_fallback_kernel_matches_the_float_model(torch_kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_int4, "pack_weights", None)
    open_decoders(tmp_path, SMALL, tolerance=0.03)


@pytest.mark.parametrize("profile", [SMALL, pytest.param(FULL_WIDTH, marks=requires_gpu)], ids=["small", "full-width"])
def test_batched_prefill_tree_drafts_and_rollback_match_the_float_model(tmp_path, monkeypatch, profile):
    if profile is SMALL:
        # Short sequences then fill several key blocks in each split.
        monkeypatch.setattr(cuda_layers, "_ATTENTION_BLOCK_KEYS", 16)
        monkeypatch.setattr(cuda_layers, "_MAX_ATTENTION_SPLITS", 2)
    decoders, _ = open_decoders(tmp_path, profile)
    tree = [-1, -1, 1, 0, 2, 2, 5, *range(-1, 23)]
    compare_pass(decoders, [make_input(profile, 0, 5, 20, 2, tree), make_input(profile, 2, 5, 9)])
    # Slot 0 accepts drafts 1, 2, 5 and 6, so one move's source is the next one's target. Slot 1 joins.
    decode = make_input(profile, 0, 31, 0, 1, [-1, 0], [27 + node for node in (1, 2, 5, 6)])
    compare_pass(decoders, [make_input(profile, 2, 14, 3, 1, [-1]), decode, make_input(profile, 1, 5, 4)])
    # Slot 0 rolls back into its prompt, and a new sequence reuses slot 2.
    compare_pass(decoders, [make_input(profile, 0, 20, 0, 3), make_input(profile, 2, 5, 2)])


@requires_gpu
@pytest.mark.parametrize("profile", [SMALL, FULL_WIDTH], ids=["small", "full-width"])
def test_long_prefill_matches_the_float_model(tmp_path, profile):
    decoders, _ = open_decoders(tmp_path, profile)
    start = PREFIX_LENGTH
    for row_count in (512, 300, 150, 90, 40, 20, 1):
        compare_pass(decoders, [make_input(profile, 3, start, row_count)])
        start += row_count


def test_activations_of_1e5_do_not_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_layers, "_MAX_ATTENTION_SPLITS", 1)  # as in a long prefill
    decoders, model = open_decoders(tmp_path, SMALL, outlier_gain=250)
    peaks = []
    model.decoder.layers[0].mlp.down_proj.register_forward_hook(
        lambda _, inputs, output: peaks.append(min(inputs[0].abs().max(), output.abs().max()))
    )
    compare_pass(decoders, [make_input(SMALL, 0, PREFIX_LENGTH, 16, 1, range(-1, 14))])
    assert peaks[0] > 1e5


def test_nan_in_one_sequence_affects_neither_its_batch_nor_its_slot(tmp_path):
    decoders, _ = open_decoders(tmp_path, SMALL)
    corrupted, clean = make_input(SMALL, 0, PREFIX_LENGTH, 9), make_input(SMALL, 1, PREFIX_LENGTH, 3)
    corrupted.embeddings[:] = np.nan
    outputs = decoders[0].run_forward_pass([corrupted, clean])
    assert np.isnan(outputs[0].states).all()
    assert compute_relative_error(outputs[1].states, decoders[1].run_forward_pass([clean])[0].states) < 0.01
    compare_pass(decoders, [make_input(SMALL, 0, PREFIX_LENGTH, 4)])


@requires_gpu
def test_tuning_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("THINKOMNI_CACHE", str(tmp_path))
    first, second = (TritonInt4Matrix(256, 256, 128, torch.device("cuda")) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        cuda_tuning.tune_matrices([first], [16])
    monkeypatch.setattr(cuda_tuning, "capture_graph", None)
    cuda_tuning.tune_matrices([second], [16])
    assert second.tile_configs == first.tile_configs != {}


def test_kernels_compile_within_the_shared_memory_of_each_architecture(tmp_path):
    profile = FULL_WIDTH.apply_overrides(
        {"decoder": {"num_hidden_layers": 1, "intermediate_size": 256, "vocab_size": 256}}
    )
    write_random_thinker(tmp_path, profile)
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), tmp_path, profile.model_dump_json()]
    process = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["sm_80:9", "sm_86:9", "sm_89:9", "sm_90:9", "sm_120:9"]
