"""Text-to-speech with Piper. The package is GPL-licensed, so it is a separate extra and is imported lazily."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import signal

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.errors import ModelError, reraise_as

# The sampling probability of each voice. The last is several times slower than the others.
VOICES = {"en_US-ljspeech-medium": 0.43, "en_US-john-medium": 0.43, "en_GB-cori-high": 0.14}

_SUBJECTS = (
    "My brother",
    "The new manager",
    "Nobody here",
    "A young doctor",
    "Her neighbour",
    "The judge",
    "We",
    "They",
)
_VERBS = ("paid for", "asked about", "never found", "quickly moved", "forgot", "photographed", "chose", "should check")
_OBJECTS = ("the yellow boat", "both accounts", "your last message", "an old map", "five thousand shares", "the keys")
_ADVERBIALS = ("on Thursday", "before the storm", "after lunch", "without a word", "by mistake", "in June", "as usual")
_NOISE_SAMPLES = 1 << 18


def download_voice(name: str) -> Path:
    """Fetch a voice's ONNX model and JSON configuration from Hugging Face or its cache, and return the model's path."""
    from huggingface_hub import hf_hub_download

    locale, speaker, quality = name.split("-")
    model_name = f"{locale[:2]}/{locale}/{speaker}/{quality}/{name}.onnx"
    # An interrupted download raises the HTTP client's own errors.
    with reraise_as(ModelError, f"cannot download Piper voice {name}", Exception):
        hf_hub_download("rhasspy/piper-voices", f"{model_name}.json")
        return Path(hf_hub_download("rhasspy/piper-voices", model_name))


def _add_noise_input(voice_path: Path) -> bytes:
    """Replace the model's random operators, which ONNX Runtime cannot seed per call, with a `noise` input."""
    import onnx
    from onnx.helper import make_node, make_tensor_value_info

    model = onnx.load(voice_path)
    model.graph.input.append(make_tensor_value_info("noise", onnx.TensorProto.FLOAT, [_NOISE_SAMPLES]))
    for name, value in (("noise_0", 0), ("noise_1", 1), ("noise_size", _NOISE_SAMPLES)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, np.int64), name))
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "RandomNormalLike":
            input_name, output_name = node.input[0], node.output[0]
            del model.graph.node[index]
            new_nodes = [
                make_node("Size", [input_name], [f"{output_name}_size"]),
                make_node("Range", ["noise_0", f"{output_name}_size", "noise_1"], [f"{output_name}_range"]),
                make_node("Mod", [f"{output_name}_range", "noise_size"], [f"{output_name}_indices"]),
                make_node("Gather", ["noise", f"{output_name}_indices"], [f"{output_name}_flat"]),
                make_node("Shape", [input_name], [f"{output_name}_shape"]),
                make_node("Reshape", [f"{output_name}_flat", f"{output_name}_shape"], [output_name]),
            ]
            for new_node in reversed(new_nodes):
                model.graph.node.insert(index, new_node)
    return model.SerializeToString()


@cache
def _load_voice(voice_path: Path) -> Any:
    # Must precede piper, which would import ONNX Runtime with telemetry enabled.
    from thinkomni.edge.backends.onnx_runtime import open_session

    session = open_session(voice_path, thread_count=1, model=_add_noise_input(voice_path))
    from piper import PiperConfig, PiperVoice

    return PiperVoice(session, PiperConfig.from_dict(json.loads(Path(f"{voice_path}.json").read_bytes())))


def speak(voice_path: Path, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Synthesise `sample_count` samples of randomly generated English sentences."""
    voice = _load_voice(voice_path)
    speech = np.zeros(0, np.float32)
    while len(speech) < sample_count:
        text = " ".join(map(rng.choice, (_SUBJECTS, _VERBS, _OBJECTS, _ADVERBIALS))) + rng.choice(list("..,?"))
        phoneme_ids = voice.phonemes_to_ids(voice.phonemize(text)[0])
        scales = voice.config.noise_scale, rng.uniform(0.9, 1.2), voice.config.noise_w_scale
        inputs = {
            "input": np.array([phoneme_ids], np.int64),
            "input_lengths": np.array([len(phoneme_ids)], np.int64),
            "scales": np.array(scales, np.float32),
            "noise": rng.standard_normal(_NOISE_SAMPLES, dtype=np.float32),
        }
        waveform = voice.session.run(None, inputs)[0].ravel()
        sentence = signal.resample_poly(waveform, SAMPLE_RATE, voice.config.sample_rate)
        speech = np.concatenate([speech, sentence, np.zeros(int(rng.uniform(0.05, 0.3) * SAMPLE_RATE), np.float32)])
    return speech[:sample_count]
