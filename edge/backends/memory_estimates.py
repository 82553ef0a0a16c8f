"""Estimates of the memory that a bundle needs, computed from its profile's tensor shapes."""

import math
from dataclasses import dataclass

import numpy as np

from thinkomni.artifacts import bundle_layout
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.inference import features
from thinkomni.inference.features import AUDIO_TOKENS_PER_SECOND
from thinkomni.inference.protocols import GraphName
from thinkomni.profile import Profile
from thinkomni.text.grammar import get_max_answer_tokens

GIB = 2**30

MAX_SLOT_COUNT = 64

_PROMPT_TEXT_TOKENS = 200
_BATCH_WORKING_FACTOR = 2
_CONVOLUTION_CHANNELS, _FIRST_STRIDE = 512, 5
_THINKER_WORKING_BYTES = int(0.45 * GIB)  # the memory pool of the CUDA graphs
_LIBRARY_BYTES = int(0.2 * GIB)  # the handles and kernels of cuBLAS and cuDNN


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, for the longest window, and without the CUDA context."""

    thinker_bytes: int
    """With one KV cache slot."""
    slot_bytes: int
    weights: dict[GraphName, int]
    working: dict[GraphName, int]

    @property
    def resident_bytes(self) -> int:
        """With every encoder's weights loaded."""
        return self.thinker_bytes + _LIBRARY_BYTES + sum(self.weights.values()) + max(self.working.values())

    @property
    def batched_bytes(self) -> int:
        """With the batched encoders, each of which keeps its working memory for its CUDA graphs."""
        return self.resident_bytes + _BATCH_WORKING_FACTOR * sum(self.working.values())

    def count_slots(self, free_bytes: int) -> int:
        """Additional slots may use half of the remaining `free_bytes`, because all sizes are estimates."""
        return min(1 + max(free_bytes - self.batched_bytes, 0) // 2 // self.slot_bytes, MAX_SLOT_COUNT)

    @property
    def host_bytes(self) -> int:
        """ONNX Runtime's arena for a CPU grows to about twice what a graph holds at once."""
        return self.resident_bytes + max(self.working.values())

    @property
    def min_bytes(self) -> int:
        """With one encoder loaded at a time."""
        return self.thinker_bytes + max(map(self.get_encoder_bytes, self.weights))

    def get_encoder_bytes(self, graph: GraphName) -> int:
        return _LIBRARY_BYTES + self.weights[graph] + self.working[graph]


def estimate_memory(profile: Profile, group_size: int, encoder_bits: int = 8) -> MemoryEstimate:
    shape = bundle_layout.DecoderShape.from_profile(profile)
    audio_token_count = round(profile.window_s * AUDIO_TOKENS_PER_SECOND)
    image_token_count = math.prod(features.get_image_grid(profile.image_size)) if profile.has_image else 0
    capacity = _PROMPT_TEXT_TOKENS + audio_token_count + image_token_count + get_max_answer_tokens(profile)
    slot_bytes = capacity * shape.layer_count * 2 * shape.kv_head_count * shape.head_size * 2
    head_size = profile.decoder["vocab_size"] * shape.width if profile.rationale == "free" else 0
    matrix_bytes = int((_count_layer_parameters(profile) + head_size) * (1 / 2 + 4 / group_size))

    # The largest number of float32 values that each graph holds at once, without one layer's dequantised weights.
    value_counts: dict[GraphName, int] = {"semantic": 2 * audio_token_count * 4 * profile.semantic["encoder_ffn_dim"]}
    if profile.has_image:
        vision_width = profile.vision["intermediate_size"] + profile.vision["hidden_size"]
        value_counts["vision"] = 4 * image_token_count * 4 * vision_width
    if profile.has_acoustic:
        window = np.zeros(round(profile.window_s * SAMPLE_RATE), np.float32)
        sample_count = len(features.build_waveform_input(window, profile)["waveform"])
        frame_count = features.count_acoustic_frames(round(max(profile.window_s, profile.acoustic_pad_s) * SAMPLE_RATE))
        retained_width = (len(profile.acoustic_layers) + 3) * profile.acoustic["hidden_size"]
        value_counts["acoustic"] = max(
            3 * sample_count // _FIRST_STRIDE * _CONVOLUTION_CHANNELS,
            frame_count * (retained_width + 2 * profile.acoustic["intermediate_size"]),
        )
        value_counts["fusion"] = 4 * frame_count * shape.width
    parameter_counts = _count_encoder_parameters(profile)
    weights = {graph: parameter_counts[graph] * encoder_bits // 8 for graph in value_counts}
    working = {graph: 4 * count for graph, count in value_counts.items()}
    return MemoryEstimate(matrix_bytes + slot_bytes + _THINKER_WORKING_BYTES, slot_bytes, weights, working)


def count_parameters(profile: Profile) -> int:
    """Count the parameters of the whole model's matrices."""
    table_count = 1 if profile.decoder["tie_word_embeddings"] else 2
    table_size = profile.decoder["vocab_size"] * profile.decoder["hidden_size"]
    return (
        _count_layer_parameters(profile) + table_count * table_size + sum(_count_encoder_parameters(profile).values())
    )


def _count_layer_parameters(profile: Profile) -> int:
    shape = bundle_layout.DecoderShape.from_profile(profile)
    output_count = 2 * (shape.width + shape.kv_head_count * shape.head_size) + 3 * profile.decoder["intermediate_size"]
    return shape.layer_count * shape.width * output_count


def _count_encoder_parameters(profile: Profile) -> dict[GraphName, int]:
    def count_transformer(layer_count: int, width: int, mlp_width: int) -> int:
        return layer_count * width * (4 * width + mlp_width)

    semantic, vision, acoustic = profile.semantic, profile.vision, profile.acoustic
    width, merged_width = profile.decoder["hidden_size"], 4 * vision["hidden_size"]
    depth = profile.acoustic_layers[-1]
    return {
        "semantic": count_transformer(semantic["encoder_layers"], semantic["d_model"], 2 * semantic["encoder_ffn_dim"]),
        "vision": count_transformer(vision["depth"], vision["hidden_size"], 3 * vision["intermediate_size"])
        + merged_width * (merged_width + width),
        "acoustic": count_transformer(depth, acoustic["hidden_size"], 2 * acoustic["intermediate_size"]),
        "fusion": 4 * width * (width + 512),
    }
