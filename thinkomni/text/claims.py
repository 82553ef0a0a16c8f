"""The claims about acoustic cues that a rationale may contain, and their verification by measurement."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from thinkomni.cues import CUES, JUMP_UNITS, MAINS_RATES, Cues
from thinkomni.text.answer import Reason, format_span
from thinkomni.utils.assets import CUE_RANGES
from thinkomni.utils.intervals import Span, to_centiseconds

# Percentile bands of real speech. A claim that any of several cues can confirm uses a wider band.
SINGLE_CUE_BAND, MULTI_CUE_BAND, TYPICAL_BAND = PERCENTILE_BANDS = ((25, 75), (10, 90), (2, 98))
JUMP_PERCENTILE = 75
COMB_THRESHOLD = 4.5
ENTIRE_CLIP_FRACTION = 0.9
_END_TOLERANCE_S = 0.05

_WORDINGS = {
    "lower": ("is lower", "is reduced"),
    "higher": ("is higher", "is raised"),
    "differs": ("differs", "is different"),
    "typical": ("is typical", "is ordinary"),
    "steady": ("is steady", "is stable"),
    "jumps": ("jumps", "shifts"),
    "present": ("stands out",),
    "absent": ("is absent",),
}
_REAL_SPEECH_RELATIONS = ("typical", "steady", "absent")
_COMB_RELATIONS = ("present", "absent")

_SUBJECTS = {
    "Spectral Artifacts": {"centroid": "brightness", "rolloff": "roll-off", "zero_crossings": "the crossing rate"},
    "Prosodic Features": {"f0_std": "pitch variation", "energy_std": "level variation"},
    "Linguistic Naturalness": {"syllable_rate": "the syllable rate", "pauses": "pause time"},
    "Environmental Consistency": {"noise_floor": "the noise floor", "energy": "the level"},
    "Vocal Texture": {"jitter": "jitter", "shimmer": "shimmer", "hnr": "harmonicity"},
    "Boundary Analysis": {"largest_jump": "the largest jump"},
    "Speaker Consistency": {"f0_mean": "pitch", "f3": "the third formant"},
    "Temporal Coherence": {"flux": "spectral flux", "onset_strength": "onset strength"},
    "Artificial Generation Signatures": {
        "high_band": "the high band",
        "entropy": "spectral entropy",
        "harmonic_ratio": "periodicity",
    },
}
_SUBJECT_BY_CUE = {cue: subject for subjects in _SUBJECTS.values() for cue, subject in subjects.items()}
# Subjects that refer to all cues of their dimension.
_GROUPS = {
    "Spectral Artifacts": "the spectrum",
    "Prosodic Features": "prosody",
    "Vocal Texture": "voice quality",
    "Temporal Coherence": "the rate of change",
    "Artificial Generation Signatures": "fine structure",
}
_JUMP_SUBJECTS = {"spectrum_jump": "the spectrum", "level_jump": "the level", "pitch_jump": "pitch"}
# These depend on the speaker and the gain, so they are compared only within a clip.
_SPEAKER_DEPENDENT_CUES = ("energy", "f0_mean", "f3")

RANGED_CUES = tuple(_SUBJECT_BY_CUE)


@dataclass(frozen=True)
class Claim:
    dimension: str
    subject: str
    relation: str
    cues: tuple[str, ...]

    @property
    def indicates_forgery(self) -> bool:
        return self.relation not in _REAL_SPEECH_RELATIONS

    @property
    def is_comb_claim(self) -> bool:
        """The comb is the only cue specific to synthesis; the others also vary with the speaker and the room."""
        return self.relation in _COMB_RELATIONS

    @property
    def phrases(self) -> tuple[str, ...]:
        return tuple(f"{self.subject} {wording}" for wording in _WORDINGS[self.relation])

    @property
    def cue_token(self) -> str:
        """The token that tells the Thinker that this claim is confirmed. Tokenizers store it."""
        return f"<|{self.subject} {self.relation}|>"


@dataclass(frozen=True)
class ClaimCheck:
    reason: Reason  # the claim with its measured values
    confirmed: bool
    indicates_forgery: bool


CLAIMS = (
    *(
        Claim(dimension, subject, relation, (cue,))
        for dimension, subjects in _SUBJECTS.items()
        for cue, subject in subjects.items()
        for relation in ("lower", "higher", "differs", "steady", "typical")
        if not (relation == "typical" and cue in _SPEAKER_DEPENDENT_CUES)
    ),
    *(Claim(dimension, subject, "differs", tuple(_SUBJECTS[dimension])) for dimension, subject in _GROUPS.items()),
    *(Claim("Boundary Analysis", subject, "jumps", (track,)) for track, subject in _JUMP_SUBJECTS.items()),
    *(Claim("Artificial Generation Signatures", "a vocoder comb", relation, ()) for relation in _COMB_RELATIONS),
)
_CLAIM_BY_PHRASE = {(claim.dimension, phrase): claim for claim in CLAIMS for phrase in claim.phrases}
_CLAIM_LINE = re.compile(r"([a-z -]+) in (\d{1,6}(?:\.\d+)?)-(\d{1,6}(?:\.\d+)?)(?: s: .*)?")

INDICATES_FORGERY = {
    f"{dimension}: {phrase} in": claim.indicates_forgery for (dimension, phrase), claim in _CLAIM_BY_PHRASE.items()
}
CLAIM_PREFIXES = tuple(INDICATES_FORGERY)  # a rationale line is one of these, a space and a span


def strip_measurements(reason: Reason) -> Reason | None:
    """Return `reason` as the Thinker generates it, without measured values, or None if it is free text."""
    parsed = _parse_claim(reason)
    return Reason(reason.dimension, f"{parsed[0]} in {format_span(parsed[1])}") if parsed else None


def select_span_reasons(reasons: Iterable[Reason], span: Span) -> tuple[Reason, ...]:
    """Return the claims among `reasons` that are about `span`, allowing for rounding, with its exact times."""
    return tuple(
        Reason(reason.dimension, f"{parsed[0]} in {format_span(span)}")
        for reason in reasons
        if (parsed := _parse_claim(reason)) and math.dist(parsed[1], span) <= _END_TOLERANCE_S
    )


def check_claims(reasons: Iterable[Reason], cues: Cues, offset: float = 0.0) -> list[ClaimCheck]:
    """Verify `reasons` on `cues`, adding `offset` seconds to the output times. Free text is never confirmed."""
    return [_check_reason(reason, cues, offset) for reason in reasons]


def list_cited_spans(spans: Sequence[Span], duration: float) -> list[Span]:
    """Return `spans` or, if there are none, the entire clip, with the times that a rationale prints; longest first."""
    max_time = to_centiseconds(duration) / 100
    rounded = [(round(start, 2), min(round(end, 2), max_time)) for start, end in spans or [(0.0, max_time)]]
    return sorted(rounded, key=lambda span: round(span[0] - span[1], 2))


def find_confirmed_claims(cues: Cues, span: Span, is_forged: bool) -> dict[Claim, str]:
    """Return the measurement text of each claim that is true in `span` and agrees with `is_forged`."""
    checks = {claim: verify_claim(claim, span, cues) for claim in CLAIMS if claim.indicates_forgery == is_forged}
    return {claim: text for claim, (is_confirmed, text) in checks.items() if is_confirmed}


def measure_cue_input(cues: Cues, spans: Sequence[Span]) -> list[Claim]:
    """Return the Thinker's cue input: the confirmed claims about the longest of the forged `spans`, or a real clip."""
    return list(find_confirmed_claims(cues, list_cited_spans(spans, cues.duration)[0], bool(spans)))


