"""Corpus importers. Each `CorpusFormat` reads label files as records, and parses each record into a manifest row."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from thinkomni.audio.channel_count import read_channel_count
from thinkomni.audio.declared_duration import check_duration
from thinkomni.audio.discovery import find_files
from thinkomni.data.importers import custom, facot, video
from thinkomni.data.importers.asvspoof import parse_asv5, parse_asv2019, parse_partialspoof, read_partialspoof
from thinkomni.data.importers.collection import LABELLED_SPAN_KEY, ClipCollection
from thinkomni.data.importers.label_map import LabelMap
from thinkomni.data.importers.locator import FileLocator
from thinkomni.data.importers.segment_labels import (
    parse_add2023,
    parse_forensics,
    parse_had,
    parse_llama,
    parse_sine,
    read_forensics,
)
from thinkomni.data.importers.spreadsheet import parse_csv_record, read_csv_records
from thinkomni.errors import DataError
from thinkomni.manifest import SPLIT_ALIASES, Clip, find_invalid_channels, parse_clip, unset_invalid_channels
from thinkomni.utils.parsing import error_location, read_json_objects, read_lines
from thinkomni.utils.progress import tqdm

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusFormat:
    label_pattern: str  # Regular expression for the names of label files; empty if the corpus has none.
    read_records: Callable[..., Iterable[tuple[str, Any]]]  # Yields (location, record).
    parse_record: Callable[[Any], dict[str, Any] | None]  # Returns None for a record without audio.
    source: str | None = None
    split_in_name: bool = False
    has_external_paths: bool = False  # Audio paths start with directories that exist only on the authors' machine.
    # Rows are compared with their files, and `read_records` also takes an audio file lookup and a `LabelMap`.
    is_spreadsheet: bool = False


_METADATA_PATTERN = r"(train|val|test)_metadata\.json"

FORMATS = {
    "asvspoof2019": CorpusFormat(r"ASVspoof2019\.LA\.cm\..*\.txt", read_lines, parse_asv2019, "ASVspoof2019", True),
    "asvspoof5": CorpusFormat(r"ASVspoof5\.(train|\w+\.track_1)\.tsv", read_lines, parse_asv5, "ASVspoof5", True),
    "partialspoof": CorpusFormat(
        r"PartialSpoof\.LA\.cm\..*\.txt", read_partialspoof, parse_partialspoof, "PartialSpoof", True
    ),
    "had": CorpusFormat(r"HAD_\w+_label\.txt", read_lines, parse_had, "HAD", True),
    "add2023": CorpusFormat(r"label\.txt", read_lines, parse_add2023, "ADD2023"),
    "sine": CorpusFormat(r"medium_(real|resyn|edit|cut_paste)\.txt", read_lines, parse_sine, "SINE"),
    "llamapartialspoof": CorpusFormat(r"label_R01TTS\..*\.txt", read_lines, parse_llama, "LlamaPartialSpoof"),
    "speech-forensics": CorpusFormat(
        r"(train|dev|test)\.txt", read_forensics, parse_forensics, "Speech-Forensics", True
    ),
    "lav-df": CorpusFormat(r"metadata\.min\.json", read_json_objects, video.parse_lav_df, "LAV-DF"),
    "av-deepfake1m": CorpusFormat(_METADATA_PATTERN, read_json_objects, video.parse_av_deepfake, "AV-Deepfake1M"),
    "arenav": CorpusFormat(_METADATA_PATTERN, read_json_objects, video.parse_av_deepfake, "ArEnAV"),
    "in-the-wild": CorpusFormat(r"meta\.csv", read_csv_records, parse_csv_record, "In-the-Wild", is_spreadsheet=True),
    "facot": CorpusFormat(r".*\.jsonl?", read_json_objects, facot.parse_record, has_external_paths=True),
    "csv": CorpusFormat(r".*\.[ct]sv", read_csv_records, parse_csv_record, is_spreadsheet=True),
    "folders": CorpusFormat("", custom.read_directory_records, custom.parse_directory_record),
}


def import_corpus(
    format_name: str,
    path: Path,
    audio_root: Path | None = None,
    on_error: Callable[[DataError], None] | None = None,
    label_map: LabelMap | None = None,
) -> list[Clip]:
    """Import the corpus directory or label file at `path`. Invalid rows raise, or go to `on_error` if it is given."""
    corpus, path = FORMATS[format_name], path.resolve()
    if label_map and not corpus.is_spreadsheet:
        raise DataError(f"--label-map requires the format 'csv', got {format_name!r}")
    root = audio_root.resolve() if audio_root else path if path.is_dir() else path.parent
    locator, collection, silent_count = FileLocator(root), ClipCollection(), 0
    for file in _find_label_files(corpus, path):
        directory = root if audio_root or file == root else file.parent
        splits = (SPLIT_ALIASES[part] for part in re.split(r"[._]", file.name.lower()) if part in SPLIT_ALIASES)
        defaults = {"source": corpus.source, "split": next(splits, None) if corpus.split_in_name else None}
        find_audio = partial(
            locator.find, description="audio file", directory=directory, is_external=corpus.has_external_paths
        )
        records = corpus.read_records(file, *((find_audio, label_map) if corpus.is_spreadsheet else ()))
        for location, record in tqdm(records, file.name, unit=" rows", disable=None, leave=False):
            try:
                with error_location(location):
                    if (row := corpus.parse_record(record)) is None:
                        silent_count += 1
                        continue
                    audio_path = find_audio(row["audio"])
                    if corpus.is_spreadsheet and "duration" in row:
                        check_duration(Path(audio_path), row["duration"])
                    span = row.pop(LABELLED_SPAN_KEY, None)
                    collection.add_row(parse_clip(defaults | row | {"audio": audio_path}, root), location, span)
            except DataError as error:
                if not on_error:
                    raise
                on_error(error)
    if silent_count:
        logger.warning("%s: skipped %d videos that have no audio", path, silent_count)
    if not (clips := collection.build_clips()):
        raise DataError(f"{path}: contains no valid clips")
    return _validate_channels(clips, collection, path)


def _validate_channels(clips: list[Clip], collection: ClipCollection, path: Path) -> list[Clip]:
    """Raise `DataError` for a channel that is out of range. Skipping its row would leave the others misnumbered."""
    if not (counts := find_invalid_channels(clips)):
        return clips
    is_mono = all(read_channel_count(clip.audio) == 1 for clip in clips if clip.channel is not None)
    if is_mono and len({clip.audio for clip in clips}) == len(clips):
        return unset_invalid_channels(clips, path)  # each label describes the only channel
    index = max(counts, key=counts.__getitem__)
    clip, count = clips[index], counts[index]
    raise DataError(
        f"{collection.get_location(clip)}: channel {clip.channel} is out of range: channels are zero-based, and "
        f"the last of {clip.audio} is {count - 1}; if the column is one-based, subtract 1 in every row"
    )


def _find_label_files(corpus: CorpusFormat, path: Path) -> list[Path]:
    if not path.exists():
        raise DataError(f"{path}: does not exist")
    if not corpus.label_pattern or not path.is_dir():
        return [path]
    files = [Path(file) for file in find_files(path, re.compile(corpus.label_pattern, re.IGNORECASE))]
    if not files:
        raise DataError(f"{path}: no label file matches {corpus.label_pattern}; pass the label file as PATH")
    return files
