"""Custom recordings, labelled by directory names. Spans come from Audacity label tracks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkomni.audio.discovery import find_audio_files
from thinkomni.data.importers.label_track import is_label_track, read_forged_spans
from thinkomni.manifest import LABEL_ALIASES, SPLIT_ALIASES, parse_label

_TRACK_SUFFIX = ".txt"


def read_directory_records(root: Path) -> Iterator[tuple[str, tuple[Path, Path]]]:
    return ((path, (root, Path(path))) for path in find_audio_files(root, _TRACK_SUFFIX))


def parse_directory_record(record: tuple[Path, Path]) -> dict[str, Any]:
    root, audio_path = record
    directories = audio_path.relative_to(root.parent).parts[:-1]
    depth = max((depth for depth, name in enumerate(directories) if name.lower() in LABEL_ALIASES), default=None)
    if depth is None:
        raise ValueError("no parent directory is named real, fake or partial")
    label = parse_label(directories[depth])
    subdirectory = next((name for name in directories[depth + 1 :] if name.lower() not in SPLIT_ALIASES), None)
    track_path = audio_path.with_suffix(_TRACK_SUFFIX)
    # Under real/ and fake/, a text file may be a transcript, and the regions under real/ may be words.
    has_track = label == "partial" or is_label_track(track_path)
    spans = read_forged_spans(track_path, label, is_forged_by_default=label != "real") if has_track else []
    return {
        "audio": str(audio_path),
        "label": "partial" if spans and label == "fake" else label,
        "segments": spans,
        "speaker" if label == "real" else "generator": subdirectory,
        "split": next((name for name in directories[1:] if name.lower() in SPLIT_ALIASES), None),
    }
