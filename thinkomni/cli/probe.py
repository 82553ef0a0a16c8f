"""Find the layers of a frozen speech encoder that best separate real from forged speech."""

import argparse
from pathlib import Path

from thinkomni import manifest
from thinkomni.cli.options import add_device_option
from thinkomni.probe.options import ProbeOptions
from thinkomni.probe.sampling import select_splits
from thinkomni.utils.outputs import check_output_directory


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", type=Path, help="existing splits are used; without any, it is split by speaker and generator")
    add("--out", type=Path, required=True, metavar="DIR", help="receives the report and the cache; rerun to resume")
    add("--encoder", default=ProbeOptions.encoder, help="wav2vec2, XLS-R, WavLM or HuBERT model (default: %(default)s)")
    add("--eval", type=Path, metavar="MANIFEST", help="the evaluation set (default: the test split)")
    add("--attacks", nargs="+", default=(), metavar="NAME", help="use only forgeries of these generators or families")
    add("--max-clips", type=int, metavar="N", help="use at most N clips of each set, balanced between the classes")
    add("--tolerance", type=float, default=ProbeOptions.tolerance, help="allowed EER increase (%(default)s)")
    add("--tsne-layers", type=int, nargs="+", default=(), metavar="LAYER", help="default: early, middle and late")
    add_device_option(parser)
    add("--seed", type=int, default=ProbeOptions.seed)


def run(args: argparse.Namespace) -> None:
    clips, test_clips = manifest.read(args.manifest), manifest.read(args.eval) if args.eval else None
    splits = select_splits(clips, test_clips, args.attacks, args.max_clips, args.seed)
    from thinkomni.probe.report import OUTPUT_FORMATS, REPORT_FILE, format_train_option

    check_output_directory(args.out, OUTPUT_FORMATS, [args.manifest, args.eval])
    from thinkomni.probe.study import run_study

    options = ProbeOptions(args.encoder, args.device, args.tolerance, args.tsne_layers, args.seed)
    search = run_study(splits, args.out, options)["search"]
    for title, row in (("best", search["best"][0]), ("all", search["all_layers"]), ("cut", search["recommended"])):
        eers = "development EER {development_eer:5.2f}%, evaluation EER {evaluation_eer:5.2f}%".format(**row)
        print(f"{title:<5}{eers}, layers {list(row['layers'])}")
    print(f"recommended: {format_train_option(search['recommended']['layers'])}\nreport: {args.out / REPORT_FILE}")
