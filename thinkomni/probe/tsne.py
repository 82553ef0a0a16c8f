"""t-SNE embeddings of selected layers, repeated over perplexities and seeds to show which patterns are stable."""

from collections.abc import Sequence
from itertools import product

from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from thinkomni.manifest import Clip
from thinkomni.probe.cca import compute_pca
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.probe.results import TsneResult, TsneRun
from thinkomni.probe.sampling import get_forged_mask
from thinkomni.utils.progress import tqdm

PERPLEXITIES = (30, 20, 50)
SEEDS = (0, 1)
_NEIGHBOR_COUNT = 5


def embed_layers(store: FeatureStore, clips: Sequence[Clip], layers: Sequence[int]) -> TsneResult:
    # Perplexity is an effective neighbour count, so it must be well below the number of clips.
    perplexities = list(dict.fromkeys(min(value, len(clips) // 3) for value in PERPLEXITIES))
    components = {layer: compute_pca(store, layer, clips) for layer in layers}
    is_forged = get_forged_mask(clips)
    runs = []
    for layer, perplexity, seed in tqdm(list(product(components, perplexities, SEEDS)), "t-SNE", disable=None):
        points = TSNE(perplexity=perplexity, init="random", random_state=seed).fit_transform(components[layer])
        neighbors = NearestNeighbors(n_neighbors=_NEIGHBOR_COUNT).fit(points).kneighbors(return_distance=False)
        purity = round(float((is_forged[neighbors] == is_forged[:, None]).mean()), 3)
        rounded_points = points.astype(float).round(2).tolist()
        runs.append(TsneRun(layer=layer, perplexity=perplexity, seed=seed, purity=purity, points=rounded_points))
    attacks = [None if clip.label == "real" else clip.family or clip.generator or "forged" for clip in clips]
    return {"attacks": attacks, "runs": runs}
