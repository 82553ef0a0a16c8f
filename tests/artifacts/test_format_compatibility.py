"""Backward compatibility. `tests/stored` contains the tiny test model in each format."""

from pathlib import Path

import pytest

from thinkomni import Detector
from thinkomni.artifacts.metadata import Checkpoint
from thinkomni.utils.assets import PACKAGED_SPEECH

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("directory", "label", "score", "mean_frame_score"),
    [
        ("format-1/bundle", "partial", 0.9913, 0.6916),
        ("format-1/checkpoint", "partial", 0.9935, 0.6837),
        ("format-2/bundle", "fake", 0.9215, 0.5836),
        ("format-2/checkpoint", "fake", 0.8790, 0.5851),
        ("format-2-batched/bundle", "partial", 0.9967, 0.6835),
        ("format-3/bundle", "inconclusive", 0.4925, 0.3721),
        ("format-3/checkpoint", "inconclusive", 0.4944, 0.3734),
        ("format-4/bundle", "inconclusive", 0.5417, 0.3999),
        ("format-4/checkpoint", "inconclusive", 0.5396, 0.3997),
    ],
)
def test_detector_reproduces_the_original_result_of_each_stored_format(directory, label, score, mean_frame_score):
    result = Detector(STORED_DIRECTORY / directory).screen(PACKAGED_SPEECH.with_name("real-01.flac"), mode="explain")
    assert result.label == label
    assert result.score == pytest.approx(score, abs=0.003)
    assert result.frames.mean() == pytest.approx(mean_frame_score, abs=0.01)


def test_metadata_round_trip_preserves_unknown_provenance_keys_and_their_order(tmp_path):
    profile = Checkpoint.load(STORED_DIRECTORY / "format-2/checkpoint").profile
    provenance = {"unknown": {"values": [1, None]}, "processes": 2, "fingerprint": "abc"}
    Checkpoint(profile=profile, provenance=provenance).save(tmp_path)
    assert list(Checkpoint.load(tmp_path).provenance.items()) == list(provenance.items())
