"""The summary that ends the screening of several recordings."""

from collections import Counter
from typing import NamedTuple

from thinkomni.edge.output.writers import INCOMPLETE_NOTE, LABEL_TEXT, format_timestamp
from thinkomni.result import ResultRecord
from thinkomni.utils.printable import escape_unprintable

_FAILED = "failed"
_LABELS = ("real", "fake", "partial", "inconclusive", "no_speech", "too_short", _FAILED)
_MAX_LISTED_RECORDINGS = 10


class _Entry(NamedTuple):
    label: str
    score: float = 0.0
    duration: float = 0.0
    is_complete: bool = True


class BatchSummary:
    """Counts each recording once, by its latest result."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def add_record(self, record: ResultRecord) -> None:
        if "error" in record:
            entry = _Entry(_FAILED)
        else:
            entry = _Entry(record["label"], record["score"] or 0.0, record["duration"], record.get("complete", True))
        self._entries[record["audio"]] = entry

    @property
    def has_errors(self) -> bool:
        return any(entry.label == _FAILED for entry in self._entries.values())

    def format_text(self) -> str:
        entries = self._entries.values()
        counts, duration = Counter(entry.label for entry in entries), sum(entry.duration for entry in entries)
        lines = [f"{len(entries)} recording{'s' * (len(entries) != 1)}, {format_timestamp(duration)} of audio"]
        if parts := [f"{counts[label]} {LABEL_TEXT.get(label, label)}" for label in _LABELS if counts[label]]:
            lines[0] += f": {', '.join(parts)}"
        if incomplete_count := sum(not entry.is_complete for entry in entries):
            lines.append(f"{incomplete_count} {INCOMPLETE_NOTE}")
        forged = [(name, entry) for name, entry in self._entries.items() if entry.label in ("fake", "partial")]
        for name, entry in sorted(forged, key=lambda item: -item[1].score)[:_MAX_LISTED_RECORDINGS]:
            lines.append(f"  {entry.score:.2f}  {LABEL_TEXT.get(entry.label, entry.label):<11}  {name}")
        if len(forged) > _MAX_LISTED_RECORDINGS:
            lines.append(f"  and {len(forged) - _MAX_LISTED_RECORDINGS} more with lower scores")
        return "\n".join(map(escape_unprintable, lines))
