"""Fit a bundle's probabilities and thresholds to your own audio, and write the result as a new bundle."""

import argparse
from dataclasses import fields
from pathlib import Path

from thinkomni import manifest
from thinkomni.cli.options import add_calibration_options
from thinkomni.profile import MODES
from thinkomni.utils.assets import DEFAULT_BUNDLE
from thinkomni.workflows.calibrate import CalibrationOptions, calibrate_bundle, select_validation_clips


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, help="its validation split is used, or else its clips with no split")
    parser.add_argument("--bundle", type=Path, metavar="DIR", help="default: the packaged model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--mode", choices=MODES, help="scan fits only that mode, without the Thinker (default: all)")
    parser.add_argument(
        "--predictions", type=Path, metavar="FILE", help="fit only thresholds, to the scores from evaluate --save"
    )
    add_calibration_options(parser)


def run(args: argparse.Namespace) -> None:
    clips = select_validation_clips(manifest.read(args.manifest))
    bundle = args.bundle or DEFAULT_BUNDLE
    values = {field.name: getattr(args, field.name) for field in fields(CalibrationOptions)}
    options = CalibrationOptions(**{name: value for name, value in values.items() if value is not None})
    targets = args.false_alarm_rate, args.false_alarms_an_hour
    print(calibrate_bundle(clips, bundle, args.out, *targets, args.device, options).summary)
