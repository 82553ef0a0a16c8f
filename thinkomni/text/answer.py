"""The text format of the Thinker's answer: a rationale, a detection line and a localisation line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from thinkomni.errors import DataError
from thinkomni.utils.intervals import Span

Label = Literal["real", "fake", "partial"]
LABELS: tuple[Label, ...] = ("real", "fake", "partial")  # a label's index is its digit in the detection line

DIMENSIONS = (
    "Spectral Artifacts",
    "Prosodic Features",
    "Linguistic Naturalness",
    "Environmental Consistency",
    "Vocal Texture",
    "Boundary Analysis",
    "Speaker Consistency",
    "Temporal Coherence",
    "Artificial Generation Signatures",
)

THINK_OPEN = "<think>\n"
THINK_CLOSE = "</think>\n\n"
DETECTION_PREFIX = "Detection Result: "
LOCALIZATION_PREFIX = "\nLocalization Result:"
NO_SPANS = " None"

_LABEL_BY_TEXT: dict[str, Label] = {
    **{str(digit): label for digit, label in enumerate(LABELS)},
    "fully real": "real",
    "fully fake": "fake",
    "partially fake": "partial",
}
_THINK_BLOCK = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_DETECTION = re.compile(rf"Detection Result:\s*({'|'.join(_LABEL_BY_TEXT)})\b", re.IGNORECASE)
_LOCALIZATION = re.compile(r"Localization Result:(.*)", re.IGNORECASE)
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*s?\s*-\s*(\d+(?:\.\d+)?)")


@dataclass(frozen=True)
class Reason:
    """One line of a rationale."""

    dimension: str
    text: str


@dataclass(frozen=True)
class Answer:
    label: Label
    spans: tuple[Span, ...] = ()
    rationale: tuple[Reason, ...] = ()


def format_span(span: Span) -> str:
    return f"{span[0]:.2f}-{span[1]:.2f}"


def format_rationale(rationale: Iterable[Reason]) -> str:
    return "".join(f"{reason.dimension}: {reason.text}\n" for reason in rationale)


def parse_rationale(text: str) -> tuple[Reason, ...]:
    """Parse the lines of the form `Dimension: evidence`."""
    parts = (line.partition(":") for line in text.splitlines())
    return tuple(Reason(dimension.strip(), evidence.strip()) for dimension, _, evidence in parts if evidence.strip())


def parse_answer(text: str) -> Answer:
    """Parse an answer in the paper's format. Spans are not validated: they may overlap or exceed the clip."""
    think_block = _THINK_BLOCK.search(text)
    conclusion = text[think_block.end() :] if think_block else text
    if not (detection := _DETECTION.search(conclusion)):
        raise DataError("the answer has no 'Detection Result:' line with 0, 1 or 2")
    label = _LABEL_BY_TEXT[detection[1].lower()]
    localization = _LOCALIZATION.search(conclusion)
    times = _SPAN.findall(localization[1]) if localization and label != "real" else []
    spans = tuple((float(start), float(end)) for start, end in times)
    return Answer(label, spans, parse_rationale(think_block[1]) if think_block else ())
