"""Import a corpus, a CSV file or a tree of real/ and fake/ directories as a manifest."""

import argparse
import sys
from pathlib import Path

from thinkomni import manifest
from thinkomni.data import importers
from thinkomni.data.importers.label_map import parse_label_map
from thinkomni.utils.outputs import check_output_file

_MAX_LISTED_ERRORS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("format", choices=importers.FORMATS, type=str.lower, metavar="FORMAT", help="%(choices)s")
    parser.add_argument("path", type=Path, metavar="PATH", help="the corpus directory, or one of its label files")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="output manifest")
    parser.add_argument("--audio", type=Path, metavar="DIR", help="audio directory (default: PATH)")
    parser.add_argument("--label-map", metavar="MAP", help="translate a CSV's labels, as in Fraud=fake,Legit=real")
    parser.add_argument("--skip-bad", action="store_true", help="skip invalid rows and missing audio files")


def run(args: argparse.Namespace) -> None:
    check_output_file(args.out, manifest.OUTPUT_FORMAT, [args.path])
    label_map = None if args.label_map is None else parse_label_map(args.label_map)
    errors: list[str] = []
    on_error = (lambda error: errors.append(str(error))) if args.skip_bad else None
    try:
        clips = importers.import_corpus(args.format, args.path, args.audio, on_error, label_map)
    finally:
        if errors:
            print(f"skipped {len(errors)} rows, including:", *errors[:_MAX_LISTED_ERRORS], sep="\n  ", file=sys.stderr)
    manifest.write(args.out, clips)
    print(manifest.format_summary(clips))
