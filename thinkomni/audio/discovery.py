"""Audio file discovery, duration lookup and path matching."""

import logging
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import av

from thinkomni.audio import containers, signatures
from thinkomni.audio.byte_ranges import MAX_MATCH_BYTES, FileRange
from thinkomni.audio.formats import AMBIGUOUS_RAW_SUFFIXES, AUDIO_SUFFIXES
from thinkomni.audio.io import measure_duration
from thinkomni.utils.iterables import group_by

logger = logging.getLogger(__name__)

_MAX_LISTED_SUFFIXES = 8


@cache
def get_audio_file_pattern(include_raw: bool = False) -> re.Pattern[str]:
    """Match a recording's file name, and capture its stem. `include_raw` is as for `find_audio_files`."""
    suffixes = sorted({*AUDIO_SUFFIXES, *(AMBIGUOUS_RAW_SUFFIXES if include_raw else ())})
    return re.compile(rf"(.*)\.(?:{'|'.join(suffixes)})", re.IGNORECASE | re.DOTALL)


AUDIO_FILE_PATTERN = get_audio_file_pattern()


def find_audio_files(directory: Path, sidecar_suffix: str | None = None, include_raw: bool = False) -> list[str]:
    """Return the non-hidden audio and video files under `directory` in sorted order, and log the count of the others.

    A file that is named as a recording, but with `sidecar_suffix`, is not counted. `include_raw` adds the files
    that can only be read with a `RawFormat`.
    """
    paths, other_paths = [], set()
    for parent, name in _list_files(directory):
        if get_audio_file_pattern(include_raw).fullmatch(name):
            paths.append(f"{parent}{os.sep}{name}")
        else:
            other_paths.add(Path(parent, name))
    if sidecar_suffix and other_paths:
        other_paths -= {Path(path).with_suffix(sidecar_suffix) for path in paths}
    if other_paths:
        counts = Counter(sorted(path.suffix.lower() for path in other_paths))
        entries = [f"{count} {suffix!r}" for suffix, count in counts.most_common(_MAX_LISTED_SUFFIXES)]
        summary = ", ".join(entries) + (", ..." if len(counts) > len(entries) else "")
        message = "warning: %s: skipped %d of %d files, which have no audio or video suffix: %s"
        logger.warning(message, directory, len(other_paths), len(paths) + len(other_paths), summary)
    return paths


def find_files(directory: Path, name_pattern: re.Pattern[str] = AUDIO_FILE_PATTERN) -> Iterator[str]:
    """Yield the non-hidden files under `directory` whose names match `name_pattern`, in sorted order."""
    return (f"{parent}{os.sep}{name}" for parent, name in _list_files(directory) if name_pattern.fullmatch(name))


def _list_files(directory: Path) -> list[tuple[str, str]]:
    """Return the parent and name of each non-hidden file, sorted. Each directory is visited once, despite links."""
    file_names_by_parent: dict[str, list[str]] = {}
    visited_paths: set[str] = set()
    # Symbolic links are followed last, so a directory is listed under its own name, which may be its label.
    roots = deque([os.fspath(directory)])
    while roots:
        for parent, subdirectories, file_names in os.walk(roots.popleft()):
            if (real_path := os.path.realpath(parent)) in visited_paths:
                subdirectories.clear()
                continue
            visited_paths.add(real_path)
            subdirectories[:] = _sort_visible_names(subdirectories)
            roots.extend(filter(os.path.islink, (os.path.join(parent, name) for name in subdirectories)))  # noqa: PTH118
            file_names_by_parent[parent] = _sort_visible_names(file_names)
    parents = sorted(file_names_by_parent, key=lambda parent: Path(parent).parts)
    return [(parent, name) for parent in parents for name in file_names_by_parent[parent]]


def _sort_visible_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def read_duration(path: Path) -> float:
    """Return the duration in seconds. A file is decoded unless its header is exact."""
    with suppress(av.FFmpegError, OSError), path.open("rb") as file:
        file_range = FileRange(file, 0, path.stat().st_size)
        if _has_exact_header(file_range):
            with containers.open_container(file_range) as container:
                if container.duration:
                    return container.duration / av.time_base
    return measure_duration(path)


def _has_exact_header(file: FileRange) -> bool:
    """Return whether `file` is a single FLAC file, or a WAV file whose declared data is followed only by metadata."""
    if (header := containers.read_wav_header(file)) and header.data_size:
        data_end = header.data_start + header.data_size
        return data_end <= file.size == containers.skip_metadata(file, "wav", data_end)
    is_flac = signatures.identify_format(file.read_at(0, MAX_MATCH_BYTES)) == "flac"
    return is_flac and containers.find_concatenated_file(file) == file.size


class PathIndex:
    """Looks up paths by their trailing components, ignoring the audio extension: files get moved and transcoded."""

    def __init__(self, paths: Iterable[str], normalize: Callable[[str], str] = str) -> None:
        self._normalize, unique_paths = normalize, list(dict.fromkeys(paths))
        self._group_paths = cache(lambda depth: group_by(unique_paths, partial(self._split_path, depth=depth)))

    def find(self, name: str, match_all_components: bool = False) -> str | None:
        """Return the path that shares the most trailing components with `name`. Raise ValueError on a tie."""
        components = self._split_path(name)
        matches: list[str] = []
        for depth in range(len(components) if match_all_components else 1, len(components) + 1):
            candidates = self._group_paths(depth).get(components[-depth:], [])
            matches = candidates or matches
            if len(candidates) < 2:
                break
        if len(matches) > 1:
            raise ValueError(f"{name} is ambiguous: it could be {matches[0]} or {matches[1]}")
        return matches[0] if matches else None

    def _split_path(self, path: str, depth: int = 0) -> tuple[str, ...]:
        """Return the last `depth` normalised components, or all of them if `depth` is 0."""
        match = AUDIO_FILE_PATTERN.fullmatch(path := self._normalize(path))
        return tuple((match[1] if match else path).replace("\\", "/").split("/")[-depth:])
