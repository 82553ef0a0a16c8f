"""Voice activity detection (VAD) with the Silero Team's model (version 6.3, MIT; see assets/silero/LICENSE)."""

from functools import cache
from typing import Any

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.inference.features import ACOUSTIC_HOP
from thinkomni.utils.assets import VAD_MODEL
from thinkomni.utils.intervals import find_runs, to_frame_mask

_STEP_SAMPLES, _CONTEXT_SAMPLES, _STATE_SIZE = 512, 64, 128
# A window contains speech if `_MIN_STEP_COUNT` steps reach `_CONFIDENT_THRESHOLD`: speech does even at 0 dB SNR,
# birdsong and engines do not. A run of steps above `_CONTINUE_THRESHOLD` is speech if it reaches `_SPEECH_THRESHOLD`.
_CONTINUE_THRESHOLD, _SPEECH_THRESHOLD, _CONFIDENT_THRESHOLD = 0.15, 0.5, 0.85
_MIN_STEP_COUNT = 3
MARGIN_S = 0.4
_SILENCE_AMPLITUDE = 1e-4  # peak to peak: three 16-bit quantisation steps
_TARGET_RMS = 0.1


@cache
def _load_session() -> Any:
    from thinkomni.edge.backends.onnx_runtime import open_session

    return open_session(VAD_MODEL, thread_count=1)


def _compute_speech_probabilities(samples: np.ndarray) -> np.ndarray:
    """Return one probability per 32 ms step. The level is normalised, because the model misses quiet speech."""
    centred = samples - samples.mean()
    padded = np.pad(centred * (_TARGET_RMS / centred.std()), (_CONTEXT_SAMPLES, -len(samples) % _STEP_SAMPLES))
    steps = np.lib.stride_tricks.sliding_window_view(padded, _CONTEXT_SAMPLES + _STEP_SAMPLES)[::_STEP_SAMPLES].copy()
    state = np.zeros((1, 1, _STATE_SIZE), np.float32)
    return _load_session().run(["speech_probs"], {"input": steps, "h": state, "c": state})[0].ravel()


def detect_speech(samples: np.ndarray) -> np.ndarray:
    """Return a mask of the 20 ms frames that are within `MARGIN_S` of speech."""
    frame_count, step_s = -(-len(samples) // ACOUSTIC_HOP), _STEP_SAMPLES / SAMPLE_RATE
    probabilities = np.zeros(0) if np.ptp(samples) < _SILENCE_AMPLITUDE else _compute_speech_probabilities(samples)
    if (probabilities >= _CONFIDENT_THRESHOLD).sum() < _MIN_STEP_COUNT:
        return np.zeros(frame_count, bool)
    speech_spans = (
        (start * step_s - MARGIN_S, end * step_s + MARGIN_S)
        for start, end in find_runs(probabilities >= _CONTINUE_THRESHOLD)
        if end - start >= _MIN_STEP_COUNT and probabilities[start:end].max() >= _SPEECH_THRESHOLD
    )
    return to_frame_mask(speech_spans, frame_count)
