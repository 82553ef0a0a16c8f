"""Prediction files: `screen --json` output, the paper authors' answers, and ASVspoof score files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from thinkomni.audio.discovery import PathIndex
from thinkomni.errors import DataError
from thinkomni.manifest import Clip, parse_label, parse_spans
from thinkomni.metrics import log_odds
from thinkomni.result import ChannelResult, Result, ResultLabel, Segment
from thinkomni.text.answer import parse_answer
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.outputs import OutputFormat
from thinkomni.utils.parsing import error_location, parse_number, read_json_objects, read_lines, read_text, split_fields
from thinkomni.utils.result_journal import RESUME_KEY
from thinkomni.workflows.evaluate_report import INCONCLUSIVE, NO_ANSWER
from thinkomni.workflows.evaluate_score import NO_ANSWER_RESULT

_CHANNEL_SEPARATOR = "#channel"  # between the name and the channel in a score file
_SCORE_COLUMNS = {"scores.tsv": "cm-score", "keys.tsv": "cm-label"}
SCORE_FORMATS = {
    filename: OutputFormat.from_header(f"a table of {column} values", rf"filename\t{column}\n")
    for filename, column in _SCORE_COLUMNS.items()
}


class _Prediction(NamedTuple):
    location: str
    name: str
    result: Result | None
    channel: int | None = None
    journal_path: str | None = None  # the recording's path relative to the journal, if the row is from one


def to_saved_row(name: str, result: Result) -> dict[str, Any]:
    if result == NO_ANSWER_RESULT:
        return {"audio": name, "error": f"{name}: the model generated no valid answer", NO_ANSWER: True}
    frames = None if result.frames is None else np.asarray(result.frames, np.float32).tolist()
    return result.to_dict() | {"frames": frames, "claims": list(map(bool, result.claims))}


def read_predictions(path: Path, clips: Sequence[Clip]) -> list[Result | None]:
    """Return each clip's result in `path`, or None if its row is missing or records an error."""
    results = _read_by_name(path)
    audio_paths = [str(clip.audio) for clip in clips]
    base_directories = path.absolute().parent, Path.cwd()
    names_by_path = {os.path.normpath(base / name): name for name in results for base in base_directories}
    names = [names_by_path.get(audio) for audio in audio_paths]
    if not any(names):
        index = PathIndex(results)
        with error_location(path):
            names = [index.find(audio) for audio in audio_paths]
    match_counts = Counter(name for name, _ in set(zip(names, audio_paths, strict=True)) if name)
    if not match_counts:
        raise DataError(f"{path}: no prediction matches a clip of the manifest")
    if max(match_counts.values()) > 1:
        raise DataError(f"{path}: {match_counts.most_common(1)[0][0]} matches several clips; use a longer path")
    with error_location(path):
        return [_select_channel(results[name], clip) if name else None for name, clip in zip(names, clips, strict=True)]


def _select_channel(results: dict[int | None, Result | None], clip: Clip) -> Result | None:
    """A channel without its own row takes its entry in the `channels` of the recording's row."""
    if clip.channel in results or not (result := results.get(None)):
        return results.get(clip.channel)
    # The manifest's numbering continues through the tracks, so only the first track's indices are known.
    entry = next((entry for entry in result.channels if entry.channel == clip.channel and not entry.track), None)
    if not entry and result.label in ("no_speech", "too_short"):
        return result
    if not entry:
        raise DataError(f'{clip.audio} is labelled by channel, but has no prediction with "channel": {clip.channel}')
    segments = [item for item in result.segments if item.channel in (None, entry.channel) and not item.track]
    if entry.condition != result.condition:  # thresholds are calibrated per condition
        result = replace(result, condition=entry.condition, threshold=None, real_threshold=None)
    segments = segments if entry.label == "partial" else []  # a fake result without segments covers its clip
    return replace(result, label=entry.label, score=entry.score, segments=tuple(segments), frames=None, claims=())


def _read_by_name(path: Path) -> dict[str, dict[int | None, Result | None]]:
    """Return the results by name and then by channel, which is None for a whole recording."""
    results: dict[str, dict[int | None, Result | None]] = defaultdict(dict)
    journal_paths: dict[str, str | None] = {}
    read_rows = _read_json_rows if read_text(path).lstrip().startswith(("{", "[")) else _read_score_rows
    for row in read_rows(path):
        # A killed run leaves the row that it replaced in its journal.
        is_replacement = row.journal_path and journal_paths.get(row.name) in (None, row.journal_path)
        if results[row.name].get(row.channel) and not is_replacement:
            raise DataError(f"{row.location}: {row.name} already has a prediction")
        results[row.name][row.channel], journal_paths[row.name] = row.result, row.journal_path
    return results


