"""Add rationales to the clips of a manifest and write a new manifest. By default they are measured from the audio."""

import argparse
import os
from collections import Counter
from pathlib import Path

from thinkomni import manifest
from thinkomni.data.rationales.endpoint import TIMEOUT_S, Endpoint
from thinkomni.data.rationales.measured import MAX_LINES, annotate_clips
from thinkomni.data.rationales.review import apply_review, write_review
from thinkomni.data.rationales.seeds import write_seeds
from thinkomni.errors import DataError
from thinkomni.profile import load_profile
from thinkomni.utils.outputs import check_output_file

API_KEY_VARIABLE = "THINKOMNI_API_KEY"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="output manifest")
    parser.add_argument("--lines", type=int, choices=range(1, 10), default=MAX_LINES, help="measured lines per clip")
    parser.add_argument("--seed", type=int, default=0)
    group = parser.add_argument_group("model-labelled rationales (the paper's three steps)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--endpoint", metavar="URL", help=f"1. upload seed clips to this OpenAI-compatible API (${API_KEY_VARIABLE})")
    add("--review", type=Path, metavar="CSV", help="2. import the reviewed seed rationales")
    add("--expand", type=Path, metavar="DIR", help="3. train an annotator in DIR and annotate the remaining clips")
    add = group.add_argument
    add("--model", help="name of the endpoint's audio model")
    add("--seeds", type=int, default=200, metavar="N", help="number of clips to upload (default: %(default)s)")
    add("--workers", type=int, default=4, metavar="N", help="concurrent requests (default: %(default)s)")
    add("--timeout", type=float, default=TIMEOUT_S, metavar="SECONDS", help="per request (default: %(default)s)")
    add("--profile", default="compact-lm", help="annotator profile (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    check_output_file(args.out, manifest.OUTPUT_FORMAT)
    clips, failure_count = manifest.read(args.manifest), 0
    if args.out.exists() and args.out.samefile(args.manifest) and any(clip.rationale for clip in clips):
        raise DataError(f"{args.out}: would overwrite the input manifest's rationales; pass a different --out")
    if bool(args.endpoint) != bool(args.model):
        raise DataError("--endpoint and --model must be passed together")
    if args.endpoint:
        if not min(values := (args.seeds, args.workers, args.timeout)) > 0:
            raise DataError(f"--seeds, --workers and --timeout must be positive, got {values}")
        endpoint = Endpoint(args.endpoint, args.model, os.environ.get(API_KEY_VARIABLE), args.timeout)
        clips, failure_count = write_seeds(clips, endpoint, args.out, args.seeds, args.seed, args.workers)
        if (review_path := args.out.with_suffix(".review.csv")).exists():
            print(f"{review_path} exists and was not overwritten. Move it and run again to create a new review file.")
        else:
            write_review(review_path, clips)
            print(f"Review the seed rationales in {review_path}.")
    elif args.review:
        clips = apply_review(args.review, clips)
    elif args.expand:
        from thinkomni.workflows.annotator import expand_rationales  # Imports torch, which takes seconds.

        clips = expand_rationales(clips, load_profile(args.profile), args.expand)
    else:
        clips = annotate_clips(clips, args.seed, args.lines)
    manifest.write(args.out, clips)
    methods = Counter(clip.rationale_method or "method unknown" if clip.rationale else "no rationale" for clip in clips)
    for method, count in methods.most_common():
        print(f"{count:>7} {method}")
    if failure_count:
        raise DataError(f"{args.out}: {failure_count} seed clips have no rationale; run the command again to retry")
