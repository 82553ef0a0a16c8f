"""The acoustic encoder: wav2vec 2.0 or XLS-R, truncated after the last selected layer."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Wav2Vec2Config, Wav2Vec2Model

from thinkomni.inference.features import ACOUSTIC_HOP, RECEPTIVE_FIELD, count_acoustic_frames
from thinkomni.model.attention import apply_self_attention
from thinkomni.model.omni import run_layer
from thinkomni.model.safe import average_rows
from thinkomni.profile import Profile

_CHUNK_COUNT = 4  # the first convolutions of an unchunked window need 0.5 GiB
_MIN_CHUNKED_WIDTH = 64  # narrower convolutions need little memory, and every chunk adds to the export time


class LayerMix(nn.Module):
    """The base of the acoustic encoders: the selected layers, and their learned weighted sum."""

    gradient_checkpointing = False

    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self.layer_indices, self.width = profile.acoustic_layers, profile.acoustic["hidden_size"]
        self.mix = nn.Parameter(torch.ones(len(self.layer_indices)))

    def mix_layers(self, layers: Sequence[Tensor]) -> Tensor:
        """Return the softmax-weighted sum. It is accumulated, because stacking 24 layers can take gigabytes."""
        weights = self.mix.softmax(dim=0)
        total = weights[0] * layers[0]
        for index in range(1, len(layers)):
            total = total + weights[index] * layers[index]
        return total


class AcousticEncoder(LayerMix):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        config = Wav2Vec2Config(**profile.acoustic)
        self._is_pre_norm, self._full_layer_count = config.do_stable_layer_norm, config.num_hidden_layers
        self._has_fixed_length = profile.has_fixed_acoustic_length
        # Group norm needs the entire clip's statistics.
        self._is_chunked = config.feat_extract_norm == "layer" and config.conv_dim[0] >= _MIN_CHUNKED_WIDTH
        self.backbone: Any = Wav2Vec2Model(config)
        del self.backbone.encoder.layers[self.layer_indices[-1] :]
        del self.backbone.masked_spec_embed  # for pre-training only

    def forward(self, waveform: Tensor, frames: Tensor | None = None) -> list[Tensor]:
        """Encode one clip. Return each selected layer's hidden states, [frames, width] at 50 Hz."""
        chunks = _split_waveform(waveform) if self._is_chunked else [waveform]
        states = torch.cat([self._extract_features(chunk) for chunk in chunks])
        if frames is None:
            return [layer[0] for layer in self._run_transformer(states[None])]
        # Padding frames beyond the reach of the positional convolution are equal in every layer. One frame stands for
        # all of them, and the log of their count is added to its attention scores.
        reach, frame_count = self.backbone.config.num_conv_pos_embeddings // 2 + 1, frames.shape[0]
        shared_index = states.shape[0] + reach
        kept_count = torch.sym_min(shared_index + reach + 1, frame_count)
        kept, indices = (torch.arange(count, device=frames.device) for count in (kept_count, frame_count))
        dropped_count = frames.new_full((), frame_count - kept_count)
        bias = ((kept == shared_index) * dropped_count.float().log1p()).to(states.dtype)
        layers = self._run_transformer(states[frames[kept]][None], bias=bias[None])
        sources = indices - (indices - shared_index).clamp(min=0).minimum(dropped_count)
        return [layer[0].index_select(0, sources) for layer in layers]

    def forward_batch(
        self, waveform: Tensor, valid_samples: Tensor, frames: Tensor, valid_frames: Tensor
    ) -> list[Tensor]:
        """Encode a padded batch to [clips, frames, width]. `frames` indexes the clips' concatenated features."""
        states = functional.embedding(frames, self._extract_features(waveform, valid_samples).flatten(0, 1))
        # Fixed-length inputs need no mask, and unmasked attention does not materialise its score matrix.
        return self._run_transformer(states, None if self._has_fixed_length else valid_frames)

    def _extract_features(self, waveform: Tensor, valid_samples: Tensor | None = None) -> Tensor:
        states = waveform[..., None].to(self.mix.dtype)
        for layer in self.backbone.feature_extractor.conv_layers:
            states = _apply_conv_layer(layer, states, valid_samples)
        return states

    def _run_transformer(
        self, states: Tensor, valid_frames: Tensor | None = None, bias: Tensor | None = None
    ) -> list[Tensor]:
        encoder, projection, mask = self.backbone.encoder, self.backbone.feature_projection, bias
        states = projection.projection(projection.layer_norm(states))
        if valid_frames is not None:
            states, mask = states * valid_frames[..., None].to(states.dtype), valid_frames.int()
        states = states + encoder.pos_conv_embed(states)
        if not self._is_pre_norm:
            states = encoder.layer_norm(states)
        outputs = [states] if 0 in self.layer_indices else []
        for layer_index, layer in enumerate(encoder.layers, 1):
            states = run_layer(self, self._forward_layer, layer, states, mask)
            if self._is_pre_norm and layer_index == self._full_layer_count:
                states = encoder.layer_norm(states)
            if layer_index in self.layer_indices:
                outputs.append(states)
        return outputs

    def _forward_layer(self, layer: Any, states: Tensor, mask: Tensor | None) -> Tensor:
        def apply_feed_forward(inputs: Tensor) -> Tensor:
            return layer.feed_forward.output_dense(functional.gelu(layer.feed_forward.intermediate_dense(inputs)))

        if self._is_pre_norm:
            states = states + apply_self_attention(layer.attention, layer.layer_norm(states), mask)
            return states + apply_feed_forward(layer.final_layer_norm(states))
        states = layer.layer_norm(states + apply_self_attention(layer.attention, states, mask))
        return layer.final_layer_norm(states + apply_feed_forward(states))

    def convert_convs_to_linear(self) -> None:
        """Add an equivalent `nn.Linear` to every convolution but the first, so that export can quantise it."""
        for layer in self.backbone.feature_extractor.conv_layers[1:]:
            layer.product = convert_conv_to_linear(layer.conv)


