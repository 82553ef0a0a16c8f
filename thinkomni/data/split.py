"""Speaker-disjoint and generator-disjoint splits, found as a balanced minimum cut by simulated annealing.

Speakers and generators are graph nodes, and each forged clip is an edge. An edge between two splits is left unused.
A row for one channel of a call is also an edge to the speaker of the call's primary row.
"""

import math
import random
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from thinkomni.data.coarsening import group_nodes
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, UNUSED, Clip
from thinkomni.utils.iterables import group_by

DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)
_Stratum = tuple[bool, str | None]  # Whether a clip is real, and its source.

# Weights of the cost terms, relative to one unused clip.
_CLASS_WEIGHT, _SOURCE_WEIGHT, _MISSING_CLASS_WEIGHT = 4.0, 1.5, 5.0
_STEPS_PER_NODE, _MAX_STEPS = 200, 20_000
_MAX_CLUSTER_SIZE = 64
_INITIAL_TEMPERATURE = 3.0
# A larger manifest is coarsened first, which bounds the number of steps and the cost of each.
_MAX_UNCOARSENED_CLIPS = 4_000
_COARSE_STEPS, _COARSE_CLUSTER_SIZE, _REFINEMENT_STEPS = 4_000, 16, 8_000
_MAX_COARSE_STRATA = 16


def split_clips(
    clips: Sequence[Clip], fractions: Sequence[float] = DEFAULT_FRACTIONS, seed: int = 0, by_generator: bool = True
) -> list[Clip]:
    """Assign each clip a split or `UNUSED`. An existing split is kept, and pins the clip's speaker and generator."""
    if len(fractions) != len(SPLITS) or min(fractions) < 0 or not 0 < sum(fractions) < math.inf:
        raise DataError(f"--shares must be three non-negative numbers with a positive sum, got {list(fractions)}")
    if all(clip.split for clip in clips):
        return list(clips)
    primary_indices = _find_primary_rows(clips)
    clip_nodes = _assign_nodes(clips, by_generator, primary_indices)
    pinned_splits: dict[int, int] = {}
    for index, clip in enumerate(clips):
        if clip.split in SPLITS:
            for node in clip_nodes[index].tolist():
                # A generator can occur in several official splits; pin it to the first of them in `SPLITS`.
                pinned_splits[node] = min(pinned_splits.get(node, len(SPLITS)), SPLITS.index(clip.split))
    node_splits = _partition_nodes(clips, clip_nodes, np.array(fractions) / sum(fractions), pinned_splits, seed)
    speaker_splits, generator_splits = node_splits[clip_nodes].T
    is_used = (speaker_splits == generator_splits) & (speaker_splits == speaker_splits[primary_indices])
    names = np.where(is_used, np.array(SPLITS)[speaker_splits], UNUSED).tolist()
    rows: Iterator[dict[str, Any]] = (
        vars(clip) | {"split": clip.split or name} for clip, name in zip(clips, names, strict=True)
    )
    return [Clip(**row) for row in rows]  # takes half the time of `dataclasses.replace`


def find_missing_classes(clips: Sequence[Clip], split: str) -> list[str]:
    """Return which of "forged" and "real" occur in `clips` but not in `split`."""
    pairs = {("real" if clip.label == "real" else "forged", clip.split) for clip in clips}
    return sorted({class_name for class_name, _ in pairs if (class_name, split) not in pairs})


def _find_primary_rows(clips: Sequence[Clip]) -> list[int]:
    """Return, for each clip, the index of the row that determines the split of all channels of its recording.

    That row is the one that already has a split, else the forged one, else the one with the least frequent speaker:
    the caller, because an agent takes part in many calls.
    """
    speaker_counts = Counter(clip.speaker for clip in clips)

    def get_rank(index: int) -> tuple[bool, bool, bool, int]:
        clip = clips[index]
        return not clip.split, clip.label == "real", not clip.speaker, speaker_counts[clip.speaker]

    primary_indices = list(range(len(clips)))
    channel_indices = (index for index, clip in enumerate(clips) if clip.channel is not None)
    for indices in group_by(channel_indices, lambda index: clips[index].audio).values():
        primary_index = min(indices, key=get_rank)
        for index in indices:
            primary_indices[index] = primary_index
    return primary_indices


