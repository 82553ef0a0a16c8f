"""Export model-labelled rationales to a CSV file for review, and import the reviewed file."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from thinkomni.data.rationales.seeds import is_model_labelled
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.text.answer import DIMENSIONS, Reason, format_span
from thinkomni.utils.csv_cells import escape_csv_cell
from thinkomni.utils.files import write_atomically
from thinkomni.utils.parsing import error_location, read_text

REVIEWED_SUFFIX = ", reviewed"
_COLUMNS = ("audio", "label", "segments", "dimension", "text", "keep")


def write_review(path: Path, clips: Sequence[Clip]) -> None:
    """Write one CSV row per line of each model-labelled rationale."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for clip in filter(is_model_labelled, clips):
            clip_cells = (_format_clip_name(clip, path), clip.label, " ".join(map(format_span, clip.segments)))
            for reason in clip.rationale:
                cells = (*clip_cells, reason.dimension, reason.text, "")
                writer.writerow(escape_csv_cell(cell, reversible=True) for cell in cells)


def apply_review(path: Path, clips: Sequence[Clip]) -> list[Clip]:
    """Replace each listed clip's rationale with its rows not marked "no". It is reviewed if every row is marked."""
    audio_paths = [_format_clip_name(clip, path) for clip in clips]
    rows_by_path = _read_review(path, set(audio_paths))
    updated_clips = []
    for audio_path, clip in zip(audio_paths, clips, strict=True):
        if rows := rows_by_path.get(audio_path):
            rationale = tuple(reason for reason, keep in rows if keep != "no")
            suffix = REVIEWED_SUFFIX if all(keep for _, keep in rows) else ""
            method = (clip.rationale_method or "written in review").removesuffix(REVIEWED_SUFFIX) + suffix
            clip = replace(clip, rationale=rationale, rationale_method=method if rationale else None)
        updated_clips.append(clip)
    return updated_clips


def _read_review(path: Path, audio_paths: set[str]) -> dict[str, list[tuple[Reason, str]]]:
    reader = csv.DictReader(io.StringIO(read_text(path)), restval="")
    rows_by_path = defaultdict(list)
    try:
        if not set(_COLUMNS) <= set(reader.fieldnames or ()):
            raise DataError(f"{path}: expected the comma-separated columns {', '.join(_COLUMNS)}")
        for row in filter(lambda row: any(row.values()), reader):
            with error_location(f"{path}:{reader.line_num}"):
                audio_path, dimension, text, keep = (row[key].removeprefix("'") for key in ("audio", *_COLUMNS[3:]))
                reason, keep = Reason(dimension.strip(), " ".join(text.split())), keep.strip().lower()
                if audio_path not in audio_paths:
                    raise ValueError(f"{audio_path} is not in the manifest")
                if keep not in ("yes", "no", ""):
                    raise ValueError(f"keep must be yes, no or empty, got {keep!r}")
                if keep != "no" and not (reason.dimension in DIMENSIONS and reason.text):
                    raise ValueError(f"expected non-empty text and a dimension in {DIMENSIONS}, got {reason}")
                rows_by_path[audio_path].append((reason, keep))
    except csv.Error as error:
        raise DataError(f"{path}:{reader.line_num}: {error}") from error
    return rows_by_path


def _format_clip_name(clip: Clip, review_path: Path) -> str:
    name = Path(os.path.relpath(clip.audio, review_path.absolute().parent.resolve())).as_posix()
    name = name.encode(errors="backslashreplace").decode()  # The file name may not be UTF-8.
    return name if clip.channel is None else f"{name} (channel {clip.channel})"
