"""Run the layer study on three sets of clips, and write its report."""

import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from thinkomni import manifest
from thinkomni.errors import DataError, ModelError
from thinkomni.manifest import Clip
from thinkomni.probe import cca, sampling, subsets, tsne
from thinkomni.probe.extract import PoolingEncoder, extract_features
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.probe.linear import compute_group_eers, probe_layers
from thinkomni.probe.options import ProbeOptions
from thinkomni.probe.report import CLIPS_FILE, write_report
from thinkomni.probe.results import SearchResult, StudyResult, SubsetResult

MIN_CLIPS_PER_CLASS = 5
MAX_SEARCH_CLIPS = 3000
_MAX_CCA_CLIPS_PER_GROUP = 5000
_MAX_TSNE_CLIPS = 1000
_BEST_SUBSET_COUNT = 5
_SET_NAMES = ("training", "development", "evaluation")


def run_study(splits: list[list[Clip]], output_directory: Path, options: ProbeOptions) -> StudyResult:
    """Run the study on the sets from `select_splits`. The evaluation set is scored but never used for selection."""
    train, development, evaluation = splits
    counts = {name: _count_classes(name, clips) for name, clips in zip(_SET_NAMES, splits, strict=True)}
    if overlap := {clip.audio for clip in evaluation} & {clip.audio for clip in [*train, *development]}:
        raise DataError(f"{min(overlap)}: is in the evaluation set and also in the training or development set")
    if not options.tolerance >= 0:
        raise DataError(f"--tolerance must be >= 0, got {options.tolerance}")
    encoder = PoolingEncoder(options.encoder, options.device)
    last_layer = encoder.layer_count - 1
    tsne_layers = sorted(set(options.tsne_layers or (1, last_layer // 2, last_layer - 1)))  # the paper's 1, 6, 11 of 12
    if tsne_layers[0] < 0 or tsne_layers[-1] > last_layer:
        raise ModelError(f"--tsne-layers must be from 0 to {last_layer} for {options.encoder}, got {tsne_layers}")
    with closing(extract_features(encoder, [*train, *development, *evaluation], output_directory)) as store:
        penalty, eers = probe_layers(store, train, development, evaluation)
        cca_clips = sampling.sample_by_speaker([*train, *development], _MAX_CCA_CLIPS_PER_GROUP, options.seed)
        tsne_clips = sampling.sample_by_class(evaluation, _MAX_TSNE_CLIPS, options.seed)
        results: StudyResult = {
            "options": asdict(options),
            "cache": store.path.name,
            "layers": store.layer_count,
            "clips": counts,
            "penalty": penalty,
            "eer": eers,
            "search": _run_search(store, splits, penalty, options),
            "alignment": cca.measure_alignment(store, cca_clips),
            "tsne": tsne.embed_layers(store, tsne_clips, tsne_layers),
        }
    manifest.write(output_directory / CLIPS_FILE, [*train, *development, *evaluation])
    write_report(results, output_directory)
    return results


def _count_classes(set_name: str, clips: list[Clip]) -> dict[str, int]:
    real_count = sum(clip.label == "real" for clip in clips)
    counts = {"real": real_count, "forged": len(clips) - real_count}
    if min(counts.values()) < MIN_CLIPS_PER_CLASS:
        reason = "only one class" if clips and 0 in counts.values() else "too few clips"
        raise DataError(f"the {set_name} set has {reason}: {counts}; each class requires {MIN_CLIPS_PER_CLASS}")
    return counts


def _run_search(store: FeatureStore, splits: list[list[Clip]], penalty: float, options: ProbeOptions) -> SearchResult:
    start_time, evaluation = time.perf_counter(), splits[2]
    train, development = (sampling.sample_by_class(clips, MAX_SEARCH_CLIPS, options.seed) for clips in splits[:2])
    probes = subsets.SubsetProbes(store, train, penalty)
    dev_eers = subsets.search_subsets(probes, development)
    elapsed_s = time.perf_counter() - start_time
    best, by_depth = subsets.rank_subsets(dev_eers)[:_BEST_SUBSET_COUNT], subsets.select_best_by_depth(dev_eers)
    all_layers = tuple(range(store.layer_count))
    reported = sorted({all_layers, *best, *by_depth})
    # Score in chunks: the kernel matrices of a large evaluation set would not fit in memory.
    chunks = (evaluation[start : start + MAX_SEARCH_CLIPS] for start in range(0, len(evaluation), MAX_SEARCH_CLIPS))
    scores = np.hstack([probes.compute_scores(reported, probes.compute_kernels(chunk)) for chunk in chunks])
    eers = compute_group_eers(scores, evaluation)
    rows: dict[subsets.Subset, SubsetResult] = {
        subset: {
            "layers": subset,
            "development_eer": dev_eers[subset],
            "evaluation_eer": eers["overall"][index],
            "evaluation_eer_by_label": {label: group["eer"][index] for label, group in eers["labels"].items()},
        }
        for index, subset in enumerate(reported)
    }
    return {
        "method": "exhaustive" if store.layer_count <= subsets.MAX_EXHAUSTIVE_LAYERS else "beam",
        "subsets": len(dev_eers),
        "seconds": round(elapsed_s, 1),
        "training_clips": len(train),
        "development_clips": len(development),
        "recommended": rows[subsets.recommend_subset(dev_eers, options.tolerance)],
        "all_layers": rows[all_layers],
        "best": [rows[subset] for subset in best],
        "by_depth": [rows[subset] for subset in by_depth],
    }
