"""Split a manifest into train, validation and test sets with disjoint speakers and generators."""

import argparse
import gc
import sys
from pathlib import Path

from thinkomni import manifest
from thinkomni.data.split import DEFAULT_FRACTIONS, find_missing_classes, split_clips
from thinkomni.manifest import SPLITS, UNUSED
from thinkomni.utils.outputs import check_output_file


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", type=Path)
    add("--out", type=Path, required=True, metavar="FILE", help="output manifest")
    add("--shares", type=float, nargs=3, default=DEFAULT_FRACTIONS, metavar=SPLITS, help="default: %(default)s")
    add("--speakers-only", action="store_true", help="allow a generator to appear in several splits")
    add("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    check_output_file(args.out, manifest.OUTPUT_FORMAT)
    gc.disable()  # Clips have no reference cycles, and scanning 100,000 of them repeatedly takes over a second.
    try:
        clips = split_clips(manifest.read(args.manifest), args.shares, args.seed, by_generator=not args.speakers_only)
        manifest.write(args.out, clips)
    finally:
        gc.enable()
    print(manifest.format_summary(clips))
    if unused_count := sum(clip.split == UNUSED for clip in clips):
        print(f"{unused_count} clips are '{UNUSED}': their speaker, generator and call are not all in one split.")
    for split, fraction in zip(SPLITS, args.shares, strict=True):
        if fraction and (missing_classes := " or ".join(find_missing_classes(clips, split))):
            print(f"warning: '{split}' has no {missing_classes} clips: too few speakers or generators", file=sys.stderr)
