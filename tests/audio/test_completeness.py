"""Either all the audio of a file is decoded, or there is a warning."""

import io
import re
import struct
from functools import cache
from types import SimpleNamespace

import av
import numpy as np
import pytest

from thinkomni.audio.discovery import read_duration
from thinkomni.audio.io import decode_blocks, encode_audio, read_audio
from thinkomni.benchmarks.scenarios import corruption
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.errors import AudioError

DURATION_S, TOLERANCE_S = 2, 0.25
FORMATS = corruption.FORMATS | {
    "adpcm.wav": ("wav", "adpcm_ima_wav", 8_000),
    "au": ("au", "pcm_mulaw", 8_000),
    "avi": ("avi", "mp2", 16_000),
    "caf": ("caf", "pcm_s16le", 16_000),
    "flac.mka": ("matroska", "flac", 16_000),
    "flac.ogg": ("ogg", "flac", 16_000),
    "flv": ("flv", "aac", 16_000),
    "w64": ("w64", "pcm_s16le", 16_000),
    "wma": ("asf", "wmav2", 16_000),
}
FORMATS_WITHOUT_LENGTH = ("aac", "ts")
# Suffix: each size field's preceding marker, offset from that marker, byte count and byte order.
SIZE_FIELDS = {
    **dict.fromkeys(
        ("wav", "float.wav", "mulaw.wav", "adpcm.wav"), ((b"RIFF", 4, 4, "little"), (b"data", 4, 4, "little"))
    ),
    "aiff": ((b"FORM", 4, 4, "big"), (b"SSND", 4, 4, "big"), (b"COMM", 10, 4, "big")),
    "au": ((b".snd", 8, 4, "big"),),
    "avi": ((b"RIFF", 4, 4, "little"), (b"movi", -4, 4, "little")),
    "caf": ((b"data", 4, 8, "big"),),
    "flac": ((b"fLaC", 22, 4, "big"),),
    "m4a": ((b"mdat", -4, 4, "big"), (b"mdhd", 20, 4, "big"), (b"stsz", 12, 4, "big")),
    "mp3": ((b"Info", 8, 4, "big"), (b"Info", 12, 4, "big")),
    "w64": ((b"data", 16, 8, "little"),),
    "webm": ((b"\x18\x53\x80\x67", 5, 7, "big"),),
}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


@cache
def encode_noise(suffix):
    chunks = np.random.default_rng(0).normal(0, 0.1, (DURATION_S, 1, 16_000)).astype(np.float32)
    return encode_audio(chunks, *FORMATS[suffix], channel_bit_rate=32_000 if suffix == "wma" else None)


def decode(source, **options):
    """Return the decoded duration, and the warnings or the error."""
    messages = []
    try:
        return sum(block.shape[1] for block in decode_blocks(source, messages.append, **options)) / 16_000, messages
    except AudioError as error:
        return 0, [str(error)]


def measure_with_ffmpeg(content):
    with av.open(io.BytesIO(content)) as container:
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))


def approx_duration(duration_s):
    return pytest.approx(duration_s, abs=TOLERANCE_S)


def scale_field(content, factor, marker, offset, byte_count, byte_order):
    start = content.index(marker) + offset
    value = int(int.from_bytes(content[start : start + byte_count], byte_order) * factor)
    return content[:start] + value.to_bytes(byte_count, byte_order) + content[start + byte_count :]


@pytest.mark.parametrize("suffix", FORMATS)
def test_corrupted_file_is_decoded_entirely_or_has_a_warning(suffix):
    content, rng = encode_noise(suffix), np.random.default_rng(list(suffix.encode()))
    duration_s, warnings = decode(content)
    assert (duration_s, warnings) == (approx_duration(DURATION_S), [])
    assert decode(content * 3) == (approx_duration(3 * duration_s), [])

    cases = {}  # description: content and expected duration
    for byte_count in rng.integers(len(content), size=4):
        truncated = content[:byte_count]
        is_decodable = suffix in FORMATS_WITHOUT_LENGTH and not decode(truncated)[1]
        expected_s = measure_with_ffmpeg(truncated) if is_decodable else duration_s
        cases[f"truncated to {byte_count}"] = truncated, expected_s
        cases[f"truncated to {byte_count} and concatenated"] = truncated + content, expected_s + duration_s
    for other in rng.choice(list(FORMATS), 2, replace=False).tolist():
        cases[f"followed by {other}"] = content + encode_noise(other), duration_s + decode(encode_noise(other))[0]
    for field in SIZE_FIELDS.get(suffix, ()):
        for factor in (0, rng.uniform(0.1, 0.9), rng.uniform(1.1, 9)):
            cases[f"{field} times {factor}"] = scale_field(content, factor, *field), duration_s
    for description, (corrupted_content, expected_s) in cases.items():
        decoded_s, warnings = decode(corrupted_content)
        assert warnings or decoded_s == approx_duration(expected_s), description


