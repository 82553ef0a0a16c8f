"""Micro-benchmarks of the default model's hot paths: pytest benchmarks/hot_paths.py"""

from typing import Any

import numpy as np
import pytest

from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.cues import Cues
from thinkomni.edge.engine import Engine
from thinkomni.engine_factory import open_engine
from thinkomni.inference import features
from thinkomni.utils.assets import PACKAGED_SPEECH

CLIP_PATH = PACKAGED_SPEECH.with_name("partial-00.flac")
SAMPLES = np.resize(read_audio(CLIP_PATH), 5 * SAMPLE_RATE)


@pytest.fixture(scope="module")
def engine() -> Engine:
    return open_engine(None)


def test_read_audio(benchmark: Any) -> None:
    assert len(benchmark(read_audio, CLIP_PATH))


def test_compute_log_mel(benchmark: Any) -> None:
    assert benchmark(features.compute_log_mel, SAMPLES, 128).shape == (500, 128)


def test_measure_cue(benchmark: Any) -> None:
    assert benchmark(lambda: Cues(SAMPLES).measure("jitter", (0, 5))) > 0


def test_acoustic_encoder(benchmark: Any, engine: Engine) -> None:
    assert len(benchmark(engine.encode_window, SAMPLES).frame_logits) == 249


def test_media_encoders(benchmark: Any, engine: Engine) -> None:
    assert len(benchmark(engine.encode_media, engine.encode_window(SAMPLES))[0]) == 125


@pytest.mark.parametrize("row_count", [1, 2, 4, 150])
def test_decoder_pass(benchmark: Any, engine: Engine, row_count: int) -> None:
    decoder: Any = engine.thinker.decoder  # a CpuDecoder
    positions = np.tile(np.arange(row_count), (3, 1))
    assert np.isfinite(benchmark(decoder.compute_states, decoder.embed(range(row_count)), positions, 0, 1)).all()
