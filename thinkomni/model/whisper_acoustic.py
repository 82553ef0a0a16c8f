"""An acoustic encoder made of Whisper's first layers. Its convolutions cost 2% of those of wav2vec 2.0."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder, sinusoids

from thinkomni.audio.spectra import build_mel_filters
from thinkomni.inference.features import MEL_FFT, MEL_HOP
from thinkomni.model.acoustic import LayerMix, convert_conv_to_linear, flatten_conv_weight, gather_taps
from thinkomni.model.attention import compute_attention
from thinkomni.model.omni import run_layer
from thinkomni.profile import Profile

# Attention and positions restart every 2 s, so a frame's state does not depend on the length of the window.
_BLOCK_FRAMES = 100
_MEL_COUNT = 80
_INPUT_GAIN = 0.1  # from unit variance to the level of Whisper's training data
_POWER_FLOOR = 1e-7  # about 55 dB below the speech, so that inaudible noise does not change the features


class WhisperAcousticEncoder(LayerMix):
    """Has the interface and the frame times of `AcousticEncoder`. Layer 0 is the output of the convolutions."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        config = WhisperConfig(
            d_model=self.width,
            encoder_layers=self.layer_indices[-1],
            encoder_attention_heads=profile.acoustic["num_attention_heads"],
            encoder_ffn_dim=profile.acoustic["intermediate_size"],
        )
        self.backbone: Any = WhisperEncoder(config)
        del self.backbone.embed_positions, self.backbone.layer_norm
        # Not buffers, which export would convert to float16: the power spectrum needs the range of float32.
        window = _INPUT_GAIN * np.hanning(MEL_FFT + 1)[:-1, None]
        basis = window * np.fft.rfft(np.eye(MEL_FFT))
        self._dft = torch.tensor(np.hstack([basis.real, basis.imag]), dtype=torch.float32)
        self._mel_filters = torch.tensor(np.tile(build_mel_filters(_MEL_COUNT, MEL_FFT), (2, 1)))
        self._positions = sinusoids(_BLOCK_FRAMES, self.width)

    def forward(self, waveform: Tensor, frames: Tensor | None = None) -> list[Tensor]:
        """Encode one clip. Return each selected layer's hidden states, [frames, width] at 50 Hz."""
        states = self._extract_features(waveform[None])
        return [layer[0] for layer in self._run_transformer(states if frames is None else states[:, frames])]

    def forward_batch(
        self, waveform: Tensor, valid_samples: Tensor, frames: Tensor, valid_frames: Tensor
    ) -> list[Tensor]:
        """Encode a padded batch to [clips, frames, width]. `frames` indexes the clips' concatenated features."""
        states = functional.embedding(frames, self._extract_features(waveform, valid_samples).flatten(0, 1))
        return self._run_transformer(states, valid_frames)

    def convert_convs_to_linear(self) -> None:
        """Add an equivalent `nn.Linear` to the second convolution, so that export can quantise it."""
        self.backbone.conv2.product = convert_conv_to_linear(self.backbone.conv2)

    def _extract_features(self, waveform: Tensor, valid_samples: Tensor | None = None) -> Tensor:
        device = waveform.device
        with torch.autocast(device.type, enabled=False):
            spectrum = gather_taps(waveform.float()[..., None], MEL_FFT, MEL_HOP) @ self._dft.to(device)
            log_mel = (spectrum.square() @ self._mel_filters.to(device) + _POWER_FLOOR).log10() / 4 + 1
        states = log_mel.to(self.mix.dtype)
        for conv in (self.backbone.conv1, self.backbone.conv2):
            if valid_samples is not None:
                last_samples = torch.arange(states.shape[1], device=device) * MEL_HOP + (MEL_FFT - 1)
                states = states * valid_samples.index_select(1, last_samples)[..., None].to(states.dtype)
            taps = gather_taps(functional.pad(states, (0, 0, 1, 1)), 3, conv.stride[0])
            product = getattr(conv, "product", None)
            states = product(taps) if product else functional.linear(taps, flatten_conv_weight(conv), conv.bias)
            states = functional.gelu(states)
        return states

    def _run_transformer(self, states: Tensor, valid_frames: Tensor | None = None) -> list[Tensor]:
        frame_count, device = states.shape[1], states.device
        indices = torch.arange(frame_count, device=device)
        block_indices = torch.arange((frame_count + _BLOCK_FRAMES - 1) // _BLOCK_FRAMES * _BLOCK_FRAMES, device=device)
        is_valid = (block_indices < frame_count).int()[None]
        block_indices = block_indices * is_valid[0]
        if valid_frames is not None:
            is_valid = is_valid * valid_frames.index_select(1, block_indices).int()
        layout = block_indices, is_valid.reshape(-1, _BLOCK_FRAMES), indices
        outputs = [states] if 0 in self.layer_indices else []
        states = states + functional.embedding(indices % _BLOCK_FRAMES, self._positions.to(states))
        for layer_index, layer in enumerate(self.backbone.layers, 1):
            states = run_layer(self, self._forward_layer, layer, states, *layout)
            if layer_index in self.layer_indices:
                outputs.append(states)
        return outputs

    def _forward_layer(
        self, layer: Any, states: Tensor, block_indices: Tensor, mask: Tensor, indices: Tensor
    ) -> Tensor:
        attention, normed = layer.self_attn, layer.self_attn_layer_norm(states)
        query, key, value = (
            linear(normed).index_select(1, block_indices).reshape(-1, _BLOCK_FRAMES, self.width)
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        context = compute_attention(query, key, value, attention.num_heads, mask)
        states = states + attention.out_proj(context.reshape(states.shape[0], -1, self.width).index_select(1, indices))
        return states + layer.fc2(functional.gelu(layer.fc1(layer.final_layer_norm(states))))
