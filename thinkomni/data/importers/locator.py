"""Find the files that a label file names, although it may come from another directory or operating system."""

import os
import re
import unicodedata
from functools import cache
from pathlib import Path, PureWindowsPath

from thinkomni.audio.discovery import AUDIO_FILE_PATTERN, PathIndex, find_files
from thinkomni.manifest import LABEL_ALIASES


def _normalize_unicode(path: str) -> str:
    """Return the composed form of `path`: macOS stores decomposed names, and old archives have Latin-1 ones."""
    data = path.encode(errors="surrogateescape")
    try:
        return unicodedata.normalize("NFC", data.decode())
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _fold_case(path: str) -> str:
    return _normalize_unicode(path).casefold()


class FileLocator:
    """Searches `root` for recordings, or for the files whose names match `name_pattern`."""

    def __init__(self, root: Path, name_pattern: re.Pattern[str] = AUDIO_FILE_PATTERN) -> None:
        self._root, list_paths = root, cache(lambda: list(find_files(root, name_pattern)))
        self._get_index = cache(lambda normalize: PathIndex(list_paths(), normalize))

    def find(self, name: str, description: str, directory: Path | None = None, is_external: bool = False) -> str:
        """Return the path of `name` relative to `directory`, or else anywhere under the root.

        If `name` is absolute or `is_external`, its leading directories need not exist.
        """
        path = os.path.normpath(os.path.join(directory or self._root, name.replace("\\", "/")))  # noqa: PTH118
        if os.path.isfile(path):  # noqa: PTH113 (pathlib is slow on 100,000 rows)
            return path
        query = PureWindowsPath(name.strip('"'))  # Windows Explorer's "Copy as path" adds the quotes
        for normalize in _normalize_unicode, _fold_case:
            match_all_components = not (is_external or query.anchor or query.parts[:1] == ("..",))
            match = self._get_index(normalize).find(query.as_posix(), match_all_components)
            if match and (match_all_components or not _has_other_label(query, PureWindowsPath(match))):
                return match
        raise ValueError(f"{description} {name} not found under {self._root}")


def _has_other_label(query: PureWindowsPath, match: PureWindowsPath) -> bool:
    """Return whether the paths are in directories of different labels, such as `real/1.wav` and `fake/1.wav`."""
    labels = [
        next(filter(None, (LABEL_ALIASES.get(part.lower()) for part in reversed(path.parent.parts))), None)
        for path in (query, match)
    ]
    return all(labels) and labels[0] != labels[1]
