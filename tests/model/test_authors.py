"""Loading and export of a tiny checkpoint in the authors' layout, built from stock transformers classes."""

import json
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.special import erf, expit, softmax
from transformers import (
    Qwen2_5OmniThinkerForConditionalGeneration,
    Qwen2VLImageProcessorPil,
    Wav2Vec2Config,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2Model,
    WhisperFeatureExtractor,
)

from thinkomni import profile
from thinkomni.artifacts.authors_checkpoint import is_authors_checkpoint
from thinkomni.audio.io import read_audio
from thinkomni.cli import main
from thinkomni.detector import Detector
from thinkomni.edge.backends.memory_estimates import GIB, estimate_memory
from thinkomni.engine_factory import open_engine
from thinkomni.errors import DataError, ModelError
from thinkomni.export.parity import compute_relative_error
from thinkomni.inference.features import build_waveform_input, compute_log_mel, get_image_grid, render_spectrogram
from thinkomni.inference.prompt import Prompt, train_tokenizer
from thinkomni.model.loading import read_checkpoint
from thinkomni.model.network import as_tensors
from thinkomni.model.omni import build_thinker_config
from thinkomni.result import Result, Segment
from thinkomni.text.answer import Answer
from thinkomni.utils.assets import PACKAGED_SPEECH
from thinkomni.workflows.agreement import compute_overlap, read_references

WIDTH, ACOUSTIC_WIDTH, PAD_S = 64, 32, 9
CLIP_PATH = PACKAGED_SPEECH.with_name("real-00.flac")

# SAFE's layers. LINEARS has (name, input width, output width, has bias), and NORMS has (name, width).
LINEARS = [
    ("xlsr_local_proj.0", ACOUSTIC_WIDTH, 256, False),
    ("xlsr_local_proj.4", 256, WIDTH, False),
    *((f"{name}_proj", WIDTH, 256, False) for name in "qkv"),
    ("out_proj", 256, WIDTH, False),
    ("global_discriminator.xlsr_proj.0", ACOUSTIC_WIDTH, 256, True),
    ("global_discriminator.xlsr_proj.4", 256, WIDTH, True),
    ("global_discriminator.audio_proj.0", WIDTH, 256, True),
    ("global_discriminator.audio_proj.4", 256, WIDTH, True),
    ("global_discriminator.fusion.0", 2 * WIDTH, WIDTH, True),
    ("gate_proj.0", 2 * WIDTH, WIDTH, True),
]
NORMS = [
    ("xlsr_local_proj.1", 256),
    ("xlsr_local_proj.5", WIDTH),
    ("global_discriminator.xlsr_proj.1", 256),
    ("global_discriminator.audio_proj.1", 256),
    ("global_discriminator.fusion.1", WIDTH),
    ("fusion_layernorm", WIDTH),
]


