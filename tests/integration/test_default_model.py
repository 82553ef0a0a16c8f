"""The packaged model."""

import json
import subprocess
import sys

import numpy as np
import pytest

from thinkomni import Detector
from thinkomni.artifacts.bundle_layout import get_encoder_path
from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.audio.io import read_audio
from thinkomni.benchmarks.scenarios.synthetic_calls import generate_music
from thinkomni.cli import main
from thinkomni.utils.assets import DEFAULT_BUNDLE, DEFAULT_CHECKPOINT, PACKAGED_SPEECH
from thinkomni.workflows.evaluate_score import score

DEMO_CLIPS = [PACKAGED_SPEECH.with_name(f"{label}-00.flac") for label in ("real", "fake", "partial")]


def test_screen_explains_the_demo_clips_without_torch():
    script = "import sys; sys.modules['torch'] = None; from thinkomni.cli import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "screen", *DEMO_CLIPS, "--json", "--mode", "explain"]
    results = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    assert len(results) == 3 and any(result["rationale"] for result in results)


def test_packaged_bundle_is_intact_matches_the_checkpoint_and_has_gpu_graphs():
    checkpoint, bundle = Checkpoint.load(DEFAULT_CHECKPOINT), Bundle.load(DEFAULT_BUNDLE)
    checkpoint.verify_files(DEFAULT_CHECKPOINT)
    bundle.verify_files(DEFAULT_BUNDLE)
    assert checkpoint.provenance["fingerprint"] == bundle.provenance["fingerprint"]
    assert (checkpoint.profile, checkpoint.calibration) == (bundle.profile, bundle.calibration)
    assert bundle.quantization.bits == 4  # the only width that CUDA runs
    for graph in ("acoustic", "semantic", "fusion", "vision"):
        assert get_encoder_path(graph, "batched") in bundle.files


def test_default_model_separates_the_packaged_clips_and_its_claims_are_confirmed(packaged_clips):
    detector = Detector()
    results = [detector.screen(clip.audio, mode="explain") for clip in packaged_clips]
    claims = [is_confirmed for result in results for is_confirmed in result.claims]
    assert len(claims) >= len(packaged_clips) and np.mean(claims) >= 0.9
    assert score(packaged_clips, results, rounds=0, groups=False)["eer"] <= 30


def test_appended_music_or_silence_does_not_raise_the_score_of_real_speech():
    detector, speech = Detector(), read_audio(PACKAGED_SPEECH.with_name("real-02.flac"))[:48_000]
    speech_result = detector.screen(speech, 16_000, "scan")
    for non_speech in (generate_music(4.5, np.random.default_rng(0)) * speech.std(), np.zeros(72_000)):
        result = detector.screen(np.concatenate([speech, non_speech]), 16_000, "scan")
        assert result.label in ("real", "inconclusive") and result.score < speech_result.score + 0.2


@pytest.mark.parametrize(("gain", "offset"), [(-1, 0), (0.5, 0), (1, 0.001)])
def test_score_does_not_depend_on_polarity_level_or_offset(gain, offset):
    detector = Detector()
    for samples in map(read_audio, DEMO_CLIPS):
        expected = detector.screen(samples, 16_000, "scan").score
        assert detector.screen(gain * samples + offset, 16_000, "scan").score == pytest.approx(expected, abs=0.02)


def test_mains_buzz_does_not_make_real_speech_forged(packaged_clips):
    detector = Detector()

    def is_flagged(samples, buzz_gain):
        sawtooth = (np.arange(len(samples)) / 320 % 1 - 0.5) * 12**0.5  # 50 Hz, with unit variance
        result = detector.screen(samples + buzz_gain * samples.std() * sawtooth, 16_000, "scan")
        return result.label in ("fake", "partial")

    clips = [clip.read_samples() for clip in packaged_clips if clip.label == "real"]
    assert sum(is_flagged(clip, 10 ** (-25 / 20)) for clip in clips) <= sum(is_flagged(clip, 0) for clip in clips)


def test_screen_result_does_not_depend_on_previous_calls():
    cold_detector, warm_detector = Detector(), Detector()
    warm_detector.warm_up()
    assert cold_detector.screen(DEMO_CLIPS[2]) == warm_detector.screen(DEMO_CLIPS[2])


def test_screen_does_not_resume_the_output_of_another_default_model(tmp_path, capsys):
    (output := tmp_path / "results.jsonl").write_text(row := '{"audio": "a.wav", "label": "real", "score": 0.1}\n')
    settings_0_1_0 = {"bundle": None, "device": "cpu", "mode": None, "threshold": None}
    (tmp_path / ".results.jsonl.settings").write_text(json.dumps(settings_0_1_0))
    assert main(["screen", str(DEMO_CLIPS[0]), "--output", str(output)]) == 1
    assert "other settings" in capsys.readouterr().err and output.read_text() == row