def _split_waveform(waveform: Tensor) -> Iterator[Tensor]:
    """Yield `_CHUNK_COUNT` overlapping chunks whose output frames concatenate to those of `waveform`."""
    frame_count = count_acoustic_frames(waveform.shape[0])
    for index in range(_CHUNK_COUNT):
        start_frame, end_frame = index * frame_count // _CHUNK_COUNT, (index + 1) * frame_count // _CHUNK_COUNT
        # Gather, because the tracer cannot prove that a slice is within bounds.
        offsets = torch.arange((end_frame - start_frame - 1) * ACOUSTIC_HOP + RECEPTIVE_FIELD, device=waveform.device)
        yield waveform[offsets + start_frame * ACOUSTIC_HOP]


def flatten_conv_weight(conv: nn.Conv1d) -> Tensor:
    return conv.weight.transpose(1, 2).flatten(1)


def convert_conv_to_linear(conv: nn.Conv1d) -> nn.Linear:
    """Return a frozen layer that computes `conv` from the output of `gather_taps`."""
    weight = flatten_conv_weight(conv)
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.detach(), requires_grad=False), conv.bias  # type: ignore[assignment]
    return linear


def gather_taps(states: Tensor, kernel_size: int, stride: int) -> Tensor:
    """Unfold [..., time, channels] to [..., outputs, kernel_size * channels]."""
    starts = torch.arange((states.shape[-2] - kernel_size) // stride + 1, device=states.device) * stride
    indices = starts[:, None] + torch.arange(kernel_size, device=states.device)
    return states.index_select(-2, indices.flatten()).unflatten(-2, indices.shape).flatten(-2)


def _apply_conv_layer(layer: Any, states: Tensor, valid_samples: Tensor | None) -> Tensor:
    """Apply a strided convolution to [..., time, channels] as one matrix product, which needs no transposes."""
    (kernel_size,), (stride,) = layer.conv.kernel_size, layer.conv.stride
    taps = gather_taps(states, kernel_size, stride)
    norm = getattr(layer, "layer_norm", None)
    if isinstance(norm, nn.GroupNorm):
        # Each channel's variance over time follows from the taps' covariance, so the norm folds into the weights.
        last_samples = torch.arange(taps.shape[-2], device=taps.device) * stride + (kernel_size - 1)
        valid = None if valid_samples is None else valid_samples.index_select(-1, last_samples).float()
        centered, weight = taps.float() - average_rows(taps.float(), valid), flatten_conv_weight(layer.conv).float()
        if valid is None:
            covariance = centered.T @ centered / taps.shape[0]
        else:
            covariance = (centered * (valid / valid.sum(-1, keepdim=True))[..., None]).mT @ centered
        variance = (weight @ covariance * weight).sum(dim=-1)
        weight = weight * (norm.weight * torch.rsqrt(variance + norm.eps))[..., None]
        return functional.gelu(centered.to(taps.dtype) @ weight.to(taps.dtype).mT + norm.bias)
    if hasattr(layer, "product"):
        states = layer.product(taps)
    else:
        states = functional.linear(taps, flatten_conv_weight(layer.conv), layer.conv.bias)
    return functional.gelu(norm(states) if norm else states)
