"""Remove each rationale line whose CLAP similarity to its audio is below a threshold."""

import argparse
from pathlib import Path

from thinkomni import manifest
from thinkomni.cli.options import add_device_option
from thinkomni.data.rationales.filter import filter_rationales, restore_rationale
from thinkomni.errors import DataError
from thinkomni.utils.outputs import check_output_file


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", type=Path)
    add("--out", type=Path, required=True, metavar="FILE", help="output manifest")
    add("--clap", default="laion/clap-htsat-unfused", metavar="NAME", help="model ID or directory (%(default)s)")
    add("--threshold", type=float, default=0.2, help="minimum cosine similarity (default: %(default)s)")
    add_device_option(parser)
    add = parser.add_argument_group("fine-tuning").add_argument
    add("--seeds", type=Path, metavar="MANIFEST", help="fine-tune CLAP on these rationales before filtering")
    add("--epochs", type=int, default=3, help="default: %(default)s")
    add("--learning-rate", type=float, default=1e-5, help="default: %(default)s")
    add("--save", type=Path, metavar="DIR", help="save the fine-tuned model to this new directory")
    add("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    check_output_file(args.out, manifest.OUTPUT_FORMAT, [args.seeds])
    clips = [restore_rationale(clip) for clip in manifest.read(args.manifest)]
    if not (line_count := sum(len(clip.rationale) for clip in clips)):
        raise DataError(f"{args.manifest}: contains no rationales; create them with 'thinkomni data annotate'")
    if args.save and args.save.exists():
        raise DataError(f"{args.save}: already exists; --save requires a new directory")
    if not -1 <= args.threshold <= 1:
        raise DataError(f"--threshold must be between -1 and 1, got {args.threshold}")
    if not (args.learning_rate > 0 and args.epochs > 0):
        raise DataError(f"--learning-rate and --epochs must be positive, got {args.learning_rate} and {args.epochs}")
    from thinkomni.data.rationales.clap import Clap

    clap = Clap(args.clap, args.device)
    if args.seeds:
        clap.fine_tune(manifest.read(args.seeds), args.epochs, args.learning_rate, args.seed)
    if args.save:
        clap.save(args.save)
    filtered_clips = filter_rationales(clips, clap.compute_similarities, args.threshold)
    manifest.write(args.out, filtered_clips)
    retained_counts = [len(new.rationale) for old, new in zip(clips, filtered_clips, strict=True) if old.rationale]
    print(f"kept {sum(retained_counts)} of {line_count} lines; {retained_counts.count(0)} clips lost all their lines")
