import numpy as np
import pytest
import soundfile
from scipy import signal

from thinkomni.audio.io import SAMPLE_RATE, read_audio, write_audio
from thinkomni.data import channel
from thinkomni.utils.assets import PACKAGED_SPEECH

SPEECH_FILE = PACKAGED_SPEECH.with_name("real-00.flac")
SPEECH = read_audio(SPEECH_FILE)[8_000:32_007]


def measure_lag(degraded):
    return signal.correlate(degraded, SPEECH).argmax() - len(SPEECH) + 1


def measure_snr_db(degraded):
    return 10 * np.log10(np.sum(SPEECH**2) / np.sum((degraded - SPEECH) ** 2))


def test_add_hum_uses_mains_frequency_and_requested_snr():
    degraded = channel.add_hum(SPEECH, 20, np.random.default_rng(0))
    peak_hz = np.abs(np.fft.rfft((degraded - SPEECH)[:SAMPLE_RATE])).argmax()
    assert measure_snr_db(degraded) == pytest.approx(20, abs=0.1)
    assert peak_hz and 0 in (peak_hz % 50, peak_hz % 60)


@pytest.mark.parametrize("codec", ["mp3", "aac", "opus", "vorbis"])
@pytest.mark.parametrize("kbps", [24, 48])
def test_apply_codec_changes_samples_but_preserves_timing(codec, kbps):
    degraded = channel.apply_codec(SPEECH, codec, kbps)
    assert (len(degraded), measure_lag(degraded)) == (len(SPEECH), 0)
    assert 5 < measure_snr_db(degraded) < 60


@pytest.mark.parametrize("name", channel.CONDITIONS)
def test_conditions_preserve_length_timing_and_dtype(name):
    degraded = channel.CONDITIONS[name](SPEECH, np.random.default_rng(0))
    assert (len(degraded), measure_lag(degraded), degraded.dtype) == (len(SPEECH), 0, np.float32)
    assert np.array_equal(degraded, SPEECH) == (name == "clean")


def test_simulate_telephone_attenuates_stopband():
    noise = 0.1 * np.random.default_rng(0).standard_normal(32_000)
    frequencies, power = signal.welch(channel.simulate_telephone(noise), 16_000, nperseg=1024)
    passband_power = power[(frequencies > 400) & (frequencies < 3200)].mean()
    assert power[frequencies > 4200].mean() < passband_power / 1000
    assert power[frequencies < 150].mean() < passband_power / 1000


def test_add_noise_mixes_recording_at_requested_snr(tmp_path):
    write_audio(tmp_path / "hum.wav", 0.5 * np.sin(2 * np.pi * 1000 * np.arange(1600) / 16_000))
    degraded = channel.add_noise(SPEECH, 12, np.random.default_rng(0), [tmp_path / "hum.wav"])
    frequencies, power = signal.welch(degraded - SPEECH, 16_000)
    assert frequencies[power.argmax()] == 1000
    assert measure_snr_db(degraded) == pytest.approx(12, abs=0.01)


def test_add_reverb_does_not_delay_direct_path(tmp_path):
    response = np.zeros(4000)
    response[[700, 2000]] = 0.9, 0.3
    write_audio(tmp_path / "room.wav", response)
    degraded = channel.add_reverb(SPEECH, np.random.default_rng(0), [tmp_path / "room.wav"])
    expected = SPEECH + np.pad(SPEECH, (1300, 0))[: len(SPEECH)] / 3
    assert np.corrcoef(degraded, expected)[0, 1] > 0.9999


def test_apply_source_codec_encodes_only_for_lossy_source(tmp_path):
    soundfile.write(tmp_path / "host.ogg", SPEECH, 16_000)
    assert 5 < measure_snr_db(channel.apply_source_codec(SPEECH, tmp_path / "host.ogg")) < 60
    assert np.array_equal(channel.apply_source_codec(SPEECH, SPEECH_FILE), SPEECH)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["add_clicks", "suppress_noise", "drop_packets", "simulate_mobile"])
def test_degradation_changes_samples_but_preserves_timing(name, seed):
    degraded = getattr(channel, name)(SPEECH, np.random.default_rng(seed))
    assert len(degraded) == len(SPEECH) and abs(measure_lag(degraded)) <= 2
    assert 0 < measure_snr_db(degraded) < 70
