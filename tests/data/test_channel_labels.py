from dataclasses import replace

import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import encode_audio, read_audio
from thinkomni.data.examples import make_example
from thinkomni.data.forge import ForgeSettings, forge
from thinkomni.data.rationales.measured import annotate_clips
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.profile import load_profile
from thinkomni.utils.assets import PACKAGED_SPEECH

REAL, FAKE = (read_audio(PACKAGED_SPEECH.with_name(name))[:32_000] for name in ("real-02.flac", "fake-01.flac"))
SETTINGS = ForgeSettings(count=3, max_seconds=1, synthesisers=("griffin-lim",), workers=1)
TINY = load_profile("tiny")


def write_clip(path, label, *channels):
    path.write_bytes(encode_audio([np.stack(channels)], "wav"))
    return Clip(path, label, 2.0, ((0.0, 2.0),) if label == "fake" else ())


def test_channel_rows_give_same_results_as_mono_files(tmp_path):
    call = write_clip(tmp_path / "call.wav", "fake", REAL, FAKE)
    stereo = [replace(call, label="real", segments=(), channel=0), replace(call, channel=1)]
    mono = [write_clip(tmp_path / "real.wav", "real", REAL), write_clip(tmp_path / "fake.wav", "fake", FAKE)]
    manifest.write(tmp_path / "m.jsonl", stereo)
    assert manifest.read(tmp_path / "m.jsonl") == stereo

    def compute_outputs(clips):
        return (
            [clip.audio.read_bytes() for clip in forge(clips, tmp_path / "forged", SETTINGS)],
            [clip.rationale for clip in annotate_clips(clips)],
            [make_example(clip, TINY).read_samples().tobytes() for clip in clips],
        )

    assert compute_outputs(stereo) == compute_outputs(mono)
    assert len({make_example(replace(call, channel=index), TINY).compute_fingerprint() for index in (0, 1)}) == 2


def test_forged_clip_with_distinct_channels_requires_channel(tmp_path):
    call = write_clip(tmp_path / "call.wav", "fake", REAL, FAKE)
    for consume_clip in (
        lambda: forge([write_clip(tmp_path / "real.wav", "real", REAL), call], tmp_path, SETTINGS),
        lambda: annotate_clips([call]),
        make_example(call, TINY).read_samples,
        replace(call, label="partial", segments=((0.5, 1.0),)).read_samples,
    ):
        with pytest.raises(DataError, match=r"call\.wav: .* channels 0 and 1 differ.* set 'channel'"):
            consume_clip()


@pytest.mark.parametrize(("label", "other_channel"), [("fake", FAKE), ("fake", 0 * FAKE), ("real", REAL)])
def test_read_samples_downmixes_if_label_covers_all_channels(tmp_path, label, other_channel):
    clip = write_clip(tmp_path / "call.wav", label, FAKE, other_channel)
    np.testing.assert_array_equal(clip.read_samples(), read_audio(clip.audio))
