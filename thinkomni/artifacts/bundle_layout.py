"""The file paths and tensor names in a bundle, and the Thinker's dimensions, shared by export and the back ends."""

from dataclasses import dataclass
from typing import Literal

from thinkomni.inference.protocols import GraphName
from thinkomni.profile import Profile

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

DECODER_DIRECTORY = "decoder"
DECODER_GRAPH = f"{DECODER_DIRECTORY}/decoder.onnx"
HEAD_GRAPH = f"{DECODER_DIRECTORY}/head.onnx"
TABLES_FILE = f"{DECODER_DIRECTORY}/tables.safetensors"
LAYER_PREFIX = f"{DECODER_DIRECTORY}/layer-"

GPTQ_DIRECTORY = "thinker"  # only in bundles of format 3 or earlier
GPTQ_TABLES_NAME = "model-tables.safetensors"
GPTQ_LAYER_PREFIX = "model-layer-"

# A layer's projections, grouped by shared input. Each group is quantised and run as one fused matrix.
PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True)
class ResidualBlock:
    """A layer's attention or MLP block: a norm, and the groups that read from and add to the residual stream."""

    norm: str
    input_group: str
    output_group: str


ATTENTION = ResidualBlock(NORMS[0], "qkv", "out")
BLOCKS = ATTENTION, ResidualBlock(NORMS[1], "gate_up", "down")


def get_layer_path(layer_index: int) -> str:
    return f"{LAYER_PREFIX}{layer_index:02d}.safetensors"


def get_gptq_shard_name(layer_index: int) -> str:
    return f"{GPTQ_LAYER_PREFIX}{layer_index:02d}.safetensors"


def list_table_names(profile: Profile) -> list[str]:
    return [EMBEDDING] if profile.decoder["tie_word_embeddings"] else [EMBEDDING, HEAD]


def get_encoder_prefix(graph: GraphName) -> str:
    """Return the common prefix of the paths of one encoder's files."""
    return f"encoders/{graph}."


def get_encoder_path(graph: GraphName, variant: Literal["float", "integer", "batched"]) -> str:
    """The variants share their 8-bit weights. "integer" also quantises activations, for CPUs; "batched" is for GPUs."""
    return get_encoder_prefix(graph) + ("onnx" if variant == "float" else f"{variant}.onnx")


@dataclass(frozen=True)
class DecoderShape:
    layer_count: int
    width: int
    head_count: int
    kv_head_count: int
    epsilon: float

    @classmethod
    def from_profile(cls, profile: Profile) -> "DecoderShape":
        keys = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps"
        return cls(*(profile.decoder[key] for key in keys))

    @property
    def head_size(self) -> int:
        return self.width // self.head_count
