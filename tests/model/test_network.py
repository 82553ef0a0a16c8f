"""The network against the transformers reference implementations and the paper's parameter counts."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForPreTraining, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from thinkomni.audio.io import read_audio
from thinkomni.errors import ModelError
from thinkomni.inference import features
from thinkomni.inference.prompt import Prompt, compute_rotary_angles, train_tokenizer
from thinkomni.model.network import ThinkOmni, as_tensors
from thinkomni.model.weights import create_initial_loader, load_initial_tokenizer, load_parameters
from thinkomni.profile import load_profile

TINY = load_profile("tiny")


@pytest.fixture(scope="module")
def samples(packaged_clips):
    return np.resize(read_audio(packaged_clips[0].audio), 6 * 16000)


@pytest.fixture(scope="module")
def loaded_model(pretrained_models):
    model = ThinkOmni(pretrained_models.profile)
    return load_parameters(model, create_initial_loader(pretrained_models.profile))


def count_parameters(module):
    return sum(value.numel() for value in module.parameters())


@pytest.mark.parametrize(
    ("name", "language", "semantic", "vision", "safe"),
    [
        ("paper", 7_615_616_512, 639_647_232, 676_550_144, 59_282_432),
        ("paper-3b", 3_397_103_616, 637_676_544, 668_684_288, 21_518_336),
    ],
)
def test_full_size_profiles_have_expected_parameter_counts(name, language, semantic, vision, safe):
    model = ThinkOmni(load_profile(name))
    assert all(value.is_meta for value in model.parameters())
    assert count_parameters(model.decoder) + count_parameters(model.lm_head) == language
    assert (count_parameters(model.semantic), count_parameters(model.vision), count_parameters(model.fusion)) == (
        semantic,
        vision,
        safe,
    )
    assert count_parameters(model.acoustic) == 315_438_720 - 1024 + 24  # - mask embedding + layer mix weights


@pytest.mark.parametrize("sample_count", [3200, 32000, 32161, 43690, 64000, 70001])
@torch.no_grad()
def test_semantic_encoder_matches_transformers(pretrained_models, loaded_model, samples, sample_count):
    extractor = WhisperFeatureExtractor(feature_size=128)
    processed = extractor(samples[:sample_count], sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
    frame_count = processed["attention_mask"].sum(dim=1)
    expected = pretrained_models.thinker.model.audio_tower(
        processed["input_features"][0, :, : frame_count[0]], frame_count
    ).last_hidden_state
    actual = loaded_model.semantic(**as_tensors(features.build_semantic_input(samples[:sample_count], TINY)))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("size", [(168, 56), (336, 112), (250, 130)])
@torch.no_grad()
def test_vision_encoder_matches_transformers(pretrained_models, loaded_model, samples, size):
    processed = Qwen2VLImageProcessorPil()(features.render_spectrogram(samples, size), return_tensors="pt")
    expected = pretrained_models.thinker.model.visual(
        processed["pixel_values"], processed["image_grid_thw"]
    ).pooler_output
    torch.testing.assert_close(
        loaded_model.vision(**as_tensors(features.build_vision_input(samples, size))), expected, atol=2e-4, rtol=1e-3
    )


@torch.no_grad()
def test_acoustic_encoder_matches_transformers(pretrained_models, loaded_model, samples):
    waveform = as_tensors(features.build_waveform_input(samples, TINY))["waveform"]
    processed = Wav2Vec2FeatureExtractor(do_normalize=True)(samples, sampling_rate=16000, return_tensors="pt")
    expected = pretrained_models.acoustic.wav2vec2(processed["input_values"], output_hidden_states=True)
    first, last = loaded_model.acoustic(waveform)
    assert len(last) == features.count_acoustic_frames(len(samples))
    torch.testing.assert_close(first, expected.hidden_states[1][0], atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(last, expected.last_hidden_state[0], atol=2e-4, rtol=1e-3)


@torch.no_grad()
def test_base_encoder_is_truncated_after_the_last_selected_layer(tmp_path, samples):
    base_config = {"feat_extract_norm": "group", "do_stable_layer_norm": False, "conv_bias": False}
    overrides = {
        "acoustic": base_config,
        "acoustic_layers": [0, 1],
        "pretrained": {"acoustic": {"source": str(tmp_path)}},
    }
    profile = TINY.apply_overrides(overrides | {"scratch": ["acoustic.mix"]})
    reference = Wav2Vec2ForPreTraining(Wav2Vec2Config(**profile.acoustic)).eval()
    reference.save_pretrained(tmp_path)
    encoder = load_parameters(ThinkOmni(profile), create_initial_loader(profile), "acoustic")
    waveform = as_tensors(features.build_waveform_input(samples, profile))["waveform"]
    expected = reference.wav2vec2(waveform[None], output_hidden_states=True).hidden_states[:2]
    assert len(encoder.backbone.encoder.layers) == 1
    torch.testing.assert_close(torch.stack(encoder(waveform)), torch.cat(expected), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_thinker_positions_and_logits_match_transformers(pretrained_models, loaded_model):
    tokenizer = train_tokenizer([], 320)
    prompt, thinker = Prompt(TINY, tokenizer, has_image=True), pretrained_models.thinker
    ids = torch.tensor([[*prompt.prefix, *[300] * 25, *prompt.middle, *[301] * 12, *prompt.suffix, 70, 71]])
    thinker.config.audio_token_id, thinker.config.image_token_id = 300, 301
    thinker.config.audio_start_token_id = tokenizer.token_to_id("<|audio_bos|>")
    thinker.config.vision_start_token_id = tokenizer.token_to_id("<|vision_bos|>")
    expected, _ = thinker.get_rope_index(
        ids, torch.tensor([[1, 4, 12]]), attention_mask=torch.ones_like(ids), audio_seqlens=torch.tensor([100])
    )
    embeddings, positions = loaded_model.embed_sequence(prompt, torch.randn(25, 64), torch.randn(12, 64), [70, 71])
    assert positions.tolist() == expected[:, 0].tolist()
    cosines = loaded_model.decoder.rotary_emb(embeddings, expected)[0][0, :, :16]
    np.testing.assert_allclose(np.cos(compute_rotary_angles(positions.numpy(), TINY)), cosines, atol=1e-4)
    actual = loaded_model.lm_head(loaded_model.decoder.compute_states(embeddings[None], positions[:, None]))
    torch.testing.assert_close(actual, thinker(inputs_embeds=embeddings[None], position_ids=expected).logits)


@torch.no_grad()
def test_safe_is_initialized_near_the_identity(loaded_model, samples):
    tokens = loaded_model.semantic(**as_tensors(features.build_semantic_input(samples, TINY)))
    loaded_model.fusion.init_as_identity(tokens)
    inputs = as_tensors(features.build_acoustic_input(samples, TINY))
    outputs = loaded_model.run_acoustic_heads(loaded_model.acoustic(inputs["waveform"]), inputs["lines"])
    assert (loaded_model.fuse(tokens, outputs["mix"], outputs["states"]) - tokens).norm() < 0.25 * tokens.norm()


def test_load_initial_tokenizer_reports_a_missing_special_token(pretrained_models):
    with pytest.raises(ModelError, match=r"has no <\|audio_start\|>"):
        load_initial_tokenizer(
            pretrained_models.profile.apply_overrides({"prompt": {"before_audio": "<|audio_start|>"}})
        )


def test_load_parameters_reports_a_missing_tensor_or_wrong_shape(pretrained_models, tmp_path):
    save_file({"thinker.model.norm.weight": torch.ones(3)}, tmp_path / "model.safetensors")
    profile = pretrained_models.profile.apply_overrides({"pretrained": {"thinker": {"source": str(tmp_path)}}})
    with pytest.raises(ModelError, match=r"has no tensor thinker\.lm_head\.weight"):
        load_parameters(ThinkOmni(profile), create_initial_loader(profile), "lm_head")
    with pytest.raises(ModelError, match=r"decoder\.norm\.weight has shape \(3,\)"):
        load_parameters(ThinkOmni(profile), create_initial_loader(profile), "decoder.norm")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "tiny"\nwindow = 4', "window: Extra inputs"),
        ('extends = "tiny"\nacoustic_layers = [7]', "from 0 to 2"),
        ('extends = "huge"', "no such profile"),
        ("extends = ", "not valid TOML"),
    ],
)
def test_load_profile_reports_why_a_profile_is_invalid(tmp_path, text, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(ModelError, match=message):
        load_profile(tmp_path / "custom.toml")
