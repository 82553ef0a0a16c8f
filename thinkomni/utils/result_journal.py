"""A journal that reuses a result only for the same settings, release and recording content."""

import logging
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from thinkomni.errors import DataError
from thinkomni.utils.files import check_writable, write_atomically
from thinkomni.utils.hashing import compute_fingerprint, compute_recording_fingerprint
from thinkomni.utils.journal import Journal
from thinkomni.utils.parsing import error_location

logger = logging.getLogger(__name__)

RESUME_KEY = "resume"  # absent from the rows of releases up to 0.3.1
_ODDS_TOLERANCE = 1e-4  # allows for floating-point error

_Location = tuple[str, int | None]  # the path relative to the journal, and the channel


@dataclass(frozen=True)
class RecordingKey:
    name: str  # as passed by the caller
    location: _Location
    fingerprint: str | None  # None if the recording is unreadable or is not a regular file


class _LegacyRow(NamedTuple):
    offset: int
    duration: float | None
    score: float | None

    def matches_result(self, row: dict[str, Any]) -> bool:
        """Return whether `row` has the same duration and score, which identify a recording that has no fingerprint."""
        score = row.get("score")
        if not (self.score and score and max(self.score, score) < 1 and self.duration == row.get("duration")):
            return False
        # Scores cluster near 0 and 1, so the odds are compared.
        return math.isclose(self.score / (1 - self.score), score / (1 - score), rel_tol=_ODDS_TOLERANCE)


class ResultJournal:
    """Holds one row per recording: a new row replaces the earlier rows of the same location.

    A relative name in a row of 0.3.1 has an unknown working directory, so only an equal result replaces that row.
    """

    def __init__(self, journal: Journal, settings: dict[str, Any]) -> None:
        self._journal, self._settings_digest = journal, compute_fingerprint(settings)[:16]
        self._path = journal.path.resolve()
        self._get_relative_directory = cache(partial(_to_relative_path, start=self._path.parent))
        self._offsets_by_location: dict[_Location, list[int]] = {}
        self._legacy_rows_by_location: dict[_Location, list[_LegacyRow]] = {}
        self._offsets_by_content: dict[tuple[str, int | None, str], int] = {}
        self._has_replaced_rows = False
        unverifiable_count = 0
        for offset, row in journal.iter_rows():
            with error_location(journal.path):
                if RESUME_KEY in row and row[RESUME_KEY]["settings"] != self._settings_digest:
                    raise DataError("has results of another model or other settings; pass a different path")
                self._index_row(offset, row)
            unverifiable_count += RESUME_KEY not in row
        if unverifiable_count:
            message = "%s: %d rows have no checksum (0.3.1 or earlier); their recordings are screened again if given"
            logger.info(message, journal.path, unverifiable_count)

    def compute_key(self, name: str, channel: int | None = None, decoding_options: object = None) -> RecordingKey:
        """Call this before screening, so that a recording that changes meanwhile is screened again on resume."""
        fingerprint = None
        with suppress(OSError):  # screening reports the error
            if Path(name).is_file():  # hashing would consume a pipe
                fingerprint = compute_recording_fingerprint(Path(name), channel, decoding_options)
        return RecordingKey(name, self._get_location(name, channel), fingerprint)

    def find_result(self, key: RecordingKey) -> dict[str, Any] | None:
        """Return the stored record if it is still valid. An error is never reused."""
        if not key.fingerprint:
            return None
        # The lookup by name finds the row after the journal or the recordings have moved.
        offset_by_name = self._offsets_by_content.get((key.name, key.location[1], key.fingerprint))
        if (offset := self._offsets_by_location.get(key.location, [offset_by_name])[-1]) is None:
            return None
        row = self._journal.read_row(offset)
        is_valid = row.pop(RESUME_KEY, {}).get("fingerprint") == key.fingerprint and "error" not in row
        return row | {"audio": key.name} if is_valid else None

    def add_result(self, key: RecordingKey, record: dict[str, Any]) -> None:
        """Store `record`. The error of a missing or unreadable recording does not replace its earlier row."""
        has_row = key.location in self._offsets_by_location or key.location in self._legacy_rows_by_location
        if "error" in record and not key.fingerprint and has_row:
            return
        path, channel = key.location
        row = record if channel is None else record | {"channel": channel}
        row = row | {RESUME_KEY: {"path": path, "fingerprint": key.fingerprint, "settings": self._settings_digest}}
        self._index_row(self._journal.add(row), row)

    def remove_replaced_rows(self) -> None:
        """Rewrite the file atomically. This invalidates the offsets, so it must be the last call."""
        if not self._has_replaced_rows:
            return
        legacy_offsets = sorted(row.offset for rows in self._legacy_rows_by_location.values() for row in rows)
        with write_atomically(self._path) as temporary_path:
            with self._path.open("rb") as source, temporary_path.open("wb") as target:
                target.write(source.read(self._journal.header_size))
                for offsets in legacy_offsets, *self._offsets_by_location.values():
                    for offset in offsets:
                        source.seek(offset)
                        target.write(source.readline())
                target.flush()
                os.fsync(target.fileno())
            shutil.copymode(self._path, temporary_path)

    def _get_location(self, name: str, channel: int | None) -> _Location:
        """Only the directory is resolved, because two links to one file are two recordings."""
        directory, file_name = os.path.split(name)
        return Path(self._get_relative_directory(directory), file_name).as_posix(), channel

    def _index_row(self, offset: int, row: dict[str, Any]) -> None:
        name, channel = row["audio"], row.get("channel")
        if resume := row.get(RESUME_KEY):
            self._has_replaced_rows |= (location := (resume["path"], channel)) in self._offsets_by_location
            self._offsets_by_location[location] = [offset]
            self._offsets_by_content[name, channel, resume["fingerprint"]] = offset
            if legacy_rows := self._legacy_rows_by_location.get(location):
                remaining_rows = [legacy_row for legacy_row in legacy_rows if not legacy_row.matches_result(row)]
                self._has_replaced_rows |= len(remaining_rows) < len(legacy_rows)
                self._legacy_rows_by_location[location] = remaining_rows
        elif (directory := Path(name).parent) == directory.resolve():  # absolute, and without a symbolic link
            self._offsets_by_location.setdefault(self._get_location(name, channel), []).append(offset)
        else:
            legacy_row = _LegacyRow(offset, row.get("duration"), row.get("score"))
            self._legacy_rows_by_location.setdefault(self._get_location(name, channel), []).append(legacy_row)


def _to_relative_path(name: str, start: Path) -> str:
    path = Path(os.path.realpath(name))
    return os.path.relpath(path, start) if path.anchor == start.anchor else str(path)  # Windows drives can differ


@contextmanager
def open_result_journal(
    path: Path, result_keys: set[str], settings: dict[str, Any], headers: Sequence[dict[str, Any]] = ()
) -> Iterator[ResultJournal]:
    """Lock and open `path`. With `headers`, its first line must hold one of them; a new file gets the first."""
    from filelock import FileLock, Timeout

    check_writable(path)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
        except Timeout:
            raise DataError(f"{path}: is locked by another run") from None
        journal = ResultJournal(Journal(path, result_keys, *headers), settings)
        stack.callback(journal.remove_replaced_rows)
        yield journal
