"""Overwrite protection: a command may replace only a file that has its output format."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from thinkomni.errors import DataError

_MAX_READ_BYTES = 1 << 16  # the existing file may be a recording of several gigabytes


@dataclass(frozen=True)
class OutputFormat:
    description: str  # completes "exists and is not ..."
    matches: Callable[[Path], bool]

    @classmethod
    def from_header(cls, description: str, pattern: str) -> Self:
        """Match a file that starts with the regular expression `pattern`."""
        return cls(description, partial(has_header, pattern=pattern))

    @classmethod
    def from_line(cls, description: str, pattern: str) -> Self:
        """Match a file in which every non-blank line is a full match of the regular expression `pattern`."""
        return cls(description, partial(_has_only_lines, pattern=pattern))


def has_header(path: Path, pattern: str) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(re.match(pattern, file.read(_MAX_READ_BYTES), re.DOTALL))


def _has_only_lines(path: Path, pattern: str) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = map(str.strip, iter(partial(file.readline, _MAX_READ_BYTES), ""))
        return all(re.fullmatch(pattern, line) for line in lines if line)


PNG_PLOT = OutputFormat.from_header("a Matplotlib plot", r".PNG.{,64}Software\x00Matplotlib")


def check_output_file(path: Path, output_format: OutputFormat, input_paths: Sequence[Path | None] = ()) -> None:
    """Raise `DataError` if `path` is one of `input_paths`, or exists and is neither empty nor in `output_format`."""
    if not path.exists():
        if not (ancestor := next(filter(Path.exists, path.absolute().parents))).is_dir():
            raise DataError(f"{path}: cannot be created, because {ancestor} is not a directory")
    elif any(input_path and input_path.exists() and path.samefile(input_path) for input_path in input_paths):
        raise DataError(f"{path}: is an input and would be overwritten; pass a different output path")
    elif not path.is_file() or (path.stat().st_size and not output_format.matches(path)):
        raise DataError(f"{path}: exists and is not {output_format.description}; pass a different output path")


def check_output_directory(
    directory: Path, formats: Mapping[str, OutputFormat], input_paths: Sequence[Path | None] = ()
) -> None:
    """Apply `check_output_file` to each file that a command writes in `directory`. `formats` is keyed by file name."""
    for name, output_format in formats.items():
        check_output_file(directory / name, output_format, input_paths)
