"""Column names and cell values of labels, as spreadsheets, pandas and R write them."""

import math
import re
import unicodedata
from functools import lru_cache
from typing import Any, NamedTuple

from thinkomni.utils.parsing import parse_number

_ALIASES = {
    "audio": "file filename path filepath audiofile audiofilename audiopath audiofilepath recording",
    "label": "class groundtruth truth truelabel",
    "segments": "segment span spans",
    "channel": "channelindex channelidx channelno channelnr channelnum channelnumber audiochannel chan ch",
    "speaker": "speakerid speakername spk spkid",
    "generator": "generatorid generatorname",
    "language": "lang",
    "track": "labeltrack",
    "rationale_method": "rationalemethod",
    **dict.fromkeys(("source", "family", "transcript", "split", "rationale"), ""),
}
_NAMES_BY_ALIAS = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_UNIT_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 0.001),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
}
_UNITS = "|".join(_UNIT_SECONDS)
_FORGERY = "fake|deepfake|forged|forgery|spoof|spoofed|synthetic|edit|edited|splice|spliced|manipulated|tampered"
_REGION = "segment|seg|span|region|period|interval|range|section|part"
_SEGMENTS_COLUMN = re.compile(rf"(?:{_FORGERY})(?:{_REGION})s?|(?:fake|forged|spoof)(?:times|timestamps)")
_TIME_COLUMN = re.compile(
    rf"(?:(?:{_FORGERY}|{_REGION}|timestamp|time|t)*"
    r"(?:(?P<start>start|begin|onset|from|in|[tx]min)|(?P<end>end|stop|finish|offset|to|until|out|[tx]max))"
    r"(?:timestamp|time|ts|at|point|position|pos)?|(?P<duration>duration))"
    rf"(?:in)?(?:(?P<unit>{_UNITS})|(?P<count>samples?|frames?)|h*m+s+)?"
)
_NON_TIME_ALIASES = frozenset(("timeout", "tin", "tos", "ins", "outs"))
_TIME = re.compile(rf"(?:(?:(\d+):)?(\d+):(?=[0-5]\d(?!\d)))?(\d+[.,]?\d*|[.,]\d+)\s*({_UNITS})?")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_CALL_DETAIL = re.compile(r"\d{4}-\d\d-\d\d.*|\d+[-/.]\d+[-/.]\d+ \d+:\d\d.*|[+\d(][\d ()-]{8,}(\.\d+)?|.*@.*")
_PARTY_HEADERS = frozenset(("from", "to", "in", "out"))
_CHANNEL = re.compile(
    r"(?:(?:channel|chan|ch)[ ._#-]*)?(?:(?P<index>\d+)(?:[.,]0)?|(?P<side>left|l|right|r)(?:[ _]channel)?)"
)
_MISSING_TEXTS = frozenset(("", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"))


class Column(NamedTuple):
    name: str
    unit_s: float | None = 1.0  # For a time: the seconds per unit, or None for samples and frames.


def normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def identify_column(header: str) -> Column | None:
    """Return the meaning of `header`, ignoring case, spaces and punctuation, or None if it is unrecognised."""
    alias = normalize_header(header)
    if name := _NAMES_BY_ALIAS.get(alias):
        return Column(name)
    if _SEGMENTS_COLUMN.fullmatch(alias):
        return Column("segments")
    match = None if alias in _NON_TIME_ALIASES else _TIME_COLUMN.fullmatch(alias)
    if not match or (match["duration"] and match["count"]):
        return None
    name = next(name for name in ("start", "end", "duration") if match[name])
    return Column(name, None if match["count"] else _UNIT_SECONDS.get(match["unit"], 1.0))


@lru_cache(maxsize=256)
def resolve_columns(headers: tuple[str, ...]) -> dict[str, tuple[str, Column]]:
    """Map each recognised name to its header and meaning. The name itself takes precedence over its first alias."""
    columns: dict[str, tuple[str, Column]] = {}
    exact_names = set()
    # "recording" is often an ID beside the file name.
    for header in sorted(headers, key=lambda header: normalize_header(header) == "recording"):
        if not (column := identify_column(header)):
            continue
        if header.strip().lower() != column.name:
            columns.setdefault(column.name, (header, column))
        elif column.name in exact_names:
            raise ValueError(f"duplicate column {column.name!r}")
        else:
            exact_names.add(column.name)
            columns[column.name] = header, column
    return columns


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in _MISSING_TEXTS
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_party_header(header: str) -> bool:
    """Return whether `header`, such as "from", can denote a party of a call as well as one end of a span."""
    return normalize_header(header) in _PARTY_HEADERS


def parse_channel(value: Any) -> int | None:
    """Return the zero-based index, or None for a value that is not one, such as "telephone" or -1."""
    if not (match := _CHANNEL.fullmatch(str(value).strip().lower())):
        return None
    return int(match["index"]) if match["index"] else int(match["side"].startswith("r"))


def is_call_detail(value: Any) -> bool:
    """Call logs have columns named "start", "end", "from" and "to" too, with dates, telephone numbers or addresses."""
    return bool(_CALL_DETAIL.fullmatch(str(value)))


def parse_seconds(value: Any, name: str, unit_s: float | None = 1.0, has_decimal_comma: bool = False) -> float:
    """Parse a number of `unit_s`, a number with a unit, or `[h:]m:ss.f`. `name` identifies the cell in an error."""
    if unit_s is None:
        raise ValueError(f"{name} {value!r} is not in seconds; convert the column to seconds, or rename it")
    if not (isinstance(value, str) and (match := _TIME.fullmatch(unicodedata.normalize("NFKC", value).strip()))):
        return round(parse_number(value, name) * unit_s, 9) if unit_s != 1 else parse_number(value, name)
    hours, minutes, digits, unit = match.groups()
    unit_s = 1.0 if minutes else _UNIT_SECONDS.get(unit, unit_s)
    grouped = None if minutes else _GROUPED_DIGITS.fullmatch(digits)
    if grouped and (unit_s < 1 or (grouped[1] == "," and not has_decimal_comma)):
        candidates = f"{float(digits.replace(',', '.')):g} or {digits.replace(grouped[1], '')}"
        raise ValueError(f"{name} {value!r} is ambiguous; write {candidates}")
    return round(3600 * int(hours or 0) + 60 * int(minutes or 0) + float(digits.replace(",", ".")) * unit_s, 9)