@pytest.mark.parametrize("has_placeholder_size", [False, True])
def test_screen_finds_forgery_in_concatenated_wavs(detector, make_speech, tmp_path, has_placeholder_size):
    parts = [encode_as(make_speech(2), "wav"), encode_as(make_speech(2, (0.5, 1.5)), "float.wav")]
    if has_placeholder_size:
        parts = [scale_field(scale_field(part, 0, *SIZE_FIELDS["wav"][0]), 0, *SIZE_FIELDS["wav"][1]) for part in parts]
    (path := tmp_path / "joined.wav").write_bytes(content := b"".join(parts))
    result = detector.screen(path, name="call")
    assert (result.label, result.duration, result.complete, read_duration(path)) == ("partial", 4, True, 4)
    assert [(segment.start, segment.end) for segment in result.segments] == [pytest.approx((2.5, 3.5), abs=0.03)]
    assert list(detector.stream(Pipe(content), name="call"))[-1].result == result


def test_screen_examines_channel_that_starts_in_a_concatenated_file(detector, make_speech):
    stereo = np.stack([make_speech(3), make_speech(3, (1, 2), offset_s=20)])
    content = encode_as(make_speech(2), "wav") + encode_as(stereo, "wav")
    (segment,) = detector.screen(content).segments
    assert (segment.start, segment.end, segment.channel) == pytest.approx((3, 4, 1), abs=0.03)
    assert {len(block) for block in decode_blocks(content)} == {1}
    assert np.array_equal(read_audio(content, channel=1)[32_000:], stereo[1])
    with pytest.raises(AudioError, match="channel must be 0 to 1, got 2"):
        read_audio(content, channel=2)


@pytest.mark.parametrize("suffix", ["wav", "float.wav", "adpcm.wav"])
def test_wav_with_undersized_header_is_read_to_its_end(tmp_path, suffix):
    content = intact_content = encode_noise(suffix)
    for field in SIZE_FIELDS[suffix]:
        content = scale_field(content, 0.5, *field)
    (path := tmp_path / "crashed.wav").write_bytes(content)
    assert np.array_equal(read_audio(path), read_audio(intact_content))
    assert decode(path) == (read_duration(path), [])
    assert decode(Pipe(content), live=True)[1]


@pytest.mark.parametrize("suffix", ["wav", "mp3", "flac", "opus"])
def test_trailing_metadata_is_neither_audio_nor_damage(suffix):
    content, picture = encode_noise(suffix), np.random.default_rng(0).bytes(1 << 14)
    id3_tag = b"ID3\x03\0\0\0\x01\0\0" + picture
    trailers = {"wav": [b"id3 " + len(id3_tag).to_bytes(4, "little") + id3_tag, id3_tag, bytes(1 << 15)]}
    for trailer in [b"TAG" + bytes(125), *trailers.get(suffix, [])]:
        assert decode(content + trailer) == (pytest.approx(decode(content)[0], abs=0.05), [])


@pytest.mark.parametrize("suffix", ["webm", "flac.mka", "opus", "flac.ogg", "flac", "flv"])
def test_truncated_or_zeroed_container_has_a_warning(make_speech, suffix):
    content = encode_audio(np.split(make_speech(7)[None], 7, axis=1), *FORMATS[suffix][:2])
    quarter = len(content) // 4
    assert decode(content)[1] == []
    for corrupted in (
        content[:quarter],
        content[: 3 * quarter],
        content[:quarter] + bytes(quarter) + content[2 * quarter :],
    ):
        decoded_s, warnings = decode(corrupted)
        assert decoded_s > 0 and len(warnings) == 1


