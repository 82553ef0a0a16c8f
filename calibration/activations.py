"""Calibration activations for GPTQ: fused audio, image and text embeddings, propagated through the Thinker."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from thinkomni.artifacts.bundle_layout import PROJECTIONS, ResidualBlock
from thinkomni.cues import Cues
from thinkomni.data.examples import Example
from thinkomni.inference.encoding import encode_media_tokens, run_acoustic_encoder
from thinkomni.inference.prompt import Prompt
from thinkomni.inference.protocols import EncoderBackend
from thinkomni.model.network import ThinkOmni
from thinkomni.text.claims import measure_cue_input
from thinkomni.text.grammar import Grammar
from thinkomni.utils.progress import tqdm

TEXT_WEIGHT = 8  # Hessian weight of request and answer tokens, which determine the output; other tokens have 1


@contextmanager
def collect_hessians(linears: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
    """Yield each linear layer's Hessian: the sum of the outer products of its inputs while the context is open."""

    def add_to_hessian(total: Tensor, _: object, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        total.addmm_(rows.T, rows)

    hessians = {}
    with ExitStack() as hooks:
        for name, linear in linears.items():
            hessians[name] = linear.weight.new_zeros(linear.in_features, linear.in_features)
            hooks.enter_context(linear.register_forward_pre_hook(partial(add_to_hessian, hessians[name])))
        yield hessians


@dataclass
class _ClipStates:
    quantized: Tensor  # hidden states after the blocks quantised so far
    reference: Tensor  # hidden states of the float model
    positions: Tensor
    token_weights: Tensor  # [tokens, 1]


class Activations:
    """The hidden states of every calibration clip, in both the quantised and the float decoder.

    For each block, call `forward_reference` before quantising its weights, and `forward_quantized` afterwards.
    """

    def __init__(
        self, model: ThinkOmni, tokenizer: Tokenizer, encoders: EncoderBackend, examples: Sequence[Example]
    ) -> None:
        """Only the embedding table of `model` needs to be loaded."""
        profile = model.profile
        grammar, prompt = Grammar(profile, tokenizer), Prompt(profile, tokenizer, profile.has_image)
        self._decoder = model.decoder
        self._clips = []
        for index, example in enumerate(tqdm(examples, "calibration clips", unit="clip", disable=None)):
            samples = example.read_samples()
            media = encode_media_tokens(encoders, profile, samples, run_acoustic_encoder(encoders, profile, samples))
            rationale = () if index % 2 and profile.supports_verdict_mode else example.answer.rationale
            audio, image = (torch.from_numpy(tokens).to(model.decoder.embed_tokens.weight.device) for tokens in media)
            has_cue_input = profile.has_cue_input and rationale
            cue_input = measure_cue_input(Cues(samples), example.answer.spans) if has_cue_input else []
            tokens = grammar.tokenize_answer(replace(example.answer, rationale=rationale), cue_input).tokens
            embeddings, positions = model.embed_sequence(prompt, audio, image, tokens)
            states = embeddings[None].float()
            token_weights = torch.ones_like(states[0, :, :1])
            token_weights[-len(prompt.suffix) - len(tokens) :] = TEXT_WEIGHT**0.5
            self._clips.append(_ClipStates(states, states, positions[:, None], token_weights))

    def forward_reference(self, index: int, block: ResidualBlock) -> None:
        for clip in self._clips:
            clip.reference = self._decoder.forward_block(index, block, clip.reference, clip.positions)

    def forward_quantized(self, index: int, block: ResidualBlock) -> None:
        for clip in self._clips:
            clip.quantized = self._decoder.forward_block(index, block, clip.quantized, clip.positions)

    def compute_input_hessian(self, index: int, block: ResidualBlock) -> Tensor:
        norm: Any = self._decoder.layers[index].get_submodule(block.norm)
        hessian = norm.weight.new_zeros(len(norm.weight), len(norm.weight))
        for clip in self._clips:
            rows = norm(clip.quantized[0]) * clip.token_weights
            hessian.addmm_(rows.T, rows)
        return hessian

    def compute_hessian_and_drift(self, index: int, block: ResidualBlock) -> tuple[Tensor, Tensor]:
        """Return the output projection's Hessian, and its drift: inputs.T @ (reference - quantised block output)."""
        projection: Any = self._decoder.layers[index].get_submodule(PROJECTIONS[block.output_group][0])
        hessian = projection.weight.new_zeros(projection.in_features, projection.in_features)
        drift = projection.weight.new_zeros(projection.in_features, projection.out_features)
        inputs: list[Tensor] = []
        with projection.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0])):
            for clip in self._clips:
                error = clip.reference - self._decoder.forward_block(index, block, clip.quantized, clip.positions)
                rows = inputs.pop()
                weights = clip.token_weights * _compute_norm_caps(clip.quantized[0], 1) * _compute_norm_caps(rows, 4)
                rows = rows * weights
                hessian.addmm_(rows.T, rows)
                drift.addmm_(rows.T, error[0] * weights)
        return hessian, drift


def _compute_norm_caps(rows: Tensor, max_ratio: float) -> Tensor:
    """Return scales that limit each row's norm to `max_ratio` times the median, so attention sinks do not dominate."""
    norms = rows.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return (max_ratio * norms.median() / norms).clamp(max=1)
