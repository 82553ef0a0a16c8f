"""The parts of `finetune`. tests/edge/server/test_call_screening_guide.py runs the whole command."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from thinkomni import cli, manifest
from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.audio.io import SAMPLE_RATE, encode_audio, read_audio, write_audio
from thinkomni.audio.spectra import compute_power_spectrum
from thinkomni.data.call_channel import CallChannel
from thinkomni.data.forge import ForgeSettings
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, TEST, TRAIN, VALIDATION, Clip
from thinkomni.result import Result
from thinkomni.train.adaptation import adapt_checkpoint
from thinkomni.train.objectives import AnswerObjective
from thinkomni.workflows import finetune_data
from thinkomni.workflows.finetune_report import HELD_OUT, PACKAGED, SIMULATED, Comparison, format_comparisons
from thinkomni.workflows.finetune_split import MIN_REAL_COUNTS, count_real, split_calls


def make_rows(real_count, fake_count=0, **fields):
    labels = ["real"] * real_count + ["fake"] * fake_count
    return [Clip(Path(f"/{index}.wav"), label, 20, **fields) for index, label in enumerate(labels)]


def measure_high_band_db(samples):
    power = np.median(compute_power_spectrum(samples, 512, 512), axis=0)
    return 10 * np.log10(power[150:].sum() / power.sum())  # above 4.7 kHz


def test_split_calls_separates_calls_that_share_agents():
    callers = make_rows(14, 10, channel=0, generator="one")
    agents = [replace(row, label="real", channel=1, speaker=f"agent-{index % 6}") for index, row in enumerate(callers)]
    calls = [call for call in split_calls(callers + agents, None, 0) if call.split in SPLITS]
    assert all(count_real(calls, split) >= count for split, count in MIN_REAL_COUNTS.items())
    assert len({(call.audio, call.split) for call in calls}) == len({call.audio for call in calls})
    assert len({(call.speaker, call.split) for call in calls if call.speaker}) <= 6
    assert {call.split for call in calls if call.label == "fake"} == set(SPLITS)


def test_split_calls_enlarges_validation_split_for_false_alarm_rate():
    assert count_real(split_calls(make_rows(32), 0.05, 0), VALIDATION) >= 19


@pytest.mark.parametrize(
    ("rows", "rate", "message"),
    [
        (make_rows(19, 30), None, "at least 20 real recordings or channels, got 19"),
        (make_rows(30), 0.01, "the lowest rate that they support is 0.047"),
        (make_rows(30, speaker="one"), None, "got 0; add recordings of other speakers"),
        (make_rows(30, split=TRAIN), None, "'validation' requires 10 .+ 'split' values"),
    ],
)
def test_split_calls_rejects_too_few_real_recordings(rows, rate, message):
    with pytest.raises(DataError, match=message):
        split_calls(rows, rate, 0)


def test_cut_windows_covers_the_labelled_channel_and_its_spans(make_speech, tmp_path):
    samples = np.stack([make_speech(12), make_speech(12, offset_s=15)])
    (path := tmp_path / "call.wav").write_bytes(encode_audio([samples], "wav"))
    windows, _ = finetune_data.cut_windows([Clip(path, "partial", 12, ((4, 9),), channel=1)], tmp_path / "partial", 4)
    expected = [("real", ()), ("fake", ((0, 4),)), ("partial", ((0, 1),))]
    assert [(window.label, window.segments) for window in windows] == expected
    np.testing.assert_allclose(np.concatenate([window.read_samples() for window in windows]), samples[1], atol=1e-4)
    windows, _ = finetune_data.cut_windows([Clip(path, "real", 12)], tmp_path / "real", 4)
    assert sum(window.duration for window in windows) == pytest.approx(24, abs=1.5)


@pytest.mark.parametrize(
    ("name", "container", "codec", "sample_rate", "expected_codec"),
    [
        ("call.wav", "wav", "pcm_s16le", 8000, "pcm_s16le"),
        ("call.wav", "wav", "pcm_alaw", 8000, "pcm_alaw"),
        ("call.wav", "wav", "adpcm_ima_wav", 8000, "adpcm_ima_wav"),
        ("call.wav", "wav", "adpcm_ms", 8000, "adpcm_ms"),
        ("call.wav", "wav", "g726", 8000, "adpcm_g726"),
        ("call.ul", "mulaw", "pcm_mulaw", 8000, "pcm_mulaw"),
        ("call.mp3", "mp3", "libmp3lame", 8000, "mp3"),
        ("call.g722", "g722", "g722", 16_000, "adpcm_g722"),
    ],
)
def test_call_channel_reproduces_bandwidth(make_speech, tmp_path, name, container, codec, sample_rate, expected_codec):
    (path := tmp_path / name).write_bytes(encode_audio([make_speech(2)[None]], container, codec, sample_rate, 32_000))
    channel, rng = CallChannel.measure(path, read_audio(path)), np.random.default_rng(0)
    output = channel.apply(0.05 * rng.standard_normal(SAMPLE_RATE, np.float32), rng)
    assert channel.codec == expected_codec and len(output) == SAMPLE_RATE
    assert (measure_high_band_db(output) < -25) == (sample_rate == 8000)


def test_prepare_clips_forges_through_the_channel_from_real_calls(make_speech, packaged_clips, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune_data, "SIMULATED_COUNT", 1)
    calls = [Clip(tmp_path / f"{split}.wav", "real", 2, split=split) for split in SPLITS]
    for index, call in enumerate(calls):
        call.audio.write_bytes(encode_audio([make_speech(2, offset_s=4 * index)[None]], "wav", "pcm_mulaw", 8000))
    fakes = [replace(clip, speaker=clip.audio.name) for clip in packaged_clips if clip.label == "fake"]
    settings = ForgeSettings(count=6, synthesisers=("world",), workers=1)
    data = finetune_data.prepare_clips(calls, fakes, tmp_path / "clips", 2, settings)
    assert sorted(clip.label for clip in data.training_clips) == ["fake"] * 2 + ["partial"] * 2 + ["real"] * 3
    assert [(clip.label, clip.split) for clip in data.simulated_clips] == [("fake", VALIDATION), ("fake", TEST)]
    assert {clip.generator for clip in data.training_clips} & {fake.generator for fake in fakes}
    assert all(measure_high_band_db(clip.read_samples()) < -50 for clip in data.training_clips + data.simulated_clips)


@pytest.mark.parametrize(
    ("before_error_count", "after_error_count", "expected"),
    [(10, 0, "is better"), (1, 0, "is not shown to be better"), (0, 0, "is no better"), (0, 5, "rose by 25.0 points")],
)
def test_report_states_the_outcome(before_error_count, after_error_count, expected):
    clips = make_rows(20, 20)

    def make_results(error_count):
        flags = [(clip.label == "fake") != (index % 20 < error_count) for index, clip in enumerate(clips)]
        return [Result("", 20, "fake" if is_flagged else "real", 0.9 if is_flagged else 0.1) for is_flagged in flags]

    comparison = Comparison.compute(clips, make_results(before_error_count), make_results(after_error_count))
    assert expected in format_comparisons({HELD_OUT: comparison, PACKAGED: comparison})


def test_report_decides_by_simulated_forgeries_without_forged_calls():
    clips = make_rows(10, 10)
    before, after = (
        [Result("", 20, "real", 0.1)] * 20,
        [Result("", 20, clip.label, clip.label != "real") for clip in clips],
    )
    simulated, held_out = (Comparison.compute(clips[:end], before[:end], after[:end]) for end in (20, 10))
    text = format_comparisons({HELD_OUT: held_out, SIMULATED: simulated, PACKAGED: simulated})
    assert "10 real, 0 forged" in text and f"is better: its EER on the {SIMULATED}" in text


def test_adapt_checkpoint_resumes_to_identical_weights(tiny_checkpoint, training_clips, tmp_path, monkeypatch):
    def adapt_into(name):
        adapt_checkpoint(tiny_checkpoint, training_clips[::3], training_clips[:1], tmp_path / name, "run", 2)
        return compute_model_fingerprint(tmp_path / name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AnswerObjective, "compute_loss", Mock(side_effect=KeyboardInterrupt))
        adapt_into("resumed")
    assert adapt_into("resumed") == adapt_into("uninterrupted")


def test_finetune_rejects_leaks_before_it_writes_anything(tiny_checkpoint, packaged_clips, tmp_path, capsys):
    splits = [TRAIN] * 5 + [VALIDATION] * 10 + [TEST] * 5
    calls = [Clip(tmp_path / f"{index}.wav", "real", 1, split=split) for index, split in enumerate(splits)]
    for index, call in enumerate(calls):
        write_audio(call.audio, np.full(SAMPLE_RATE, index % 19 / 100))
    argv = ["finetune", str(tmp_path / "calls.jsonl"), f"--out={tmp_path / 'out'}", f"--from={tiny_checkpoint}"]
    for extra_rows, message in (([], "has the same audio as"), ([replace(packaged_clips[0], split=TRAIN)], "packaged")):
        manifest.write(tmp_path / "calls.jsonl", calls + extra_rows)
        assert cli.main(argv) == 1 and message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
