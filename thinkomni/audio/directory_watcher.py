"""Find the recordings that have finished arriving in a directory.

It polls, because change notifications omit the writes of other machines to a network share.
"""

import logging
import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from thinkomni.audio.discovery import find_files, get_audio_file_pattern
from thinkomni.audio.io import RawFormat, decode_blocks
from thinkomni.errors import AudioError

logger = logging.getLogger(__name__)

DEFAULT_SETTLE_S = 5.0
STALLED_TIMEOUT_S = 60.0  # how long a truncated file may stay unchanged before it is reported as it is


@dataclass
class _FileState:
    signature: tuple[int, ...]
    observed_at: float  # the monotonic time at which `signature` was first seen
    is_truncated: bool | None = None  # None until the file has been decoded
    is_reported: bool = False


class DirectoryWatcher:
    """A file is complete once it has been unchanged for `settle_s` and decodes to its end."""

    def __init__(self, directories: Sequence[Path], settle_s: float, raw_format: RawFormat | None = None) -> None:
        self._directories, self._settle_s, self._raw_format = directories, settle_s, raw_format
        self._states: dict[str, _FileState] = {}
        self._missing_directories: set[Path] = set()

    def find_settled_files(self) -> list[str]:
        """List the directories once, and return the files that have been unchanged and are not yet reported."""
        self._warn_about_missing_directories()
        pattern = get_audio_file_pattern(include_raw=bool(self._raw_format))
        states, now = {}, time.monotonic()
        for name in (name for directory in self._directories for name in find_files(directory, pattern)):
            if signature := _read_signature(name):
                state = self._states.get(name)
                states[name] = state if state and state.signature == signature else _FileState(signature, now)
        self._states = states
        pending = ((name, state) for name, state in states.items() if not state.is_reported)
        return [name for name, state in pending if now - state.observed_at >= self._settle_s]

    def iter_complete_files(self, names: Sequence[str]) -> Iterator[str]:
        """Yield the complete files among the settled `names`, once per version of each.

        Each is checked when it is requested, since it can change while the previous ones are processed.
        """
        for name in names:
            state = self._states[name]
            if self._is_complete(name, state) and _read_signature(name) == state.signature:
                state.is_reported = True
                yield name

    def _is_complete(self, name: str, state: _FileState) -> bool:
        # The timestamps save decoding an existing archive twice. They can come from another machine's clock.
        idle_s = max(time.monotonic() - state.observed_at, time.time() - state.signature[0] / 1e9)
        if idle_s >= STALLED_TIMEOUT_S:
            return True
        if state.is_truncated is None:
            state.is_truncated = _is_truncated(name, self._raw_format)
        return not state.is_truncated

    def _warn_about_missing_directories(self) -> None:
        missing = {path for path in self._directories if not os.access(path, os.R_OK | os.X_OK)}
        for directory in missing - self._missing_directories:
            logger.warning("warning: %s: is missing or unreadable; waiting for it", directory)
        self._missing_directories = missing


def _read_signature(name: str) -> tuple[int, ...] | None:
    """Return the time of the last change in nanoseconds, and other values that a replacement changes.

    Return None unless `name` is a regular file, because reading a pipe could block indefinitely.
    """
    try:
        status = Path(name).stat()
    except OSError:  # removed since the listing
        return None
    signature = max(status.st_mtime_ns, status.st_ctime_ns), status.st_ctime_ns, status.st_size, status.st_ino
    return signature if stat.S_ISREG(status.st_mode) else None


def _is_truncated(name: str, raw_format: RawFormat | None) -> bool:
    warnings: list[str] = []
    try:
        for _ in decode_blocks(name, warnings.append, raw_format=raw_format):
            pass
    except (AudioError, OSError):  # as for an MP4 file whose index is not yet written
        return True
    return bool(warnings)
