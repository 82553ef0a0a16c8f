"""The tokenizer, the tokenized prompt and its multimodal rotary position embedding (M-RoPE) indices."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from thinkomni.errors import ModelError, reraise_as
from thinkomni.inference.features import get_image_grid
from thinkomni.profile import Profile

TOKENIZER_FILE = "tokenizer.json"
SPECIAL_TOKEN_PATTERN = r"<\|\w+\|>"

_SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|audio_eos|>", "<|vision_bos|>", "<|vision_eos|>"]


def read_tokenizer(path: Path) -> Tokenizer:
    # `tokenizers` raises plain Exception.
    with reraise_as(ModelError, f"{path}: cannot be read as a tokenizer", Exception):
        return Tokenizer.from_file(str(path))


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a BPE tokenizer for a Thinker that is not pretrained. Like Qwen's, it has one token per digit."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


class Prompt:
    """The sequence layout is `prefix`, audio tokens, `middle`, image tokens, `suffix`, and then the answer."""

    def __init__(self, profile: Profile, tokenizer: Tokenizer, has_image: bool) -> None:
        def encode_text(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False).ids

        template = profile.prompt
        self.prefix = encode_text(template.before_audio)
        self.middle = encode_text(template.after_audio + template.before_image * has_image)
        self.suffix = encode_text(template.after_image * has_image + template.request)
        self._grid = get_image_grid(profile.image_size) if has_image else (0, 0)

    def build_positions(self, audio_token_count: int, answer_token_count: int) -> np.ndarray:
        """Return [3, tokens]: the time, row and column positions, which differ only for image tokens."""
        start = len(self.prefix) + audio_token_count + len(self.middle)
        image = np.indices((1, *self._grid)).reshape(3, -1) + start
        after_image = np.arange(len(self.suffix) + answer_token_count) + start + max(self._grid)
        return np.concatenate([np.tile(np.arange(start), (3, 1)), image, np.tile(after_image, (3, 1))], axis=1)


def compute_rotary_angles(positions: np.ndarray, profile: Profile) -> np.ndarray:
    """Return [tokens, head size / 2]. Each frequency band is rotated by one of the three position axes."""
    rope = profile.decoder["rope_parameters"]
    axis = np.repeat(np.arange(3), rope["mrope_section"])
    return (positions[axis].T * rope["rope_theta"] ** -(np.arange(len(axis)) / len(axis))).astype(np.float32)
