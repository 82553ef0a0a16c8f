"""The frame head, which scores acoustic frames, and the boundary head, which predicts spans from Thinker states."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from thinkomni.audio.vocoder_comb import FEATURE_COUNT, FRAME_RATES
from thinkomni.inference.features import FRAMES_PER_BLOCK
from thinkomni.profile import CombHeadShape, FrameHeadShape

SUMMARY_GAIN = 0.3  # lowers the effective learning rate of the summary: thousands of inputs, one example per clip
_SUMMARY_DROPOUT = 0.5
_COMB_DROPOUT = 0.1
_SUMMARY_WEIGHT = 0.5  # scales down the summary logit, which is overconfident on unseen clips
_CLIP_LOGIT_MARGIN = 1.0  # subtracted from the clip-level logit, which a short forged span also raises
_VIEW_COUNT = 3
_VIEW_GAIN = 3.0  # amplifies the view logits relative to the many hidden states, so the Thinker learns them sooner
_VIEW_INIT_STD = 0.3


class FrameHead(nn.Module):
    """Scores each 20 ms frame with dilated convolutions, conditioned on the clip's mean state."""

    def __init__(self, shape: FrameHeadShape, input_width: int, thinker_width: int) -> None:
        super().__init__()
        width = shape.width
        self.centre, self.scale = nn.Parameter(torch.zeros(input_width)), nn.Parameter(torch.ones(input_width))
        self.project = nn.Linear(input_width, width)
        self.summary = nn.Linear(2 * input_width, 1)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in shape.dilations)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, padding=d, dilation=d) for d in shape.dilations)
        self.contexts = nn.ModuleList(nn.Linear(width, width) for _ in shape.dilations)
        self.norm = nn.LayerNorm(width)
        self.classify = nn.Linear(width, 2)
        self.dropout = nn.Dropout1d(shape.dropout)
        self.to_thinker = nn.Linear(width, thinker_width)

    def forward(self, groups: Sequence[Tensor], mask: Tensor, combs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the hidden states, and logits [clips, frames, 2] for a forged frame and for a span boundary.

        `groups` is the concatenated acoustic layers, [clips, frames, input_width], split along the last axis. `mask`
        is [clips, frames, 1], and 0 on padding. Only `CombHead` uses `combs`.
        """
        projected, summary = self._project_frames(groups, mask, centered=False)
        states = self._apply_convolutions(projected, mask)
        return states, self.classify(states) + functional.pad(summary, (0, 1))

    def _project_frames(self, groups: Sequence[Tensor], mask: Tensor, centered: bool) -> tuple[Tensor, Tensor]:
        """Return the frame projections and the summary logit [clips, 1, 1]. `centered` subtracts the clip mean."""
        mean_weights, widths = _compute_mean_weights(mask), [group.shape[2] for group in groups]
        chunks = (value.split(widths, -1) for value in (self.centre.detach(), self.scale.detach(), self.project.weight))
        projected: Tensor = self.project.bias
        means, deviations = [], []
        for group, centre, scale, weight in zip(groups, *chunks, strict=True):
            features = torch.addcmul(-centre * scale, group, scale)
            means.append(mean := mean_weights @ features)
            deviations.append((mean_weights @ features.square() - mean.square()).clamp(min=1e-6).sqrt() - 0.9)
            features = features - mean if centered else features
            if self.training:
                # Drop the same channels in every frame of a clip.
                features = features * self.dropout(torch.ones_like(features[:, :1]).mT).mT
            projected = projected + functional.linear(features, weight)
        summary = functional.dropout(torch.cat(means + deviations, dim=2), _SUMMARY_DROPOUT, self.training)
        return functional.gelu(projected), SUMMARY_GAIN * self.summary(summary)

    def _apply_convolutions(self, states: Tensor, mask: Tensor) -> Tensor:
        mean_weights = _compute_mean_weights(mask)
        for norm, conv, context in zip(self.norms, self.convs, self.contexts, strict=True):
            normed = norm(states) * mask
            states = states + functional.gelu(conv(self.dropout(normed.mT)).mT + context(mean_weights @ normed))
        return self.norm(states)

    @torch.no_grad()
    def init_normalization(self, features: Tensor) -> None:
        """Fix the input mean and scale from `features`, [frames, input_width]: a few channels have outlier scales."""
        self.centre.copy_(features.mean(dim=0))
        self.scale.copy_(1 / features.std(dim=0).clamp(min=1e-3))
        self.summary.weight.zero_()


class CombHead(FrameHead):
    """A frame head with three more logits, the views: clip summary, vocoder comb, and local (frame minus clip mean).

    Each view has its own loss. Under a joint loss one view can overfit, and the others then get little gradient.
    """

    def __init__(self, shape: CombHeadShape, input_width: int, thinker_width: int) -> None:
        super().__init__(shape, input_width, thinker_width)
        self.comb_states = _CombEncoder(shape.combs, shape.width)
        self.comb_logit = nn.Sequential(_CombEncoder(shape.combs, shape.combs), nn.GELU(), nn.Linear(shape.combs, 1))
        self.to_thinker = nn.Linear(shape.width + _VIEW_COUNT, thinker_width)

    def forward(self, groups: Sequence[Tensor], mask: Tensor, combs: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`combs` is [clips, blocks, rates, features], from `CombAnalyzer`."""
        projected, summary = self._project_frames(groups, mask, centered=True)
        block_indices = torch.arange(mask.shape[1], device=mask.device) // FRAMES_PER_BLOCK
        comb = self.comb_logit(combs).index_select(1, block_indices)
        states = self._apply_convolutions(projected + self.comb_states(combs).index_select(1, block_indices), mask)
        local, boundary = self.classify(states).split(1, dim=2)
        clip_logit = _SUMMARY_WEIGHT * summary + comb - _CLIP_LOGIT_MARGIN
        forged = clip_logit + functional.softplus(local - clip_logit)  # smooth maximum of `local` and `clip_logit`
        views = torch.cat([summary.expand_as(comb), comb, local], dim=2)
        return torch.cat([states, _VIEW_GAIN * views], dim=2), torch.cat([forged, boundary, views], dim=2)

    @torch.no_grad()
    def init_view_projection(self) -> None:
        """Randomly initialise the projection of the view logits. From zero, a short run never learns to use them."""
        directions = torch.randn(self.to_thinker.out_features, _VIEW_COUNT, generator=torch.Generator().manual_seed(0))
        self.to_thinker.weight[:, -_VIEW_COUNT:] = _VIEW_INIT_STD * directions


class _CombEncoder(nn.Module):
    """Shares its weights across vocoder frame rates, so that it generalises to rates that are rare in training."""

    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.read, self.write = nn.Linear(FEATURE_COUNT, width), nn.Linear(width, output_width)
        self.rate_bias = nn.Parameter(torch.zeros(len(FRAME_RATES), width))  # mains hum overlaps some combs

    def forward(self, combs: Tensor) -> Tensor:
        hidden = self.read(functional.dropout(combs, _COMB_DROPOUT, self.training)) + self.rate_bias
        return self.write(functional.gelu(hidden)).amax(dim=2)


def _compute_mean_weights(mask: Tensor) -> Tensor:
    """Return weights [clips, 1, frames] such that `weights @ features` is the masked mean over time."""
    # No transpose: ONNX Runtime would fuse it into the matmuls and schedule them last, keeping their inputs in memory.
    return (mask / mask.sum(dim=1, keepdim=True)).flatten(1)[:, None]


class BoundaryHead(nn.Sequential):
    """Maps the Thinker state that precedes a span to the span's start and end, as fractions of the clip duration."""

    def __init__(self, width: int) -> None:
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 2), nn.Sigmoid())
