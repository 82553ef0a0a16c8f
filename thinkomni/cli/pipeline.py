"""Split, forge, annotate, train, export, calibrate and bench. Run the same command again to resume."""

import argparse
import shlex
from pathlib import Path
from subprocess import CalledProcessError

from thinkomni.benchmarks.harness import report
from thinkomni.cli.options import add_calibration_options
from thinkomni.utils.outputs import check_output_directory
from thinkomni.workflows.pipeline import REPORT_DIRECTORY, run_pipeline

_CONFIGURABLE_STEPS = ("forge", "train", "export", "calibrate", "bench")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, help="real clips, with or without forged ones")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the result is DIR/bundle")
    parser.add_argument("--profile", default="compact", help="a name or a TOML file (default: %(default)s)")
    for step in _CONFIGURABLE_STEPS:
        help_text = f"extra options for the {step} step, as in --{step}='--option value'"
        parser.add_argument(f"--{step}", type=shlex.split, default=[], metavar="OPTIONS", help=help_text)


def run(args: argparse.Namespace) -> int:
    add_calibration_options(parser := argparse.ArgumentParser(prog="thinkomni pipeline --calibrate"))
    calibration = parser.parse_args(args.calibrate)
    targets = calibration.false_alarm_rate, calibration.false_alarms_an_hour
    options = {step: getattr(args, step) for step in _CONFIGURABLE_STEPS}
    check_output_directory(args.out / REPORT_DIRECTORY, report.OUTPUT_FORMATS)
    try:
        print(run_pipeline(args.manifest, args.out, args.profile, options, *targets))
    except CalledProcessError as error:
        return error.returncode  # the step has already printed its error
    return 0