def format_claim(claim: Claim, phrase: str, span: Span, measurement_text: str) -> Reason:
    return Reason(claim.dimension, f"{phrase} in {format_span(span)} s: {measurement_text}")


def verify_claim(claim: Claim, span: Span, cues: Cues, offset: float = 0.0) -> tuple[bool, str]:
    """Return whether `claim` is true in `span`, and the measurement text."""
    if span[0] >= min(span[1], cues.duration) or span[1] > cues.duration + _END_TOLERANCE_S:
        measurements = []
    elif claim.relation == "jumps":
        measurements = [_measure_jump(claim.cues[0], time, cues, offset) for time in span]
    elif claim.is_comb_claim:
        measurements = [_measure_comb(claim, span, cues)]
    else:
        measurements = [_measure_cue(claim, cue_name, span, cues) for cue_name in claim.cues]
    margin, measurement_text = max(filter(None, measurements), default=(0.0, "could not be measured"))
    return margin > 0, measurement_text


@cache
def load_cue_ranges() -> dict[str, dict[str, float]]:
    """Return the percentiles of each cue over entire clips of real speech."""
    return json.loads(CUE_RANGES.read_text("utf-8"))["percentiles"]


def _parse_claim(reason: Reason) -> tuple[str, Span] | None:
    if (match := _CLAIM_LINE.fullmatch(reason.text)) and (reason.dimension, match[1]) in _CLAIM_BY_PHRASE:
        return match[1], (float(match[2]), float(match[3]))
    return None


