"""Benchmark the layer study: subset search time against one ridge fit per subset, and memory on a large corpus."""

import argparse
import json
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge

from thinkomni import manifest
from thinkomni.benchmarks.harness.jobs import get_peak_memory_gib
from thinkomni.cues import FEATURE_NAMES
from thinkomni.manifest import TRAIN, VALIDATION, Clip
from thinkomni.probe import linear, sampling, subsets
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.text.answer import LABELS
from thinkomni.utils.progress import tqdm


def measure_speed(directory: Path, subset_count: int) -> dict[str, float]:
    """Time the subset search of a finished study, then scikit-learn on `subset_count` of the same subsets."""
    results, clips = json.loads((directory / "probe.json").read_bytes()), manifest.read(directory / "clips.jsonl")
    sizes = {TRAIN: results["search"]["training_clips"], VALIDATION: results["search"]["development_clips"]}
    train, development = (
        sampling.sample_by_class([clip for clip in clips if clip.split == name], size, results["options"]["seed"])
        for name, size in sizes.items()
    )
    with closing(FeatureStore(directory / results["cache"], results["layers"])) as store:
        start_time = time.perf_counter()
        eers = subsets.search_subsets(subsets.SubsetProbes(store, train, results["penalty"]), development)
        search_s = time.perf_counter() - start_time
        # Reading and standardising are excluded from the time of the scikit-learn fits.
        vectors = [linear.load_standardized(store, layer, train, development) for layer in range(store.layer_count)]
    is_forged, eer_gaps = sampling.get_forged_mask(development), []
    start_time = time.perf_counter()
    for subset in random.Random(0).sample(list(eers), min(subset_count, len(eers))):
        train_vectors, dev_vectors = (np.hstack([vectors[layer][split] for layer in subset]) for split in (0, 1))
        ridge = Ridge(results["penalty"] * train_vectors.shape[1], fit_intercept=False, copy_X=False)
        scores = ridge.fit(train_vectors, linear.build_targets(train)).predict(dev_vectors)
        eer_gaps.append(abs(linear.compute_eers(scores[None], ~is_forged, is_forged)[0] - eers[subset]))
    direct_s = (time.perf_counter() - start_time) / len(eer_gaps) * len(eers)
    metrics = {"subsets": len(eers), "search_s": search_s, "direct_s": direct_s, "speedup": direct_s / search_s}
    return metrics | {"largest_eer_gap": max(eer_gaps)}


def measure_memory(directory: Path, clip_count: int, layer_count: int, width: int) -> dict[str, float]:
    """Measure the peak memory of probing random vectors, which are cached temporarily in `directory`."""
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory(dir=directory) as cache_directory,
        closing(FeatureStore(Path(cache_directory, "db"), layer_count)) as store,
    ):
        clips = [Clip(Path(cache_directory, f"{index}.wav"), LABELS[index % 2], 1.0) for index in range(clip_count)]
        for clip in tqdm(clips, "caching", unit="clip", disable=None):
            clip.audio.touch()
            store.add_clip(clip, rng.random((layer_count, width), np.float32), np.zeros(len(FEATURE_NAMES)))
        start_time, set_size = time.perf_counter(), clip_count // 10
        linear.probe_layers(store, clips[2 * set_size :], clips[:set_size], clips[set_size : 2 * set_size])
        elapsed_s = time.perf_counter() - start_time
    return {"clips": clip_count, "layers": layer_count, "probes_s": elapsed_s, "peak_memory_gib": get_peak_memory_gib()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("speed", "memory"))
    parser.add_argument("directory", type=Path, help="speed: output of 'thinkomni probe'; memory: cache location")
    parser.add_argument("--sample", type=int, default=30, help="speed: subsets to fit with scikit-learn")
    parser.add_argument("--clips", type=int, default=200_000, help="memory: number of clips")
    parser.add_argument("--layers", type=int, default=13, help="memory: number of layers")
    parser.add_argument("--dims", type=int, default=1536, help="memory: pooled vector length")
    args = parser.parse_args()
    if args.measure == "speed":
        print(json.dumps(measure_speed(args.directory, args.sample)))
    else:
        print(json.dumps(measure_memory(args.directory, args.clips, args.layers, args.dims)))


if __name__ == "__main__":
    main()