def _read_json_rows(path: Path) -> Iterator[_Prediction]:
    for location, row in read_json_objects(path):
        with error_location(location):
            if "response" in row:
                name = os.fspath(row["audios"][0])
                yield _Prediction(location, name, _parse_response(name, row["response"]))
            elif row.keys() - {"settings"}:
                channel = row["channel"] if isinstance(row.get("channel"), int) else None
                journal_path = row.get(RESUME_KEY, {}).get("path")
                yield _Prediction(location, os.fspath(row["audio"]), parse_result(row), channel, journal_path)


def _parse_response(name: str, response: str) -> Result | None:
    try:
        answer = parse_answer(response)
    except DataError:
        return None
    return Result(name, 0.0, answer.label, None, tuple(Segment(start, end, 1.0) for start, end in answer.spans))


def parse_result(row: dict[str, Any]) -> Result | None:
    if row.get("error"):
        return NO_ANSWER_RESULT if row.get(NO_ANSWER) else None
    score = _parse_score(row)
    items, segments = row.get("segments") or (), []
    for span, item in zip(parse_spans(items), items, strict=True):
        details = item if isinstance(item, dict) else {}
        confidence = _parse_score({"score": score} | details)
        position = details.get("channel"), details.get("track")
        segments.append(Segment(*span, 1.0 if confidence is None else confidence, *position))
    channels = row["channels"] if isinstance(row.get("channels"), list) else []
    return Result(
        row["audio"],
        parse_number(row.get("duration") or 0, "duration"),
        _parse_result_label(row["label"]),
        score,
        tuple(segments),
        frames=np.array(row["frames"], np.float32).ravel() if row.get("frames") else None,
        claims=tuple(map(bool, row.get("claims") or ())),
        complete=row.get("complete") is not False,
        condition=_get_text(row, "condition"),
        # Another system may use these keys for unbounded values, or for a channel count.
        threshold=_get_fraction(row, "threshold"),
        real_threshold=_get_fraction(row, "real_threshold"),
        channels=tuple(_parse_channel_result(item) for item in channels if isinstance(item, dict)),
        model=_get_text(row, "model"),
    )


def _parse_result_label(value: Any) -> ResultLabel:
    label = str(value).strip().lower()
    return cast(ResultLabel, label) if label in (INCONCLUSIVE, "no_speech", "too_short") else parse_label(value)


def _get_text(row: dict[str, Any], key: str) -> Any:
    return row[key] if isinstance(row.get(key), str) else None


def _parse_channel_result(item: dict[str, Any]) -> ChannelResult:
    label, score = _parse_result_label(item["label"]), _parse_score(item)
    return ChannelResult(item["channel"], label, score, item.get("track"), _get_text(item, "condition"))


def _get_fraction(row: dict[str, Any], key: str) -> float | None:
    return float(row[key]) if isinstance(row.get(key), int | float) and 0 <= row[key] <= 1 else None


def _parse_score(row: dict[str, Any]) -> float | None:
    if row.get("score") is None:
        return None
    if not 0 <= (score := parse_number(row["score"], "score")) <= 1:
        raise ValueError(f"score {score:g} is not a probability; use an ASVspoof score file for unbounded scores")
    return score


def _read_score_rows(path: Path) -> Iterator[_Prediction]:
    """Parse `name score`, or ASVspoof 2019's `name attack key score`, with the log-likelihood ratio of real speech."""
    for location, line in read_lines(path):
        with error_location(location):
            name, *_, score = line.split("\t") if "\t" in line else split_fields(line, 2, 4)
            if name != "filename":
                ratio = parse_number(score, "score")
                probability = np.exp(-np.logaddexp(0, ratio))
                name, separator, channel = name.partition(_CHANNEL_SEPARATOR)
                result = Result(name, 0.0, "fake" if ratio < 0 else "real", probability)
                yield _Prediction(location, name, result, int(channel) if separator else None)


def write_scores(output_directory: Path, clips: Sequence[Clip], scores: np.ndarray) -> None:
    """Write `scores.tsv` and `keys.tsv` for ASVspoof 5's scorer, naming clips by stem if unique and else by path."""
    names = [clip.audio.stem for clip in clips]
    if len(set(names)) < len({clip.audio for clip in clips}):
        root = os.path.commonpath([clip.audio.parent for clip in clips])
        names = [clip.audio.relative_to(root).as_posix() for clip in clips]
    names = [
        name if clip.channel is None else f"{name}{_CHANNEL_SEPARATOR}{clip.channel}"
        for name, clip in zip(names, clips, strict=True)
    ]
    keys = ["bonafide" if clip.label == "real" else "spoof" for clip in clips]
    ratios = (-log_odds(scores)).tolist()
    for (filename, column), values in zip(_SCORE_COLUMNS.items(), (ratios, keys), strict=True):
        rows = (f"{name}\t{value}\n" for name, value in zip(names, values, strict=True))
        write_text_atomically(output_directory / filename, f"filename\t{column}\n{''.join(rows)}", "surrogateescape")
