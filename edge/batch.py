"""Batch screening, locally or on a cluster, with a journal for resuming a batch that was interrupted."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from thinkomni.audio.discovery import find_audio_files
from thinkomni.audio.io import RawFormat
from thinkomni.errors import DataError
from thinkomni.result import ResultRecord
from thinkomni.utils.files import attribute_errors, write_text_atomically
from thinkomni.utils.iterables import prefetch_items
from thinkomni.utils.result_journal import ResultJournal, open_result_journal

SubmitFunction = Callable[[str], Callable[[], ResultRecord]]
"""Submits the named recording for screening, and returns a function that blocks until its result is ready."""


def expand_inputs(inputs: Iterable[str], include_raw: bool = False) -> list[str]:
    """Replace each directory with its media files. A directory with none is retained, to be reported as an error."""
    names: list[str] = []
    for name in inputs:
        media_files = [] if name == "-" else find_audio_files(Path(name), include_raw=include_raw)
        names += media_files or [name]
    return names


@contextmanager
def open_journal(
    path: Path, settings: dict[str, Any], legacy_settings: dict[str, Any] | None = None
) -> Iterator[ResultJournal]:
    """Lock and open the journal at `path`. Raise DataError if it is locked or was written with other `settings`.

    `legacy_settings` are the same settings as releases up to 0.3.1 stored them.
    """
    settings_path = path.with_name(f".{path.name}.settings")
    has_rows = path.exists() and path.stat().st_size > 0
    stored = settings_path.read_text("utf-8") if has_rows and settings_path.exists() else None
    if stored and stored not in map(json.dumps, (settings, legacy_settings)):
        message = f"was written with another model or other settings, {stored}; pass a different --output"
        raise DataError(f"{path}: {message}")
    with open_result_journal(path, {"error", "score"}, settings) as journal:
        with attribute_errors(path, settings_path):
            write_text_atomically(settings_path, json.dumps(settings))
        yield journal


def use_journal(
    journal: ResultJournal,
    submit: SubmitFunction,
    raw_format: RawFormat | None = None,
    on_reuse: Callable[[str], None] | None = None,
) -> SubmitFunction:
    """Wrap `submit` so that it reuses the valid results in `journal`, and stores the new ones.

    `on_reuse` is called with the name of each recording whose result is reused.
    """

    def submit_unless_stored(name: str) -> Callable[[], ResultRecord]:
        key = journal.compute_key(name, decoding_options=raw_format)
        if stored_record := journal.find_result(key):
            if on_reuse:
                on_reuse(name)
            return lambda: cast(ResultRecord, stored_record)
        wait_for_result = submit(name)

        def store_result() -> ResultRecord:
            journal.add_result(key, dict(record := wait_for_result()))
            return record

        return store_result

    return submit_unless_stored


def screen_batch(names: Iterable[str], submit: SubmitFunction, prefetch_count: int = 0) -> Iterator[ResultRecord]:
    """Yield the results in order, submitting `prefetch_count` recordings ahead."""
    return (wait_for_result() for wait_for_result in prefetch_items(map(submit, names), prefetch_count))
