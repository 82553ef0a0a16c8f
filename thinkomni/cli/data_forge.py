"""Generate equal numbers of real, fake and partially fake clips, with exact spans and matched channel conditions."""

import argparse
from collections import Counter
from dataclasses import fields
from pathlib import Path

from thinkomni import manifest
from thinkomni.data.forge import SYNTHESISERS, ForgeSettings, forge
from thinkomni.utils.outputs import check_output_file


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", type=Path, help="real clips, with or without fakes")
    add("--out", type=Path, required=True, metavar="DIR", help="output directory for the clips and manifest.jsonl")
    add("--count", type=int, help="clips for the largest split; other splits are proportional (default: input sizes)")
    add("--max-seconds", type=float, help="maximum clip duration (default: %(default)s)")
    add("--clean-share", type=float, help="fraction of clips without channel degradation (default: %(default)s)")
    add("--seam-share", type=float, help="fraction of real and fake clips spliced within class (default: %(default)s)")
    add("--synthesisers", nargs="+", choices=SYNTHESISERS, help="default: all that are installed")
    add("--noise", type=Path, metavar="DIR", help="noise recordings (default: coloured noise)")
    add("--rooms", type=Path, metavar="DIR", help="room impulse responses (default: synthetic responses)")
    add("--vocoders", type=Path, metavar="DIR", help="weights of Lyra v2 or HiFi-GAN V2, for neural resynthesis")
    add("--seed", type=int)
    add("--workers", type=int, help="worker processes (default: one per core)")
    add("--check", action="store_true", help="test whether features unrelated to forgery predict the output's labels")
    parser.set_defaults(**vars(ForgeSettings()))


def run(args: argparse.Namespace) -> None:
    output_manifest = args.out / "manifest.jsonl"
    check_output_file(output_manifest, manifest.OUTPUT_FORMAT, [args.manifest])
    args.synthesisers = args.synthesisers and tuple(args.synthesisers)
    settings = ForgeSettings(**{field.name: getattr(args, field.name) for field in fields(ForgeSettings)})
    clips = forge(manifest.read(args.manifest), args.out, settings)
    label_counts = Counter(clip.label for clip in clips)
    print(f"{output_manifest}: {', '.join(f'{count} {label}' for label, count in label_counts.items())}")
    if args.check:
        from thinkomni.data.shortcuts import shortcut_accuracy

        print(f"Accuracy from duration, silence, loudness and bandwidth: {shortcut_accuracy(clips):.1%} (chance 33.3%)")
