"""Screen the recordings that arrive in a directory, until interrupted."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from thinkomni.audio.directory_watcher import DirectoryWatcher
from thinkomni.edge.output.summary import BatchSummary
from thinkomni.errors import DataError
from thinkomni.result import ResultRecord
from thinkomni.utils.progress import stop_heartbeat
from thinkomni.workflows.screen import Batch, BatchOptions, open_batch

logger = logging.getLogger(__name__)

_MAX_POLL_INTERVAL_S, _MIN_POLL_INTERVAL_S = 1.0, 0.05
_IDLE_FACTOR = 10  # listing a large directory takes at most a tenth of the time


def watch_directories(
    directories: Sequence[Path],
    options: BatchOptions,
    on_record: Callable[[ResultRecord], None],
    settle_s: float,
    stop: threading.Event,
) -> BatchSummary:
    """Run until `stop` is set or `KeyboardInterrupt` is raised. `on_record` does not get the journal's results."""
    if not 0 < settle_s < math.inf:
        raise DataError(f"--settle must be a positive number of seconds, got {settle_s:g}")
    if path := next((path for path in directories if not path.is_dir()), None):
        raise DataError(f"--watch requires directories, got {path}")
    if {"report", "labels"} & set(options.output_paths):
        raise DataError("--watch cannot be combined with --report or --labels; use --output, --csv or --summary-csv")
    watcher = DirectoryWatcher(directories, settle_s, options.raw_format)
    interval_s = min(max(settle_s / 2, _MIN_POLL_INTERVAL_S), _MAX_POLL_INTERVAL_S)
    with open_batch(options, on_record, skips_stored_records=True) as batch:
        stop_heartbeat()
        is_locked = False
        with suppress(KeyboardInterrupt):
            logger.info("Watching %s; press Ctrl-C to stop", ", ".join(map(str, directories)))
            while not stop.is_set():
                start_time = time.monotonic()
                names = watcher.find_settled_files()
                listing_s = time.monotonic() - start_time
                batch.screen_recordings(watcher.iter_complete_files(names))
                is_locked = not _try_write_outputs(batch, should_warn=not is_locked)
                stop.wait(max(interval_s, _IDLE_FACTOR * listing_s))
    batch.write_outputs()
    return batch.summary


def _try_write_outputs(batch: Batch, should_warn: bool) -> bool:
    """A spreadsheet program locks an open file on Windows, which must not end the run. The next poll tries again."""
    try:
        batch.write_outputs()
    except PermissionError as error:
        if should_warn:
            logger.warning("warning: %s: cannot be replaced; retrying until it can", error.filename)
        return False
    return True
