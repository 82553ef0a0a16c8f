"""Measure the `scan` latency of the acoustic layers that the layer study recommends, against all layers."""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.benchmarks.harness.jobs import BenchmarkModel
from thinkomni.benchmarks.harness.workload import make_cases
from thinkomni.detector import Detector
from thinkomni.edge.backends.onnx_encoders import OnnxEncoders, open_on_cpu
from thinkomni.edge.engine import Engine
from thinkomni.errors import ModelError
from thinkomni.export.bundle import ExportSettings
from thinkomni.export.encoders import write_encoder
from thinkomni.inference.decision import Calibration
from thinkomni.model.weights import create_initial_loader
from thinkomni.profile import Profile, load_profile
from thinkomni.utils.files import write_atomically


def measure_layer_cut(study_directory: Path, profile: Profile, run_count: int) -> dict[str, float]:
    """Return the median `scan` time of a 5 s clip for both layer sets. The frame head is untrained."""
    search = json.loads((study_directory / "probe.json").read_text("utf-8"))["search"]
    detectors = {
        key: _build_scan_detector(profile.apply_overrides({"acoustic_layers": search[key]["layers"]}), study_directory)
        for key in ("recommended", "all_layers")
    }
    timings: dict[str, list[float]] = {key: [] for key in detectors}
    for case in make_cases(profile, [5], run_count):
        for key, detector in detectors.items():
            start_time = time.perf_counter()
            detector.screen(case.samples, SAMPLE_RATE, "scan")
            timings[key].append(time.perf_counter() - start_time)
    return {f"{key}_s": statistics.median(times[1:]) for key, times in timings.items()}  # the first run is a warm-up


@torch.no_grad()
def _build_scan_detector(profile: Profile, study_directory: Path) -> Detector:
    """Build a detector with only the acoustic graph, which is exported once into `study_directory`."""
    directory = study_directory / f"scan-{BenchmarkModel(profile).compute_digest()}"
    if not directory.exists():
        with write_atomically(directory) as staging_path:
            staging_path.mkdir()
            loader = create_initial_loader(profile)
            write_encoder(staging_path, profile, loader, "acoustic", ExportSettings.encoder_bits)
    encoders = OnnxEncoders(partial(open_on_cpu, directory))
    return Detector.from_engine(Engine(profile, Calibration(), encoders, _raise_no_thinker, "cpu"))


def _raise_no_thinker() -> NoReturn:
    raise ModelError("this model has no Thinker and supports only mode 'scan'")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="output directory of 'thinkomni probe'")
    parser.add_argument("--profile", default="compact-wav2vec2", help="a profile that uses the study's encoder")
    parser.add_argument("--runs", type=int, default=12, help="number of clips to time")
    args = parser.parse_args()
    print(json.dumps(measure_layer_cut(args.directory, load_profile(args.profile), args.runs)))


if __name__ == "__main__":
    main()
