"""The ThinkOmni network. The profile determines which submodules it has."""

from collections.abc import Sequence

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from thinkomni.inference.features import Arrays
from thinkomni.inference.prompt import Prompt
from thinkomni.model.acoustic import AcousticEncoder
from thinkomni.model.heads import BoundaryHead, CombHead, FrameHead
from thinkomni.model.omni import SemanticEncoder, ThinkerDecoder, VisionEncoder, build_thinker_config
from thinkomni.model.safe import NO_PADDING, Concatenation, Padding, Safe, align_frames
from thinkomni.model.whisper_acoustic import WhisperAcousticEncoder
from thinkomni.profile import Profile


class ThinkOmni(nn.Module):
    """Built on the meta device; `weights.load_parameters` loads the entire model or one submodule.

    The encoders take one unpadded clip. `graphs.BatchedEncoderGraph` runs padded batches.
    """

    def __init__(self, profile: Profile) -> None:
        super().__init__()
        self.profile = profile
        config = build_thinker_config(profile)
        width = config.text_config.hidden_size
        with init_empty_weights(include_buffers=False):
            self.decoder = ThinkerDecoder(config.text_config)
            self.lm_head = nn.Linear(width, config.text_config.vocab_size, bias=False, device="meta")
            self.semantic = SemanticEncoder(config.audio_config)
            if profile.training.localization_weight:
                self.boundary_head = BoundaryHead(width)
            if profile.has_acoustic:
                is_whisper = profile.acoustic.get("model_type") == "whisper"
                self.acoustic = WhisperAcousticEncoder(profile) if is_whisper else AcousticEncoder(profile)
                self.fusion = (Safe if profile.fusion == "safe" else Concatenation)(self.acoustic.width, width)
            if profile.has_acoustic and profile.frame_head:
                input_width = len(self.acoustic.layer_indices) * self.acoustic.width
                head_class: type[FrameHead] = CombHead if profile.has_comb_head else FrameHead
                self.frame_head = head_class(profile.frame_head, input_width, width)
            if profile.has_image:
                self.vision = VisionEncoder(config.vision_config)
        self.requires_grad_(False).eval()

    def run_acoustic_heads(self, layers: Sequence[Tensor], lines: Tensor | None = None) -> dict[str, Tensor]:
        """Return the weighted sum of one clip's `layers` as `mix`, and the frame head's `states` and `logits`."""
        outputs = {"mix": self.acoustic.mix_layers(layers)}
        if self.profile.has_frame_head:
            # Groups of two layers: the head's copies of all 24 concatenated would dominate peak memory.
            groups = [torch.cat(list(layers[start : start + 2]), dim=1)[None] for start in range(0, len(layers), 2)]
            valid = torch.ones_like(groups[0][:, :, :1])
            states, logits = self.frame_head(groups, valid, None if lines is None else lines[None])
            outputs |= {"states": states[0], "logits": logits[0]}
        return outputs

    def fuse(
        self, semantic: Tensor, mix: Tensor, states: Tensor | None = None, padding: Padding = NO_PADDING
    ) -> Tensor:
        """Return the Thinker's audio tokens. `states` are the frame head's hidden states."""
        tokens = self.fusion(semantic, mix, padding)
        if states is None:
            return tokens
        # SAFE's attention has no position encoding, so only this term gives a token time-aligned acoustic features.
        return tokens + self.frame_head.to_thinker(align_frames(states, semantic, padding))

    def embed_sequence(
        self, prompt: Prompt, audio: Tensor, image: Tensor | None, answer: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the embeddings [length, width] and positions [3, length] of a prompt and its answer."""

        def embed_text(tokens: Sequence[int]) -> Tensor:
            return self.decoder.embed_tokens(torch.tensor(tokens, dtype=torch.long, device=audio.device))

        prefix, middle, suffix = map(embed_text, (prompt.prefix, prompt.middle, [*prompt.suffix, *answer]))
        parts = [part for part in (prefix, audio, middle, image, suffix) if part is not None]
        embeddings = torch.cat([part.to(self.decoder.embed_tokens.weight.dtype) for part in parts])
        return embeddings, torch.from_numpy(prompt.build_positions(len(audio), len(answer))).to(audio.device)


def as_tensors(
    arrays: Arrays, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    return {
        name: torch.tensor(array, device=device, dtype=dtype if np.issubdtype(array.dtype, np.floating) else None)
        for name, array in arrays.items()
    }
