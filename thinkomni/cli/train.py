"""Train a model in the three FMIL stages. Rerun to resume. Supports `accelerate launch -m thinkomni`."""

import argparse
import logging
from pathlib import Path
from typing import Any

from thinkomni import manifest
from thinkomni.data.rationales.filter import restore_rationale
from thinkomni.errors import ModelError
from thinkomni.profile import Profile, load_profile
from thinkomni.train.ablations import ABLATIONS

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, help="trains on the clips whose split is 'train' or unset")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="checkpoint, log and cache directory")
    parser.add_argument("--profile", default="compact", help="profile name or TOML file (default: %(default)s)")
    parser.add_argument("--layers", metavar="N,N", help="acoustic encoder layers, such as 'probe' recommends")
    parser.add_argument("--stages", nargs="+", choices=["sfa", "afa", "mfr"], help="run only these stages")
    parser.add_argument("--steps", type=int, help="optimiser steps per stage (default: from the profile)")
    parser.add_argument("--ablate", nargs="+", default=[], choices=ABLATIONS, help="components to disable")
    parser.add_argument("--qlora", action="store_true", help="load the Thinker in 4 bits, to fit a 24 GB GPU")
    parser.add_argument("--thinker", metavar="NAME|DIR", help="source of the pretrained Thinker")
    parser.add_argument("--encoder", metavar="NAME|DIR", help="source of the pretrained acoustic encoder")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="encoder output cache, shareable between runs")
    parser.add_argument(
        "--frames-from", type=Path, metavar="PATH", help="checkpoint or safetensors file with a trained frame head"
    )


def run(args: argparse.Namespace) -> None:
    profile, clips = _build_profile(args), manifest.read(args.manifest)
    if "no-filter" in args.ablate:
        clips = [restore_rationale(clip) for clip in clips]
    from thinkomni.train.trainer import train_model

    print(train_model(clips, args.out, profile, args.cache, args.frames_from))


def _build_profile(args: argparse.Namespace) -> Profile:
    profile = load_profile(args.profile)
    overrides: list[dict[str, Any]] = []
    if args.layers:
        if not all(index.strip().isdecimal() for index in args.layers.split(",")):
            raise ModelError(f"--layers must be comma-separated layer indices such as 0,3,5, got {args.layers!r}")
        overrides.append({"acoustic_layers": sorted(set(map(int, args.layers.split(","))))})
    if args.stages:
        overrides.append({"training": {"stages": [name for name in ("sfa", "afa", "mfr") if name in args.stages]}})
    if args.steps is not None:
        schedule = {name: {"steps": args.steps} for name in profile.training.schedule}
        overrides.append({"training": {"schedule": schedule}})
    if args.qlora:
        overrides.append({"training": {"qlora": True}})
    for component, source in (("thinker", args.thinker), ("acoustic", args.encoder)):
        if source and component not in profile.pretrained:
            logger.warning("%s is ignored: profile %s has no pretrained %s model", source, profile.name, component)
        elif source:
            location = str(Path(source).absolute()) if Path(source).is_dir() else source
            overrides.append({"pretrained": {component: {"source": location, "revision": None}}})
    for override in [*overrides, *(ABLATIONS[name] for name in args.ablate)]:
        profile = profile.apply_overrides(override)
    return profile
