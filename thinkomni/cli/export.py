"""Export a checkpoint as a bundle: a GPTQ-quantised Thinker and ONNX encoders. Rerun to resume."""

import argparse
from dataclasses import replace
from pathlib import Path

from thinkomni import manifest
from thinkomni.artifacts.metadata import require_empty_directory
from thinkomni.cli.options import add_device_option
from thinkomni.errors import ModelError
from thinkomni.export.gptq_checkpoint import write_gptq_checkpoint
from thinkomni.utils.assets import DEFAULT_BUNDLE, DEFAULT_CHECKPOINT


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="output of 'train', the authors' directory or hub name, or 'default'")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--calibration", type=Path, metavar="MANIFEST", help="default: the packaged clips")
    parser.add_argument("--clips", type=int, default=96, help="maximum calibration clips (default: %(default)s)")
    parser.add_argument("--bits", type=int, choices=[4, 8], default=4, help="Thinker bit width (default: %(default)s)")
    parser.add_argument("--group-size", type=int, metavar="G", help="weights per scale (default: from the profile)")
    parser.add_argument("--method", choices=["gptq", "rtn"], default="gptq", help="rtn is round-to-nearest")
    parser.add_argument("--encoder-bits", type=int, choices=[8, 32], default=8, help="default: %(default)s")
    parser.add_argument("--cpu-only", action="store_true", help="omit the float16 encoder graphs, which only GPUs use")
    parser.add_argument(
        "--image-size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="a smaller spectrogram is faster"
    )
    parser.add_argument("--to-gptq", action="store_true", help="convert a bundle's Thinker to a GPTQ checkpoint")
    add_device_option(parser, "device for the GPTQ solver")


def run(args: argparse.Namespace) -> None:
    require_empty_directory(args.out)
    checkpoint_path = DEFAULT_CHECKPOINT if args.checkpoint == "default" else Path(args.checkpoint)
    if args.to_gptq:
        write_gptq_checkpoint(DEFAULT_BUNDLE if args.checkpoint == "default" else checkpoint_path, args.out)
    else:
        _export_checkpoint(checkpoint_path, args)
    print(args.out)


def _export_checkpoint(checkpoint_path: Path, args: argparse.Namespace) -> None:
    if args.clips < 1:
        raise ModelError(f"--clips must be at least 1, got {args.clips}")
    clips = manifest.read(args.calibration) if args.calibration else None
    from thinkomni.export.bundle import ExportSettings, export_bundle
    from thinkomni.model.loading import read_checkpoint

    settings = ExportSettings(
        args.bits, args.group_size, args.method, args.encoder_bits, args.clips, args.device, cpu_only=args.cpu_only
    )
    checkpoint = read_checkpoint(checkpoint_path)
    if args.image_size:
        profile = checkpoint.metadata.profile.apply_overrides({"image_size": args.image_size})
        checkpoint = replace(checkpoint, metadata=checkpoint.metadata.model_copy(update={"profile": profile}))
    export_bundle(checkpoint, args.out, clips, settings)
