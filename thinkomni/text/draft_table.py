"""N-gram drafts for speculative decoding: a table learned from training answers, and the trees proposed from it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import itemgetter
from pathlib import Path

from thinkomni.errors import ModelError, reraise_as

DRAFTS_FILE = "drafts.json"
MAX_CONTEXT_TOKENS = 4
MAX_CONTEXT_COUNT = 100_000
MAX_CANDIDATE_COUNT = 8
MIN_CANDIDATE_PROBABILITY = 0.01
ROOT = -1
"""The parent of the draft tokens that directly follow the answer so far."""

Context = tuple[int, ...]
Candidates = Sequence[tuple[int, float]]
"""Tokens and their probabilities, most probable first."""


class DraftTable:
    def __init__(self, candidates: dict[Context, Candidates]) -> None:
        self.candidates = candidates

    @classmethod
    def from_sequences(cls, answers: Iterable[Sequence[int]]) -> "DraftTable":
        counts: defaultdict[Context, Counter[int]] = defaultdict(Counter)
        for tokens in answers:
            for end in range(1, len(tokens)):
                for start in range(max(end - MAX_CONTEXT_TOKENS, 0), end + 1):
                    counts[tuple(tokens[start:end])][tokens[end]] += 1
        # A context is at most as frequent as its suffix, so the suffix is computed first.
        contexts = sorted(counts, key=lambda context: (-counts[context].total(), len(context)))[:MAX_CONTEXT_COUNT]
        table: dict[Context, Candidates] = {}
        for context in contexts:
            candidates = _smooth_counts(counts[context], table.get(context[1:], ()))[:MAX_CANDIDATE_COUNT]
            table[context] = tuple((token, round(p, 3)) for token, p in candidates if p >= MIN_CANDIDATE_PROBABILITY)
        return cls(table)

    def save(self, path: Path) -> None:
        """Write one row for each candidate: the context's tokens, the candidate and its probability."""
        rows = [[*context, *candidate] for context, values in self.candidates.items() for candidate in values[::-1]]
        path.write_text(json.dumps(rows, separators=(",", ":")))

    @classmethod
    def load(cls, path: Path) -> "DraftTable":
        table: dict[Context, Candidates] = {}
        with reraise_as(ModelError, f"{path}: cannot be read", OSError, ValueError):
            for *context, token, probability in json.loads(path.read_bytes()):
                table[tuple(context)] = ((token, probability), *table.get(tuple(context), ()))
        return cls(table)


@dataclass
class DraftTree:
    """Draft tokens in topological order. `parents` holds the index of each one's parent, or `ROOT`."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], int] = field(default_factory=dict)
    """Maps (parent index, token) to that token's index."""

    def add_token(self, parent: int, token: int) -> None:
        self.children[parent, token] = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)


class Drafter:
    """Proposes drafts for one answer, from the table and from the n-grams of the answer so far."""

    def __init__(self, table: DraftTable) -> None:
        self._table = table.candidates
        self._counts: dict[Context, dict[int, int]] = {}
        self._counted_length = 1

    def propose_tree(self, history: Sequence[int], max_size: int, min_probability: float) -> DraftTree:
        """The `max_size` most probable continuations of `history`, which must extend that of the previous call."""
        self._count_ngrams(history)
        tree, heap = DraftTree(), list[tuple[float, int, int, float, Context, Candidates]]()

        def push_node(parent: int, rank: int, path_probability: float, context: Context, options: Candidates) -> None:
            if rank < len(options) and (probability := path_probability * options[rank][1]) >= min_probability:
                heappush(heap, (-probability, parent, rank, path_probability, context, options))

        context = tuple(history[-MAX_CONTEXT_TOKENS:])
        push_node(ROOT, 0, 1.0, context, self._get_candidates(context))
        while heap and (index := len(tree.tokens)) < max_size:
            negated_probability, parent, rank, parent_probability, context, candidates = heappop(heap)
            tree.add_token(parent, token := candidates[rank][0])
            push_node(parent, rank + 1, parent_probability, context, candidates)
            context = (*context[1 - MAX_CONTEXT_TOKENS :], token)
            push_node(index, 0, -negated_probability, context, self._get_candidates(context))
        return tree

    def propose_chain(self, history: Sequence[int], costs: Sequence[float]) -> DraftTree:
        """The most probable continuation, cut where the expected count of accepted tokens most exceeds its cost.

        `costs[i]` is the time that i + 1 drafts add to a pass, in units of the mean time per generated token.
        """
        self._count_ngrams(history)
        tokens, path_probability, expected_count, gains = list(history[-MAX_CONTEXT_TOKENS:]), 1.0, 0.0, [0.0]
        history_length = len(tokens)
        for cost in costs:
            if not (candidates := self._get_candidates(tuple(tokens[-MAX_CONTEXT_TOKENS:]))):
                break
            tokens.append(candidates[0][0])
            path_probability *= candidates[0][1]
            expected_count += path_probability
            gains.append(expected_count - cost)
        chain = DraftTree()
        for index in range(gains.index(max(gains))):
            chain.add_token(index - 1, tokens[history_length + index])
        return chain

    def _count_ngrams(self, history: Sequence[int]) -> None:
        for end in range(self._counted_length, len(history)):
            for start in range(max(end - MAX_CONTEXT_TOKENS, 0), end):
                followers = self._counts.setdefault(tuple(history[start:end]), {})
                followers[history[end]] = followers.get(history[end], 0) + 1
        self._counted_length = max(len(history), 1)

    def _get_candidates(self, context: Context) -> Candidates:
        table_context = answer_context = context
        while table_context and table_context not in self._table:
            table_context = table_context[1:]
        while answer_context and answer_context not in self._counts:
            answer_context = answer_context[1:]
        candidates = self._table.get(table_context, ())
        if not answer_context:
            return candidates
        # Each token by which the answer's match is longer than the table's doubles the weight of its counts.
        count_weight = 2.0 ** (len(answer_context) - len(table_context) - 2)
        return _smooth_counts(self._counts[answer_context], candidates, count_weight)


def _smooth_counts(counts: dict[int, int], backoff: Candidates, count_weight: float = 1.0) -> Candidates:
    """Witten-Bell smoothing: the more distinct tokens `counts` has, the more probability goes to `backoff`."""
    backoff_weight = (1 + len(counts)) / count_weight
    total = sum(counts.values()) + backoff_weight
    probabilities = {token: probability * backoff_weight / total for token, probability in backoff}
    for token, count in counts.items():
        probabilities[token] = probabilities.get(token, 0.0) + count / total
    return sorted(probabilities.items(), key=itemgetter(1), reverse=True)
