"""Replace the packaged model with a checkpoint and its calibrated bundle."""

import argparse
import shutil
import sys
from pathlib import Path

from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.errors import ModelError
from thinkomni.utils.assets import DEFAULT_BUNDLE, DEFAULT_CHECKPOINT
from thinkomni.utils.files import write_atomically

MAX_FILE_BYTES = 50_000_000  # GitHub warns about larger files


def package_model(checkpoint_directory: Path, bundle_directory: Path, output_directory: Path) -> None:
    """Replace `output_directory` with both artifacts. The checkpoint gets the bundle's calibration."""
    checkpoint_directory = Checkpoint.resolve_directory(checkpoint_directory)
    checkpoint, bundle = Checkpoint.load(checkpoint_directory), Bundle.load(bundle_directory)
    if checkpoint.provenance.get("fingerprint") != bundle.provenance.get("fingerprint"):
        raise ModelError(f"{bundle_directory}: was not exported from {checkpoint_directory}")
    if local_sources := [base.source for base in bundle.profile.pretrained.values() if Path(base.source).is_absolute()]:
        raise ModelError(f"{checkpoint_directory}: needs the local model {local_sources[0]}, which users cannot fetch")
    checkpoint = checkpoint.model_copy(update={"calibration": bundle.calibration})
    artifacts = (checkpoint, checkpoint_directory, DEFAULT_CHECKPOINT), (bundle, bundle_directory, DEFAULT_BUNDLE)
    with write_atomically(output_directory) as staging_directory:
        for artifact, source_directory, packaged_path in artifacts:
            artifact.verify_files(source_directory)
            if names := [name for name, record in artifact.files.items() if record.size > MAX_FILE_BYTES]:
                raise ModelError(f"{source_directory / names[0]}: is larger than {MAX_FILE_BYTES} bytes")
            artifact.save(shutil.copytree(source_directory, staging_directory / packaged_path.name))
        shutil.rmtree(output_directory, ignore_errors=True)  # a rename cannot replace a directory that has files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the directory that 'train' wrote")
    parser.add_argument("bundle", type=Path, help="the directory that 'calibrate' wrote")
    args, model_directory = parser.parse_args(), DEFAULT_BUNDLE.parent
    try:
        package_model(args.checkpoint, args.bundle, model_directory)
    except ModelError as error:
        sys.exit(str(error))
    print(f"{model_directory}: {sum(path.stat().st_size for path in model_directory.rglob('*')) / 1e6:.1f} MB")
