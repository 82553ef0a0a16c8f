"""Per-layer ridge regression probes and their equal error rates (EERs)."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from thinkomni.manifest import Clip
from thinkomni.metrics import eer
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.probe.results import GroupEer, SplitEers
from thinkomni.probe.sampling import get_forged_mask
from thinkomni.utils.progress import tqdm

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # ridge penalties per input dimension


def load_standardized(
    store: FeatureStore, layer: int, train: Sequence[Clip], others: Sequence[Clip] = ()
) -> list[np.ndarray]:
    """Return the vectors of `layer` for `train` and for `others`, standardised with the statistics of `train`."""
    vectors = store.read_layer(layer, [*train, *others])
    train_vectors = vectors[: len(train)]
    # Standardise in place: one layer of a large corpus takes gigabytes.
    vectors -= train_vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviation = np.sqrt(np.einsum("ij,ij->j", train_vectors, train_vectors) / len(train_vectors))
    vectors /= np.where(deviation > 0, deviation, 1)
    return [train_vectors, vectors[len(train) :]]


def build_targets(clips: Sequence[Clip]) -> np.ndarray:
    """Return mean-centred labels. The vectors are also centred, so the probe needs no intercept."""
    labels = get_forged_mask(clips).astype(np.float32)
    return labels - labels.mean()


def compute_ridge_scores(train: np.ndarray, targets: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return [penalties, others] scores, solving the dual or the primal system, whichever is smaller."""
    use_dual = len(train) < train.shape[1]
    gram, rhs = (train @ train.T, targets) if use_dual else (train.T @ train, train.T @ targets)
    identity = np.eye(len(gram)) * train.shape[1]
    factors = (linalg.cho_factor(gram + penalty * identity) for penalty in PENALTIES)
    solutions = np.array([linalg.cho_solve(factor, rhs) for factor in factors], np.float32)
    return (solutions @ train if use_dual else solutions) @ others.T


def probe_layers(
    store: FeatureStore, train: Sequence[Clip], development: Sequence[Clip], evaluation: Sequence[Clip]
) -> tuple[float, dict[str, SplitEers]]:
    """Return the penalty with the lowest mean development EER over all layers, and each set's EERs at that penalty."""
    targets, others = build_targets(train), [*development, *evaluation]
    scores = []
    for layer in tqdm(range(store.layer_count), "probing", unit="layer", disable=None):
        train_vectors, other_vectors = load_standardized(store, layer, train, others)
        scores.append(compute_ridge_scores(train_vectors, targets, other_vectors))
        del train_vectors, other_vectors  # free this layer before loading the next
    dev_scores, eval_scores = np.split(np.stack(scores, axis=1), [len(development)], 2)  # [penalties, layers, clips]
    is_forged = get_forged_mask(development)
    best = int(np.argmin([np.mean(compute_eers(layer_scores, ~is_forged, is_forged)) for layer_scores in dev_scores]))
    return PENALTIES[best], {
        "development": compute_group_eers(dev_scores[best], development),
        "evaluation": compute_group_eers(eval_scores[best], evaluation),
    }


def compute_eers(scores: np.ndarray, real: np.ndarray, forged: np.ndarray) -> list[float]:
    """Return the EER in percent of each row of `scores`, [probes, clips]. `real` and `forged` select columns."""
    return [round(100 * eer(row[real], row[forged]), 2) for row in scores]


def compute_group_eers(scores: np.ndarray, clips: Sequence[Clip]) -> SplitEers:
    """Return each probe's overall EER, and its EER for each label, family and attack against all real clips."""
    is_forged = get_forged_mask(clips)

    def score_groups(attribute: str) -> dict[str, GroupEer]:
        values = np.array([getattr(clip, attribute) for clip in clips], object)
        masks = ((name, is_forged & (values == name)) for name in sorted(set(filter(None, values[is_forged]))))
        return {name: {"clips": int(mask.sum()), "eer": compute_eers(scores, ~is_forged, mask)} for name, mask in masks}

    labels, families, attacks = map(score_groups, ("label", "family", "generator"))
    overall = compute_eers(scores, ~is_forged, is_forged)
    return SplitEers(overall=overall, labels=labels, families=families, attacks=attacks)