def _assign_nodes(clips: Sequence[Clip], by_generator: bool, primary_indices: Sequence[int]) -> np.ndarray:
    """Return each clip's speaker node and generator node, shape [clips, 2]. A clip with one node repeats it.

    The speaker node of a call's primary row replaces a node that another row of that call lacks.
    """
    class_counts = Counter(clip.label == "real" for clip in clips)
    unnamed_counts = Counter((clip.source, clip.label == "real") for clip in clips if not clip.speaker)
    # Keeping such a source in one split would leave the other splits with almost no clips of its class.
    large_sources = {source for (source, is_real), count in unnamed_counts.items() if count > class_counts[is_real] / 2}

    def list_keys(clip: Clip) -> list[Hashable]:
        keys: list[Hashable] = []
        if clip.speaker:
            keys.append(("speaker", unicodedata.normalize("NFC", clip.speaker)))  # macOS directory names are NFD
        elif clip.source and clip.source not in large_sources:
            keys.append(("source", clip.source))
        if by_generator and clip.generator and clip.label != "real":
            keys.append(("generator", clip.generator))
        return keys

    node_indices: dict[Hashable, int] = {}
    clip_nodes = []
    for index, clip in enumerate(clips):
        keys = list_keys(clip)
        if primary_indices[index] != index:
            keys = [*keys, *(list_keys(clips[primary_indices[index]]) or [clip.audio])[:1]][:2]
        nodes = [node_indices.setdefault(key, len(node_indices)) for key in keys or [clip.audio]]
        clip_nodes.append((nodes[0], nodes[-1]))
    return np.array(clip_nodes)


def _partition_nodes(
    clips: Sequence[Clip], clip_nodes: np.ndarray, fractions: np.ndarray, pinned_splits: dict[int, int], seed: int
) -> np.ndarray:
    """Return the split index of each node. For many `clips`, partition groups of nodes, and then move single nodes."""
    rng = random.Random(seed)
    strata = [(clip.label == "real", clip.source) for clip in clips]
    if len(clips) <= _MAX_UNCOARSENED_CLIPS:
        graph = _ClipGraph(strata, clip_nodes, fractions, pinned_splits)
        return graph.find_partition(rng, _MAX_STEPS, _INITIAL_TEMPERATURE, _MAX_CLUSTER_SIZE)
    largest_strata = dict(Counter(strata).most_common(_MAX_COARSE_STRATA))
    strata = [stratum if stratum in largest_strata else (stratum[0], None) for stratum in strata]
    node_pins = np.full(clip_nodes.max() + 1, -1)
    node_pins[list(pinned_splits)] = list(pinned_splits.values())
    groups = group_nodes(clip_nodes, node_pins, np.random.default_rng(rng.getrandbits(64)))
    pinned_groups = {int(groups[node]): split for node, split in pinned_splits.items()}
    coarse_graph = _ClipGraph(strata, groups[clip_nodes], fractions, pinned_groups)
    temperature = _INITIAL_TEMPERATURE * len(clips) / _MAX_UNCOARSENED_CLIPS
    node_splits = coarse_graph.find_partition(rng, _COARSE_STEPS, temperature, _COARSE_CLUSTER_SIZE)[groups]
    _ClipGraph(strata, clip_nodes, fractions, pinned_splits).anneal(node_splits, rng, _REFINEMENT_STEPS, 0, 1)
    return node_splits


