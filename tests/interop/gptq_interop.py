"""The output of `export --to-gptq` loads in transformers, through optimum and gptqmodel, and matches `CpuDecoder`.

pytest collects this file only when given its path. gptqmodel pins NumPy, so use a separate environment:

    pip install -c constraints.txt ".[cpu,train,dev]" optimum gptqmodel
    TORCHDYNAMO_DISABLE=1 pytest tests/interop/gptq_interop.py
"""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from thinkomni.artifacts.metadata import Bundle
from thinkomni.edge.backends.cpu_decoder import CpuDecoder
from thinkomni.export.gptq_checkpoint import write_gptq_checkpoint
from thinkomni.export.parity import compute_relative_error


def test_transformers_loads_the_gptq_checkpoint_and_matches_cpu_decoder(tiny_bundle, tmp_path):
    profile = Bundle.load(tiny_bundle).profile
    vocabulary = range(profile.decoder["vocab_size"])
    tokens = np.random.default_rng(0).choice(vocabulary, 24).tolist()
    decoder = CpuDecoder(tiny_bundle, profile, len(tokens))
    states = decoder.compute_states(decoder.embed(tokens), np.tile(np.arange(len(tokens)), (3, 1)), 0, len(tokens))
    expected = np.stack([decoder.compute_logits(state, vocabulary) for state in states])

    write_gptq_checkpoint(tiny_bundle, tmp_path / "gptq")
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "gptq", device_map="cpu", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert type(model.model.layers[0].mlp.down_proj).__module__.startswith("gptqmodel.")
    with torch.no_grad():
        actual = model(torch.tensor([tokens])).logits[0].float().numpy()
    # The ONNX graph rounds activations to 8 bits, and the gptqmodel kernel to 16.
    assert compute_relative_error(actual, expected) < 0.03
