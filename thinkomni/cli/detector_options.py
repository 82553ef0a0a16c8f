"""The detector and raw audio options of `screen`, `stream` and `serve`."""

import argparse

from thinkomni.audio.formats import RAW_ENCODINGS, RawFormat
from thinkomni.cli.options import add_model_options
from thinkomni.edge.screening.windowing import parse_channels
from thinkomni.errors import AudioError
from thinkomni.workflows.screen import ScreeningConfig


def add_detector_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--threshold", type=float, metavar="P", help="minimum score of a forgery (default: the model's)"
    )
    parser.add_argument(
        "--only-channels", type=_parse_channels, metavar="N[,N]", help="examine only these channels; the first is 0"
    )


def _parse_channels(text: str) -> tuple[int, ...] | None:
    try:
        return parse_channels(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_screening_config(args: argparse.Namespace) -> ScreeningConfig:
    bundle = args.bundle and str(args.bundle.resolve())
    return ScreeningConfig(bundle, args.device, args.mode, args.threshold, args.only_channels)


def add_raw_format_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", choices=RAW_ENCODINGS, help="sample format of raw audio, which has no header")
    parser.add_argument("--rate", type=int, metavar="HZ", help="sample rate of raw audio")
    parser.add_argument("--channels", type=int, metavar="N", help="channel count of raw audio (default: 1)")


def parse_raw_format(args: argparse.Namespace) -> RawFormat | None:
    if args.encoding is None and args.rate is None and args.channels is None:
        return None
    if args.encoding is None or args.rate is None:
        raise AudioError("--encoding and --rate must be passed together, and --channels requires both")
    return RawFormat(args.encoding, args.rate, 1 if args.channels is None else args.channels)
