"""Screen a pipe, or a file in real time, and print a JSON event when a forged span starts or ends."""

import argparse
import json
import signal
import sys
import threading
from contextlib import ExitStack
from typing import BinaryIO

from thinkomni.audio.io import open_source
from thinkomni.cli import detector_options
from thinkomni.errors import AudioError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", default="-", help="a file or a named pipe (default: stdin)")
    detector_options.add_detector_options(parser)
    detector_options.add_raw_format_options(parser)
    parser.add_argument("--fast", action="store_true", help="read a file as fast as possible, not in real time")


def run(args: argparse.Namespace) -> None:
    raw_format = detector_options.parse_raw_format(args)
    if args.source == "-" and sys.stdin.isatty():
        raise AudioError("standard input is a terminal; pass a source file or pipe audio to it")
    with ExitStack() as stack:
        if args.source == "-":
            file: BinaryIO = stack.enter_context(open(sys.stdin.fileno(), "rb", buffering=0, closefd=False))
        else:
            file = stack.enter_context(open_source(args.source, seekable=False))
        detector, stop = detector_options.parse_screening_config(args).open_detector(), threading.Event()
        detector.warm_up(args.mode)

        def handle_interrupt(*_: object) -> None:
            # The first SIGINT ends the input, so the final result is still printed; the second exits.
            stop.set()
            signal.signal(signal.SIGINT, signal.default_int_handler)

        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handle_interrupt))
        realtime = file.seekable() and not args.fast
        events = detector.stream(
            file,
            mode=args.mode,
            name=args.source,
            realtime=realtime,
            stop=stop,
            raw_format=raw_format,
            channels=args.only_channels,
        )
        for event in events:
            print(json.dumps(event.to_dict()), flush=True)
