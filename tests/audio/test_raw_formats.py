"""Raw telephony files, which have no header."""

import io

import numpy as np
import pytest

from thinkomni.audio.containers import PROBE_BYTES, is_self_describing
from thinkomni.audio.discovery import find_audio_files
from thinkomni.audio.io import RawFormat, decode_blocks, encode_audio, read_audio
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.errors import AudioError


@pytest.mark.parametrize(
    ("suffix", "muxer", "codec", "sample_rate"),
    [
        *((suffix, "mulaw", "pcm_mulaw", 8_000) for suffix in ("ul", "ulaw", "PCMU")),
        *((suffix, "alaw", "pcm_alaw", 8_000) for suffix in ("al", "alaw", "PCMA")),
        ("sln", "s16le", "pcm_s16le", 8_000),
        ("sln16", "s16le", "pcm_s16le", 16_000),
        ("sln44", "s16le", "pcm_s16le", 44_100),
        ("r24", "s24le", "pcm_s24le", 24_000),
        ("g722", "g722", "g722", 16_000),
    ],
)
def test_suffix_selects_format_for_path_and_upload(detector, make_speech, tmp_path, suffix, muxer, codec, sample_rate):
    content = encode_audio([make_speech(3, (1, 2))[None]], muxer, codec, sample_rate)
    (path := tmp_path / f"call.{suffix}").write_bytes(content)
    result = detector.screen(path, mode="scan")
    assert (result.label, result.duration, result.warnings) == ("partial", pytest.approx(3, abs=0.01), ())
    assert [(segment.start, segment.end) for segment in result.segments] == [pytest.approx((1, 2), abs=0.03)]
    assert detector.screen(content, mode="scan", name=str(path)) == result
    assert find_audio_files(tmp_path) == [str(path)]


def test_raw_format_applies_to_files_without_a_header(detector, make_speech):
    stereo, raw_format = np.stack([make_speech(2), make_speech(2, (0.5, 1.5))]), RawFormat("f32le", 16_000, 2)
    expected = detector.screen(stereo, 16_000)
    for name in ("call.raw", "call", "call.wav", "-"):
        result = detector.screen(stereo.T.tobytes(), name=name, raw_format=raw_format)
        assert (result.duration, result.segments) == (2, expected.segments)
    for suffix, name in (("wav", "call.sln"), ("aac", "call.aac")):
        content = encode_as(stereo, suffix)
        assert detector.screen(content, name=name, raw_format=raw_format) == detector.screen(content, name=name)


def count_samples(content, name, raw_format):
    return sum(block.shape[1] for block in decode_blocks(io.BytesIO(content), name=name, raw_format=raw_format))


@pytest.mark.parametrize(
    ("name", "encoding", "expected_s"),
    [
        ("call.ulaw", "s16le", 4),
        ("call.g722", "s16le", 4),
        ("call.sln32", "s16le", 0.5),
        ("call.ulaw", "mulaw", 2),
        ("call.sln", "s16le", 1),
    ],
)
def test_raw_format_applies_only_if_consistent_with_suffix(name, encoding, expected_s):
    assert count_samples(bytes(32_000), name, RawFormat(encoding, 16_000)) == expected_s * 16_000


@pytest.mark.parametrize(
    ("muxer", "codec"), [("adts", "aac"), ("mp2", "mp2"), ("ac3", "ac3"), ("mpegts", "mp2"), ("mpeg", "mp2")]
)
def test_raw_format_does_not_apply_to_compressed_frames(make_speech, muxer, codec):
    content = encode_audio([make_speech(1)[None]], muxer, codec, 32_000)
    assert count_samples(content, "call", RawFormat("s16le", 8_000)) == len(read_audio(content))


def test_raw_samples_that_start_with_a_sync_word_are_not_self_describing():
    rng = np.random.default_rng(0)
    for sync_word in (b"\xff\xfb", b"\xff\xfd", b"\xff\xf1", b"\x0b\x77", b"GG") * 4:
        quiet_mulaw = rng.choice(np.r_[0x78:0x80, 0xF8:0x100], PROBE_BYTES).astype(np.uint8).tobytes()
        assert not is_self_describing(sync_word + quiet_mulaw)
    assert not is_self_describing(b"G" * PROBE_BYTES)


@pytest.mark.parametrize("suffix", ["raw", "pcm", "sw"])
def test_ambiguous_suffix_requires_raw_format(tmp_path, suffix):
    (path := tmp_path / f"call.{suffix}").write_bytes(bytes(16_000))
    with pytest.raises(AudioError, match="--encoding and --rate"):
        read_audio(path)
    assert (find_audio_files(tmp_path), find_audio_files(tmp_path, include_raw=True)) == ([], [str(path)])


@pytest.mark.parametrize("arguments", [("s12le", 8_000, 1), ("s16le", 8, 1), ("s16le", 8_000, 0)])
def test_raw_format_rejects_invalid_values(arguments):
    with pytest.raises(AudioError, match="must be"):
        RawFormat(*arguments)
