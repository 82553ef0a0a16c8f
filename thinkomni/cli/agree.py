"""Check that an export of the authors' checkpoint reproduces their published answers."""

import argparse
from functools import cache, partial
from pathlib import Path

from thinkomni.cli.options import add_model_options
from thinkomni.detector import Detector
from thinkomni.errors import ModelError
from thinkomni.workflows.agreement import MIN_IOU, compute_overlap, read_references


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("answers", type=Path, nargs="+", help="files of published answers, or directories of them")
    add_model_options(parser)
    parser.add_argument("--least", type=float, default=0.8, help="min fraction of agreeing clips (default: 0.8)")


def run(args: argparse.Namespace) -> None:
    references = read_references(args.answers)
    screen_clip = cache(partial(Detector(args.bundle, args.device).screen, mode=args.mode))
    label_match_count = match_count = 0
    print(f"{'reference':<11}{'actual':<11}{'IoU':<6}clip")
    for reference in references:
        result = screen_clip(reference.audio)
        overlap = compute_overlap(reference.answer, result)
        label_match_count += result.label == reference.answer.label
        match_count += overlap >= MIN_IOU
        print(f"{reference.answer.label:<11}{result.label:<11}{overlap:<6.2f}{reference.audio}", flush=True)
    print(f"{match_count} of {len(references)} clips agree in label and spans, and {label_match_count} in label")
    if (agreement := match_count / len(references)) < args.least:
        raise ModelError(f"{agreement:.0%} of the clips agree, which is below --least {args.least:g}")
