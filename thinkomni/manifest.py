"""Manifests: JSON Lines files with one labelled clip per line."""

import json
import logging
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.audio.channel_count import read_channel_count
from thinkomni.audio.channels import find_distinct_channels
from thinkomni.audio.declared_duration import check_duration, select_duration_outliers
from thinkomni.audio.discovery import read_duration
from thinkomni.audio.formats import TELEPHONY_DEMUXERS, get_suffix
from thinkomni.audio.io import decode_blocks, read_audio
from thinkomni.audio.legacy_timing import HEADER_DURATION_SUFFIXES, convert_legacy_spans, measure_legacy_duration
from thinkomni.audio.timeline import concatenate_blocks
from thinkomni.errors import AudioError, DataError
from thinkomni.text.answer import LABELS, Label, Reason
from thinkomni.utils.columns import (
    Column,
    is_call_detail,
    is_missing,
    is_party_header,
    parse_channel,
    parse_seconds,
    resolve_columns,
)
from thinkomni.utils.files import write_atomically
from thinkomni.utils.intervals import Span, clip_spans, get_total_duration
from thinkomni.utils.outputs import OutputFormat, has_header
from thinkomni.utils.parsing import error_location, read_json_objects

logger = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")
UNUSED = "unused"
"""The split of a clip that would leak a speaker or generator between two other splits."""

SPLIT_ALIASES = {
    **dict.fromkeys((TRAIN, "training"), TRAIN),
    **dict.fromkeys((VALIDATION, "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys((TEST, "testing", "eval"), TEST),
}
LABEL_ALIASES: dict[str, Label] = {
    **dict.fromkeys(("real", "bonafide", "bona-fide", "bona fide", "genuine"), "real"),
    **dict.fromkeys(("fake", "spoof"), "fake"),
    **dict.fromkeys(("partial", "partly fake", "partially fake"), "partial"),
}

# Allows for rounded timestamps and codec padding. A larger overrun indicates the wrong unit or the wrong clip.
_TOLERANCE_S = 0.25
_LEGACY_DURATION_TOLERANCE_S = 0.5  # allows for rounding to whole seconds
_MAX_IDENTIFYING_ROWS = 1_000
_INTEGRAL_FLOAT = re.compile(r"(\d+)\.0")  # pandas converts integers to floats if their column has a missing value


@dataclass(frozen=True)
class Clip:
    audio: Path
    """Absolute in memory; relative to the manifest on disk."""
    label: Label
    duration: float
    segments: tuple[Span, ...] = ()
    """Forged spans, sorted and disjoint. A fake clip has one span that covers its duration."""
    source: str | None = None
    generator: str | None = None
    family: str | None = None
    speaker: str | None = None
    language: str | None = None
    transcript: str | None = None
    split: str | None = None
    rationale: tuple[Reason, ...] = ()
    rationale_method: str | None = None
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    """The row's unrecognised keys, preserved when the manifest is rewritten."""
    channel: int | None = None
    """The zero-based channel that the label describes, or None for all of them."""

    def read_samples(self) -> np.ndarray:
        """Decode the audio that the label describes. Raise `DataError` if it may mix real and forged speech."""
        if self.channel is not None or self.label == "real":
            return read_audio(self.audio, self.channel)
        if blocks := list(decode_blocks(self.audio).unmixed_blocks):
            if len(samples := concatenate_blocks(blocks)) == 1:
                return samples[0]
            if len(channels := find_distinct_channels(samples)) > 1:
                raise DataError(
                    f"{self.audio}: is labelled {self.label}, but its channels "
                    f"{' and '.join(str(index) for index, _ in channels)} differ, and one may be real; "
                    "set 'channel' in its row to the zero-based index of the forged channel"
                )
        return read_audio(self.audio)


_KEYS = {clip_field.name for clip_field in fields(Clip)} - {"extra"}
_TEXT_KEYS = ("source", "generator", "family", "speaker", "language", "transcript", "split", "rationale_method")


def read(path: Path) -> list[Clip]:
    directory = path.absolute().parent.resolve()
    clips: list[Clip] = []
    locations, warnings = [], []
    for location, row in read_json_objects(path):
        with error_location(location):
            if row:
                clips.append(parse_clip(row, directory, lambda message: warnings.append((len(clips), message))))
                locations.append(location)
    if not clips:
        raise DataError(f"{path}: contains no clips")
    if warnings:
        index, message = warnings[0]
        template = "warning: %s: %s; %d rows like this are read without key aliases, 'start' and 'end'"
        logger.warning(template, locations[index], message, len(warnings))
    return unset_invalid_channels(_validate_durations(clips, locations), path)


def _validate_durations(clips: list[Clip], locations: list[str]) -> list[Clip]:
    def validate_clips(indices: Iterable[int]) -> dict[int, Clip]:
        validated_clips = {}
        for index in indices:
            with error_location(locations[index]):
                validated_clips[index] = _validate_duration(clips[index])
        return validated_clips

    # Opening every file would take a minute per 100,000 rows, so only a converted row causes a check of similar files.
    outliers = select_duration_outliers([clip.audio for clip in clips], [clip.duration for clip in clips])
    validated = validate_clips(outliers)
    if suffixes := {clip.audio.suffix for index, clip in validated.items() if clip is not clips[index]}:
        indices = (index for index, clip in enumerate(clips) if clip.audio.suffix in suffixes and clip.audio.is_file())
        validated |= validate_clips(index for index in indices if index not in validated)
    return [validated.get(index, clip) for index, clip in enumerate(clips)]


def _validate_duration(clip: Clip) -> Clip:
    """Return `clip`, or a copy with playback times if its duration is the one that 0.3.1 measured."""
    # `check_duration` accepts the container's duration, which is wrong for a concatenated or a raw file.
    is_quick_to_measure = get_suffix(clip.audio.name) in (*HEADER_DURATION_SUFFIXES, *TELEPHONY_DEMUXERS)
    if is_quick_to_measure and (converted_clip := _convert_legacy_times(clip)):
        return converted_clip
    try:
        check_duration(clip.audio, clip.duration)
    except ValueError:
        if converted_clip := _convert_legacy_times(clip):
            return converted_clip
        raise
    return clip


def _convert_legacy_times(clip: Clip) -> Clip | None:
    """Return `clip` if its duration is correct, a copy if it is 0.3.1's, and otherwise None."""
    with suppress(AudioError):  # decoding reports an unreadable file
        if (error_s := abs((duration := read_duration(clip.audio)) - clip.duration)) <= _TOLERANCE_S:
            return clip
        legacy_duration = measure_legacy_duration(clip.audio)
        if legacy_duration is None or abs(legacy_duration - duration) <= _TOLERANCE_S:
            return None
        if abs(legacy_duration - clip.duration) <= min(error_s, _LEGACY_DURATION_TOLERANCE_S):
            spans = convert_legacy_spans(clip.audio, clip.segments) if clip.label == "partial" else []
            segments = _validate_segments(clip_spans(spans, 0.0, duration), clip.label, duration)
            return replace(clip, duration=duration, segments=segments)
    return None


def find_invalid_channels(clips: Sequence[Clip]) -> dict[int, int]:
    """Map the index of each clip whose `channel` is out of range to the channel count of its recording."""
    get_channel_count = cache(read_channel_count)
    counts = {index: get_channel_count(clip.audio) for index, clip in enumerate(clips) if clip.channel}
    return {index: count for index, count in counts.items() if count and (clips[index].channel or 0) >= count}


def unset_invalid_channels(clips: list[Clip], path: Path) -> list[Clip]:
    """Move each `channel` that is out of range to `extra`, where releases up to 0.3.1 kept any value of that key."""
    # Rows for both channels of a recording are valid, which saves opening the files of a large manifest of calls.
    zero_based_paths = {clip.audio for clip in clips if clip.channel == 0}
    candidates = [clip for clip in clips if clip.channel and (clip.channel > 1 or clip.audio not in zero_based_paths)]
    if not (counts := find_invalid_channels(candidates)):
        return clips
    # If the numbering is one-based, the values that are in range select the wrong channel.
    is_one_based = not zero_based_paths and max(counts.values()) > 1
    invalid = {(clip.audio, clip.channel) for index, clip in enumerate(candidates) if is_one_based or index in counts}
    index, count = next(iter(counts.items()))
    template = (
        "warning: %s: 'channel' is ignored in %d rows: it must be zero-based, but is %d for %s (channel count %d)"
    )
    logger.warning(template, path, len(invalid), candidates[index].channel, candidates[index].audio, count)
    return [
        replace(clip, channel=None, extra=clip.extra | {"channel": clip.channel})
        if (clip.audio, clip.channel) in invalid
        else clip
        for clip in clips
    ]


def write(path: Path, clips: Iterable[Clip]) -> None:
    directory = path.absolute().parent.resolve()
    get_prefix = cache(lambda parent: Path(os.path.relpath(parent or ".", directory)).as_posix() + "/")
    encoder = json.JSONEncoder(ensure_ascii=False, default=_to_json_value)
    # A file name that is not UTF-8 has lone surrogates, for which `backslashreplace` writes valid JSON escapes.
    with write_atomically(path) as temporary_path, temporary_path.open("w", -1, "utf-8", "backslashreplace") as file:
        for clip in clips:
            row = {key: value for key, value in vars(clip).items() if value or value == 0 or key == "segments"}
            parent, name = os.path.split(clip.audio)
            row |= row.pop("extra", {}) | {"audio": get_prefix(parent).removeprefix("./") + name}
            file.write(encoder.encode(row) + "\n")


def _is_manifest(path: Path) -> bool:
    """Check only the keys of each row, because the audio files of an earlier manifest may no longer exist."""
    try:
        rows = (row for _, row in islice(read_json_objects(path), _MAX_IDENTIFYING_ROWS) if row)
        return has_header(path, r"[\s\[]*\{") and all(map(_is_clip_row, rows))
    except DataError:
        return False


def _is_clip_row(row: dict[str, Any]) -> bool:
    keys = [key.strip().lower() for key in row]
    # A screening result has both keys too. A clip may have an extra "score", but `write` starts its row differently.
    return {"audio", "label"} <= set(keys) and ("score" not in keys or keys[:2] == ["audio", "label"])


OUTPUT_FORMAT = OutputFormat("a manifest", _is_manifest)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else asdict(value)


def parse_clip(row: dict[str, Any], directory: Path, warn: Callable[[str], None] | None = None) -> Clip:
    """Validate `row`, whose `audio` is relative to `directory`. Call it inside `error_location`.

    Releases up to 0.3.1 accepted any value under a key alias, "start" or "end". If a row is valid only without these
    keys, they become extra keys, and `warn` is called with the reason.
    """
    try:
        return _parse_columns(row, resolve_columns(tuple(row)), directory)
    except ValueError as error:
        names = {key: key.strip().lower() for key, value in row.items() if value not in (None, "")}
        columns = {name: (key, Column(name)) for key, name in names.items() if name in _KEYS}
        try:
            clip = _parse_columns(row, columns, directory)
        except (ValueError, KeyError):
            raise error from None
        if warn:
            warn(str(error))
        # A duplicate key in `extra` would override its field when the row is rewritten.
        extra = {key: value for key, value in clip.extra.items() if key.strip().lower() not in _KEYS - {"channel"}}
        return replace(clip, extra=extra)


def _parse_columns(row: dict[str, Any], columns: dict[str, tuple[str, Column]], directory: Path) -> Clip:
    extra = dict(row)
    values = {name: extra.pop(key) for name, (key, _) in columns.items() if name in _KEYS}
    declared_duration = values.get("duration")
    values = {name: value for name, value in values.items() if not is_missing(value)}
    audio = _resolve_path(directory, _parse_text(values["audio"], "audio"))
    label = parse_label(values["label"])
    # NaN is a missing value, which is valid only if the duration can be measured.
    if "duration" in values or (isinstance(declared_duration, float) and not audio.exists()):
        key, column = columns["duration"]
        duration = parse_seconds(declared_duration, key, column.unit_s, has_decimal_comma=True)
    else:
        duration = read_duration(audio)
    if duration <= 0:
        raise ValueError(f"duration must be positive, got {duration:g}")
    text_fields = {key: _parse_text(values[key], key) for key in _TEXT_KEYS if key in values}
    if split := text_fields.get("split"):
        text_fields["split"] = SPLIT_ALIASES.get(split.lower(), split)
    if "speaker" in text_fields and (match := _INTEGRAL_FLOAT.fullmatch(text_fields["speaker"])):
        text_fields["speaker"] = match[1]
    channel = parse_channel(values["channel"]) if "channel" in values else None
    if "channel" in values and channel is None:
        extra[columns["channel"][0]] = values["channel"]
    spans = [] if values.get("segments", []) == [] else parse_spans(values["segments"])
    has_segments_alias = spans and columns["segments"][0].strip().lower() != "segments"
    if has_segments_alias and label == "fake" and get_total_duration(spans) < duration - _TOLERANCE_S:
        label = "partial"  # as for "start" and "end", because 0.3.1 accepted such a row
    span_keys = [columns[name][0] for name in ("start", "end") if name in columns]
    # An importer has written "segments", so it has already determined that "from" and "to" are parties of a call.
    has_span_keys = span_keys and not ("segments" in values and any(map(is_party_header, span_keys)))
    if has_span_keys and (label == "fake" or (label == "partial" and not spans)):
        # Releases up to 0.3.1 imported any "start" and "end" unchecked, beside segments. Their manifests must open.
        with suppress(ValueError) if spans else nullcontext():
            if span := _parse_start_and_end(row, columns, duration):
                label, spans = "partial", [span]
                del extra[columns["start"][0]], extra[columns["end"][0]]
    segments = _validate_segments(spans, label, duration)
    rationale = _parse_rationale(values["rationale"]) if "rationale" in values else ()
    return Clip(audio, label, duration, segments, rationale=rationale, extra=extra, channel=channel, **text_fields)


def _resolve_path(directory: Path, name: str) -> Path:
    parent, separator, file_name = name.replace("\\", "/").rpartition("/")
    path = _resolve_directory(directory, parent + separator) / file_name
    if name.isascii():
        return path
    # Copying a file to or from macOS can change the Unicode normalisation form of its name.
    relative_path = parent + separator + file_name
    variants = (os.path.normpath(directory / unicodedata.normalize(form, relative_path)) for form in ("NFC", "NFD"))
    return Path(next(filter(os.path.exists, [str(path), *variants]), path))


@lru_cache(maxsize=4096)
def _resolve_directory(directory: Path, name: str) -> Path:
    return Path(os.path.normpath(directory / name))


def _parse_start_and_end(row: dict[str, Any], columns: dict[str, tuple[str, Column]], duration: float) -> Span | None:
    """Return the forged span that the keys "start" and "end" give, unless they describe the entire clip."""
    times = {
        key: parse_seconds(row[key], key, column.unit_s)
        for key, column in (columns[name] for name in ("start", "end") if name in columns)
        if not (is_missing(row[key]) or is_call_detail(row[key]))
    }
    if len(times) < 2:
        if key := next((key for key, time in times.items() if 0 < time < duration - _TOLERANCE_S), None):
            raise ValueError(f"{key} {row[key]!r} is only one end of a span; list the forged spans in 'segments'")
        return None
    start, end = times.values()
    if abs(end - start - duration) <= _TOLERANCE_S:
        return None
    check_span((start, end), duration)
    return start, end


def find_label(value: Any) -> Label | None:
    return LABEL_ALIASES.get(unicodedata.normalize("NFKC", str(value)).strip().lower())


def parse_label(value: Any) -> Label:
    if label := find_label(value):
        return label
    # Numeric labels are rejected, because 1 means real in some corpora and fake in others.
    raise ValueError(f"label {value!r} is not one of {', '.join(LABELS)}")


def parse_spans(segments: Any) -> list[Span]:
    """Parse a list of `[start, end]` pairs, or of objects with those keys."""
    if isinstance(segments, list | tuple):
        pairs = [(item.get("start"), item.get("end")) if isinstance(item, dict) else item for item in segments]
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return [(parse_seconds(start, "start"), parse_seconds(end, "end")) for start, end in pairs]
    raise ValueError(f"segments {reprlib.repr(segments)} are not a list of [start, end]")


def check_span(span: Span, duration: float) -> None:
    start, end = span
    if not 0 <= start <= end <= duration + _TOLERANCE_S:
        raise ValueError(f"segment {start:g}-{end:g} must satisfy 0 <= start <= end <= duration ({duration:g} s)")


def _validate_segments(spans: list[Span], label: Label, duration: float) -> tuple[Span, ...]:
    if (label, spans) in (("real", []), ("fake", [(0, duration)])):
        return tuple(spans)
    for span in spans:
        check_span(span, duration)
    spans = clip_spans(spans, 0.0, duration)
    if label == "real" and spans:
        raise ValueError("a real clip cannot have forged segments")
    if label == "partial" and not spans:
        raise ValueError("a partial clip requires at least one forged segment")
    if label == "fake" and spans and get_total_duration(spans) < duration - _TOLERANCE_S:
        raise ValueError("the segments of a fake clip must cover its duration; label it partial, or omit its segments")
    return ((0.0, duration),) if label == "fake" else tuple(spans)


def _parse_rationale(reasons: Any) -> tuple[Reason, ...]:
    try:
        return tuple(Reason(*(_parse_text(reason[key], key) for key in ("dimension", "text"))) for reason in reasons)
    except (KeyError, TypeError) as error:
        raise ValueError("rationale is not a list of objects with 'dimension' and 'text'") from error


def _parse_text(value: Any, name: str) -> str:
    if not isinstance(value, (str, int, float)) or isinstance(value, bool):
        raise ValueError(f"{name} {reprlib.repr(value)} is not a string")
    return str(value).strip()


def format_summary(clips: Sequence[Clip]) -> str:
    """Return a table of each split's clip count per label, and its speaker, generator and source counts."""
    lines = [f"{'split':<12}" + "".join(f"{name:>11}" for name in (*LABELS, "speakers", "generators", "sources"))]
    for name in dict.fromkeys([*SPLITS, *(clip.split for clip in clips)]):
        if subset := [clip for clip in clips if clip.split == name]:
            counts = [sum(clip.label == label for clip in subset) for label in LABELS]
            for key in "speaker", "generator", "source":
                counts.append(len({getattr(clip, key) for clip in subset} - {None}))
            lines.append(f"{name or 'none':<12}" + "".join(f"{count:>11}" for count in counts))
    return "\n".join(lines)
