import os
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

from thinkomni import manifest
from thinkomni.audio.io import encode_audio, read_audio, write_audio
from thinkomni.cli import main
from thinkomni.data.forge import ForgeSettings, forge
from thinkomni.data.forge.analysis import AlignedFake, analyze_clip, find_aligned_fakes
from thinkomni.data.forge.planning import Planner
from thinkomni.data.shortcuts import shortcut_accuracy
from thinkomni.data.vocoders import vocode_griffin_lim
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.utils.assets import PACKAGED_SPEECH

CLIPS = manifest.read(PACKAGED_SPEECH)
REAL, FAKE, PARTIAL = CLIPS[:12], CLIPS[12:24], CLIPS[24:]
FAST_SETTINGS = ForgeSettings(count=6, max_seconds=1.5, synthesisers=("griffin-lim",), workers=1)


def write_clip(path, samples, label, **fields):
    write_audio(path, samples)
    duration = len(samples) / 16_000
    return Clip(path, label, duration, **{"segments": ((0.0, duration),) if label == "fake" else (), **fields})


def read_contents(clips):
    return [(clip.label, clip.segments, clip.audio.read_bytes()) for clip in clips]


def test_forge_command_generates_three_classes_from_real_speech_without_piper(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "piper", None)
    manifest.write(tmp_path / "real.jsonl", REAL[:6])
    argv = ["data", "forge", str(tmp_path / "real.jsonl"), "--out", str(tmp_path), "--workers", "1"]
    assert main([*argv, "--max-seconds", "1.5"]) == 0
    assert "without text-to-speech" in capsys.readouterr().err
    clips = manifest.read(tmp_path / "manifest.jsonl")
    assert Counter(clip.label for clip in clips) == {"real": 2, "fake": 2, "partial": 2}
    for clip in clips:
        assert len(read_audio(clip.audio)) == round(clip.duration * 16_000) <= 24_000
        assert clip.family == (None if clip.label == "real" else "vocoder")

    assert main([*argv, "--synthesisers", "piper"]) == 1
    assert "Piper (GPL) is not installed" in capsys.readouterr().err
    assert main(["data", "forge", str(tmp_path / "manifest.jsonl"), "--out", str(tmp_path)]) == 1
    assert manifest.read(tmp_path / "manifest.jsonl") == clips


def test_forge_labels_exact_spans_and_never_mixes_splits(tmp_path):
    # Each split and label has a unique frequency, which identifies the origin of every output frame.
    tone_hz = {("train", "real"): 1000, ("train", "fake"): 1100, ("test", "real"): 1200, ("test", "fake"): 1300}

    def make_tone(split, label):
        times = np.arange(32_000) / 16_000
        # Without pauses, the tone would be estimated as the noise floor and added to every donor.
        return 0.3 * np.sin(2 * np.pi * tone_hz[split, label] * times) * (times % 0.4 < 0.3)

    clips = [
        write_clip(
            tmp_path / f"{split}-{label}.wav",
            make_tone(split, label),
            label,
            split=split,
            speaker=split,
            generator=label,
        )
        for split, label in tone_hz
    ]
    edited = np.concatenate([make_tone("test", "real")[:24_000], make_tone("test", "fake")[24_000:]])
    clips.append(
        write_clip(tmp_path / "edited.wav", edited, "partial", segments=((1.5, 2.0),), split="test", speaker="test")
    )
    clips.append(replace(FAKE[0], split=manifest.UNUSED))

    forged = forge(clips, tmp_path / "out", replace(FAST_SETTINGS, count=30, clean_share=1.0))
    assert Counter(clip.split for clip in forged) == {"train": 20, "test": 30}
    assert {clip.extra["edit"] for clip in forged if clip.label == "partial"} > {None}
    assert {clip.label for clip in forged if clip.family != "vocoder"} == {"real", "fake", "partial"}
    for clip in forged:
        assert clip.speaker == clip.split
        if clip.family == "vocoder":
            continue
        frequencies, times, power = signal.spectrogram(
            read_audio(clip.audio), 16_000, "hann", nperseg=640, noverlap=480
        )
        is_active = power.max(axis=0) > power.max() / 10
        for time, peak_hz in zip(times[is_active], frequencies[power.argmax(axis=0)][is_active], strict=True):
            if all(abs(time - boundary) > 0.04 for boundary in np.ravel(clip.segments)):
                label = "fake" if any(start < time < end for start, end in clip.segments) else "real"
                assert abs(peak_hz - tone_hz[clip.split, label]) < 50


def test_resumed_parallel_forge_matches_uninterrupted_run(tmp_path):
    expected = forge(REAL + FAKE, tmp_path / "uninterrupted", FAST_SETTINGS)
    first_run = forge(REAL + FAKE, tmp_path / "resumed", FAST_SETTINGS)
    first_run[1].audio.unlink()
    first_run[2].audio.with_suffix(".jsonl").unlink()
    mtime_ns = first_run[0].audio.stat().st_mtime_ns
    resumed = forge(REAL + FAKE, tmp_path / "resumed", replace(FAST_SETTINGS, workers=2))
    assert read_contents(resumed) == read_contents(expected)
    assert resumed[0].audio.stat().st_mtime_ns == mtime_ns