def test_result_is_incomplete_only_if_audio_was_not_examined(detector, make_speech):
    for samples in (make_speech(2), np.zeros(32_000)):
        content = encode_as(samples, "wav")
        assert "complete" not in detector.screen(content, mode="scan").to_dict()
        assert detector.screen(content[: len(content) // 2], mode="scan").to_dict()["complete"] is False


def test_ogg_with_a_missing_or_corrupt_page_has_a_warning():
    content = encode_noise("opus")
    page_starts = [match.start() for match in re.finditer(b"OggS", content)][2:]
    for start in page_starts:
        assert f"Ogg page at byte {start} " in decode(content[: start + 60] + bytes(8) + content[start + 68 :])[1][0]
    assert f"Ogg page at byte {page_starts[-1]} is missing" in decode(content[: page_starts[-1]])[1][0]


def test_mp3_without_xing_header_has_no_warning():
    # FFmpeg estimates the duration from the low bit rate of the first frames.
    samples = np.random.default_rng(0).normal(0, 0.1, (1, 32_000)).astype(np.float32)
    parts = [encode_audio([samples], "mp3", "libmp3lame", channel_bit_rate=rate) for rate in (8_000, 128_000)]
    frames = [b"".join(map(bytes, av.open(io.BytesIO(part)).demux())) for part in parts]
    for content in (frames[0] + frames[1], parts[0] + parts[1], parts[0] + b"TAG" + bytes(125) + frames[1]):
        assert decode(content) == (approx_duration(4), [])


def test_empty_file_raises_without_output_from_pyav(tmp_path, capfd):
    for name in ("a.wav", "a.mp3", "a.m4a", "a.ulaw"):
        (tmp_path / name).touch()
        with pytest.raises(AudioError, match=f"{name}: .* is empty"):
            read_audio(tmp_path / name)
    assert capfd.readouterr().err == ""


def decode_file_and_pipe(content):
    return [decode(content), decode(Pipe(content), live=True)]


def encode_to_pipe(container_format, codec):
    """Encode without seeking, so that the header has no size or duration."""
    chunks = []
    with av.open(SimpleNamespace(write=chunks.append), "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=16_000, layout="mono", bit_rate=32_000)
        for frame in av.open(io.BytesIO(encode_noise("wav"))).decode(audio=0):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return b"".join(chunks)


def test_pad_byte_in_wav_data_size_is_not_a_corrupt_packet():
    format_chunk = struct.pack("<4sIHHIIHHHH", b"fmt ", 20, 0x31, 1, 8_000, 1_625, 65, 0, 2, 320)  # GSM 06.10
    body = b"WAVE" + format_chunk + struct.pack("<4sI", b"data", 25 * 65 + 1) + bytes(25 * 65 + 1)
    content = struct.pack("<4sI", b"RIFF", len(body)) + body
    assert decode_file_and_pipe(content) == [(1, [])] * 2
    assert len(read_audio(content)) == 16_000


@pytest.mark.parametrize(("container_format", "codec"), [("mpeg", "mp2"), ("asf", "mp2")])
def test_zeroed_bytes_have_a_warning_but_a_gap_does_not(make_speech, encode_tracks, container_format, codec):
    content = encode_tracks(container_format, codec, [[(0, make_speech(4))]])
    fifth = len(content) // 5
    for _, warnings in decode_file_and_pipe(content[: 2 * fifth] + bytes(fifth) + content[3 * fifth :]):
        assert warnings
    content = encode_tracks(container_format, codec, [[(1, make_speech(1)), (4, make_speech(1))]], video_s=5)
    assert decode(content) == (approx_duration(5), [])


@pytest.mark.parametrize("suffix", ["mp3", "aac", "wav"])
def test_file_appended_to_mpeg_stream_is_decoded_or_has_a_warning(make_speech, suffix):
    transport_stream, appended = encode_noise("ts"), encode_noise(suffix)
    expected = approx_duration(decode(transport_stream)[0] + decode(appended)[0])
    assert decode_file_and_pipe(transport_stream + appended) == [(expected, [])] * 2
    assert all(warnings for _, warnings in decode_file_and_pipe(transport_stream[:-100] + appended))
    content = encode_audio([make_speech(DURATION_S)[None]], "mpeg", "mp2") + appended
    assert decode(content) == (expected, [])
    assert decode(Pipe(content), live=True)[1]


@pytest.mark.parametrize("options", [{}, {"mpegts_service_id": "7", "mpegts_pmt_start_pid": "4000"}])
def test_transport_streams_with_different_pids_are_consecutive(make_speech, encode_tracks, options):
    tracks = [[(0, make_speech(2))]]
    first = encode_tracks("mpegts", "mp2", tracks)
    second = encode_tracks("mpegts", "mp2", tracks, options=options | {"mpegts_start_pid": "768"})
    assert decode_file_and_pipe(first + second + first) == [(approx_duration(6), [])] * 2


@pytest.mark.parametrize("suffix", ["wav", "mp3", "au", "caf"])
def test_truncated_file_has_the_same_warning_on_a_pipe(suffix):
    content = encode_noise(suffix)
    assert decode(Pipe(content), live=True)[1] == []
    (_, file_warnings), (_, pipe_warnings) = decode_file_and_pipe(content[: len(content) // 2])
    assert file_warnings == pipe_warnings != []


@pytest.mark.parametrize(("container_format", "codec"), [("webm", "libopus"), ("asf", "wmav2"), ("avi", "mp2")])
def test_file_without_a_declared_length_has_a_warning_only_if_truncated(container_format, codec):
    content = encode_to_pipe(container_format, codec)
    assert decode_file_and_pipe(content) == [(approx_duration(DURATION_S), [])] * 2
    assert all(warnings for _, warnings in decode_file_and_pipe(content[: 2 * len(content) // 3]))


@pytest.mark.parametrize("suffix", ["wma", "opus"])
def test_file_appended_to_asf_or_ogg_has_no_warning(suffix):
    for other in ("flac", "ts"):
        assert decode(encode_noise(suffix) + encode_noise(other)) == (approx_duration(2 * DURATION_S), [])


@pytest.mark.parametrize("start_s", [100, 5_000])
def test_start_time_of_ogg_vorbis_is_not_a_gap(make_speech, start_s):
    with av.open(file := io.BytesIO(), "w", format="ogg") as container:
        stream = container.add_stream("vorbis", rate=16_000, layout="stereo", options={"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(np.stack([make_speech(3)] * 2), "fltp", "stereo")
        frame.sample_rate, frame.pts = 16_000, start_s * 16_000
        container.mux(stream.encode(frame) + stream.encode(None))
    assert decode_file_and_pipe(file.getvalue()) == [(approx_duration(3), [])] * 2
