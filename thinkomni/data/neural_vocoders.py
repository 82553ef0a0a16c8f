"""Neural copy-synthesis: real speech through a codec or a vocoder, time-aligned with the original.

The weights are not packaged. Users download them from their publishers into one directory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.audio.spectra import build_mel_filters
from thinkomni.data.signal_processing import pad_or_trim
from thinkomni.errors import ModelError, reraise_as
from thinkomni.utils.extras import format_install_hint

_LYRA_FILES = ("soundstream_encoder.tflite", "quantizer.tflite", "lyragan.tflite")
_LYRA_HOP = 320
_LYRA_QUANTIZER_COUNTS = (16, 30, 46)  # 3.2, 6 and 9.2 kbit/s
_HIFIGAN_FFT, _HIFIGAN_HOP, _HIFIGAN_STRIDES = 1024, 256, (8, 8, 2, 2)
# The model is trained at 22,050 Hz. Running it at other rates imitates vocoders with other frame rates.
_HIFIGAN_RATES = (19200, 20480, 22050, 24000)


def resynthesize_lyra(samples: np.ndarray, directory: Path, rng: np.random.Generator) -> np.ndarray:
    """Encode and decode with Lyra v2. Its interpreters are stateful, so each call creates its own."""
    from ai_edge_litert.interpreter import Interpreter

    with reraise_as(ModelError, f"{directory}: cannot load Lyra's weights", ValueError):
        encoder, quantizer, decoder = (Interpreter(str(directory / name), num_threads=1) for name in _LYRA_FILES)
    encode, decode = quantizer.get_signature_runner("encode"), quantizer.get_signature_runner("decode")

    def create_runner(interpreter: Any) -> Callable[[np.ndarray], np.ndarray]:
        interpreter.allocate_tensors()
        (source,), (target, *_) = interpreter.get_input_details(), interpreter.get_output_details()

        def run_frame(inputs: np.ndarray) -> np.ndarray:
            interpreter.set_tensor(source["index"], inputs.reshape(source["shape"]))
            interpreter.invoke()
            return interpreter.get_tensor(target["index"])

        return run_frame

    run_encoder, run_decoder = create_runner(encoder), create_runner(decoder)
    quantizer_count, frames = np.array(rng.choice(_LYRA_QUANTIZER_COUNTS), np.int32), []
    for frame in np.pad(samples, (0, -len(samples) % _LYRA_HOP)).astype(np.float32).reshape(-1, _LYRA_HOP):
        indices = encode(input_frames=run_encoder(frame), num_quantizers=quantizer_count)["output_0"]
        frames.append(run_decoder(decode(encoding_indices=indices)["output_0"]).ravel())
    return np.concatenate(frames)[: len(samples)]


@cache
def _load_hifigan(directory: Path) -> tuple[dict[str, Any], Any]:
    """Return the generator's weights, with weight norm folded in, and its mel filters."""
    import torch

    (path,) = NEURAL_VOCODERS["hifigan"].find_files(directory)
    with reraise_as(ModelError, f"{path}: not a HiFi-GAN generator", Exception):
        weights = torch.load(path, "cpu", weights_only=True)  # also reads a .safetensors file
        weights = weights.get("generator", weights)
    for name in [name.removesuffix("_v") for name in weights if name.endswith("weight_v")]:
        direction = weights[f"{name}_v"]
        weights[name] = weights[f"{name}_g"] * direction / direction.norm(dim=(1, 2), keepdim=True)
    return weights, torch.tensor(build_mel_filters(80, _HIFIGAN_FFT, 22050).T)


def resynthesize_hifigan(samples: np.ndarray, directory: Path, rng: np.random.Generator) -> np.ndarray:
    """Resynthesise from a mel spectrogram with HiFi-GAN V2."""
    import torch
    from torch.nn import functional

    (weights, filters), sample_rate = _load_hifigan(directory), int(rng.choice(_HIFIGAN_RATES))

    def convolve(name: str, inputs: torch.Tensor, dilation: int = 1) -> torch.Tensor:
        return functional.conv1d(inputs, weights[f"{name}.weight"], weights[f"{name}.bias"], 1, "same", dilation)

    margin = (_HIFIGAN_FFT - _HIFIGAN_HOP) // 2
    waveform = np.pad(signal.resample_poly(samples, sample_rate, SAMPLE_RATE), (margin, margin + _HIFIGAN_HOP))
    window = torch.hann_window(_HIFIGAN_FFT)
    spectrum = torch.stft(
        torch.tensor(waveform).float(), _HIFIGAN_FFT, _HIFIGAN_HOP, window=window, center=False, return_complex=True
    )
    states = convolve("conv_pre", (filters @ spectrum.abs()).clamp(min=1e-5).log())
    for stage, stride in enumerate(_HIFIGAN_STRIDES):
        weight, bias = weights[f"ups.{stage}.weight"], weights[f"ups.{stage}.bias"]
        states = functional.conv_transpose1d(functional.leaky_relu(states, 0.1), weight, bias, stride, stride // 2)
        total = torch.zeros_like(states)
        for block in range(3 * stage, 3 * stage + 3):
            branch = states
            for index, dilation in enumerate((1, 3, 5)):
                hidden = convolve(f"resblocks.{block}.convs1.{index}", functional.leaky_relu(branch, 0.1), dilation)
                branch = branch + convolve(f"resblocks.{block}.convs2.{index}", functional.leaky_relu(hidden, 0.1))
            total += branch
        states = total / 3
    output = convolve("conv_post", functional.leaky_relu(states)).tanh()[0].numpy()
    return pad_or_trim(signal.resample_poly(output, SAMPLE_RATE, sample_rate), len(samples))


@dataclass(frozen=True)
class NeuralVocoder:
    resynthesize: Callable[[np.ndarray, Path, np.random.Generator], np.ndarray]
    layouts: tuple[tuple[str, ...], ...]  # alternative sets of weight file names
    probability: float  # of being used for a forgery

    def find_files(self, directory: Path) -> list[Path]:
        """Return the files of the first layout that is complete in `directory`, or an empty list."""
        candidates = ([directory / name for name in layout] for layout in self.layouts)
        return next((paths for paths in candidates if all(path.is_file() for path in paths)), [])


NEURAL_VOCODERS = {
    "lyra": NeuralVocoder(resynthesize_lyra, (_LYRA_FILES,), 0.12),
    "hifigan": NeuralVocoder(resynthesize_hifigan, (("generator_v2",), ("hifigan_v2.safetensors",)), 0.07),
}


def find_neural_vocoders(directory: Path | None, requested_names: tuple[str, ...] | None) -> dict[str, list[Path]]:
    """Return the weight files of each vocoder in `directory`. `requested_names` of None selects all that are there."""
    names = [name for name in requested_names or NEURAL_VOCODERS if name in NEURAL_VOCODERS]
    files = {name: paths for name in names if directory and (paths := NEURAL_VOCODERS[name].find_files(directory))}
    if missing := [name for name in names if name not in files and (requested_names or (directory and not files))]:
        expected = "; ".join(f"{name} needs {', '.join(NEURAL_VOCODERS[name].layouts[0])}" for name in missing)
        raise ModelError(f"{directory or '--vocoders DIR'}: missing weights: {expected}")
    if "lyra" in files and not find_spec("ai_edge_litert"):
        raise ModelError(f"Lyra needs LiteRT: {format_install_hint('lyra')}")
    return files
