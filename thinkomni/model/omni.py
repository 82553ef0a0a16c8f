"""Qwen2.5-Omni's decoder and encoders. Only this module and `acoustic` depend on transformers' internals.

The stock encoders split attention in Python loops, which tracing would unroll for one input length. These subclasses
keep the stock parameters, and take the block and window layout as input tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen2_5_omni import configuration_qwen2_5_omni as configs
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as stock

from thinkomni.artifacts.bundle_layout import ATTENTION, ResidualBlock
from thinkomni.model.attention import apply_self_attention, compute_attention
from thinkomni.profile import Profile


def run_layer(encoder: Any, forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    if encoder.gradient_checkpointing and torch.is_grad_enabled():
        return checkpoint(forward, *inputs, use_reentrant=False)
    return forward(*inputs)


def build_thinker_config(profile: Profile) -> Any:
    width = profile.decoder["hidden_size"]
    return configs.Qwen2_5OmniThinkerConfig(
        text_config=profile.model_dump()["decoder"],  # a copy, because transformers mutates it
        audio_config=profile.semantic | {"output_dim": width},
        vision_config=profile.vision | {"out_hidden_size": width},
        attn_implementation="sdpa",  # type: ignore[call-arg]
    )


class ThinkerDecoder(stock.Qwen2_5OmniThinkerTextModel):
    def compute_states(
        self, embeddings: Tensor, positions: Tensor, cache: Any = None, mask: Tensor | None = None
    ) -> Tensor:
        """Run `embeddings`, [clips, length, width], at `positions`, [3, clips, length]. Right padding needs no mask."""
        return self(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=cache is not None,
        ).last_hidden_state

    def forward_block(self, index: int, block: ResidualBlock, states: Tensor, positions: Tensor) -> Tensor:
        """Run one clip through the attention block or the MLP block of layer `index`. Attention is causal."""
        layer: Any = self.layers[index]
        normed = layer.get_submodule(block.norm)(states)
        if block is not ATTENTION:
            return states + layer.mlp(normed)
        return states + layer.self_attn(normed, position_embeddings=self.rotary_emb(states, positions))[0]


class SemanticEncoder(stock.Qwen2_5OmniAudioEncoder):
    def forward(self, mel: Tensor, valid: Tensor, pairs: Tensor) -> Tensor:  # type: ignore[override]
        """Encode the output of `features.build_semantic_input` to audio tokens at 25 Hz, [tokens, width]."""
        states = functional.gelu(self.conv1(mel)) * valid[:, None]
        states = functional.gelu(self.conv2(states)).transpose(1, 2)  # [blocks, length, d_model]
        position_table = self.positional_embedding.positional_embedding
        states = states + position_table.narrow(0, 0, states.shape[1]).to(states.dtype)
        for layer in self.layers:
            states = run_layer(self, self._forward_layer, layer, states, valid[:, ::2])
        return self.proj(self.ln_post(functional.embedding(pairs, states.flatten(0, 1)).mean(dim=-2)))

    @staticmethod
    def _forward_layer(layer: Any, states: Tensor, valid: Tensor) -> Tensor:
        states = states + apply_self_attention(layer.self_attn, layer.self_attn_layer_norm(states), valid)
        states = states + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        return states.clamp(-64504, 64504) if states.dtype == torch.float16 else states


class VisionEncoder(stock.Qwen2_5OmniVisionEncoder):
    def forward(  # type: ignore[override]
        self, patches: Tensor, positions: Tensor, windows: Tensor, slots: Tensor, clip_count: int = 1
    ) -> Tensor:
        """Encode `clip_count` concatenated outputs of `features.build_vision_input` to [tokens, width]."""
        states = functional.linear(patches, self.patch_embed.proj.weight.flatten(1))
        angles = (positions[..., None] * self.rotary_pos_emb.inv_freq.float()).flatten(1).repeat(1, 2)
        rotation = angles.cos(), angles.sin()
        window_layout = windows.clamp(min=0), (windows >= 0).int(), slots
        for index, block in enumerate(self.blocks):
            layout = None if index in self.fullatt_block_indexes else window_layout
            states = run_layer(self, self._forward_layer, block, states, rotation, layout, clip_count)
        return self.merger(states)

    @staticmethod
    def _forward_layer(
        block: Any, states: Tensor, rotation: tuple[Tensor, Tensor], layout: tuple[Tensor, ...] | None, clip_count: int
    ) -> Tensor:
        attention, head_count, normed = block.attn, block.attn.num_heads, block.norm1(states)
        query, key = (linear(normed).unflatten(1, (head_count, -1)) for linear in (attention.q, attention.k))
        query, key = (tensor.flatten(1) for tensor in stock.apply_rotary_pos_emb_vision(query, key, *rotation))
        value = attention.v(normed)
        if layout is None:
            query, key, value = (tensor.unflatten(0, (clip_count, -1)) for tensor in (query, key, value))
            output = compute_attention(query, key, value, head_count).flatten(0, 1)
        else:
            windows, valid, slots = layout
            query, key, value = (functional.embedding(windows, tensor) for tensor in (query, key, value))
            output = functional.embedding(slots, compute_attention(query, key, value, head_count, valid).flatten(0, 1))
        states = states + attention.proj(output)
        return states + block.mlp(block.norm2(states))
