"""Labels in a CSV file, with forged spans in its cells or in Audacity label tracks."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from thinkomni.data.importers.collection import LABELLED_SPAN_KEY
from thinkomni.data.importers.label_map import LabelMap, translate_label
from thinkomni.data.importers.label_track import read_forged_spans
from thinkomni.data.importers.locator import FileLocator
from thinkomni.data.importers.sheet_columns import select_columns
from thinkomni.errors import DataError
from thinkomni.manifest import find_label, parse_label, parse_spans
from thinkomni.text.answer import LABELS
from thinkomni.utils.columns import Column, identify_column, is_missing, parse_channel, parse_seconds
from thinkomni.utils.intervals import Span
from thinkomni.utils.parsing import error_location, read_text

logger = logging.getLogger(__name__)

_MAX_HEADER_LINE = 20
_SPAN_SEPARATOR = re.compile(r"[;|\n]|,\s|(?<=\.\d),|(?<=\.\d\d),|(?<=\.\d{3}),|(?<=\d)\s+(?=\d)")


@dataclass(frozen=True)
class _Sheet:
    headers: list[str]
    columns: dict[str, tuple[str, Column]]
    label_headers: list[str]
    delimiter: str
    track_locator: FileLocator

    def parse_time(self, name: str, cell: str) -> float:
        header, column = self.columns[name]
        # A duration is compared with the recording's, which rejects the wrong reading of "1,234".
        return parse_seconds(cell, header, column.unit_s, self.delimiter == ";" or name == "duration")


def read_csv_records(
    path: Path, find_audio: Callable[[str], str], label_map: LabelMap | None = None
) -> Iterator[tuple[str, tuple[_Sheet, list[str]]]]:
    lines = [f"{line}\n" for line in read_text(path).split("\n")]
    header_index, delimiter = _find_header(path, lines)
    (header_line_number, headers), *rows = _read_rows(path, lines, header_index, delimiter)
    if rows and _is_total_row(rows[-1][1]):
        rows.pop()
    rows = [(line_number, cells) for line_number, cells in rows if cells != headers]  # concatenated files repeat it
    label_headers = [header for header in headers if identify_column(header) == Column("label")]
    if label_map:
        for (_, cells), index in product(rows, map(headers.index, label_headers)):
            if index < len(cells):
                cells[index] = translate_label(cells[index], label_map)
    with error_location(f"{path}:{header_line_number}"):
        columns = select_columns(headers, [cells for _, cells in rows], find_audio)
    if ignored_columns := _list_ignored_columns(headers, columns, [cells for _, cells in rows]):
        logger.warning("warning: %s: these columns are not interpreted: %s", path, ", ".join(ignored_columns))
    track_locator = FileLocator(path.parent, re.compile(r".*\.txt", re.IGNORECASE))
    sheet = _Sheet(headers, columns, label_headers, delimiter, track_locator)
    return ((f"{path}:{line_number}", (sheet, cells)) for line_number, cells in rows)


def _list_ignored_columns(
    headers: list[str], columns: dict[str, tuple[str, Column]], rows: list[list[str]]
) -> list[str]:
    """Describe each non-empty column that is unrecognised, and a channel column with values that are not channels."""
    names = {header: name for name, (header, _) in columns.items()}
    descriptions = []
    for index, header in enumerate(headers):
        cells = (row[index] for row in rows if index < len(row) and not is_missing(row[index]))
        if header not in names and any(cells):
            descriptions.append(repr(header) if header else f"column {index + 1} (no header)")
        elif names.get(header) == "channel" and (texts := [cell for cell in cells if parse_channel(cell) is None]):
            descriptions.append(f"{header!r} (values such as {texts[0]!r})")
    return descriptions


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the line index and delimiter of the header, which may follow a title."""
    for index in range(min(len(lines), _MAX_HEADER_LINE)):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader(islice(lines, index, None), delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            names = {column.name for column in map(identify_column, cells) if column}
            if "audio" in names and {"label", "track"} & names:
                return index, delimiter
    raise DataError(f"{path}: no header with the columns 'audio' and 'label', or 'audio' and 'track'")


def _read_rows(path: Path, lines: list[str], start_index: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and stripped cells of each non-empty row."""
    # Strict mode detects an unclosed quote, but also rejects spaces after a closing quote, so they are removed.
    separator = re.escape(delimiter)
    quoted_cell = rf'(?<![^{separator}\n])( *"[^"]*(?:""[^"]*)*")(?:[^\S{separator}\n]+(?=[{separator}\n]))?'
    text = re.sub(quoted_cell, r"\1", "".join(lines[start_index:]))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start_index + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line_number, cells
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}:{line_number}: {error}") from error


def _is_total_row(cells: list[str]) -> bool:
    texts = [cell.lower().rstrip(":") for cell in cells if any(map(str.isalpha, cell))]
    return texts in (["total"], ["totals"], ["grand total"], ["sum"])


def parse_csv_record(record: tuple[_Sheet, list[str]]) -> dict[str, Any]:
    sheet, cells = record
    if any(cells[len(sheet.headers) :]):
        raise ValueError(f"row has {len(cells)} cells but the header has {len(sheet.headers)}")
    remaining_cells = {header: cell for header, cell in zip(sheet.headers, cells, strict=False) if header and cell}
    label_cells = {header: cell for header, cell in remaining_cells.items() if header in sheet.label_headers}
    values = {name: remaining_cells.pop(header, None) for name, (header, _) in sheet.columns.items()}
    row: dict[str, Any] = {name: cell for name, cell in values.items() if not is_missing(cell)}
    if "audio" not in row or not {"label", "track"} & set(row):
        raise ValueError(f"column {'label' if 'audio' in row else 'audio'!r} is empty")
    if "label" in row and not find_label(row["label"]):
        raise ValueError(f"label {row['label']!r} is not one of {', '.join(LABELS)}; translate it with --label-map")
    if "duration" in row:
        row["duration"] = sheet.parse_time("duration", row["duration"])
    if (spans := _pop_spans(sheet, row)) is not None:
        # With spans, the label "fake" only indicates forgery; the spans determine its extent.
        label = parse_label(row.get("label", "partial" if spans else "real"))
        row |= {"segments": spans, "label": "partial" if spans and label != "real" else label}
    _check_labels_agree(label_cells, has_spans=bool(spans))
    row.setdefault("segments", [])
    return {re.sub(r"[ -]", "_", header.lower()): cell for header, cell in remaining_cells.items()} | row


def _check_labels_agree(cells: dict[str, str], has_spans: bool) -> None:
    """Raise ValueError if two label columns differ. Beside spans, "fake" and "partial" are equivalent."""
    labels = {header: label for header, cell in cells.items() if (label := find_label(cell))}
    if len({"fake" if has_spans and label == "partial" else label for label in labels.values()}) > 1:
        description = " and ".join(f"{header} {cells[header]!r}" for header in labels)
        raise ValueError(f"{description} disagree; correct one cell, or rename the column that is not the label")


def _pop_spans(sheet: _Sheet, row: dict[str, Any]) -> list[Span] | None:
    """Remove the cells that give spans from `row`, and return the forged spans, or None if there is no such cell."""
    cells = {name: row.pop(name) for name in ("track", "segments", "start", "end") if name in row}
    if not cells:
        return None
    if set(cells) == {"track"}:
        track_path = Path(sheet.track_locator.find(cells["track"], "label track"))
        return read_forged_spans(track_path, parse_label(row["label"]) if "label" in row else None)
    if set(cells) == {"segments"}:
        return _parse_segments_cell(cells["segments"], sheet.delimiter == ";")
    description = " and ".join(f"{sheet.columns[name][0]} {cell!r}" for name, cell in cells.items())
    if set(cells) != {"start", "end"}:
        raise ValueError(f"{description}: give spans as either 'start' with 'end', or 'segments', or 'track'")
    start, end = (sheet.parse_time(name, cells[name]) for name in ("start", "end"))
    is_real = parse_label(row["label"]) == "real"
    if not (0 <= start < end or (is_real and start == end)):
        raise ValueError(f"{description}: expected 0 <= start < end")
    row[LABELLED_SPAN_KEY] = start, end
    return [] if is_real else [(start, end)]


def _parse_segments_cell(cell: str, has_decimal_comma: bool) -> list[Span]:
    """Parse a list of pairs, as pandas writes it, or ranges such as `1.38-1.9; 2.4-3`."""
    if cell.startswith(("[", "(")):
        try:
            return parse_spans(json.loads(cell.translate(str.maketrans("()'", '[]"'))))
        except ValueError as error:
            raise ValueError(f"segments {cell!r} are not a list of [start, end]") from error
    pairs = [re.split("[-\u2013]", text) for text in _SPAN_SEPARATOR.split(cell) if text.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"segments {cell!r} are not ranges in the form '1.38-1.9; 2.4-3'")
    return parse_spans([[parse_seconds(text, "segments", 1, has_decimal_comma) for text in pair] for pair in pairs])
