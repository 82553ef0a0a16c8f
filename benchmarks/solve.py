"""Measure the time and peak memory of GPTQ on a profile's first layers, with random weights, and print JSON.

python -m thinkomni.benchmarks.solve [--profile paper] [--layers 2] [--clips 6]
"""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path

from thinkomni.benchmarks.harness import worker
from thinkomni.benchmarks.harness.compare import make_temporary_directory
from thinkomni.benchmarks.harness.jobs import BenchmarkModel, get_peak_memory_gib
from thinkomni.inference.prompt import train_tokenizer
from thinkomni.profile import load_profile

# Export frees the encoders before GPTQ runs, so they are truncated to one layer and their peak is not measured.
_SHALLOW_ENCODERS = {
    "semantic": {"encoder_layers": 1},
    "vision": {"depth": 1, "fullatt_block_indexes": [0]},
    "acoustic_layers": [1],
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--profile", default="paper")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--clips", type=int, default=6, help="number of packaged clips to calibrate on")
    args = parser.parse_args(argv)
    overrides = _SHALLOW_ENCODERS | {"decoder": {"num_hidden_layers": args.layers}}
    profile = load_profile(args.profile).apply_overrides(overrides)
    model = BenchmarkModel(profile, tokenizer=train_tokenizer([], profile.decoder["vocab_size"]).to_str())
    with make_temporary_directory() as directory:
        start_time = time.monotonic()
        worker.build_bundle(model, Path(directory) / "bundle", None, {"max_clips": args.clips})
        elapsed_s = time.monotonic() - start_time
        print(json.dumps(vars(args) | {"seconds": elapsed_s, "peak_memory_gib": get_peak_memory_gib()}))


if __name__ == "__main__":
    main()
