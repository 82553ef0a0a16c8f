"""Corpora with segment timestamps in text files: HAD, ADD 2023, SINE, LlamaPartialSpoof and Speech-Forensics."""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.manifest import TEST, TRAIN, VALIDATION, parse_label, parse_spans
from thinkomni.utils.intervals import Span
from thinkomni.utils.parsing import parse_number, read_lines, split_fields

_ADD_SPLITS = {"T": TRAIN, "D": VALIDATION, "E": TEST}
_SINE_PATTERN = re.compile(r"_(real|resyn|edit|cut_paste)_medium-(\d+)-")
_LLAMA_PATTERN = re.compile(r"(?:\w+-clean|\w+-(?P<generator>.+)-(?P<extent>full|partial)[-a-z]*)_(?P<speaker>\d+)_")


def build_row(spans: Sequence[Span], duration: float, is_real: bool) -> dict[str, Any]:
    """Build a manifest row, checking that the forged `spans` are consistent with the clip-level label `is_real`."""
    if is_real == bool(spans):
        raise ValueError(f"clip is labelled {'real' if is_real else 'forged'} but has {len(spans)} forged segments")
    return {"label": "real" if is_real else "partial", "segments": spans, "duration": duration}


def _parse_segments(segments: Sequence[str], real_tag: str, fake_tag: str) -> tuple[list[Span], float]:
    """Parse `start-end-tag` strings, and return the forged spans and the largest end time."""
    segment_fields = [segment.split("-") for segment in segments]
    for segment, fields in zip(segments, segment_fields, strict=True):
        if len(fields) != 3 or fields[2] not in (real_tag, fake_tag):
            raise ValueError(f"segment {segment!r} is not start-end-{real_tag} or start-end-{fake_tag}")
    spans = parse_spans([fields[:2] for fields in segment_fields])
    forged_spans = [span for span, fields in zip(spans, segment_fields, strict=True) if fields[2] == fake_tag]
    return forged_spans, max(end for _, end in spans)


def parse_had(line: str) -> dict[str, Any]:
    name, segments, label = split_fields(line, 3)
    if label not in ("0", "1"):
        raise ValueError(f"label {label!r} is not 1 (real) or 0 (forged)")
    return {"audio": name} | build_row(*_parse_segments(segments.split("/"), "T", "F"), is_real=label == "1")


def parse_add2023(line: str) -> dict[str, Any]:
    match = re.match(r"ADD2023_T2_([TDE])_", line)
    return parse_had(line) | {"split": match and _ADD_SPLITS[match[1]]}


def parse_sine(line: str) -> dict[str, Any]:
    row = parse_had(line)
    if match := _SINE_PATTERN.search(row["audio"]):
        row |= {"speaker": match[2], "generator": None if match[1] == "real" else f"sine-{match[1]}"}
        # SINE labels vocoded speech as real because its words are unchanged. The paper treats it as fake.
        if match[1] == "resyn":
            row["label"] = "fake"
    return row


def parse_llama(line: str) -> dict[str, Any]:
    fields = line.split()
    if len(fields) < 4:
        raise ValueError(f"expected at least 4 columns (id, duration, label, segments), got {len(fields)}")
    spans, _ = _parse_segments(fields[3:], "bonafide", "spoof")
    row = build_row(spans, parse_number(fields[1], "duration"), is_real=parse_label(fields[2]) == "real")
    if match := _LLAMA_PATTERN.match(fields[0]):
        row |= {"speaker": match["speaker"], "generator": match["generator"]}
        if match["extent"] == "full":
            row |= {"label": "fake", "segments": ()}
    return row | {"audio": fields[0]}


def read_forensics(path: Path) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each clip has two lines: `id|...`, then a Python list of duration, 'True' if real, times and generators."""
    lines = list(read_lines(path))
    for (location, id_line), (_, label_line) in zip_longest(lines[::2], lines[1::2], fillvalue=("", "")):
        yield location, (id_line.partition("|")[0], label_line)


def parse_forensics(record: tuple[str, str]) -> dict[str, Any]:
    try:
        duration, real_flag, *forgery_fields = ast.literal_eval(record[1])
    except (SyntaxError, ValueError) as error:
        raise ValueError("the next line is not a list of duration, label, times and generators") from error
    times, generators = ([], []) if real_flag == "True" else forgery_fields[:2]
    spans = parse_spans(np.reshape(times, (-1, 2)).tolist())
    row = build_row(spans, parse_number(duration, "duration"), is_real=real_flag == "True")
    return row | {"audio": record[0], "generator": "+".join(sorted(set(generators)))}
