"""Options that several commands share."""

import argparse
from pathlib import Path

from thinkomni.profile import DEVICES, MODES


def add_device_option(parser: argparse.ArgumentParser, help_text: str | None = None) -> None:
    parser.add_argument("--device", choices=DEVICES, default="cpu", help=help_text)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bundle", type=Path, metavar="DIR", help="bundle or checkpoint (default: the packaged model)")
    add_device_option(parser)
    parser.add_argument("--mode", choices=MODES, help="default: cascade, if the model supports it")


def add_calibration_options(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--false-alarm-rate", type=float, metavar="RATE", help="for real recordings (default: 0.03)")
    target.add_argument("--false-alarms-an-hour", type=float, metavar="N", help="target count per hour of real audio")
    parser.add_argument(
        "--miss-rate", type=float, metavar="RATE", help="maximum fraction of forgeries labelled real (default: 0.15)"
    )
    parser.add_argument(
        "--stream-alerts-an-hour", type=float, metavar="N", help="target for stream on real audio (default: 6)"
    )
    parser.add_argument(
        "--conditions",
        type=lambda text: tuple(dict.fromkeys(text.split(","))),
        default=(),
        metavar="NAME[,NAME]",
        help="also score each recording through these simulated channels, such as telephone,noise+telephone",
    )
    parser.add_argument(
        "--rotate-conditions", action="store_true", help="faster: apply the conditions in turn, one to a recording"
    )
