"""Adapt a model to your recordings, write a calibrated bundle, and compare it on held-out calls. Rerun to resume."""

import argparse
from dataclasses import fields
from pathlib import Path

from thinkomni import manifest
from thinkomni.cli.options import add_device_option
from thinkomni.utils.assets import DEFAULT_CHECKPOINT


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("manifest", type=Path, help="labelled recordings; real ones alone are enough")
    add("--out", type=Path, required=True, metavar="DIR", help="the result is DIR/bundle")
    add("--from", dest="checkpoint", default="default", metavar="default|CHECKPOINT", help="the model to adapt")
    add("--bundle", type=Path, metavar="DIR", help="the bundle of --from (default: 'bundle' beside the checkpoint)")
    add("--fakes", type=Path, metavar="MANIFEST", help="other fake speech, which is passed through the calls' channel")
    add("--vocoders", type=Path, metavar="DIR", help="weights of Lyra v2 or HiFi-GAN V2, for neural resynthesis")
    add("--false-alarm-rate", type=float, metavar="RATE", help="the calibration target, as in 'calibrate'")
    add("--clips", type=int, metavar="N", help="training clips to forge (default: from the amount of audio)")
    add("--steps", type=int, metavar="N", help="optimiser steps of the frame head (default: from the number of clips)")
    add("--cpu-only", action="store_true", help="faster: omit the float16 acoustic graph, which only GPUs use")
    add("--seed", type=int, default=0)
    add_device_option(parser, "device for export, calibration and comparison")


def run(args: argparse.Namespace) -> None:
    clips = manifest.read(args.manifest)
    from thinkomni.workflows.finetune import FinetuneSettings, finetune_model

    args.checkpoint = DEFAULT_CHECKPOINT if args.checkpoint == "default" else Path(args.checkpoint)
    settings = FinetuneSettings(**{field.name: getattr(args, field.name) for field in fields(FinetuneSettings)})
    print(finetune_model(clips, args.out, settings))
