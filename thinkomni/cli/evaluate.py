"""Score a model, or a file of predictions, against a manifest."""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path

from thinkomni import manifest
from thinkomni.cli.options import add_model_options
from thinkomni.errors import DataError
from thinkomni.utils.outputs import check_output_directory
from thinkomni.workflows.evaluate import build_report, predict_with_bundle, select_clips, write_outputs
from thinkomni.workflows.evaluate_groups import get_group_names
from thinkomni.workflows.evaluate_predictions import SCORE_FORMATS, read_predictions
from thinkomni.workflows.evaluate_score import BOOTSTRAP_ROUNDS, Results
from thinkomni.workflows.evaluate_tables import TABLE_FORMATS, format_report, write_tables
from thinkomni.workflows.evaluate_thresholds import apply_threshold


def configure(parser: argparse.ArgumentParser) -> None:
    add, non_negative = parser.add_argument, _make_integer_type(0)
    add("manifest", type=Path)
    add_model_options(parser)
    add("--threshold", type=float, metavar="P", help="minimum score of a forgery (default: the model's)")
    add("--judge", choices=("both", "frames", "thinker"), default="both", help="score only the frame head or Thinker")
    add("--channel", metavar="NAME", help="degrade the audio with a simulated channel, such as mp3 or telephone")
    add("--save", type=Path, metavar="FILE", help="append the predictions to this file, and resume from it")
    add("--predictions", type=Path, metavar="FILE", help="score this file instead of running a model")
    add("--against", type=Path, metavar="FILE", help="also report the difference from these predictions")
    add("--overlay", action="append", default=[], metavar="[NAME=]FILE", help="compare with this system; repeatable")
    add("--name", help="the name of the evaluated system in the comparison")
    add("--by", action="append", default=[], metavar="COLUMN", help="group by this manifest column; repeatable")
    add("--split", metavar="NAME", help="score only this split (default: every clip)")
    add("--limit", type=_make_integer_type(1), metavar="N", help="score a class-balanced sample of N clips")
    add("--seed", type=non_negative, default=0)
    add("--bootstrap", type=non_negative, default=BOOTSTRAP_ROUNDS, metavar="N", help="rounds (default: %(default)s)")
    add("--plots", type=Path, metavar="DIR", help="write DET and reliability plots as PNG, SVG and PDF")
    add("--tables", type=Path, metavar="DIR", help="write the report's tables as CSV and LaTeX")
    add("--scores", type=Path, metavar="DIR", help="write scores.tsv and keys.tsv for ASVspoof's scorer")
    add("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> None:
    if args.predictions and (args.bundle or args.mode or args.channel or args.save or args.judge != "both"):
        raise DataError("--predictions cannot be combined with --bundle, --mode, --judge, --channel or --save")
    if args.threshold is not None and not 0 <= args.threshold <= 1:
        raise DataError(f"--threshold must be from 0 to 1, got {args.threshold}")
    clips = select_clips(manifest.read(args.manifest), args.split, args.limit, args.seed)
    if not args.split and {manifest.TRAIN} < {clip.split for clip in clips}:
        print("warning: the clips include the training split; select a split with --split", file=sys.stderr)
    # Detect a missing matplotlib, a conflicting output file, an unknown column or an invalid file before inference.
    for column in args.by:
        get_group_names(clips, column)
    name, other_paths = _name_systems(args)
    if args.tables:
        check_output_directory(args.tables, TABLE_FORMATS)
    if args.plots:
        from thinkomni.workflows.evaluate_plots import PLOT_FORMATS

        check_output_directory(args.plots, PLOT_FORMATS)
    if args.scores:
        check_output_directory(args.scores, SCORE_FORMATS, [args.predictions, *other_paths.values()])
    other_systems: dict[str, Results] = {key: read_predictions(path, clips) for key, path in other_paths.items()}
    baseline = next(iter(other_systems.values())) if args.against else None
    if args.predictions:
        results = read_predictions(args.predictions, clips)
        if args.threshold is not None:
            results = [apply_threshold(result, args.threshold) for result in results]
    else:
        results = predict_with_bundle(
            clips, args.bundle, args.device, args.mode, args.judge, args.channel, args.seed, args.save, args.threshold
        )
    systems = {name: results} | other_systems
    report = build_report(clips, results, baseline, args.bootstrap, args.seed, args.by, other_systems and systems)
    print(json.dumps(report) if args.json else format_report(report))
    if args.tables:
        write_tables(args.tables, report)
    if args.plots or args.scores:
        write_outputs(clips, systems, args.plots, args.scores)


def _name_systems(args: argparse.Namespace) -> tuple[str, dict[str, Path]]:
    """Return the evaluated system's name, and the other systems' files by name, starting with that of `--against`."""
    source = args.predictions or args.bundle
    paths = {args.name or (source.resolve().stem if source else "default"): Path()}
    pairs = [("", args.against)] if args.against else []
    for text in args.overlay:
        name, separator, file_name = text.partition("=")
        pairs.append((name, Path(file_name)) if separator and not Path(text).exists() else ("", Path(text)))
    for name, path in pairs:
        name = name or path.stem
        unique_names = (f"{name} ({number})" if number > 1 else name for number in count(1))
        paths[next(candidate for candidate in unique_names if candidate not in paths)] = path
    (name, _), *others = paths.items()
    return name, dict(others)


def _make_integer_type(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:  # argparse prints this name in "invalid integer value"
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer
