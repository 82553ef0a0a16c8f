"""Padding the encoders' inputs to a few fixed lengths, with masks, and stacking clips into a batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from thinkomni.inference.features import ACOUSTIC_HOP, FRAMES_PER_BLOCK, Arrays, count_acoustic_frames
from thinkomni.inference.protocols import GraphName
from thinkomni.profile import Profile


@dataclass(frozen=True)
class PaddedClip:
    graph: GraphName
    inputs: Arrays
    output_length: int
    """The number of output rows that are not padding."""
    padded_length: int
    """In 20 ms frames or image patches. A run's time and memory grow with it."""
    index_strides: dict[str, int]
    """For each input that holds indices, the size of the axis that it indexes. The graphs index the whole batch."""

    @property
    def batch_key(self) -> Hashable:
        """Clips with equal keys can be stacked."""
        return self.graph, *(value.shape for value in self.inputs.values())


def round_up_to_bucket(frame_count: int) -> int:
    """To a multiple of 2 s up to 8 s, and of 4 s beyond."""
    return frame_count + -frame_count % (100 if frame_count <= 400 else 200)


def pad_clip(graph: GraphName, inputs: Arrays, profile: Profile) -> PaddedClip:
    """Convert the inputs of `EncoderGraph` to one clip of the inputs of `BatchedEncoderGraph`."""
    pad = {"acoustic": _pad_acoustic, "semantic": _pad_semantic, "fusion": _pad_fusion, "vision": _pad_vision}
    return pad[graph](inputs, profile)


def stack_clips(clips: Sequence[PaddedClip]) -> Arrays:
    batch = {name: np.stack([clip.inputs[name] for clip in clips]) for name in clips[0].inputs}
    for name, stride in clips[0].index_strides.items():
        for clip_index, indices in enumerate(batch[name]):
            indices[indices >= 0] += clip_index * stride
    return batch


def run_batch(clips: Sequence[PaddedClip], run_graph: Callable[[GraphName, Arrays], Arrays]) -> list[Arrays]:
    """Run the clips' graph once, and return each clip's outputs without padding."""
    outputs = run_graph(clips[0].graph, stack_clips(clips))
    return [
        {name: value[clip_index, : clip.output_length].copy() for name, value in outputs.items()}
        for clip_index, clip in enumerate(clips)
    ]


def _pad_acoustic(inputs: Arrays, profile: Profile) -> PaddedClip:
    waveform = inputs["waveform"]
    frames = inputs.get("frames", np.arange(count_acoustic_frames(len(waveform))))
    bucket = round_up_to_bucket(-(-len(waveform) // ACOUSTIC_HOP))
    frame_count = len(frames) if profile.has_fixed_acoustic_length else round_up_to_bucket(max(len(frames), bucket))
    padded = {
        "waveform": _pad_axes(waveform, bucket * ACOUSTIC_HOP),
        "valid_samples": _build_mask(len(waveform), bucket * ACOUSTIC_HOP),
        "frames": _pad_axes(frames, frame_count),
        "valid_frames": _build_mask(len(frames), frame_count),
    }
    if "lines" in inputs:
        block_count = -(-frame_count // FRAMES_PER_BLOCK)
        padded["lines"] = _pad_axes(inputs["lines"][:block_count], block_count)
    strides = {"frames": count_acoustic_frames(bucket * ACOUSTIC_HOP)}
    return PaddedClip("acoustic", padded, len(frames), frame_count, strides)


def _pad_semantic(inputs: Arrays, profile: Profile) -> PaddedClip:
    mel, valid, pairs = inputs["mel"], inputs["valid"], inputs["pairs"]
    frame_count = round_up_to_bucket(-(-int(valid.sum()) // 2))
    block_size = 2 * min(profile.semantic["n_window"], frame_count)
    block_count = -(-2 * frame_count // block_size)
    padded = {
        "mel": _pad_axes(mel, block_count, mel.shape[1], block_size),
        "valid": _pad_axes(valid, block_count, block_size),
        "pairs": _pad_axes(pairs, frame_count // 2),
    }
    return PaddedClip("semantic", padded, len(pairs), frame_count, {"pairs": block_count * block_size // 2})


def _pad_fusion(inputs: Arrays, profile: Profile) -> PaddedClip:
    token_count, frame_count = len(inputs["semantic"]), len(inputs["mix"])
    padded_tokens, padded_frames = round_up_to_bucket(2 * token_count) // 2, round_up_to_bucket(frame_count)
    padded = {
        name: _pad_axes(value, padded_tokens if name == "semantic" else padded_frames) for name, value in inputs.items()
    }
    # Linear interpolation from frames to tokens as a matrix, so that each clip keeps its own ratio.
    centers = np.clip((np.arange(token_count) + 0.5) * frame_count / token_count - 0.5, 0, frame_count - 1)
    left, rows = centers.astype(int), np.arange(token_count)
    alignment = np.zeros((padded_tokens, padded_frames), np.float32)
    alignment[rows, left] = 1 - (centers - left)
    alignment[rows, np.minimum(left + 1, frame_count - 1)] += centers - left
    padded |= {
        "alignment": alignment,
        "valid_tokens": _build_mask(token_count, padded_tokens),
        "valid_frames": _build_mask(frame_count, padded_frames),
    }
    return PaddedClip("fusion", padded, token_count, padded_frames, {})


def _pad_vision(inputs: Arrays, profile: Profile) -> PaddedClip:
    """A profile's images all have one size."""
    patch_count = len(inputs["patches"])
    strides = {"windows": patch_count, "slots": inputs["windows"].size}
    return PaddedClip("vision", inputs, patch_count // 4, patch_count, strides)


def _pad_axes(array: np.ndarray, *sizes: int) -> np.ndarray:
    """Extend the leading axes to `sizes` with zeros."""
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _build_mask(valid_count: int, length: int) -> np.ndarray:
    return (np.arange(length) < valid_count).astype(np.float32)
