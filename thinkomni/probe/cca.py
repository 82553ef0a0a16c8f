"""Canonical correlation analysis (CCA) between encoder layers and the acoustic features."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA

from thinkomni.cues import FEATURE_NAMES
from thinkomni.manifest import Clip
from thinkomni.probe.feature_store import CUE_LAYER, FeatureStore
from thinkomni.probe.linear import load_standardized
from thinkomni.probe.results import AlignmentResult

MAX_COMPONENTS = 50
_MIN_CLIPS_PER_COMPONENT = 4  # with fewer, CCA overfits and every layer correlates with every feature


def compute_pca(store: FeatureStore, layer: int, clips: Sequence[Clip], count: int = MAX_COMPONENTS) -> np.ndarray:
    vectors = load_standardized(store, layer, clips)[0]
    return PCA(min(count, *vectors.shape), random_state=0).fit_transform(vectors).astype(np.float64)


def compute_pwcca(first: np.ndarray, second: np.ndarray) -> float:
    """Return the projection-weighted CCA (Morcos et al., 2018) of two [clips, dims] views, averaged both ways."""
    views = [view - view.mean(axis=0) for view in (first, second)]
    bases = [linalg.orth(view) for view in views]
    left, correlations, right = np.linalg.svd(bases[0].T @ bases[1], full_matrices=False)
    variates = bases[0] @ left, bases[1] @ right.T
    weights = (np.abs(variate.T @ view).sum(axis=1) for variate, view in zip(variates, views, strict=True))
    return float(np.mean([np.average(correlations, weights=weight) for weight in weights]))


def compute_squared_correlations(components: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return the squared canonical correlation of `components` with each standardised column of `features`."""
    return np.square(linalg.orth(components).T @ features).sum(axis=0) / len(features)


def measure_alignment(store: FeatureStore, clips: Sequence[Clip]) -> AlignmentResult | None:
    """Run CCA on the clips whose features are all finite. Return None if there are too few such clips."""
    features = store.read_layer(CUE_LAYER, clips).astype(np.float64)
    finite_indices = np.flatnonzero(np.isfinite(features).all(axis=1)).tolist()
    clips, features = [clips[index] for index in finite_indices], features[finite_indices]
    if len(clips) < 2 * len(FEATURE_NAMES):
        return None
    features = (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-12)
    component_count = min(MAX_COMPONENTS, len(clips) // _MIN_CLIPS_PER_COMPONENT)
    layers = [compute_pca(store, layer, clips, component_count) for layer in range(store.layer_count)]
    return {
        "clips": len(clips),
        "components": layers[0].shape[1],
        "chance": round(layers[0].shape[1] / (len(clips) - 1), 3),
        "features": FEATURE_NAMES,
        "squared_correlation": [compute_squared_correlations(layer, features).round(3).tolist() for layer in layers],
        "pwcca": [round(compute_pwcca(layer, features), 3) for layer in layers],
    }
