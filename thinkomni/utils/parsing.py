"""Read the rows of text files, each with its location (`file:line`) for error messages."""

import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from thinkomni.errors import DataError, ThinkOmniError, summarize_error

# Unrestricted detection reads one accent in Windows-1252 as Big5 or a Baltic code page.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MAX_CP1252_CHAOS = 0.3  # Any other code page also decodes as Windows-1252, but to implausible text.
_OBJECT_SEPARATOR = re.compile(r"[\s,\ufeff]*")


@contextmanager
def error_location(location: str | Path) -> Iterator[None]:
    """Re-raise parsing errors as `DataError`, prefixed with `location`."""
    try:
        yield
    except KeyError as error:
        raise DataError(f"{location}: has no {error}") from error
    except UnicodeError as error:
        raise DataError(f"{location}: is not UTF-8 text; save it as UTF-8") from error
    except (ThinkOmniError, OSError, ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise DataError(f"{location}: {summarize_error(error)}") from error


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, and translate line endings."""
    from charset_normalizer import from_bytes

    with error_location(path):
        matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if match is None or (match.encoding == "cp1252" and match.chaos > _MAX_CP1252_CHAOS):
            raise UnicodeError
        return io.StringIO(str(match), newline=None).read()


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and stripped text of each non-blank line."""
    lines = map(str.strip, read_text(path).split("\n"))
    return ((f"{path}:{line_number}", line) for line_number, line in enumerate(lines, 1) if line)


def read_json_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and value of each object in a JSON Lines file or a JSON array."""
    text = read_text(path).rstrip()
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text[:-1].replace("[", " ", 1)
    decoder, line_number, start, end = json.JSONDecoder(), 1, 0, 0
    while (separator := _OBJECT_SEPARATOR.match(text, end)) and separator.end() < len(text):
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}:{line_number}: is not valid JSON: {summarize_error(error)}") from error
        if not isinstance(row, dict):
            raise DataError(f"{path}:{line_number}: is not a JSON object")
        yield f"{path}:{line_number}", row


def parse_number(value: Any, name: str) -> float:
    """Parse a finite number or numeric string. `name` identifies the field in the error message."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{name} {value!r} is not a number")


def split_fields(line: str, *field_counts: int) -> list[str]:
    """Split `line` at whitespace, and require the number of fields to be one of `field_counts`."""
    if len(fields := line.split()) not in field_counts:
        raise ValueError(f"expected {' or '.join(map(str, field_counts))} columns, got {len(fields)}")
    return fields
