"""Compare bundles with the 16-bit model: latency, peak memory and, for trained weights, mAP."""

import argparse
import json
from pathlib import Path

from thinkomni.benchmarks.harness import compare, frontier, report
from thinkomni.cli.options import add_device_option
from thinkomni.errors import ModelError
from thinkomni.profile import MODES
from thinkomni.utils.outputs import check_output_directory


def configure(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--profile", help="random weights; `compact`, the default, is the packaged trained model")
    model.add_argument(
        "--checkpoint", type=Path, action="append", default=[], metavar="DIR", help="trained weights; repeatable"
    )
    add, defaults = parser.add_argument, compare.BenchmarkOptions()
    add("--bundle", type=Path, action="append", default=[], metavar="DIR", help="repeatable (default: export one)")
    add_device_option(parser)
    add("--mode", choices=MODES, nargs="+", help="default: all, or `explain` with random weights")
    add("--seconds", type=float, nargs="+", help="durations of the timed clips (default: 5 and 20, up to the window)")
    add("--runs", type=int, help="clips per duration (default: 6, or 1 with random weights)")
    add("--manifest", type=Path, help="measure accuracy on its test split, or on all clips if it has none")
    add("--limit", type=int, default=defaults.max_clip_count, metavar="N", help="clips to score (default: %(default)s)")
    add("--answers", type=Path, default=defaults.answers_path, metavar="FILE", help="replayed with random weights")
    add("--tokenizer", type=Path, metavar="FILE", help="for random weights (default: train one on the answers)")
    add("--frontier", action="store_true", help="add more variants, and mark the Pareto set")
    grid = parser.add_argument_group(
        "the grid of --frontier (default: NF4, round-to-nearest, another group size, 8 bits)"
    )
    grid.add_argument("--bits", type=int, nargs="+", choices=[4, 8], default=[], help="the Thinker's bit widths")
    grid.add_argument("--group-sizes", type=int, nargs="+", choices=[32, 64, 128, 256], default=[], metavar="G")
    grid.add_argument("--encoder-layers", type=int, nargs="+", default=[], metavar="N", help="with random weights")
    add("--metric", choices=frontier.METRIC_LABELS, help="the accuracy of the Pareto set (default: strict_map)")
    add("--cost", choices=frontier.COST_KEYS, default="latency", help="the cost of the Pareto set (default: latency)")
    add("--without-drafts", action="store_true", help="add the bundle without speculative decoding")
    add("--concurrency", type=int, nargs="*", metavar="N", help="measure `explain` throughput (cuda default: 1 8 32)")
    add("--no-baseline", action="store_true", help="omit the 16-bit model")
    add("--llama-bench", type=Path, metavar="PROGRAM", help="add llama.cpp's decoding speed at the same dimensions")
    add("--streams", type=int, metavar="N", help="measure only the alert delay of N concurrent live calls")
    add("--work", type=Path, metavar="DIR", help="cache the exported bundles here for later runs")
    add("--out", type=Path, metavar="DIR", help="write frontier.html, .csv, .tex, .svg, .pdf and .png")
    add("--json", action="store_true", help="print JSON Lines")


def run(args: argparse.Namespace) -> None:
    if (minimum := min(args.limit, 1 if args.runs is None else args.runs, *(args.concurrency or ()))) < 1:
        raise ModelError(f"--runs, --limit and --concurrency must be at least 1, got {minimum}")
    if (args.bits or args.group_sizes or args.encoder_layers) and not args.frontier:
        raise ModelError("--bits, --group-sizes and --encoder-layers require --frontier")
    if args.metric and not args.manifest:
        raise ModelError(f"--metric {args.metric} requires --manifest")
    if args.out:
        check_output_directory(args.out, report.OUTPUT_FORMATS)
    options = compare.BenchmarkOptions(
        profile_name=args.profile,
        checkpoint=next(iter(args.checkpoint), None),
        bundles=args.bundle,
        device=args.device,
        modes=args.mode,
        durations_s=args.seconds,
        run_count=args.runs,
        manifest_path=args.manifest,
        max_clip_count=args.limit,
        answers_path=args.answers,
        tokenizer_path=args.tokenizer,
        frontier=args.frontier,
        bit_widths=args.bits,
        group_sizes=args.group_sizes,
        without_drafts=args.without_drafts,
        concurrencies=args.concurrency,
        no_baseline=args.no_baseline,
        llama_bench=args.llama_bench,
    )
    if args.streams is not None:
        for row in compare.run_stream_benchmark(options, args.streams):
            print(json.dumps(row) if args.json else "\n".join(f"{name:<20}{value}" for name, value in row.items()))
        return
    with compare.make_temporary_directory() as temporary_directory:
        rows = frontier.run_models(
            options, args.work or Path(temporary_directory), args.checkpoint, args.encoder_layers
        )
    objectives = frontier.select_objectives(rows, args.metric or "strict_map", args.cost)
    if args.frontier:
        rows = frontier.mark_pareto_set(rows, objectives)
    print("\n".join(map(json.dumps, rows)) if args.json else report.format_table(rows))
    if args.out:
        report.write_report(rows, args.out, objectives)
