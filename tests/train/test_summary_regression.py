import numpy as np
import torch

from thinkomni.data.examples import make_example
from thinkomni.inference.decision import SUMMARY
from thinkomni.profile import load_profile
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fmil import build_model
from thinkomni.train.summary_regression import refit_summary


@torch.no_grad()
def test_refit_summary_raises_fakes_relative_to_real_clips(packaged_clips, tmp_path):
    model = build_model(load_profile("tiny").apply_overrides({"rationale": "none"}), torch.device("cpu"), torch.float32)
    examples = [make_example(clip, model.profile) for clip in packaged_clips[::2] if clip.label != "partial"]
    encoder, is_fake = CachedEncoder(model.eval(), tmp_path), np.array([item.clip.label == "fake" for item in examples])

    def measure_margin():
        inputs = [(encoder.encode_layers(item).unbind(), encoder.compute_comb_features(item)) for item in examples]
        logits = np.array([model.run_acoustic_heads(*pair)["logits"][0, SUMMARY].item() for pair in inputs])
        return logits[is_fake].mean() - logits[~is_fake].mean()

    initial_margin = measure_margin()
    refit_summary(model, encoder, [example for example in examples if example.clip.label == "real"])
    assert measure_margin() == initial_margin
    refit_summary(model, encoder, examples)
    assert measure_margin() > initial_margin + 1
