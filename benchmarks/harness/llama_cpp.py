"""Measure llama.cpp's decoding speed on a model with the Thinker's dimensions and random Q4_0 weights."""

import json
import subprocess
from pathlib import Path

import numpy as np

from thinkomni.artifacts.bundle_layout import DecoderShape
from thinkomni.benchmarks.harness.result_rows import UNMEASURED, BenchmarkRow
from thinkomni.edge.backends.onnx_runtime import get_thread_count
from thinkomni.errors import ModelError, summarize_error
from thinkomni.profile import Profile
from thinkomni.utils.files import write_atomically

DECODED_TOKEN_COUNT = 48
_WEIGHTS_PER_BLOCK, _BYTES_PER_BLOCK = 32, 18


def measure_decoding(
    executable: Path, profile: Profile, device: str, work_directory: Path, bundle_row: BenchmarkRow
) -> BenchmarkRow:
    """Run the `llama-bench` executable at the mean context length of `bundle_row`."""
    context_length = round(bundle_row["prompt_tokens"] + (bundle_row["answer_tokens"] - DECODED_TOKEN_COUNT) / 2)
    row: BenchmarkRow = {"name": "llama.cpp", "mode": "decode", "weights": "random", "precision": "Q4_0"}
    row |= {"clip_s": bundle_row["clip_s"], "prompt_tokens": max(context_length, 0), **UNMEASURED}
    model_path = work_directory / f"{profile.name}-q4_0.gguf"
    try:
        if not model_path.exists():
            with write_atomically(model_path) as temporary_path:
                _write_gguf(temporary_path, profile)
        tokens_per_s = _run_llama_bench(executable, model_path, device, max(context_length, 0))
    except Exception as error:  # a failure of the external program must not discard the other rows
        return row | {"error": summarize_error(error)}
    return row | {"tokens_per_s": tokens_per_s, "passes_per_s": tokens_per_s}


def _run_llama_bench(executable: Path, model_path: Path, device: str, context_length: int) -> float:
    """Return tokens per second. On CUDA, take the faster of the runs with and without flash attention."""
    options = {"-m": model_path, "-t": get_thread_count(), "-p": 0, "-d": context_length, "-n": DECODED_TOKEN_COUNT}
    options |= {"-ngl": 99, "-r": 10, "-fa": "0,1"} if device == "cuda" else {"-ngl": 0, "-r": 2}
    command = [str(executable), "-o", "json", *(str(argument) for option in options.items() for argument in option)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise ModelError(f"{executable}: exited with status {process.returncode}: {last_line}")
    return max(test["avg_ts"] for test in json.loads(process.stdout))


def _write_gguf(path: Path, profile: Profile) -> None:
    """Write every matrix as Q4_0, including the output head, which llama.cpp's quantiser makes larger and slower."""
    import gguf

    shape = DecoderShape.from_profile(profile)
    mlp_width, vocab_size = profile.decoder["intermediate_size"], profile.decoder["vocab_size"]
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_context_length(4096)
    writer.add_block_count(shape.layer_count)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(mlp_width)
    writer.add_head_count(shape.head_count)
    writer.add_head_count_kv(shape.kv_head_count)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_vocab_size(vocab_size)
    writer.add_tokenizer_model("none")
    block_count = max(vocab_size, mlp_width) * shape.width // _WEIGHTS_PER_BLOCK
    random_blocks = np.random.default_rng(0).integers(256, size=(block_count, _BYTES_PER_BLOCK), dtype=np.uint8)
    random_blocks[:, :2] = np.array([0.002], np.float16).view(np.uint8)  # each block's scale

    def add_matrix(name: str, out_features: int, in_features: int = shape.width) -> None:
        blocks = random_blocks[: out_features * in_features // _WEIGHTS_PER_BLOCK].reshape(out_features, -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    ones, kv_width = np.ones(shape.width, np.float32), shape.kv_head_count * shape.head_size
    add_matrix("token_embd", vocab_size)
    add_matrix("output", vocab_size)
    writer.add_tensor("output_norm.weight", ones)
    for index in range(shape.layer_count):
        for name, out_features in (("attn_q", shape.width), ("attn_k", kv_width), ("attn_v", kv_width)):
            add_matrix(f"blk.{index}.{name}", out_features)
            writer.add_tensor(f"blk.{index}.{name}.bias", np.zeros(out_features, np.float32))
        for name, out_features in (("attn_output", shape.width), ("ffn_gate", mlp_width), ("ffn_up", mlp_width)):
            add_matrix(f"blk.{index}.{name}", out_features)
        add_matrix(f"blk.{index}.ffn_down", shape.width, mlp_width)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{index}.{name}.weight", ones)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
