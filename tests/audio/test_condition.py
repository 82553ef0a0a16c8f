"""Measurement of the channel condition."""

import numpy as np
import pytest

from thinkomni.audio.condition import measure_condition
from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.data.channel import add_noise, simulate_telephone


@pytest.fixture(scope="module")
def speech_by_condition(packaged_clips):
    rng = np.random.default_rng(0)
    clean = [read_audio(clip.audio) for clip in packaged_clips if clip.label == "real"]
    telephone = list(map(simulate_telephone, clean))
    return {
        "wideband": clean,
        "wideband_noisy": [add_noise(samples, 15, rng) for samples in clean],
        "narrowband": telephone,
        "narrowband_noisy": [add_noise(samples, 15, rng) for samples in telephone],
    }


def test_measure_condition_identifies_simulated_channels(speech_by_condition):
    for expected, clips in speech_by_condition.items():
        assert list(map(measure_condition, clips)).count(expected) >= 10, expected


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda samples: samples * -0.01, id="gain"),
        pytest.param(lambda samples: samples + 0.05, id="offset"),
        pytest.param(lambda samples: np.pad(samples, (SAMPLE_RATE, 2 * SAMPLE_RATE)), id="silence"),
        pytest.param(lambda samples: samples + np.random.default_rng(0).normal(0, 2**-16, len(samples)), id="dither"),
        pytest.param(lambda samples: samples + 0.01 * np.sin(np.arange(len(samples)) / 250), id="infrasound"),
    ],
)
def test_measure_condition_ignores_inaudible_changes(speech_by_condition, transform):
    for clips in speech_by_condition.values():
        assert [measure_condition(transform(samples)) for samples in clips] == list(map(measure_condition, clips))


def test_measure_condition_accepts_digital_silence():
    assert measure_condition(np.zeros(320, np.float32)) == "wideband"
