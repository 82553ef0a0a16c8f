"""Graph coarsening: merge related nodes into a bounded number of groups, so that a large graph is fast to partition."""

import numpy as np

_BIN_COUNT = 128
_DIFFUSION_ROUNDS = 30


def group_nodes(edge_nodes: np.ndarray, node_classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a group index per node. Only nodes with equal `node_classes` are merged.

    `edge_nodes` has shape [edges, 2], and is bipartite except for self-loops, which only add to a node's weight.
    """
    node_count = len(node_classes)
    links = edge_nodes[edge_nodes[:, 0] != edge_nodes[:, 1]]
    positions = _diffuse_positions(links, node_count, rng)
    # Order each node of the first side next to the neighbour that it has the most edges to.
    pairs, pair_counts = np.unique(links[:, 0] * node_count + links[:, 1], return_counts=True)
    nodes, neighbors = np.divmod(pairs[np.lexsort((rng.random(len(pairs)), -pair_counts))], node_count)
    first_side, first_indices = np.unique(nodes, return_index=True)
    positions[first_side] = positions[neighbors[first_indices]]
    sides = np.zeros(node_count, int)
    sides[links[:, 0]], sides[links[:, 1]] = 1, 2
    order = np.lexsort((sides, positions, sides > 0))
    weights = np.bincount(edge_nodes.ravel(), minlength=node_count)[order]
    bins = np.empty(node_count, int)
    bins[order] = (weights.cumsum() - weights // 2 - 1) * _BIN_COUNT // weights.sum()
    return np.unique((node_classes * 3 + sides) * _BIN_COUNT + bins, return_inverse=True)[1]


def _diffuse_positions(links: np.ndarray, node_count: int, rng: np.random.Generator) -> np.ndarray:
    """Repeatedly average random values over neighbours, so that densely connected nodes get similar values."""
    sources, targets = links.ravel(), links[:, ::-1].ravel()
    positions, degrees = rng.random(node_count), np.bincount(sources, minlength=node_count)
    for _ in range(_DIFFUSION_ROUNDS):
        neighbor_means = np.bincount(sources, positions[targets], node_count) / np.maximum(degrees, 1)
        positions = np.where(degrees, (positions + neighbor_means) / 2, positions)
    return positions
