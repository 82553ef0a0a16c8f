from dataclasses import replace

import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.cli import main
from thinkomni.cues import Cues
from thinkomni.data.cue_ranges import measure_ranges
from thinkomni.data.rationales.measured import annotate_clips
from thinkomni.text.answer import DIMENSIONS, Reason, parse_rationale
from thinkomni.text.claims import CLAIM_PREFIXES, RANGED_CUES, check_claims, load_cue_ranges, strip_measurements
from thinkomni.utils.assets import PACKAGED_SPEECH

TIMES = np.arange(3 * SAMPLE_RATE) / SAMPLE_RATE
MIDDLE_MASK = (TIMES >= 1) & (TIMES < 2)


def make_harmonic_tone(f0):
    return sum(0.05 / harmonic * np.sin(2 * np.pi * harmonic * f0 * TIMES) for harmonic in range(1, 12))


def check_claim(line, samples, offset=0.0):
    (check,) = check_claims(parse_rationale(line), Cues(samples), offset)
    return check


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Speaker Consistency: pitch is higher in 1.00-2.00", True),
        ("Speaker Consistency: pitch differs in 1.00-2.00", True),
        ("Speaker Consistency: pitch is lower in 1.00-2.00", False),
        ("Speaker Consistency: pitch is steady in 1.00-2.00", False),
        ("Environmental Consistency: the level is steady in 1.00-2.00", True),
        ("Environmental Consistency: the level is higher in 1.00-2.00", False),
        ("Boundary Analysis: the spectrum jumps in 1.00-2.00", True),
        ("Boundary Analysis: the spectrum jumps in 0.30-0.70", False),
        ("Boundary Analysis: the spectrum jumps in 0.00-3.00", False),
        ("Vocal Texture: jitter is lower in 0.00-3.00", True),
        ("Vocal Texture: jitter is typical in 0.00-3.00", False),
        ("Speaker Consistency: pitch is lower in 2.00-9.00", False),
        ("Speaker Consistency: pitch is higher in 2.00-1.00", False),
    ],
)
def test_check_claims_confirms_only_true_claims(line, expected):
    assert (
        check_claim(line, np.where(MIDDLE_MASK, make_harmonic_tone(220), make_harmonic_tone(110))).confirmed == expected
    )


def test_check_claims_reports_measurements_and_offset_times():
    check = check_claim(
        "Speaker Consistency: pitch is higher in 1.00-2.00",
        np.where(MIDDLE_MASK, make_harmonic_tone(220), make_harmonic_tone(110)),
        60,
    )
    words = check.reason.text.split()
    assert check.reason.text.startswith("pitch is higher in 61.00-62.00 s: ")
    assert [float(words[6]), float(words[9])] == pytest.approx([220, 110], abs=3)
    assert check.indicates_forgery


def test_check_claims_rejects_difference_within_margin():
    line = "Environmental Consistency: the level is higher in 1.00-2.00"
    assert not check_claim(line, make_harmonic_tone(110) * np.where(MIDDLE_MASK, 1.2, 1)).confirmed
    assert check_claim(line, make_harmonic_tone(110) * np.where(MIDDLE_MASK, 2.0, 1)).confirmed


@pytest.mark.parametrize("span", ["0.00-3.00", "1.00-2.00"])
def test_check_claims_confirms_nothing_on_silence(span):
    lines = parse_rationale("\n".join(f"{prefix} {span}" for prefix in CLAIM_PREFIXES))
    assert not [check.reason for check in check_claims(lines, Cues(0 * TIMES)) if check.confirmed]
    assert {line.dimension for line in lines} == set(DIMENSIONS)
    assert all(strip_measurements(line) == line for line in lines)


def test_check_claims_returns_free_text_unchanged_and_unconfirmed():
    line = Reason("Vocal Texture", "A metallic ring is heard in 0.45-0.93")
    (check,) = check_claims([line], Cues(make_harmonic_tone(110)))
    assert strip_measurements(line) is None
    assert (check.reason, check.confirmed) == (line, False)


@pytest.mark.parametrize("buzz_hz", [50, 49.97, 60, 60.03, 100, 120])
def test_check_claims_does_not_confirm_a_vocoder_comb_for_mains_buzz(buzz_hz):
    speech = read_audio(PACKAGED_SPEECH.with_name("real-01.flac"))[: len(TIMES)]
    sawtooth = TIMES * buzz_hz % 1 - 0.5
    lines = parse_rationale(
        "\n".join(
            f"Artificial Generation Signatures: a vocoder comb stands out in {span}"
            for span in ("0.00-3.00", "1.00-2.00", "0.40-0.90")
        )
    )
    for level_db in (-15, -25, -40):
        cues = Cues(speech + sawtooth * speech.std() / sawtooth.std() * 10 ** (level_db / 20))
        assert not [check.reason for check in check_claims(lines, cues) if check.confirmed]


def test_annotate_writes_confirmed_claims_about_labelled_spans(tmp_path):
    assert main(["data", "annotate", str(PACKAGED_SPEECH), "--out", str(tmp_path / "out.jsonl")]) == 0
    clips = manifest.read(tmp_path / "out.jsonl")
    assert [replace(clip, rationale=(), rationale_method=None) for clip in clips] == manifest.read(PACKAGED_SPEECH)
    for clip in clips:
        stripped_reasons = [strip_measurements(line) for line in clip.rationale]
        checks = check_claims(stripped_reasons, Cues(read_audio(clip.audio)))
        assert clip.rationale_method == "measured"
        assert len({line.dimension for line in stripped_reasons}) == 2
        assert tuple(check.reason for check in checks) == clip.rationale
        assert all(check.confirmed and check.indicates_forgery == (clip.label != "real") for check in checks)
        longest_span = max(clip.segments or [(0, clip.duration)], key=lambda span: span[1] - span[0])
        for line in stripped_reasons:
            assert tuple(map(float, line.text.split()[-1].split("-"))) == pytest.approx(longest_span, abs=0.011)


def test_annotate_clips_is_seeded_and_covers_all_dimensions():
    clips = manifest.read(PACKAGED_SPEECH)[:3]
    assert (
        annotate_clips(clips, 1, max_lines=9)
        == annotate_clips(clips, 1, max_lines=9)
        != annotate_clips(clips, 2, max_lines=9)
    )
    assert {line.dimension for clip in annotate_clips(clips, max_lines=9) for line in clip.rationale} == set(DIMENSIONS)


def test_packaged_cue_ranges_overlap_ranges_of_packaged_speech():
    measured = measure_ranges(manifest.read(PACKAGED_SPEECH))["percentiles"]
    for name in RANGED_CUES:
        assert load_cue_ranges()[name]["2"] < measured[name]["75"], name
        assert measured[name]["25"] < load_cue_ranges()[name]["98"], name
