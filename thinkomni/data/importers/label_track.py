"""Audacity label tracks: a start time, an end time and a text on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from thinkomni.errors import DataError
from thinkomni.manifest import parse_spans
from thinkomni.text.answer import Label
from thinkomni.utils.intervals import FRAME_S, Span, clip_spans, get_total_duration, merge_spans
from thinkomni.utils.parsing import error_location, read_lines

_REAL_TERMS = (
    "real|bona ?fide|genuine|original|orig|authentic|human|natural|un(?:edited|modified|altered|touched|changed)"
)
_FORGED_TERMS = (
    "(?:deep ?)?faked?|spoof(?:ed)?|forged|forgery|synthetic|synthesi[sz]ed|tts|cloned?|generated|edit(?:ed)?"
    "|spliced?|inserted|replaced|manipulated|tampered"
)
_LABEL_TERM = re.compile(rf"\b(?P<negation>(?:not?|non) )?(?:(?P<real>{_REAL_TERMS})|{_FORGED_TERMS})\b")
# A transcript can start with two integers too, but they are not separated by a tab.
_FIRST_LINE = re.compile(r"\d+([.,]\d+)?\t\d+([.,]\d+)?(\s|$)|\d+[.,]\d+ +\d+([.,]\d+)?(\s|$)")
_MAX_OVERLAP_S = 0.25  # allows for imprecise selections


class _Region(NamedTuple):
    location: str
    span: Span
    text: str
    label: Label | None  # None if the text names no label


def is_label_track(path: Path) -> bool:
    try:
        _, line = next(read_lines(path), ("", "")) if path.is_file() else ("", "")
    except DataError:  # a transcript in another code page
        return False
    return bool(_FIRST_LINE.match(line))


def read_forged_spans(path: Path, clip_label: Label | None, is_forged_by_default: bool = True) -> list[Span]:
    """Return the forged regions. `is_forged_by_default` applies to the regions whose text names no label."""
    regions = _read_regions(path)
    real_regions = [region for region in regions if region.label == "real"]
    forged_regions = [
        region for region in regions if region.label == "fake" or (is_forged_by_default and not region.label)
    ]
    for region in forged_regions:
        with error_location(region.location):
            _check_forged_region(region, regions)
    if real_regions and not forged_regions and clip_label in ("fake", "partial"):
        raise DataError(f"{path}: has only real regions, but the clip is labelled {clip_label}; add its forged regions")
    spans = merge_spans(region.span for region in forged_regions)
    for real_start, real_end in (region.span for region in real_regions):
        spans = clip_spans(spans, 0.0, real_start) + merge_spans((max(start, real_end), end) for start, end in spans)
    return merge_spans(spans)


def _read_regions(path: Path) -> list[_Region]:
    regions = []
    for location, line in read_lines(path):
        with error_location(location):
            if line.startswith("\\"):  # The frequency range of the previous label.
                continue
            fields = line.split(maxsplit=2)
            [span] = parse_spans([[field.replace(",", ".") for field in fields[:2]]])
            text = "".join(fields[2:])
            regions.append(_Region(location, span, text, _parse_region_label(text)))
    return regions


def _parse_region_label(text: str) -> Label | None:
    if text.lower().startswith("inconclusive"):  # as `screen --labels` writes it
        raise ValueError(f"text {text!r} is not a label; write 'real' or 'fake', or delete the region")
    matches = _LABEL_TERM.finditer(re.sub(r"[\W\d_]+", " ", text.lower()))
    labels: set[Label] = {"real" if bool(match["real"]) != bool(match["negation"]) else "fake" for match in matches}
    if len(labels) > 1:
        raise ValueError(f"text {text!r} is ambiguous; write 'real' or 'fake'")
    return next(iter(labels), None)


def _check_forged_region(region: _Region, regions: list[_Region]) -> None:
    start, end = region.span
    if start == end:
        raise ValueError(f"point label at {start:g} s; select the forged region before adding its label")
    if not 0 <= start < end:
        raise ValueError(f"region {start:g}-{end:g} must satisfy 0 <= start < end")
    real_spans = [other.span for other in regions if other.label == "real"]
    if get_total_duration(clip_spans(real_spans, start, end)) > min(_MAX_OVERLAP_S, (end - start) / 2):
        raise ValueError(f"forged region {start:g}-{end:g} overlaps a real region")
    # A region that adjoins a "fake" one under another text is probably real, in an unrecognised term or language.
    if region.text and not region.label:
        fake_spans = [other.span for other in regions if other.label == "fake"]
        if clip_spans(fake_spans, start - FRAME_S, end + FRAME_S):
            raise ValueError(f"text {region.text!r} is ambiguous beside a forged region; write 'real' or 'fake'")
