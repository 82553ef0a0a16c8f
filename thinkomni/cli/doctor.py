"""Report which extras and devices work, which profiles fit in memory, and how to fix what is missing."""

import argparse
import json
from dataclasses import asdict

from thinkomni.workflows.doctor import format_diagnosis, run_diagnostics


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if this installation cannot screen audio."
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    diagnosis = run_diagnostics()
    print(json.dumps(asdict(diagnosis)) if args.json else format_diagnosis(diagnosis))
    return int(not diagnosis.can_screen)