def _check_reason(reason: Reason, cues: Cues, offset: float) -> ClaimCheck:
    if not (parsed := _parse_claim(reason)):
        return ClaimCheck(reason, False, False)
    phrase, (start, end) = parsed
    claim = _CLAIM_BY_PHRASE[reason.dimension, phrase]
    confirmed, measurement_text = verify_claim(claim, (start, end), cues, offset)
    measured_reason = format_claim(claim, phrase, (start + offset, end + offset), measurement_text)
    return ClaimCheck(measured_reason, confirmed, claim.indicates_forgery)


def _measure_cue(claim: Claim, cue_name: str, span: Span, cues: Cues) -> tuple[float, str] | None:
    """Return the margin by which `claim` is true for one cue, in band widths, and the measurement text."""
    band = TYPICAL_BAND if claim.relation == "typical" else SINGLE_CUE_BAND if len(claim.cues) == 1 else MULTI_CUE_BAND
    low, high = (load_cue_ranges()[cue_name][str(percentile)] for percentile in band)
    width, format_value = high - low, CUES[cue_name].format
    is_entire_clip = span[1] - span[0] >= ENTIRE_CLIP_FRACTION * cues.duration
    if claim.relation == "typical" or (is_entire_clip and claim.relation != "steady"):
        if cue_name in _SPEAKER_DEPENDENT_CUES:
            return None
        value, real_range = cues.measure(cue_name, span), f"{format_value(low)} to {format_value(high)}"
        text = f"{format_value(value)}, where the middle {band[1] - band[0]}% of real clips have {real_range}"
    else:
        region = (span[0], sum(span) / 2) if is_entire_clip else span
        value, baseline = cues.measure(cue_name, region), cues.measure(cue_name, region, outside=True)
        low, high = baseline - width / 2, baseline + width / 2
        inside, outside = (" in the first half", "the second") if is_entire_clip else ("", "the rest of the clip")
        text = f"{format_value(value)}{inside}, against {format_value(baseline)} in {outside}"
    if math.isnan(value + low):
        return None
    deviation = max(low - value, value - high)
    margin = {"lower": low - value, "higher": value - high, "differs": deviation}.get(claim.relation, -deviation)
    return margin / width, f"{_SUBJECT_BY_CUE[cue_name]} is {text}" if len(claim.cues) > 1 else text


def _measure_comb(claim: Claim, span: Span, cues: Cues) -> tuple[float, str] | None:
    frame_rate, strength = cues.comb_analyzer.find_strongest_comb(span)
    if math.isnan(strength):
        return None
    text = f"strength {strength:.1f}, where real speech seldom reaches {COMB_THRESHOLD:g}"
    if claim.relation == "absent":
        return COMB_THRESHOLD - strength, f"the strongest has {text}"
    if frame_rate in MAINS_RATES:  # a vocoder at this frame rate cannot be distinguished from mains buzz
        return None
    return strength - COMB_THRESHOLD, f"lines every {frame_rate:.4g} Hz have {text}"


def _measure_jump(cue_name: str, time: float, cues: Cues, offset: float) -> tuple[float, str] | None:
    """Return the margin by which the jump at `time` exceeds the clip's JUMP_PERCENTILE, and the measurement text."""
    if math.isnan(jump := cues.measure_jump(cue_name, time)):
        return None
    track, unit = cues.get_track(cue_name), JUMP_UNITS[cue_name]
    baseline = float(np.percentile(track[np.isfinite(track)], JUMP_PERCENTILE))
    baseline_text = f"{JUMP_PERCENTILE}% of the clip changes by up to {baseline:.1f}{unit}"
    # The lower bound of 1.0 prevents rounding noise in a stationary signal from counting as a jump.
    return jump - max(baseline, 1.0), f"{jump:.1f}{unit} across {time + offset:.2f} s, where {baseline_text}"
