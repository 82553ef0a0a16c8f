"""Formats screening results as terminal text, CSV, Audacity labels and RTTM."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TextIO
from urllib.parse import quote

from thinkomni.audio.condition import describe_condition
from thinkomni.result import ChannelRecord, ResultRecord, SegmentRecord, SuccessRecord
from thinkomni.utils.csv_cells import escape_printable_cell
from thinkomni.utils.intervals import get_total_duration, merge_spans, to_frame_mask
from thinkomni.utils.outputs import OutputFormat
from thinkomni.utils.printable import escape_unprintable

LABEL_TEXT = {"partial": "partly fake", "no_speech": "no speech", "too_short": "too short"}  # others are shown as is
UNCHECKED_NOTE = "The model's own words, not checked against the audio"
INCOMPLETE_NOTE = "incomplete: some audio was not examined"

_TIMELINE_CELLS = 48
# Programs may read these by position, so any new column follows them.
_FIXED_CSV_COLUMNS = (
    *("audio", "duration", "label", "score"),
    *("start", "end", "segment_score", "channel", "rationale", "note"),
)
_CSV_COLUMNS = (*_FIXED_CSV_COLUMNS, "coverage", "track", "condition", "reason")
_SUMMARY_CSV_COLUMNS = (
    *("audio", "duration", "label", "coverage", "score", "threshold", "real_threshold", "condition", "reason"),
    *("segment_count", "forged_s", "note", "version", "model"),
)
_AUDACITY_TEXT = r"forged( on (track|channel) \d+)*, score [\d.]+|inconclusive, score .*"

OUTPUT_FORMATS = {
    "report": OutputFormat.from_header("a screening report", r"<!doctype html>.*<title>ThinkOmni</title>"),
    "csv": OutputFormat.from_header(
        "a CSV file of screening results", ",".join(_FIXED_CSV_COLUMNS) + r"(,coverage,.*)?\n"
    ),
    "summary-csv": OutputFormat.from_header("a CSV summary of screening results", ",".join(_SUMMARY_CSV_COLUMNS)),
    "labels": OutputFormat.from_line("a label track of screening results", rf"[\d.]+\t[\d.]+\t({_AUDACITY_TEXT})"),
    "rttm": OutputFormat.from_line(
        "an RTTM file of screening results",
        r"(SPEAKER|NOSCORE) .* <NA> <NA> (forged(_track\d+)?|inconclusive) [\d.]+ <NA>",
    ),
}


def format_timestamp(seconds: float) -> str:
    minutes, centiseconds = divmod(round(seconds * 100), 6000)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{prefix}:{centiseconds / 100:05.2f}"


def format_for_terminal(record: SuccessRecord) -> str:
    lines = [f"{record['audio']}: {LABEL_TEXT.get(record['label'], record['label'])}"]
    if not record.get("complete", True):
        lines[0] += f" ({INCOMPLETE_NOTE})"
    if (score := record["score"]) is not None:
        note = ", which is under the threshold" if record["label"] == "real" and score >= 0.5 else ""
        lines[0] += f", score {score:.2f}{note}"
        spans = [(segment["start"], segment["end"]) for segment in record["segments"]]
        mask = to_frame_mask(spans, _TIMELINE_CELLS, record["duration"] / _TIMELINE_CELLS)
        background = "?" if record["label"] == "inconclusive" else "."
        timeline = "".join("#" if is_forged else background for is_forged in mask)
        condition = f", {describe_condition(record['condition'])}" if "condition" in record else ""
        lines.append(f"  [{timeline}] {format_timestamp(record['duration'])}{condition}")
    if "reason" in record:
        lines.append(f"  {record['reason']}")
    if len(channels := record.get("channels", [])) > 1 or any(channel["channel"] for channel in channels):
        lines += [f"  {_describe_channel(channel)}" for channel in channels]
    for segment in record["segments"]:
        time_range = f"{format_timestamp(segment['start'])} to {format_timestamp(segment['end'])}"
        lines.append(f"  {time_range}  {_describe_segment(segment)}")
    if not record.get("rationale_checked", True):
        lines.append(f"  {UNCHECKED_NOTE}:")
    lines += [f"  - {line}" for line in _format_reasons(record)]
    return "\n".join(map(escape_unprintable, lines))


def write_csv(file: TextIO, records: Iterable[ResultRecord]) -> None:
    """Write one row per segment, and one row for each recording without segments.

    Open `file` as "utf-8-sig", because Excel assumes a legacy code page if there is no byte order mark.
    """
    _write_csv_rows(file, _CSV_COLUMNS, (row for record in records for row in _build_csv_rows(record)))


def write_summary_csv(file: TextIO, records: Iterable[ResultRecord]) -> None:
    """Write one row per recording, with a label and a score column for each channel. Open `file` as for `write_csv`."""
    records = list(records)
    channels = (channel for record in records if "error" not in record for channel in record.get("channels", ()))
    # Both channels of a call always have columns, so that the header rarely depends on the recordings.
    positions = sorted({(0, 0), (0, 1), *((channel.get("track", 0), channel["channel"]) for channel in channels)})
    columns = [f"{_get_column_prefix(*position)}_{key}" for position in positions for key in ("label", "score")]
    _write_csv_rows(file, [*_SUMMARY_CSV_COLUMNS, *columns], map(_build_summary_row, records))


def _write_csv_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    writer.writerows({key: escape_printable_cell(value) for key, value in row.items()} for row in rows)


def _get_column_prefix(track: int, channel: int) -> str:
    return f"track_{track}_channel_{channel}" if track else f"channel_{channel}"


def _format_score(score: float | None) -> str | None:
    return None if score is None else f"{score:.3f}"


def _build_recording_cells(record: SuccessRecord) -> dict[str, object]:
    return {
        "audio": record["audio"],
        "duration": round(record["duration"], 3),
        "label": record["label"],
        "coverage": None if record.get("complete", True) else INCOMPLETE_NOTE,
        "score": _format_score(record["score"]),
        "condition": record.get("condition"),
        "reason": record.get("reason"),
    }


def _build_summary_row(record: ResultRecord) -> dict[str, object]:
    if "error" in record:
        return {"audio": record["audio"], "label": "error", "note": record["error"]}
    spans = merge_spans((segment["start"], segment["end"]) for segment in record["segments"])
    row = _build_recording_cells(record) | {
        "threshold": _format_score(record.get("threshold")),
        "real_threshold": _format_score(record.get("real_threshold")),
        "segment_count": len(record["segments"]),
        "forged_s": round(get_total_duration(spans), 3),
        "note": "; ".join(record.get("warnings", ())),
        "version": record.get("version"),
        "model": record.get("model"),
    }
    for channel in record.get("channels", ()):
        prefix = _get_column_prefix(channel.get("track", 0), channel["channel"])
        row |= {f"{prefix}_label": channel["label"], f"{prefix}_score": _format_score(channel["score"])}
    return row


def _build_csv_rows(record: ResultRecord) -> list[dict[str, object]]:
    if "error" in record:
        return [{"audio": record["audio"], "note": record["error"]}]
    notes = record.get("warnings", []) + ([] if record.get("rationale_checked", True) else [UNCHECKED_NOTE])
    row = _build_recording_cells(record) | {"rationale": " | ".join(_format_reasons(record)), "note": "; ".join(notes)}
    return [row | _build_segment_cells(segment) for segment in record["segments"]] or [row]


def _build_segment_cells(segment: SegmentRecord) -> dict[str, object]:
    return {
        "start": round(segment["start"], 3),
        "end": round(segment["end"], 3),
        "segment_score": f"{segment['score']:.3f}",
        "channel": segment.get("channel"),
        "track": segment.get("track"),
    }


def write_audacity(file: TextIO, records: Iterable[ResultRecord]) -> None:
    """An inconclusive recording is one region, because an empty track means that it is real."""
    for record in _iter_successes(records):
        if record["label"] == "inconclusive":
            text = escape_unprintable(f"inconclusive, score {record['score']:.2f}: {record.get('reason', '')}")
            file.write(f"{0:.6f}\t{record['duration']:.6f}\t{text}\n")
        for segment in record["segments"]:
            file.write(f"{segment['start']:.6f}\t{segment['end']:.6f}\t{_describe_segment(segment)}\n")


def write_rttm(file: TextIO, records: Iterable[ResultRecord]) -> None:
    """RTTM fields are space-separated, so file names are percent-encoded. RTTM channels are one-based."""
    records = list(records)
    file_ids = _assign_file_ids({record["audio"] for record in records})
    for record in _iter_successes(records):
        file_id = file_ids[record["audio"]]
        if record["label"] == "inconclusive":  # a SPEAKER line would be read as a forgery
            times = f"0.000 {record['duration']:.3f}"
            file.write(f"NOSCORE {file_id} 1 {times} <NA> <NA> inconclusive {record['score']:.3f} <NA>\n")
        for segment in record["segments"]:
            times = f"{segment['start']:.3f} {segment['end'] - segment['start']:.3f}"
            channel = segment.get("channel", 0) + 1
            speaker = f"forged_track{segment['track']}" if "track" in segment else "forged"
            file.write(f"SPEAKER {file_id} {channel} {times} <NA> <NA> {speaker} {segment['score']:.3f} <NA>\n")


def _assign_file_ids(names: set[str]) -> dict[str, str]:
    """Remove each name's extension, unless the result is also the stem or the name of another recording."""
    stems = {name: re.sub(r"(?a)(?<=.)\.\w+$", "", name) for name in names}
    counts = Counter([*stems.values(), *names])
    return {name: quote(os.fsencode(stem if counts[stem] == 1 else name)) for name, stem in stems.items()}


def _iter_successes(records: Iterable[ResultRecord]) -> Iterator[SuccessRecord]:
    return (record for record in records if "error" not in record)


def _describe_channel(channel: ChannelRecord) -> str:
    position = ", ".join(f"{key} {channel.get(key)}" for key in ("track", "channel") if key in channel)
    score = "" if channel["score"] is None else f", score {channel['score']:.2f}"
    return f"{position}: {LABEL_TEXT.get(channel['label'], channel['label'])}{score}"


def _describe_segment(segment: SegmentRecord) -> str:
    position = "".join(f" on {key} {segment.get(key)}" for key in ("track", "channel") if key in segment)
    return f"forged{position}, score {segment['score']:.2f}"


def _format_reasons(record: SuccessRecord) -> list[str]:
    return [f"{reason['dimension']}: {reason['text']}" for reason in record.get("rationale", [])]
