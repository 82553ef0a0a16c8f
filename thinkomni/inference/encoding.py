"""Runs the encoders on one window of audio, on any back end."""

import numpy as np

from thinkomni.inference.features import Arrays, build_acoustic_input, build_semantic_input, build_vision_input
from thinkomni.inference.protocols import EncoderBackend
from thinkomni.profile import Profile


def run_acoustic_encoder(encoders: EncoderBackend, profile: Profile, samples: np.ndarray) -> Arrays:
    """Return the acoustic graph's outputs, or {} if the model has no acoustic encoder."""
    return encoders.run("acoustic", build_acoustic_input(samples, profile)) if profile.has_acoustic else {}


def build_fusion_input(semantic: np.ndarray, acoustic_outputs: Arrays) -> Arrays:
    return {"semantic": semantic} | {name: value for name, value in acoustic_outputs.items() if name != "logits"}


def encode_media_tokens(
    encoders: EncoderBackend, profile: Profile, samples: np.ndarray, acoustic_outputs: Arrays
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Thinker's audio tokens and image tokens. The latter are empty if the profile has no image."""
    audio = encoders.run("semantic", build_semantic_input(samples, profile))["tokens"]
    if acoustic_outputs:
        audio = encoders.run("fusion", build_fusion_input(audio, acoustic_outputs))["tokens"]
    if not profile.has_image:
        return audio, audio[:0]
    return audio, encoders.run("vision", build_vision_input(samples, profile.image_size))["tokens"]
