import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from thinkomni import manifest
from thinkomni.audio.io import read_audio
from thinkomni.data.forge import ForgeSettings, forge
from thinkomni.data.neural_vocoders import find_neural_vocoders, resynthesize_hifigan
from thinkomni.errors import ModelError
from thinkomni.utils.assets import PACKAGED_SPEECH

SPEECH = read_audio(PACKAGED_SPEECH.with_name("real-00.flac"))[8_000:20_003]


@pytest.fixture(scope="module")
def generator_directories(tmp_path_factory):
    """One narrow, random HiFi-GAN generator: in the publisher's layout, and with weight norm folded in."""
    torch.manual_seed(0)
    layers = {"conv_pre": torch.nn.Conv1d(80, 4, 7), "conv_post": torch.nn.Conv1d(4, 1, 7)}
    layers |= {f"ups.{index}": torch.nn.ConvTranspose1d(4, 4, size) for index, size in enumerate((16, 16, 4, 4))}
    for block, side, index in np.ndindex(12, 2, 3):
        layers[f"resblocks.{block}.convs{side + 1}.{index}"] = torch.nn.Conv1d(4, 4, 3)
    folded, normalized = {}, {}
    for name, layer in layers.items():
        weight, bias = layer.weight.detach(), layer.bias.detach()
        folded |= {f"{name}.weight": weight, f"{name}.bias": bias}
        magnitude = torch.norm_except_dim(weight)
        normalized |= {f"{name}.weight_v": 3 * weight, f"{name}.weight_g": magnitude, f"{name}.bias": bias}
    directories = tmp_path_factory.mktemp("published"), tmp_path_factory.mktemp("folded")
    torch.save({"generator": normalized}, directories[0] / "generator_v2")
    save_file(folded, directories[1] / "hifigan_v2.safetensors")
    return directories


def test_resynthesize_hifigan_gives_same_output_for_both_layouts(generator_directories):
    published, folded = (resynthesize_hifigan(SPEECH, path, np.random.default_rng(0)) for path in generator_directories)
    assert len(published) == len(SPEECH) and published.std() > 0
    np.testing.assert_allclose(published, folded, atol=1e-5)


def test_forge_resynthesizes_entire_clips_and_spans(generator_directories, tmp_path):
    settings = ForgeSettings(6, 1.5, synthesisers=("hifigan",), vocoders=generator_directories[0], workers=1)
    clips = forge(manifest.read(PACKAGED_SPEECH)[:4], tmp_path, settings)
    expected = {("real", None), ("fake", "hifigan"), ("partial", "hifigan")}
    assert {(clip.label, clip.generator) for clip in clips} == expected


def test_find_neural_vocoders_names_missing_files(generator_directories, tmp_path):
    assert find_neural_vocoders(None, None) == {}
    assert list(find_neural_vocoders(generator_directories[0], None)) == ["hifigan"]
    for directory, names in ((tmp_path, None), (generator_directories[0], ("lyra",)), (None, ("lyra", "world"))):
        with pytest.raises(ModelError, match=r"lyra needs soundstream_encoder\.tflite"):
            find_neural_vocoders(directory, names)
