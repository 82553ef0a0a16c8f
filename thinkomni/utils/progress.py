"""Progress reporting: bars on a terminal, and otherwise a periodic log line."""

import io
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tqdm as tqdm_package

logger = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_S = 20.0

_heartbeat_stop_events: list[threading.Event] = []


class _NullStream(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class tqdm(tqdm_package.tqdm):
    """A drop-in `tqdm`. With `disable=None` and no terminal it draws nothing, but counts for `log_heartbeat`."""

    def __init__(self, *args: Any, disable: bool | None = None, **options: Any) -> None:
        if disable is None and not _is_terminal():
            options["file"] = _NullStream()
        super().__init__(*args, disable=bool(disable), **options)

    def format_count(self) -> str:
        count = f"{self.n:.0f}" + (f" of {self.total:.0f}" if self.total else "")
        return f"{self.desc} {count}".strip()


@contextmanager
def log_heartbeat(command: str) -> Iterator[None]:
    """Unless stderr is a terminal, periodically log the elapsed time of `command` and the count of each open bar."""
    start_time, stop_event = time.monotonic(), threading.Event()

    def log_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_S):
            with tqdm.get_lock():
                # A bar is registered before `__init__` runs, and `start_t` is the last attribute that it sets.
                bars = [bar for bar in tqdm._instances if isinstance(bar, tqdm) and hasattr(bar, "start_t")]
                counts = [bar.format_count() for bar in sorted(bars)]
            elapsed = tqdm.format_interval(time.monotonic() - start_time)
            logger.info("%s", "; ".join([f"{command}: running for {elapsed}", *counts]))

    if not _is_terminal():
        threading.Thread(target=log_until_stopped, name="heartbeat", daemon=True).start()
    _heartbeat_stop_events.append(stop_event)
    try:
        yield
    finally:
        _heartbeat_stop_events.remove(stop_event)
        stop_event.set()


def stop_heartbeat() -> None:
    """Call this when a command that runs indefinitely, such as a server, has finished starting."""
    for stop_event in _heartbeat_stop_events:
        stop_event.set()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