def compute_reference_safe(tensors, semantic, acoustic):
    def get_tensor(name):
        return tensors[f"thinker.cross_attn.{name}"].double().numpy()

    def apply_linear(name, x):
        return x @ get_tensor(f"{name}.weight").T + (
            get_tensor(f"{name}.bias") if f"thinker.cross_attn.{name}.bias" in tensors else 0
        )

    def apply_norm(name, x):
        x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
        return x * get_tensor(f"{name}.weight") + get_tensor(f"{name}.bias")

    def apply_stem(name, x):
        x = apply_norm(f"{name}.1", apply_linear(f"{name}.0", x))
        return x * (1 + erf(x / np.sqrt(2))) / 2

    def apply_bottleneck(name, x):
        return apply_linear(f"{name}.4", apply_stem(name, x))

    token_count, frame_count = len(semantic), len(acoustic)
    projected = apply_norm("xlsr_local_proj.5", apply_bottleneck("xlsr_local_proj", acoustic))
    centres = (np.arange(token_count) + 0.5) * frame_count / token_count - 0.5
    aligned = np.stack([np.interp(centres, np.arange(frame_count), column) for column in projected.T], axis=1)
    attention = softmax(apply_linear("q_proj", semantic) @ apply_linear("k_proj", aligned).T / 16, axis=1)
    local_features = semantic + apply_linear("out_proj", attention @ apply_linear("v_proj", aligned))
    column = np.arange(WIDTH)
    angles = 1.5 * np.arange(token_count)[:, None] / 10000 ** (column // 2 * 2 / WIDTH)
    encoded = semantic + np.where(column % 2, np.cos(angles), np.sin(angles))
    summaries = [
        apply_bottleneck("global_discriminator.audio_proj", encoded.mean(axis=0)),
        apply_bottleneck("global_discriminator.xlsr_proj", acoustic.mean(axis=0)),
    ]
    global_features = apply_stem("global_discriminator.fusion", np.concatenate(summaries))
    gate = expit(apply_linear("gate_proj.0", np.concatenate([local_features.mean(axis=0), global_features])))
    return apply_norm("fusion_layernorm", local_features + gate * global_features)


def write_small_profile(directory):
    """The `authors` profile at the sizes of `tiny`."""
    sizes = tomllib.loads((profile.PROFILE_DIRECTORY / "tiny.toml").read_text())
    lines = ['extends = "authors"', f"acoustic_pad_s = {PAD_S}", "image_size = [180, 60]"]
    lines += [f"{key} = {sizes[key]}" for key in ("window_s", "acoustic_layers", "group_size")]
    for part in ("decoder", "semantic", "vision", "acoustic"):
        lines += [f"{part}.{key} = {value}" for key, value in sizes[part].items() if key != "rope_parameters"]
    lines = [line.replace("conv_dim = [32,", "conv_dim = [64,") for line in lines]  # wide enough to run in chunks
    (directory / "profile.toml").write_text("\n".join([*lines, "decoder.rope_parameters.mrope_section = [4, 6, 6]"]))
    return profile.load_profile(directory / "profile.toml")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The checkpoint's directory, and a stock Thinker and XLS-R with the same weights."""
    directory = tmp_path_factory.mktemp("authors")
    small_profile = write_small_profile(directory)
    tokenizer = train_tokenizer([], 320)
    tokenizer.save(str(directory / "tokenizer.json"))
    torch.manual_seed(0)
    thinker = (
        Qwen2_5OmniThinkerForConditionalGeneration(build_thinker_config(small_profile)).eval().requires_grad_(False)
    )
    xlsr = Wav2Vec2Model(Wav2Vec2Config(**small_profile.acoustic)).eval().requires_grad_(False)
    for value in (*thinker.parameters(), *xlsr.parameters()):
        value.copy_((value + torch.randn_like(value) * (0.1 if value.dim() < 3 else 0.02)).bfloat16())
    # Bias all states and the newline's output row along dimension 0, so that the untrained Thinker ends its lines.
    thinker.model.language_model.embed_tokens.weight[:, 0] = 8
    thinker.lm_head.weight[tokenizer.encode("\n").ids[0], 0] = 2

    parts = {
        "thinker.model": thinker.model.language_model,
        "thinker.lm_head": thinker.lm_head,
        "thinker.audio_tower": thinker.model.audio_tower,
        "thinker.visual": thinker.model.visual,
        "thinker.xlsr.w2v2_model": xlsr,
    }
    tensors = {f"{prefix}.{key}": value for prefix, part in parts.items() for key, value in part.state_dict().items()}
    safe = {"pos_encoding.pe": torch.zeros(1, 8000, WIDTH)}
    for name, input_width, output_width, has_bias in LINEARS:
        safe[f"{name}.weight"] = torch.randn(output_width, input_width) * input_width**-0.5
        safe |= {f"{name}.bias": torch.randn(output_width) / 4} if has_bias else {}
    for name, width in NORMS:
        safe |= {f"{name}.weight": 1 + torch.randn(width) / 4, f"{name}.bias": torch.randn(width) / 4}
    tensors |= {f"thinker.cross_attn.{key}": value for key, value in safe.items()}
    tensors["thinker.xlsr.weights"] = torch.tensor([0.5, 1.5])
    shards = {
        "model-00001-of-00002.safetensors": {key: value.bfloat16() for key, value in tensors.items()},
        "model-00002-of-00002.safetensors": {"talker.model.norm.weight": torch.ones(4), "token2wav.a": torch.ones(4)},
    }
    for name, shard in shards.items():
        save_file(shard, directory / name)
    index = {"weight_map": {key: name for name, shard in shards.items() for key in shard}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory, thinker, xlsr


@pytest.fixture(scope="module")
def bundle(reference, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported") / "bundle"
    assert main(["export", str(reference[0]), "--out", str(directory), "--clips", "2", "--cpu-only"]) == 0
    return directory


@pytest.fixture(scope="module")
def samples():
    return np.resize(read_audio(CLIP_PATH), 43_700)  # one full 2 s block and a partial one


def encode_samples(engine, samples):
    return engine.encode_media(engine.encode_window(samples))


def test_audio_tokens_match_numpy_safe_on_stock_encoders(reference, samples):
    directory, thinker, xlsr = reference
    mel = WhisperFeatureExtractor(feature_size=128)(
        samples, sampling_rate=16000, padding="max_length", return_attention_mask=True, return_tensors="pt"
    )
    frame_counts = mel.attention_mask.sum(dim=1)
    semantic = thinker.model.audio_tower(mel.input_features[0, :, : frame_counts[0]], frame_counts).last_hidden_state
    padded = np.pad(samples, (0, PAD_S * 16000 - len(samples)))
    waveform = Wav2Vec2FeatureExtractor()(padded, sampling_rate=16000, return_tensors="pt").input_values
    output = xlsr(waveform, output_hidden_states=True)
    layers = torch.cat([output.hidden_states[1], output.last_hidden_state]).double().numpy()
    acoustic = np.tensordot(softmax([0.5, 1.5]), layers, 1)

    tensors = load_file(directory / "model-00001-of-00002.safetensors")
    expected = compute_reference_safe(tensors, semantic.double().numpy(), acoustic)
    engine = open_engine(directory)
    assert compute_relative_error(engine.encode_window(samples).acoustic_outputs["mix"], acoustic) < 1e-4
    assert compute_relative_error(encode_samples(engine, samples)[0], expected) < 1e-4


@pytest.mark.parametrize("duration_s", [0.3, 8.5, 8.62, 8.66, 8.95])
def test_shared_padding_frame_gives_the_stock_states(reference, samples, duration_s):
    """Near `PAD_S`, few or no frames are beyond the reach of the positional convolution."""
    directory, _, xlsr = reference
    clip = np.resize(samples, round(duration_s * 16000))
    padded = np.pad(clip, (0, PAD_S * 16000 - len(clip)))
    output = xlsr(Wav2Vec2FeatureExtractor()(padded, sampling_rate=16000, return_tensors="pt").input_values)
    model = read_checkpoint(directory).load()
    states = model.acoustic(**as_tensors(build_waveform_input(clip, model.profile)))[-1]
    assert compute_relative_error(states.numpy(), output.last_hidden_state[0].numpy()) < 1e-4


def test_export_image_size_replaces_that_of_the_profile(reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("thinkomni.export.bundle.export_bundle", export_bundle := mock.Mock())
    command = ["export", str(reference[0]), "--out", str(tmp_path / "out"), "--image-size"]
    assert main([*command, "84", "28"]) == 0
    assert export_bundle.call_args.args[0].metadata.profile.image_size == (84, 28)
    assert main([*command, "84", "0"]) == 1 and "image_size" in capsys.readouterr().err


def test_image_tokens_and_positions_match_stock_model(reference, samples):
    directory, thinker, _ = reference
    checkpoint, config = read_checkpoint(directory), thinker.config
    small_profile = checkpoint.metadata.profile
    spectrogram = Image.fromarray(render_spectrogram(samples, small_profile.image_size))
    image = Qwen2VLImageProcessorPil()(spectrogram, return_tensors="pt")
    audio_tokens, image_tokens = encode_samples(open_engine(directory), samples)
    expected = thinker.model.visual(image.pixel_values, image.image_grid_thw).pooler_output
    assert compute_relative_error(image_tokens, expected.numpy()) < 1e-4

    prompt = Prompt(small_profile, checkpoint.tokenizer, has_image=True)
    config.audio_start_token_id, config.vision_start_token_id = prompt.prefix[-1], prompt.middle[-1]
    ids = [*prompt.prefix, *[config.audio_token_id] * len(audio_tokens), *prompt.middle]
    ids = torch.tensor([[*ids, *[config.image_token_id] * len(image_tokens), *prompt.suffix]])
    frame_counts = torch.tensor([len(compute_log_mel(samples, 128))])
    positions, _ = thinker.get_rope_index(
        ids, image_grid_thw=image.image_grid_thw, attention_mask=torch.ones_like(ids), audio_seqlens=frame_counts
    )
    assert np.array_equal(prompt.build_positions(len(audio_tokens), 0), positions[:, 0])


def test_authors_profile_has_published_input_sizes_and_only_explain_mode():
    authors_profile = profile.load_profile("authors")
    assert get_image_grid(authors_profile.image_size) == (43, 129)
    assert authors_profile.acoustic_pad_s == 300
    assert (authors_profile.modes, authors_profile.rationale) == (("explain",), "free")
    assert estimate_memory(authors_profile, authors_profile.group_size).min_bytes < 7 * GIB


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("thinker.cross_attn.gate_proj.0.bias", None, "lacks the tensor"),
        ("thinker.cross_attn.q_proj.bias", torch.zeros(256), "has the unknown tensor"),
        ("thinker.model.layers.1.mlp.up_proj.weight", torch.zeros(3, 5), r"shape \(3, 5\)"),
    ],
)
def test_read_checkpoint_error_names_invalid_tensor(reference, tmp_path, key, value, message):
    shard = shutil.copytree(reference[0], tmp_path / "copy") / "model-00001-of-00002.safetensors"
    tensors = load_file(reference[0] / shard.name) | {key: value}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, shard)
    with pytest.raises(ModelError, match=message) as raised:
        read_checkpoint(shard.parent)
    assert key in str(raised.value)


def test_open_engine_downloads_only_authors_repository(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not is_authors_checkpoint(Path("runs/mistyped"))
    requested_names = []
    monkeypatch.setattr(
        "thinkomni.model.weights.snapshot_download", lambda name, **_: requested_names.append(name) or str(reference[0])
    )
    with pytest.raises(ModelError, match="beyond0814/ThinkOmni: lacks the tensor"):  # the tiny weights mismatch
        open_engine("beyond0814/ThinkOmni")
    assert set(requested_names) == {"beyond0814/ThinkOmni"}


def test_exported_bundle_matches_checkpoint(reference, bundle, samples):
    exported, original = Detector(bundle), Detector(reference[0])
    assert (
        max(
            map(
                compute_relative_error, *(encode_samples(detector.engine, samples) for detector in (exported, original))
            )
        )
        < 0.1
    )
    actual, expected = exported.screen(CLIP_PATH), original.screen(CLIP_PATH)
    assert actual.frames is None and actual.score == pytest.approx(expected.score, abs=0.1)
    with pytest.raises(ModelError, match="no mode 'scan'; it has explain"):
        exported.screen(CLIP_PATH, mode="scan")


def write_reference_answer(directory, label, spans):
    response = f"<think>\nVocal Texture: Smooth.\n</think>\n\nDetection Result: {label}\nLocalization Result: {spans}"
    (directory / "clip_1f.txt").write_text(json.dumps({"response": response, "audios": ["/original/path/clip.flac"]}))


def test_agree_exit_status_reflects_match_with_reference(bundle, tmp_path, capsys):
    result = Detector(bundle).screen(CLIP_PATH)
    digit = ("real", "fake", "partial").index(result.label)
    write_reference_answer(tmp_path, digit, ", ".join(f"{segment.start}-{segment.end}" for segment in result.segments))
    with pytest.raises(DataError, match=r"clip_1f\.txt:1: its clip clip\.flac"):
        read_references([tmp_path])
    shutil.copy(CLIP_PATH, tmp_path / "clip_1f.flac")
    assert main(["agree", str(tmp_path), "--bundle", str(bundle)]) == 0
    assert "1 of 1 clips agree" in capsys.readouterr().out
    write_reference_answer(tmp_path, (digit + 1) % 3, "0.0-1.0")
    assert main(["agree", str(tmp_path), "--bundle", str(bundle)]) == 1


def test_compute_overlap_clips_spans_to_duration():
    result = Result("clip", 4.0, "partial", 0.9, (Segment(3.0, 4.0, 0.9),))
    assert compute_overlap(Answer("partial", ((2.0, 9.0),)), result) == 0.5
    assert compute_overlap(Answer("fake", ((3.0, 4.0),)), result) == 0
