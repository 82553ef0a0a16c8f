"""`export --to-gptq`, and the single copy of the Thinker's weights in a bundle."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import GenerationConfig, PreTrainedTokenizerFast

from thinkomni.artifacts import bundle_layout
from thinkomni.artifacts.thinker_weights import ThinkerLayer, read_table
from thinkomni.cli import main
from thinkomni.edge.backends.embedding_tables import EmbeddingTables
from thinkomni.export.parity import compute_relative_error
from thinkomni.inference.prompt import read_tokenizer
from thinkomni.model.loading import read_checkpoint

FORMAT_2_BUNDLE = Path(__file__).parents[1] / "stored/format-2/bundle"


@pytest.fixture(scope="module")
def converted_directory(tiny_bundle, tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    assert main(["export", str(tiny_bundle), "--to-gptq", "--out", str(directory / "thinker")]) == 0
    return directory


def test_conversion_keeps_every_level_and_scale(tiny_bundle, converted_directory):
    expected, actual = (ThinkerLayer.load(directory, 1, 4) for directory in (tiny_bundle, converted_directory))
    np.testing.assert_equal(actual.vectors, expected.vectors)
    for group, matrix in expected.matrices.items():
        np.testing.assert_array_equal(actual.matrices[group].dequantize(), matrix.dequantize())


def test_conversion_reproduces_the_checkpoint_that_format_2_stored(tmp_path):
    assert main(["export", str(FORMAT_2_BUNDLE), "--to-gptq", "--out", str(tmp_path / "out")]) == 0
    paths = list(FORMAT_2_BUNDLE.glob("thinker/*.safetensors"))
    assert len(paths) == 3
    for path in paths:
        np.testing.assert_equal(load_file(tmp_path / "out" / path.name), load_file(path))


def test_checkpoint_has_the_tokenizer_and_end_of_sequence_id(tiny_bundle, converted_directory):
    text, directory = "Detection Result: 2\n</think>\n\n0.45-12.30<|im_end|>", converted_directory / "thinker"
    tokenizer = read_tokenizer(tiny_bundle / "tokenizer.json")
    loaded, expected_id = PreTrainedTokenizerFast.from_pretrained(directory), tokenizer.token_to_id("<|im_end|>")
    assert loaded.encode(text) == tokenizer.encode(text).ids
    assert loaded.eos_token_id == GenerationConfig.from_pretrained(directory).eos_token_id == expected_id
    assert json.loads((directory / "config.json").read_text())["eos_token_id"] == expected_id


def test_conversion_rejects_a_checkpoint_and_writes_nothing(tiny_checkpoint, tmp_path, capsys):
    assert main(["export", str(tiny_checkpoint), "--to-gptq", "--out", str(tmp_path / "out")]) == 1
    assert "not a bundle" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_bundle_has_one_copy_of_the_layers(tiny_bundle):
    assert not (tiny_bundle / bundle_layout.GPTQ_DIRECTORY).exists()
    layer_bytes = sum(path.stat().st_size for path in tiny_bundle.glob("decoder/layer-*"))
    assert (tiny_bundle / bundle_layout.DECODER_GRAPH).stat().st_size < layer_bytes / 4


def test_8_bit_tables_are_within_one_percent_of_the_float_weights(tiny_checkpoint, tiny_bundle):
    model, tokens = read_checkpoint(tiny_checkpoint).load(), [300, 0, 17]
    expected = model.decoder.embed_tokens.weight[tokens].numpy()
    assert compute_relative_error(EmbeddingTables(tiny_bundle).embed(tokens), expected) < 0.01
    assert compute_relative_error(read_table(tiny_bundle, bundle_layout.HEAD), model.lm_head.weight.numpy()) < 0.01