def test_forge_reuses_its_clips_when_repr_changes(tmp_path, monkeypatch):
    settings = replace(FAST_SETTINGS, count=3)
    expected = forge(REAL[:1], tmp_path, settings)
    for renamed_class in (type(settings), manifest.Clip):
        monkeypatch.setattr(renamed_class, "__repr__", lambda self: "Renamed()")
    assert forge(REAL[:1], tmp_path, settings) == expected


def test_forge_renders_new_clips_when_settings_or_audio_change(tmp_path):
    settings = replace(FAST_SETTINGS, count=3)
    clip = write_clip(tmp_path / "host.wav", read_audio(REAL[0].audio), "real")
    runs = [forge([clip], tmp_path, settings), forge([clip], tmp_path, replace(settings, seed=1))]
    write_audio(clip.audio, read_audio(clip.audio)[::-1])
    runs.append(forge([clip], tmp_path, settings))
    assert len({forged.audio.read_bytes() for run in runs for forged in run}) == 9


def test_forge_compares_noise_recordings_by_content(tmp_path):
    (noise_path := tmp_path / "noise/a.wav").parent.mkdir()
    settings, noise = replace(FAST_SETTINGS, count=3, noise=noise_path.parent), read_audio(REAL[1].audio)
    directories = []
    for samples, mtime_s in (noise, 1), (noise, 2), (noise[::-1], 2):
        write_audio(noise_path, samples)
        os.utime(noise_path, (mtime_s, mtime_s))
        directories.append(forge(REAL[:1], tmp_path, settings)[0].audio.parent)
    assert directories[0] == directories[1] != directories[2]


def test_forge_reads_raw_telephony_file(tmp_path):
    (path := tmp_path / "a.ulaw").write_bytes(encode_audio([read_audio(REAL[0].audio)[None]], "mulaw", None, 8_000))
    assert len(forge([replace(REAL[0], audio=path)], tmp_path, replace(FAST_SETTINGS, count=3))) == 3


def test_find_aligned_fakes_matches_delayed_copy_but_not_other_utterance(tmp_path):
    vocoded = np.pad(vocode_griffin_lim(read_audio(REAL[0].audio), np.random.default_rng(0)), (480, 0))
    aligned = analyze_clip(write_clip(tmp_path / "vocoded.wav", vocoded, "fake", source=REAL[0].source))
    unrelated = analyze_clip(replace(PARTIAL[0], label="fake"))
    reals = [analyze_clip(clip) for clip in REAL]
    assert find_aligned_fakes(reals, [unrelated, aligned]) == {reals[0]: [AlignedFake(aligned, lag=3)]}


def test_planner_splices_real_and_fake_clips_equally_often():
    planner = Planner([analyze_clip(clip) for clip in REAL + FAKE], ["world"], 0.45, np.random.default_rng(0))
    plans = list(planner.plan_clips(3000, 400))
    seam_counts = Counter(plan.label for plan in plans if plan.edit)
    assert seam_counts["real"] > 350 and abs(seam_counts["real"] - seam_counts["fake"]) < 70
    assert all(plan.donor.clip.label == "real" for plan in plans if plan.label == "real" and plan.donor)


def test_forge_removes_shortcuts_present_in_input(tmp_path):
    # Both classes contain the same speech; the "fake" clips are quieter and have no padding.
    clips = []
    for index, clip in enumerate(REAL):
        speech = read_audio(clip.audio)
        clips.append(write_clip(tmp_path / f"real-{index}.wav", np.pad(speech, 12_000), "real"))
        clips.append(write_clip(tmp_path / f"fake-{index}.wav", speech / 8, "fake"))
    assert shortcut_accuracy(clips * 2) > 0.9
    assert shortcut_accuracy(forge(clips, tmp_path / "out", replace(FAST_SETTINGS, count=150))) < 0.45


@pytest.mark.parametrize(
    ("clips", "overrides", "message"),
    [
        (FAKE[:2], {}, "no real speech"),
        ([REAL[0], replace(FAKE[0], split="test")], {}, "split 'test' has no real speech"),
        ([], {}, "no clips"),
        (REAL[:1], {"max_seconds": float("nan")}, "max_seconds must be finite and >= 1, got nan"),
        (REAL[:1], {"count": 0}, "count must be finite and >= 3, got 0"),
        (REAL[:1], {"clean_share": 35}, "clean_share must be between 0 and 1, got 35"),
        (REAL[:1], {"synthesisers": ("tacotron",)}, "synthesisers must be among world.*tacotron"),
        (REAL[:1], {"noise": REAL[0].audio}, "expected a directory that contains audio files"),
    ],
)
def test_forge_rejects_invalid_input_before_writing(tmp_path, clips, overrides, message):
    with pytest.raises(DataError, match=message):
        forge(clips, tmp_path, replace(FAST_SETTINGS, **overrides))
    assert not list(tmp_path.iterdir())


def test_forge_skips_silent_and_short_clips_with_warning(tmp_path, caplog):
    silent = write_clip(tmp_path / "silent.wav", np.zeros(32_000), "real", source="skipped")
    short = write_clip(tmp_path / "short.wav", read_audio(REAL[0].audio)[:100], "real", source="skipped")
    assert {clip.source for clip in forge([silent, short, REAL[0]], tmp_path, FAST_SETTINGS)} == {REAL[0].source}
    assert "Skipped 2 clips" in caplog.text
