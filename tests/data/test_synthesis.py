import numpy as np
import pytest
from huggingface_hub import constants
from scipy import signal

from thinkomni.audio.io import read_audio
from thinkomni.data import tts
from thinkomni.data.vocoders import VOCODERS
from thinkomni.errors import ModelError
from thinkomni.utils.assets import PACKAGED_SPEECH

SPEECH = read_audio(PACKAGED_SPEECH.with_name("real-01.flac"))[:32_000]


@pytest.mark.parametrize("name", VOCODERS)
def test_vocoder_preserves_spectrogram_but_changes_waveform(name):
    vocoded = VOCODERS[name](SPEECH, np.random.default_rng(0))
    assert vocoded.shape == SPEECH.shape
    spectrograms = [np.log(signal.spectrogram(samples, nperseg=128)[2] + 1e-9).ravel() for samples in (SPEECH, vocoded)]
    assert np.corrcoef(*spectrograms)[0, 1] > 0.8
    assert abs(np.corrcoef(SPEECH, vocoded)[0, 1]) < 0.6
    assert np.array_equal(vocoded, VOCODERS[name](SPEECH, np.random.default_rng(0)))


def test_speak_is_deterministic_per_seed_across_calls(monkeypatch):
    pytest.importorskip("piper")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    try:
        voice_path = tts.download_voice("en_US-john-medium")
    except ModelError:
        pytest.skip("the voice has not been downloaded")
    speech, other_seed, same_seed = (tts.speak(voice_path, 16_000, np.random.default_rng(seed)) for seed in (0, 1, 0))
    assert len(speech) == 16_000 and speech.std() > 0.01
    assert np.array_equal(speech, same_seed) and not np.array_equal(speech, other_seed)
