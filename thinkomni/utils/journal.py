"""A JSON Lines file of per-recording results, from which an interrupted run resumes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkomni.errors import DataError
from thinkomni.utils.files import attribute_errors
from thinkomni.utils.parsing import error_location

_ROW_START = b'{"audio": '


def _is_partial_row(line: bytes, result_keys: set[str]) -> bool:
    if line.endswith(b"\n") or not _ROW_START.startswith(line[: len(_ROW_START)]):
        return False
    try:
        return bool(result_keys & set(json.loads(line)))  # otherwise it may be a manifest with no final newline
    except ValueError:
        return True


class Journal:
    """Rows indexed by their first key, `audio`. Each row is synced to disk before the next is added."""

    def __init__(self, path: Path, result_keys: set[str], *settings: dict[str, Any] | None) -> None:
        """Every existing row must have one of `result_keys`.

        With `settings`, the header line must match one of them, and a new file gets the first.
        """
        self.path = path
        self._offsets: dict[str, int] = {}
        headers = [json.dumps({"settings": value}).encode() + b"\n" for value in settings if value is not None]
        path.parent.mkdir(parents=True, exist_ok=True)
        with attribute_errors(path), path.open("a+b") as file:
            if headers and not file.tell():
                file.write(headers[0])
            file.seek(0)
            header = file.readline(max(map(len, headers), default=0))
            if headers and header not in headers:
                raise DataError(f"{path}: was not saved with this model and these options; pass a different path")
            offset = self.header_size = len(header)
            for line_number, line in enumerate(file, 2 if header else 1):
                if _is_partial_row(line, result_keys):
                    break  # an interrupted run left a partial row
                with error_location(f"{path}:{line_number}"):
                    if line.strip():
                        row = json.loads(line)
                        if not (result_keys & set(row) and line.endswith(b"\n")):
                            raise DataError("is not a result row of this command; pass a different path")
                        self._offsets[row["audio"]] = offset
                offset += len(line)
            file.truncate(offset)

    def __contains__(self, name: object) -> bool:
        return name in self._offsets

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self.read_row(self._offsets[name])

    def read_row(self, offset: int) -> dict[str, Any]:
        with self.path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

    def iter_rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the byte offset and value of every row, including those with a repeated `audio`."""
        with self.path.open("rb") as file:
            offset = file.seek(self.header_size)
            for line in file:
                if line.strip():
                    yield offset, json.loads(line)
                offset += len(line)

    def add(self, row: dict[str, Any]) -> int:
        """Append `row`, and return its byte offset."""
        with attribute_errors(self.path), self.path.open("ab") as file:
            offset = self._offsets[row["audio"]] = file.tell()
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return offset
