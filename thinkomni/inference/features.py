"""Feature extraction for each encoder. Length-dependent indices are computed here, outside the ONNX graphs."""

from functools import cache

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import build_mel_filters, compute_power_spectrum
from thinkomni.audio.vocoder_comb import BLOCK_SAMPLES, CombAnalyzer
from thinkomni.profile import CombHeadShape, Profile
from thinkomni.utils.assets import COLORMAP

MEL_FFT, MEL_HOP = 400, 160
RECEPTIVE_FIELD, ACOUSTIC_HOP = 400, 320
AUDIO_TOKENS_PER_SECOND = 25
FRAMES_PER_BLOCK = BLOCK_SAMPLES // ACOUSTIC_HOP

PATCH_SIZE = 14
TOKEN_SIDE = 2 * PATCH_SIZE
WINDOW_TOKENS = 4
_CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_CLIP_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)

Arrays = dict[str, np.ndarray]


def count_acoustic_frames(sample_count: int) -> int:
    return (sample_count - RECEPTIVE_FIELD) // ACOUSTIC_HOP + 1


def build_waveform_input(samples: np.ndarray, profile: Profile) -> Arrays:
    """Return the waveform, normalised to zero mean and unit variance."""
    padded = _pad_samples(samples, profile)
    waveform = (padded - padded.mean()) / np.sqrt(padded.var() + np.float32(1e-7))
    if not profile.acoustic_pad_s or profile.acoustic.get("feat_extract_norm") != "layer":
        return {"waveform": waveform}
    # All padding frames have the same convolution output, so compute one and repeat it: 300 s would take 5 GiB.
    waveform = waveform[: len(samples) + RECEPTIVE_FIELD + ACOUSTIC_HOP]
    frames = np.minimum(np.arange(count_acoustic_frames(len(padded))), count_acoustic_frames(len(waveform)) - 1)
    return {"waveform": waveform, "frames": frames}


def build_head_input(samples: np.ndarray, profile: Profile) -> Arrays:
    """Return the vocoder comb features if the frame head uses them."""
    if not (profile.has_acoustic and isinstance(shape := profile.frame_head, CombHeadShape)):
        return {}
    samples = _pad_samples(samples, profile)
    if shape.floor_db is not None or shape.dither_db is not None:
        samples = samples - samples.mean()  # a DC offset would raise the noise level
    if shape.dither_db is not None:
        noise = np.random.default_rng(0).standard_normal(len(samples), np.float32)
        # The noise takes the sign of the skewness, so that inverting the polarity does not change the features.
        gain = np.copysign(samples.std() * np.float32(10 ** (shape.dither_db / 20)), (samples**2 * samples).sum())
        samples = samples + gain * noise
    return {"lines": CombAnalyzer(samples, floor_db=shape.floor_db).compute_features()}


def build_acoustic_input(samples: np.ndarray, profile: Profile) -> Arrays:
    return build_waveform_input(samples, profile) | build_head_input(samples, profile)


def _pad_samples(samples: np.ndarray, profile: Profile) -> np.ndarray:
    return np.pad(samples, (0, max(round(profile.acoustic_pad_s * SAMPLE_RATE) - len(samples), 0)))


def compute_log_mel(samples: np.ndarray, n_mels: int) -> np.ndarray:
    """Return Whisper's log-mel features, [frames, n_mels], zero-padding the clip as the Omni processor does."""
    power = compute_power_spectrum(np.pad(samples, (0, MEL_FFT)), MEL_FFT, MEL_HOP, "reflect")
    # einsum avoids BLAS, whose spinning idle threads compete with ONNX Runtime's.
    log_mel = np.log10(np.maximum(np.einsum("tf,fm->tm", power, build_mel_filters(n_mels, MEL_FFT)), 1e-10))
    return (np.maximum(log_mel, log_mel.max() - 8)[: -(-len(samples) // MEL_HOP)] + 4) / 4


def build_semantic_input(samples: np.ndarray, profile: Profile) -> Arrays:
    """Return log-mel frames, split into the semantic encoder's attention blocks."""
    mel = compute_log_mel(samples, profile.semantic["num_mel_bins"])
    frame_count = len(mel)
    block_size = min(2 * profile.semantic["n_window"], frame_count + frame_count % 2)
    blocks = np.pad(mel, ((0, -frame_count % block_size), (0, 0))).reshape(-1, block_size, mel.shape[1])
    return {
        "mel": np.ascontiguousarray(blocks.transpose(0, 2, 1)),  # [blocks, n_mels, block_size]
        "valid": (np.arange(len(blocks) * block_size) < frame_count).reshape(-1, block_size).astype(np.int32),
        "pairs": np.arange((frame_count + 1) // 4 * 2).reshape(-1, 2),  # the two states pooled into each token
    }


def render_spectrogram(samples: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the paper's spectrogram image, [height, width, 3]: 80 dB range, magma colormap, 0 Hz at the bottom."""
    from PIL import Image

    power = np.maximum(compute_power_spectrum(samples, 1024, 512).T[::-1], 1e-20)
    level = np.clip(1 + np.log10(power / power.max()) / 8, 0, 1)
    # A box filter averages when downscaling and repeats pixels when upscaling.
    level = np.asarray(Image.fromarray(level).resize(size, Image.Resampling.BOX))
    with Image.open(COLORMAP) as colormap:
        return np.asarray(colormap)[0][np.minimum(level * 256, 255).astype(np.uint8)]


def get_image_grid(size: tuple[int, int]) -> tuple[int, int]:
    """Return the token row and column counts for an image of `size` (width, height)."""
    return max(round(size[1] / TOKEN_SIDE), 1), max(round(size[0] / TOKEN_SIDE), 1)


def build_vision_input(samples: np.ndarray, size: tuple[int, int]) -> Arrays:
    """Return the spectrogram image as ViT patches, four per token."""
    from PIL import Image

    row_count, column_count = get_image_grid(size)
    image = Image.fromarray(render_spectrogram(samples, size))
    image = image.resize((column_count * TOKEN_SIDE, row_count * TOKEN_SIDE), Image.Resampling.BICUBIC)
    pixels = (np.asarray(image, np.float32) / 255 - _CLIP_MEAN) / _CLIP_STD
    patches = pixels.reshape(row_count, 2, PATCH_SIZE, column_count, 2, PATCH_SIZE, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    # The ViT takes two video frames per patch, so a still image is duplicated.
    patches = patches.reshape(-1, 3, 1, PATCH_SIZE * PATCH_SIZE).repeat(2, axis=2)
    return {"patches": patches.reshape(len(patches), -1), **build_patch_layout(row_count, column_count)}


@cache
def build_patch_layout(row_count: int, column_count: int) -> Arrays:
    row, column, row_offset, column_offset = np.indices((row_count, column_count, 2, 2)).reshape(4, -1)
    window = row // WINDOW_TOKENS * -(-column_count // WINDOW_TOKENS) + column // WINDOW_TOKENS
    slots_per_window = 4 * WINDOW_TOKENS**2
    token_in_window = row % WINDOW_TOKENS * WINDOW_TOKENS + column % WINDOW_TOKENS
    slots = window * slots_per_window + token_in_window * 4 + row_offset * 2 + column_offset
    windows = np.full((window.max() + 1) * slots_per_window, -1)
    windows[slots] = np.arange(len(slots))
    return {
        "positions": np.stack([2 * row + row_offset, 2 * column + column_offset], axis=1),
        "windows": windows.reshape(-1, slots_per_window),  # patch index per slot; -1 outside the image
        "slots": slots,  # slot index per patch
    }