class _ClipGraph:
    """The speaker-generator graph and its partition cost. A stratum is one class (real or forged) of one source."""

    def __init__(
        self, strata: Sequence[_Stratum], clip_nodes: np.ndarray, fractions: np.ndarray, pinned_splits: dict[int, int]
    ) -> None:
        self.fractions, self.pinned_splits = fractions, pinned_splits
        stratum_indices: dict[_Stratum, int] = {}
        clip_strata = [stratum_indices.setdefault(stratum, len(stratum_indices)) for stratum in strata]
        shape = (node_count := clip_nodes.max() + 1, node_count, len(stratum_indices))
        edges, self.edge_weights = np.unique(
            np.ravel_multi_index((*clip_nodes.T, clip_strata), shape), return_counts=True
        )
        speakers, generators, self.edge_strata = map(np.ascontiguousarray, np.unravel_index(edges, shape))
        self.edge_nodes = np.column_stack([speakers, generators])
        self.class_matrix = np.eye(2)[[int(is_real) for is_real, _ in stratum_indices]]  # [strata, 2], one-hot
        self.target_counts = np.outer(fractions, np.bincount(clip_strata))  # [splits, strata]
        node_edges: list[list[int]] = [[] for _ in range(node_count)]
        self.neighbors: list[list[int]] = [[] for _ in node_edges]
        for edge, (speaker, generator) in enumerate(zip(speakers.tolist(), generators.tolist(), strict=True)):
            node_edges[speaker].append(edge)
            if speaker != generator:
                node_edges[generator].append(edge)
                self.neighbors[speaker].append(generator)
                self.neighbors[generator].append(speaker)
        self.node_edges = [np.array(edge_indices) for edge_indices in node_edges]
        self.is_free = ~np.isin(np.arange(node_count), list(pinned_splits))

    def find_partition(self, rng: random.Random, max_steps: int, temperature: float, cluster_limit: int) -> np.ndarray:
        """Anneal from a random partition, and return the split index of each node."""
        node_count = len(self.node_edges)
        node_splits = np.array(rng.choices(range(len(SPLITS)), self.fractions.tolist(), k=node_count))
        # Connected nodes all start in the largest split, so that no edge is cut.
        node_splits[[bool(neighbors) for neighbors in self.neighbors]] = self.fractions.argmax()
        node_splits[list(self.pinned_splits)] = list(self.pinned_splits.values())
        self.anneal(node_splits, rng, max_steps, temperature, cluster_limit)
        return node_splits

    def anneal(
        self, node_splits: np.ndarray, rng: random.Random, max_steps: int, temperature: float, cluster_limit: int
    ) -> None:
        """Improve `node_splits` in place by simulated annealing, cooling from `temperature` to zero."""
        free_nodes = np.flatnonzero(self.is_free).tolist()
        connected_nodes = [node for node in free_nodes if self.neighbors[node]] or free_nodes
        splits = np.flatnonzero(self.fractions).tolist()
        counts = self._count_clips(node_splits, np.arange(len(self.edge_nodes)))
        cost = self._compute_cost(counts)
        step_count = min(_STEPS_PER_NODE * len(free_nodes), max_steps)
        for step in range(step_count):
            root = rng.choice(connected_nodes if step % 3 else free_nodes)
            cluster = self._grow_cluster(root, node_splits, rng, cluster_limit)
            edges = self._get_edges(cluster)
            old_split, new_counts = node_splits[cluster[0]], counts - self._count_clips(node_splits, edges)
            node_splits[cluster] = rng.choice([split for split in splits if split != old_split] or splits)
            new_counts += self._count_clips(node_splits, edges)
            new_cost = self._compute_cost(new_counts)
            cooling = max(1 - 1.25 * step / step_count, 0) ** 2
            if new_cost - cost < temperature * cooling * rng.expovariate(1):
                counts, cost = new_counts, new_cost
            else:
                node_splits[cluster] = old_split

    def _grow_cluster(self, root: int, node_splits: np.ndarray, rng: random.Random, max_size: int) -> list[int]:
        """Return `root` and random connected nodes in its split. Single-node moves cannot relocate a dense group."""
        join_probability = rng.choice((0, 0.5, 1))
        cluster = [root]
        if not join_probability or max_size == 1:
            return cluster
        is_candidate = (self.is_free & (node_splits == node_splits[root])).tolist()
        is_candidate[root] = False
        for node in cluster:
            for neighbor in self.neighbors[node]:
                if is_candidate[neighbor] and rng.random() < join_probability:
                    is_candidate[neighbor] = False
                    cluster.append(neighbor)
                    if len(cluster) == max_size:
                        return cluster
        return cluster

    def _get_edges(self, cluster: list[int]) -> np.ndarray:
        """Return the index of each edge that has a node in `cluster`, once."""
        if len(cluster) == 1:
            return self.node_edges[cluster[0]]
        is_incident = np.zeros(len(self.edge_nodes), bool)
        is_incident[np.concatenate([self.node_edges[node] for node in cluster])] = True
        return np.flatnonzero(is_incident)

    def _count_clips(self, node_splits: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Count the clips of the uncut `edges`, shape [splits, strata]."""
        speaker_splits, generator_splits = node_splits.take(self.edge_nodes.take(edges, axis=0)).T
        flat_indices = speaker_splits * len(self.class_matrix) + self.edge_strata[edges]
        weights = self.edge_weights[edges] * (speaker_splits == generator_splits)
        return np.bincount(flat_indices, weights, self.target_counts.size).reshape(self.target_counts.shape)

    def _compute_cost(self, counts: np.ndarray) -> float:
        """Return the number of unused clips plus penalties for deviating from the class and source targets."""
        errors, class_targets = counts - self.target_counts, self.target_counts @ self.class_matrix
        penalty = _CLASS_WEIGHT * (errors @ self.class_matrix) ** 2 + _SOURCE_WEIGHT * errors**2 @ self.class_matrix
        penalty *= 1 / np.maximum(class_targets, 0.5)  # Normalise, so that small splits weigh as much as large ones.
        # A split that lacks a class cannot be used for evaluation, so it gets an additional penalty.
        missing_count = np.ceil(class_targets[counts @ self.class_matrix == 0]).sum()
        return float(penalty.sum() + _MISSING_CLASS_WEIGHT * missing_count - errors.sum())
