"""Search for the subset of layers with the lowest development EER.

The Gram matrix of concatenated layers is the sum of the per-layer Gram matrices, so each is computed once. Batches of
subsets are then solved by preconditioned conjugate gradients, with one matrix product per layer and iteration.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import linalg

from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.probe.linear import build_targets, compute_eers, load_standardized
from thinkomni.probe.sampling import get_forged_mask
from thinkomni.utils.progress import tqdm

Subset = tuple[int, ...]

MAX_EXHAUSTIVE_LAYERS = 13
BEAM_WIDTH = 24
_BATCH_SIZE = 512
_RESIDUAL_TOLERANCE = 1e-4
_MAX_ITERATIONS = 1000


class SubsetProbes:
    """Ridge probes on any concatenation of layers, all fitted on the same training clips."""

    def __init__(self, store: FeatureStore, train: Sequence[Clip], penalty: float) -> None:
        self.layer_count = store.layer_count
        self._store, self._train, self._penalty = store, train, penalty
        self._targets = build_targets(train)
        self._grams = self.compute_kernels()
        # Layers are highly correlated, so the inverse for all layers is a good preconditioner for any subset.
        mean_gram = sum(self._grams) / self.layer_count + penalty * np.eye(len(train))
        self._preconditioner = linalg.inv(mean_gram).astype(np.float32)

    def compute_kernels(self, clips: Sequence[Clip] = ()) -> list[np.ndarray]:
        """Return each layer's [train, clips] linear kernel, divided by the dimension. `clips` defaults to `train`."""
        pairs = (load_standardized(self._store, layer, self._train, clips) for layer in range(self.layer_count))
        return [train @ (others if clips else train).T / train.shape[1] for train, others in pairs]

    def compute_scores(self, subsets: Sequence[Subset], kernels: list[np.ndarray]) -> np.ndarray:
        """Return [subsets, clips] scores, where `kernels` is `compute_kernels(clips)`."""
        layer_weights = np.zeros((len(subsets), self.layer_count), np.float32)
        for row, subset in zip(layer_weights, subsets, strict=True):
            row[list(subset)] = 1 / len(subset)
        return _apply_kernels(self._solve_dual(layer_weights), layer_weights, kernels)

    def _solve_dual(self, layer_weights: np.ndarray) -> np.ndarray:
        """Return the [subsets, train] dual coefficients. Converged subsets are removed from the batch."""
        solution = np.zeros((len(layer_weights), len(self._targets)), np.float32)
        rows = np.arange(len(layer_weights))
        residual = np.tile(self._targets, (len(layer_weights), 1))
        direction, previous_norm = np.zeros_like(residual), np.ones(len(layer_weights), np.float32)
        for _ in range(_MAX_ITERATIONS):
            preconditioned = residual @ self._preconditioner
            norm = np.vecdot(residual, preconditioned)
            direction = preconditioned + (norm / previous_norm)[:, None] * direction
            product = _apply_kernels(direction, layer_weights[rows], self._grams) + self._penalty * direction
            step = (norm / np.vecdot(direction, product))[:, None]
            solution[rows] += step * direction
            residual -= step * product
            unsolved = np.linalg.norm(residual, axis=1) > _RESIDUAL_TOLERANCE * np.linalg.norm(self._targets)
            if not unsolved.any():
                return solution
            rows, residual, direction, previous_norm = (array[unsolved] for array in (rows, residual, direction, norm))
        raise DataError(f"the probes of {len(rows)} subsets did not converge in {_MAX_ITERATIONS} iterations")


def search_subsets(probes: SubsetProbes, development: Sequence[Clip]) -> dict[Subset, float]:
    """Return the development EER of every subset or, for a deep encoder, of those that a beam search visits."""
    kernels, is_forged = probes.compute_kernels(development), get_forged_mask(development)
    layers = range(probes.layer_count)
    eers: dict[Subset, float] = {}

    def score_subsets(subsets: list[Subset]) -> None:
        for start in tqdm(range(0, len(subsets), _BATCH_SIZE), "searching", unit="batch", leave=False, disable=None):
            batch = subsets[start : start + _BATCH_SIZE]
            scores = probes.compute_scores(batch, kernels)
            eers.update(zip(batch, compute_eers(scores, ~is_forged, is_forged), strict=True))

    if probes.layer_count <= MAX_EXHAUSTIVE_LAYERS:
        score_subsets([subset for size in layers for subset in combinations(layers, size + 1)])
        return eers
    frontier: list[Subset] = [(layer,) for layer in layers]
    score_subsets([*frontier, tuple(layers)])
    # Stop when adding a layer no longer improves the best subset at any depth.
    while set(frontier) & set(select_best_by_depth(eers)):
        frontier_eers = {subset: eers[subset] for subset in frontier}
        # Keep the best subset of each depth in the beam; otherwise the shallow, low-latency subsets are pruned.
        beam = {*rank_subsets(frontier_eers)[:BEAM_WIDTH], *select_best_by_depth(frontier_eers)}
        frontier = sorted({tuple(sorted({*subset, layer})) for subset in beam for layer in layers} - eers.keys())
        score_subsets(frontier)
    return eers


def rank_subsets(eers: dict[Subset, float]) -> list[Subset]:
    return sorted(eers, key=lambda subset: (eers[subset], subset[-1], len(subset), subset))


def select_best_by_depth(eers: dict[Subset, float]) -> list[Subset]:
    """Return, for each layer, the best subset whose last layer it is."""
    best = {subset[-1]: subset for subset in reversed(rank_subsets(eers))}
    return [best[depth] for depth in sorted(best)]


def recommend_subset(eers: dict[Subset, float], tolerance: float) -> Subset:
    """Return the shallowest subset within `tolerance` points of the lowest EER, breaking ties by EER."""
    max_eer = round(min(eers.values()) + tolerance, 6)
    return next(subset for subset in select_best_by_depth(eers) if eers[subset] <= max_eer)


def _apply_kernels(vectors: np.ndarray, layer_weights: np.ndarray, kernels: list[np.ndarray]) -> np.ndarray:
    """Multiply each row of `vectors` by the sum of `kernels`, weighted by that row of `layer_weights`."""
    total = np.zeros((len(vectors), kernels[0].shape[1]), np.float32)
    for weights, kernel in zip(layer_weights.T, kernels, strict=True):
        rows = np.flatnonzero(weights)
        total[rows] += (vectors[rows] * weights[rows, None]) @ kernel
    return total
