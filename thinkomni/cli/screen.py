"""Classify recordings as real, fake or partly fake, localise the forged spans, and explain the result."""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from thinkomni.audio.directory_watcher import DEFAULT_SETTLE_S
from thinkomni.cli import detector_options
from thinkomni.edge.batch import expand_inputs
from thinkomni.edge.output.writers import format_for_terminal
from thinkomni.errors import DataError
from thinkomni.result import ResultRecord
from thinkomni.utils.printable import escape_unprintable
from thinkomni.workflows.screen import BatchOptions, screen_files
from thinkomni.workflows.screen_watch import watch_directories

_OUTPUT_OPTIONS = {
    "report": (".html", "write a report with plots and audio playback"),
    "csv": (".csv", "write the segments as CSV"),
    "summary-csv": (".csv", "write one row per recording, with each channel's label and score"),
    "labels": (".txt", "write one recording's segments as Audacity labels"),
    "rttm": (".rttm", "write the segments as RTTM"),
    "output": (".jsonl", "append each result to this file, and skip the unchanged recordings that it already contains"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="audio or video files, directories, or - for stdin")
    detector_options.add_detector_options(parser)
    detector_options.add_raw_format_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per line")
    for option, (suffix, help_text) in _OUTPUT_OPTIONS.items():
        parser.add_argument(f"--{option}", type=partial(_parse_path, suffix), metavar=f"FILE{suffix}", help=help_text)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster; it must have the same paths")
    parser.add_argument("--watch", action="store_true", help="keep screening new and changed files in the directories")
    settle_help = f"with --watch, how long a file must be unchanged (default: {DEFAULT_SETTLE_S:g})"
    parser.add_argument("--settle", type=float, metavar="SECONDS", help=settle_help)


def run(args: argparse.Namespace) -> int:
    raw_format, config = detector_options.parse_raw_format(args), detector_options.parse_screening_config(args)
    output_paths = {option: path for option in _OUTPUT_OPTIONS if (path := getattr(args, option.replace("-", "_")))}
    if args.csv and args.summary_csv and args.csv.resolve() == args.summary_csv.resolve():
        raise DataError(f"--csv and --summary-csv must be different files, got {args.csv} for both")
    if args.settle is not None and not args.watch:
        raise DataError("--settle requires --watch")
    journal_path, on_record = output_paths.pop("output", None), partial(_print_record, as_json=args.json)
    options = BatchOptions(config, output_paths, journal_path, args.scheduler, raw_format)
    if args.watch:
        settle_s = DEFAULT_SETTLE_S if args.settle is None else args.settle
        with _interrupt_on_termination() as stop:
            summary = watch_directories(list(map(Path, args.audio)), options, on_record, settle_s, stop)
        print(summary.format_text(), file=sys.stderr)
        return 0
    names = expand_inputs(args.audio, include_raw=bool(raw_format))
    summary = screen_files(names, options, on_record)
    if names != args.audio:  # a directory was expanded
        print(summary.format_text(), file=sys.stderr)
    return int(summary.has_errors)


@contextmanager
def _interrupt_on_termination() -> Iterator[threading.Event]:
    """Handle SIGTERM as Ctrl-C. The event is also set, in case a decoder's callback discards the exception."""
    stop = threading.Event()

    def interrupt(*_: object) -> None:
        stop.set()
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _print_record(record: ResultRecord, as_json: bool) -> None:
    if as_json:
        print(json.dumps(record), flush=True)
    elif "error" in record:
        print(escape_unprintable(f"thinkomni: {record['error']}"), file=sys.stderr)
    else:
        print(format_for_terminal(record), flush=True)
    for warning in () if "error" in record else record.get("warnings", ()):
        print(escape_unprintable(f"warning: {record['audio']}: {warning}"), file=sys.stderr)


def _parse_path(suffix: str, text: str) -> Path:
    if not text.lower().endswith(suffix):  # otherwise `--csv *.wav` would overwrite the first recording
        raise argparse.ArgumentTypeError(f"{text!r} must end in {suffix}")
    return Path(text)
