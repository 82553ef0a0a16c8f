"""Select a spreadsheet's columns by their cells, where the headers alone are ambiguous."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from thinkomni.audio.discovery import AUDIO_FILE_PATTERN, read_duration
from thinkomni.errors import AudioError
from thinkomni.manifest import find_label
from thinkomni.utils.columns import (
    Column,
    identify_column,
    is_call_detail,
    is_missing,
    is_party_header,
    normalize_header,
    parse_seconds,
    resolve_columns,
)

_Row = dict[str, str]  # the cells that are not missing, by header

_CELL_PREDICATES: dict[str, Callable[[str], object]] = {"audio": AUDIO_FILE_PATTERN.fullmatch, "label": find_label}
_CLOCK_HEADER = re.compile(r"(time)?(start|begin|end|stop|finish|from|to|until|in|out)(time|timestamp|at)?")
_CLOCK_TIME = re.compile(r"(?P<hours>[01]?\d|2[0-3])(:[0-5]\d){1,2}(\.\d+)?(?P<suffix> ?([ap]\.?m\.?|z|utc))?", re.I)
_PARTY = re.compile(r"[+*#]?\d{3,}(\.0)?|[^\W\d].*")  # an extension, or a name such as "anonymous"
_MAX_MEASURED_ROWS = 25


def select_columns(
    headers: list[str], cell_rows: list[list[str]], find_audio: Callable[[str], str]
) -> dict[str, tuple[str, Column]]:
    """Map each recognised name to its header and meaning, as `resolve_columns` does, without a call log's columns."""
    if duplicate := next((header for header in headers if header and headers.count(header) > 1), None):
        raise ValueError(f"duplicate column {duplicate!r}")
    rows = [
        {header: cell for header, cell in zip(headers, cells, strict=False) if not is_missing(cell)}
        for cells in cell_rows
    ]
    names = {header: column.name for header in headers if (column := identify_column(header))}
    for name, is_valid in _CELL_PREDICATES.items():
        if len(candidates := [header for header in names if names[header] == name]) > 1:
            counts = {header: sum(bool(is_valid(row.get(header, ""))) for row in rows) for header in candidates}
            # Another column of that name holds IDs or categories if it has far fewer valid cells.
            names = {key: names[key] for key in names if key not in counts or 2 * counts[key] >= max(counts.values())}
    columns = resolve_columns(tuple(names))
    time_headers = [header for name in ("start", "end") for header in names if names[header] == name]
    ignored_headers = {header for header in time_headers if all(map(is_call_detail, _list_cells(rows, [header])))}
    party_headers = [header for header in time_headers if is_party_header(header)]
    clock_headers = [header for header in time_headers if _CLOCK_HEADER.fullmatch(normalize_header(header))]
    call_log = _CallLogDetector(rows, columns, find_audio)
    if call_log.has_parties(party_headers):
        ignored_headers.update(party_headers)
    if call_log.has_clock_times(clock_headers := [header for header in clock_headers if header not in ignored_headers]):
        ignored_headers.update(clock_headers)
    span_headers: dict[str, str] = {}
    for header in time_headers:
        if header not in ignored_headers and (other := span_headers.setdefault(names[header], header)) != header:
            raise ValueError(f"columns {other!r} and {header!r} both give the {names[header]} of a span; rename one")
    return resolve_columns(tuple(header for header in names if header not in ignored_headers))


def _list_cells(rows: list[_Row], headers: list[str]) -> list[str]:
    return [row[header] for row in rows for header in headers if header in row]


class _CallLogDetector:
    """Distinguishes the parties and clock times of calls from spans, which have the same headers."""

    def __init__(
        self, rows: list[_Row], columns: dict[str, tuple[str, Column]], find_audio: Callable[[str], str]
    ) -> None:
        self._rows, self._find_audio = rows, find_audio
        self._audio_header, self._label_header = columns["audio"][0], columns.get("label", ("",))[0]

    def has_parties(self, headers: list[str]) -> bool:
        cells = _list_cells(self._rows, headers)
        if not cells or not all(is_call_detail(cell) or _PARTY.fullmatch(cell) for cell in cells):
            return False
        if any(is_call_detail(cell) or not cell.removesuffix(".0").isdecimal() for cell in cells):
            return True
        if self._is_empty_for_real_rows(headers):
            return False
        pairs = (_list_cells([row], headers) for row in self._rows)
        if any(len(pair) == 2 and float(pair[0]) >= float(pair[1]) for pair in pairs) or self._exceeds_durations(
            headers
        ):
            return True
        raise ValueError(
            f"{headers[0]} {cells[0]!r} may be seconds or a telephone extension; "
            "rename the columns to 'start' and 'end', or to 'caller' and 'callee'"
        )

    def has_clock_times(self, headers: list[str]) -> bool:
        matches = [match for cell in _list_cells(self._rows, headers) if (match := _CLOCK_TIME.fullmatch(cell))]
        if len(matches) < len(_list_cells(self._rows, headers)) or not any(int(match["hours"]) for match in matches):
            return False
        if any(match["suffix"] for match in matches):
            return True
        return not self._is_empty_for_real_rows(headers) and self._exceeds_durations(headers)

    def _is_empty_for_real_rows(self, headers: list[str]) -> bool:
        """A call log has its columns for real calls too."""
        real_rows = [row for row in self._rows if find_label(row.get(self._label_header)) == "real"]
        return bool(real_rows) and not _list_cells(real_rows, headers)

    def _exceeds_durations(self, headers: list[str]) -> bool:
        """Return whether the first column's time is after the end of the recording in most rows."""
        results: list[bool] = []
        for row in self._rows:
            with suppress(AudioError, KeyError, ValueError):  # parsing the row reports these
                start_s = parse_seconds(row[headers[0]], headers[0])
                results.append(start_s > read_duration(Path(self._find_audio(row[self._audio_header]))))
            if len(results) == _MAX_MEASURED_ROWS:
                break
        return 2 * sum(results) > len(results) or not results
