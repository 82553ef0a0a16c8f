"""SAFE, which fuses the semantic and acoustic features of one clip into the Thinker's audio tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

BOTTLENECK = 256
DROPOUT = 0.1


@dataclass(frozen=True)
class Padding:
    """The masks and alignment of a padded batch, with a leading batch axis. All are None for one unpadded clip."""

    alignment: Tensor | None = None
    """[clips, tokens, frames]: the interpolation weights for `align_frames`."""
    valid_tokens: Tensor | None = None
    valid_frames: Tensor | None = None


NO_PADDING = Padding()


def align_frames(frames: Tensor, tokens: Tensor, padding: Padding = NO_PADDING) -> Tensor:
    """Linearly interpolate `frames`, [frames, width], to the length of `tokens`."""
    if padding.alignment is not None:
        return padding.alignment.to(frames.dtype) @ frames
    return functional.interpolate(frames.T[None], size=tokens.shape[0], mode="linear")[0].T


def average_rows(rows: Tensor, valid: Tensor | None) -> Tensor:
    """Average [..., length, width] to [..., 1, width], over the rows where `valid` is 1."""
    if valid is None:
        return rows.mean(dim=-2, keepdim=True)
    return (valid / valid.sum(dim=-1, keepdim=True)).to(rows.dtype)[..., None, :] @ rows


def _build_block(in_features: int, out_features: int, bias: bool = True) -> list[nn.Module]:
    return [nn.Linear(in_features, out_features, bias), nn.LayerNorm(out_features), nn.GELU(), nn.Dropout(DROPOUT)]


class GlobalDiscriminator(nn.Module):
    """Computes one clip-level vector from the mean-pooled semantic and acoustic features."""

    def __init__(self, acoustic_width: int, width: int) -> None:
        super().__init__()
        self.acoustic = nn.Sequential(*_build_block(acoustic_width, BOTTLENECK), nn.Linear(BOTTLENECK, width))
        self.semantic = nn.Sequential(*_build_block(width, BOTTLENECK), nn.Linear(BOTTLENECK, width))
        self.merge = nn.Sequential(*_build_block(2 * width, width))

    def forward(self, semantic: Tensor, acoustic: Tensor, padding: Padding = NO_PADDING) -> Tensor:
        token_count, width = semantic.shape[-2:]
        frequencies = 1.5 * 10000 ** (-torch.arange(0, width, 2, device=semantic.device) / width)
        angles = torch.arange(token_count, device=semantic.device)[:, None] * frequencies
        position_encoding = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(semantic.dtype)
        semantic_summary = self.semantic(average_rows(semantic + position_encoding, padding.valid_tokens))
        acoustic_summary = self.acoustic(average_rows(acoustic, padding.valid_frames))
        return self.merge(torch.cat([semantic_summary, acoustic_summary], dim=-1))


class Safe(nn.Module):
    def __init__(self, acoustic_width: int, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(
            *_build_block(acoustic_width, BOTTLENECK, bias=False),
            nn.Linear(BOTTLENECK, width, False),
            nn.LayerNorm(width),
        )
        self.query, self.key, self.value = (nn.Linear(width, BOTTLENECK, False) for _ in range(3))
        self.out = nn.Linear(BOTTLENECK, width, False)
        self.discriminator = GlobalDiscriminator(acoustic_width, width)
        self.gate = nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, semantic: Tensor, acoustic: Tensor, padding: Padding = NO_PADDING) -> Tensor:
        """Fuse `semantic`, [tokens, width], with `acoustic`, [frames, acoustic_width]. Return [tokens, width]."""
        aligned = align_frames(self.project(acoustic), semantic, padding)
        scores = self.query(semantic) @ self.key(aligned).mT / BOTTLENECK**0.5
        if padding.valid_tokens is not None:
            scores = scores.masked_fill(padding.valid_tokens[:, None] < 1, -torch.inf)
        local_states = semantic + self.out(scores.softmax(dim=-1) @ self.value(aligned))
        clip_vector = self.discriminator(semantic, acoustic, padding)
        gate = self.gate(torch.cat([average_rows(local_states, padding.valid_tokens), clip_vector], dim=-1)).sigmoid()
        return self.dropout(self.norm(local_states + gate * clip_vector))

    @torch.no_grad()
    def init_as_identity(self, semantic: Tensor) -> None:
        """Zero the local and global branches, and set the final norm to restore the mean and scale of `semantic`."""
        self.out.weight.zero_()
        self.discriminator.merge[1].get_parameter("weight").zero_()
        self.norm.weight.fill_(semantic.std(dim=1).mean())
        self.norm.bias.fill_(semantic.mean())


class Concatenation(nn.Module):
    """The paper's ablation of SAFE: a linear layer on the concatenated semantic and acoustic features."""

    def __init__(self, acoustic_width: int, width: int) -> None:
        super().__init__()
        self.merge = nn.Linear(width + acoustic_width, width)

    def forward(self, semantic: Tensor, acoustic: Tensor, padding: Padding = NO_PADDING) -> Tensor:
        return self.merge(torch.cat([semantic, align_frames(acoustic, semantic, padding)], dim=-1))

    @torch.no_grad()
    def init_as_identity(self, semantic: Tensor) -> None:
        nn.init.eye_(self.merge.weight)
