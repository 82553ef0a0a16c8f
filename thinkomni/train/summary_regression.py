"""Correct the frame head's clip summary by ridge regression.

The clips of one channel share a large offset in the pooled features, so a short run of gradient descent learns little
from their differences. The closed-form solution is not affected by that offset.
"""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.linear_model import Ridge

from thinkomni.data.examples import Example
from thinkomni.model.heads import SUMMARY_GAIN
from thinkomni.model.network import ThinkOmni
from thinkomni.train.encoder_cache import CachedEncoder

_TARGET_LOGIT = 4.0
_PENALTY = 2.0  # relative to the total variance of the features


@torch.no_grad()
def refit_summary(model: ThinkOmni, encoder: CachedEncoder, examples: Sequence[Example]) -> None:
    """Fit the residual of the summary logit on the real and fully fake `examples`, if there are both."""
    examples = [example for example in examples if example.answer.label != "partial"]
    is_fake = np.array([example.answer.label == "fake" for example in examples])
    if is_fake.all() or not is_fake.any():
        return
    summary, rows = model.eval().frame_head.summary, []
    with summary.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].flatten())):
        for example in examples:
            layers = encoder.encode_layers(example).float().unbind()
            model.run_acoustic_heads(layers, encoder.compute_comb_features(example))
    inputs = torch.stack(rows)
    residuals = np.where(is_fake, 1, -1) * _TARGET_LOGIT / SUMMARY_GAIN - summary(inputs).flatten().cpu().numpy()
    ridge = Ridge(_PENALTY * inputs.var(dim=0).sum().item()).fit(inputs.cpu().numpy(), residuals)
    summary.weight.add_(summary.weight.new_tensor(ridge.coef_))
    summary.bias.add_(float(ridge.intercept_))
