"""Describe a bundle or checkpoint, and verify the checksums of its files."""

import argparse
import json
from pathlib import Path

from thinkomni.utils.assets import DEFAULT_BUNDLE
from thinkomni.workflows.inspect_model import format_inspection, inspect_model


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a file is missing or corrupt."
    parser.add_argument("bundle", type=Path, nargs="?", metavar="BUNDLE", help="default: the packaged model")
    parser.add_argument("--json", action="store_true", help="print the description as one JSON object")


def run(args: argparse.Namespace) -> int:
    inspection = inspect_model(args.bundle or DEFAULT_BUNDLE)
    print(json.dumps(inspection) if args.json else format_inspection(inspection))
    return int(not inspection["verified"])
