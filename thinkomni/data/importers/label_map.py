"""Translate a spreadsheet's own label values, such as "Fraud" and "Legit", to the manifest's labels."""

import re
import unicodedata
from collections.abc import Mapping

from thinkomni.errors import DataError
from thinkomni.manifest import parse_label
from thinkomni.text.answer import Label
from thinkomni.utils.parsing import error_location

LabelMap = Mapping[str, Label]
"""Keyed by normalised cell value; build it with `parse_label_map`."""

_ENTRY = re.compile(r"([^=]+)=([^=,]+)(?:,|$)")  # a value may contain commas, as in "Fraud, confirmed=fake"
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)[.,]0+")


def parse_label_map(text: str) -> LabelMap:
    """Parse `VALUE=LABEL` entries that are separated by commas."""
    label_map: dict[str, Label] = {}
    entries = _ENTRY.findall(text)
    if not entries or _ENTRY.sub("", text).strip() or not all(value.strip() for value, _ in entries):
        raise DataError(f"--label-map must have the form Fraud=fake,Legit=real, got {text!r}")
    with error_location("--label-map"):
        for value, name in entries:
            if label_map.setdefault(_normalize_value(value), label := parse_label(name)) != label:
                raise ValueError(f"value {value.strip()!r} is mapped to two labels")
    return label_map


def translate_label(cell: str, label_map: LabelMap) -> str:
    """Return the label of `cell`, or `cell` itself if it is not in `label_map`."""
    return label_map.get(_normalize_value(cell), cell)


def _normalize_value(value: str) -> str:
    value = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(value)) else value
