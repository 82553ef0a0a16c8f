import io
import wave
from dataclasses import replace

import av
import numpy as np
import pytest

from thinkomni.audio.io import iter_array_blocks, measure_duration, read_audio
from thinkomni.benchmarks.scenarios.corruption import FORMATS, encode_as, generate_corrupted_files
from thinkomni.edge.screening.vad import detect_speech
from thinkomni.errors import AudioError


def encode_wav(samples, sample_rate):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, sample_rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


class UnseekableFile(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


@pytest.mark.parametrize("suffix", FORMATS)
def test_screen_gives_same_result_for_every_format(detector, make_speech, suffix):
    result = detector.screen(encode_as(make_speech(3, (1, 2)), suffix))
    assert (result.label, result.warnings) == ("partial", ())
    assert [(segment.start, segment.end) for segment in result.segments] == [pytest.approx((1, 2), abs=0.06)]


@pytest.mark.parametrize("suffix", FORMATS)
def test_measure_duration_matches_decoded_sample_count(make_speech, suffix):
    content = encode_as(make_speech(1.37), suffix)
    assert measure_duration(content) == pytest.approx(len(read_audio(content)) / 16_000, abs=1e-4)


def test_screen_reads_m4a_with_trailing_index_from_path_bytes_and_pipe(detector, make_speech, tmp_path):
    content = encode_as(make_speech(12, (9, 10)), "m4a")
    assert content.index(b"moov") > content.index(b"mdat") + 2 * 32768
    (path := tmp_path / "call.m4a").write_bytes(content)
    results = [detector.screen(source, name="call") for source in (path, content, UnseekableFile(content))]
    assert results[0].label == "partial"
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("sample_rate", [8_000, 48_000])
def test_screen_gives_same_result_for_array_and_wav(detector, make_speech, sample_rate):
    source = make_speech(3, (1, 2))
    spectrum = np.fft.rfft(source)
    mono = np.rint(np.fft.irfft(spectrum, 3 * sample_rate) * sample_rate / 16_000 * 16384).astype(np.int16)
    stereo = np.stack([mono, mono], axis=1)
    expected = detector.screen(encode_wav(mono, sample_rate))
    assert expected.label == "partial"
    for samples in (mono, mono / np.float32(32768), mono / 32768, mono[:, None]):
        assert detector.screen(samples, sample_rate) == expected
    channels = (*expected.channels, replace(expected.channels[0], channel=1))
    for samples in (stereo, stereo.T):
        assert detector.screen(samples, sample_rate) == replace(expected, channels=channels)
    assert np.array_equal(
        np.hstack(list(iter_array_blocks(mono, sample_rate)))[0], read_audio(encode_wav(mono, sample_rate))
    )


@pytest.mark.parametrize(
    ("source", "sample_rate", "message"),
    [
        (np.zeros(9000), None, "requires sample_rate"),
        (np.zeros(9000), 16, "sample rate must be"),
        (np.zeros(9000, np.int64), 16_000, "must be float, int16"),
        (np.zeros((2, 2, 9000)), 16_000, r"\(samples, channels\)"),
        (np.zeros((100, 9000)), 16_000, "100 channels"),
        (np.full(9000, np.nan), 16_000, "must be finite"),
        ([0.0] * 9000, 16_000, "got list"),
        (b"", None, "cannot be read.* is empty"),
        ("no/such.wav", None, "no/such.wav: .*No such file"),
    ],
)
def test_screen_raises_audio_error_for_invalid_source(detector, source, sample_rate, message):
    with pytest.raises(AudioError, match=message):
        detector.screen(source, sample_rate)


def test_screen_gives_no_score_for_silent_or_too_short_audio(detector, make_speech):
    assert detector.screen(make_speech(3, (0, 3)), 16_000).label == "fake"
    for sample_count, label in ((80_000, "no_speech"), (0, "too_short"), (1, "too_short"), (399, "too_short")):
        for source in (np.zeros(sample_count, np.int16), encode_wav(np.zeros(sample_count), 16_000)):
            result = detector.screen(source, 16_000)
            assert (result.label, result.score, result.segments, result.rationale) == (label, None, (), ())


def test_screen_labels_noise_and_tones_as_no_speech(detector):
    rng, times = np.random.default_rng(0), np.arange(64_000) / 16_000
    notes = np.sin(2 * np.pi * np.repeat([440, 554, 659, 3500] * 2, 8000) * times)
    for samples in (rng.normal(0, 0.1, 64_000), np.sin(2 * np.pi * 3500 * times), notes):
        assert detector.screen(samples, 16_000).label == "no_speech"


def test_detect_speech_finds_quiet_noisy_and_narrowband_speech(packaged_clips):
    rng = np.random.default_rng(0)
    for clip in packaged_clips[::2]:
        samples = read_audio(clip.audio)
        noisy = samples + rng.normal(0, samples.std() / 2, len(samples))
        for degraded_samples in (samples / 100, read_audio(encode_as(noisy, "mulaw.wav"))):
            assert detect_speech(degraded_samples).mean() > 0.6, clip.audio.name


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_screen_warns_about_truncated_file(detector, make_speech, suffix):
    content = encode_as(make_speech(6), suffix)
    result = detector.screen(content[: len(content) // 2])
    assert (result.label, len(result.warnings)) == ("real", 1)
    assert 2 < result.duration < 4


def test_screen_does_not_warn_about_piped_wav_of_unknown_length(detector, make_speech):
    content = bytearray(encode_wav(make_speech(2.1) * 32768, 16_000))
    content[4:8] = content[40:44] = b"\xff" * 4
    for result in (detector.screen(UnseekableFile(content)), list(detector.stream(UnseekableFile(content)))[-1].result):
        assert (result.duration, result.warnings) == (2.1, ())


def test_screen_preserves_timestamps_after_corrupt_packets(detector, make_speech):
    content = bytearray(encode_as(make_speech(8, (6, 7)), "m4a"))
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    result = detector.screen(bytes(content))
    assert "could not be decoded" in result.warnings[0]
    assert (result.segments[-1].start, result.segments[-1].end) == pytest.approx((6, 7), abs=0.06)


def test_screen_returns_result_or_one_line_error_for_corrupted_files(detector, make_speech, capfd):
    outcomes = set()
    for name, content in generate_corrupted_files(make_speech(1), 66):
        try:
            outcomes.add(detector.screen(content, name=name).label)
        except AudioError as error:
            assert str(error).startswith(name) and "\n" not in str(error)
            outcomes.add("error")
    assert {"real", "error"} <= outcomes
    assert capfd.readouterr().err == ""


def test_screen_reads_audio_track_of_video(detector, make_speech):
    def encode_video(samples):
        with av.open(file := io.BytesIO(), "w", format="matroska") as container:
            video_stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
            if samples is not None:
                audio_stream = container.add_stream("pcm_f32le", rate=16_000, layout="mono")
                frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
                frame.sample_rate, frame.pts = 16_000, 0
                container.mux(audio_stream.encode(frame))
            container.mux(video_stream.encode(av.VideoFrame(16, 16, "yuv420p")) + video_stream.encode(None))
        return file.getvalue()

    assert detector.screen(encode_video(make_speech(3, (0, 3)))).label == "fake"
    with pytest.raises(AudioError, match="has no audio track"):
        detector.screen(encode_video(None))


def test_screen_does_not_follow_playlist_entries(detector, make_speech, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encode_as(make_speech(2), "mp3"))
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp3\n#EXT-X-ENDLIST\n")
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.mp3\n")
    for name in ("list.m3u8", "list.wav"):
        with pytest.raises(AudioError):
            detector.screen(name)


def test_read_audio_downmix_does_not_cancel_inverted_channel(make_speech):
    mono = make_speech(1)
    assert np.array_equal(read_audio(encode_wav(np.stack([mono, -mono], axis=1) * 32768, 16_000)), mono)


def test_windows_decodes_a_truncated_file_as_screen_does(detector, make_speech, tmp_path, caplog):
    content = encode_as(make_speech(4), "flac")
    (path := tmp_path / "truncated.flac").write_bytes(content[: len(content) // 2])
    result = detector.screen(path)
    (speech_window,) = detector.windows(path)
    assert speech_window.window.duration == pytest.approx(result.duration) == pytest.approx(2, abs=0.5)
    (warning,) = result.warnings
    assert caplog.messages == [f"warning: {path}: {warning}"]
