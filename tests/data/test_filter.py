from dataclasses import replace

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import ClapConfig, ClapFeatureExtractor, ClapModel, ClapProcessor, RobertaTokenizer

from thinkomni import manifest
from thinkomni.audio.io import write_audio
from thinkomni.cli import main
from thinkomni.data.rationales.filter import restore_rationale
from thinkomni.manifest import Clip
from thinkomni.text.answer import Reason

LINES_BY_FREQUENCY = {200: Reason("Vocal Texture", "a low hum"), 5000: Reason("Spectral Artifacts", "whistling")}


def save_tiny_clap(output_directory):
    torch.manual_seed(0)
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    tokenizer = RobertaTokenizer({token: index for index, token in enumerate(vocabulary)}, [])
    text_config = {"vocab_size": len(vocabulary), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    audio_config = {
        "spec_size": 64,
        "num_mel_bins": 16,
        "window_size": 4,
        "depths": [1, 1],
        "num_attention_heads": [2, 2],
    }
    config = ClapConfig(
        text_config={**text_config, "intermediate_size": 16, "max_position_embeddings": 40},
        audio_config={**audio_config, "patch_embeds_hidden_size": 8, "hidden_size": 16},
        projection_dim=16,
        logit_scale_init_value=2.0,
    )
    ClapModel(config).save_pretrained(output_directory)
    extractor = ClapFeatureExtractor(16, hop_length=2400, max_length_s=1, truncation="rand_trunc")
    ClapProcessor(extractor, tokenizer).save_pretrained(output_directory)


def write_tone_clip(path, frequency_hz, duration_s):
    write_audio(path, 0.2 * np.sin(2 * np.pi * frequency_hz * np.arange(int(duration_s * 16000)) / 16000))
    return Clip(path, "fake", duration_s, rationale_method="model-labelled")


def test_filter_command_removes_mismatched_lines_after_fine_tuning(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_clap(tmp_path / "clap")
    seeds = [
        replace(write_tone_clip(tmp_path / f"{frequency_hz}-{scale}.wav", frequency_hz * scale, 1), rationale=(line,))
        for frequency_hz, line in LINES_BY_FREQUENCY.items()
        for scale in (0.9, 1.1)
    ]
    low_clip = write_tone_clip(tmp_path / "low.wav", 200, 0.9)
    high_clip = write_tone_clip(tmp_path / "high.wav", 5000, 2.8)
    all_lines = tuple(LINES_BY_FREQUENCY.values())
    clips = [
        replace(low_clip, rationale=all_lines),
        replace(high_clip, rationale=all_lines),
        replace(low_clip, rationale=all_lines[1:]),
        low_clip,
    ]
    manifest.write(tmp_path / "seeds.jsonl", seeds)
    manifest.write(tmp_path / "in.jsonl", clips)
    fine_tuning_options = "--clap clap --seeds seeds.jsonl --epochs 60 --learning-rate 3e-3 --save tuned"
    for options in (fine_tuning_options, "--clap tuned"):
        assert main(f"data filter in.jsonl --out out.jsonl {options}".split()) == 0
        assert [clip.rationale for clip in manifest.read(tmp_path / "out.jsonl")] == [
            all_lines[:1],
            all_lines[1:],
            (),
            (),
        ]
        assert "kept 2 of 5 lines; 1 clips lost" in capsys.readouterr().out
    restored = map(restore_rationale, manifest.read(tmp_path / "out.jsonl"))
    assert list(restored) == manifest.read(tmp_path / "in.jsonl")
