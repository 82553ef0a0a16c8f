"""The tiny model overfits a few clips, and its quantised bundle still classifies them correctly."""

import pytest

from thinkomni.audio.io import read_audio
from thinkomni.engine_factory import open_engine
from thinkomni.utils.intervals import compute_iou


@pytest.fixture(scope="module", params=["tiny_checkpoint", "tiny_bundle"])
def engine(request):
    return open_engine(request.getfixturevalue(request.param))


@pytest.mark.parametrize("judge", ["frames", "thinker", "both"])
@pytest.mark.parametrize("explain", [False, True])
def test_overfitted_model_predicts_training_labels_and_spans(engine, training_clips, judge, explain):
    for clip in training_clips:
        window = engine.encode_window(read_audio(clip.audio))
        prediction = engine.classify_frames(window) if judge == "frames" else engine.run_thinker(window, explain, judge)
        assert prediction.classification.label == clip.label
        assert compute_iou(prediction.spans, clip.segments) > 0.8
