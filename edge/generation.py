"""The decoding loop for one answer: greedy, constrained by the grammar, with speculative decoding."""

import math
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from thinkomni.errors import ModelError
from thinkomni.inference.protocols import DecoderBackend, SequenceInput, SequenceOutput
from thinkomni.text.answer import DETECTION_PREFIX, LABELS, Answer, Label
from thinkomni.text.claims import Claim
from thinkomni.text.draft_table import ROOT, Drafter, DraftTable, DraftTree
from thinkomni.text.grammar import Grammar, GrammarRule, Tokens
from thinkomni.utils.intervals import Span

_TOKEN_COST = 0.7  # the typical time per token with a chain of drafts, relative to a pass of one row

T = TypeVar("T")
Steps = Generator[None, SequenceOutput, T]
"""Yields when it needs a forward pass, and is sent that pass's output."""


@dataclass(frozen=True)
class GenerationRequest:
    audio: np.ndarray
    image: np.ndarray
    duration: float
    explain: bool
    select_label: Callable[[np.ndarray], Label] = lambda logits: LABELS[logits.argmax()]
    """Called once with the logits of the three labels. The answer continues from the label that it returns."""
    locate_spans: Callable[[Answer], Sequence[Span]] | None = None
    """Returns the spans that will be reported for a verdict. A measured rationale is constrained to them."""
    cancellation: threading.Event | None = None
    """Setting it cancels the request before the next forward pass."""
    measure_cues: Callable[[Sequence[Span]], Sequence[Claim]] | None = None
    """Returns the cue input for the reported spans, if the model has one."""


@dataclass(frozen=True)
class EmbeddedPrompt:
    prefix_length: int
    embeddings: np.ndarray
    """Of the tokens after the prefix."""
    positions: np.ndarray
    """Of the whole prompt and of the longest answer."""


class Generation:
    """One request's tokens, grammar state and KV cache length. The scheduler runs the passes that it requests."""

    def __init__(
        self,
        request: GenerationRequest,
        prompt: EmbeddedPrompt,
        decoder: DecoderBackend,
        grammar: Grammar,
        *,
        draft_table: DraftTable,
    ) -> None:
        self.request, self._prompt, self._decoder, self._grammar = request, prompt, decoder, grammar
        self._draft_table = draft_table
        self._prompt_length = prompt.prefix_length + len(prompt.embeddings)
        self._cached_length = prompt.prefix_length
        self._tokens: list[int] = []
        self._drafter: Drafter | None = None
        self._drafts = DraftTree()
        self._accepted_indices: list[int] = []
        self._steps = self._generate_answer()
        next(self._steps)

    @property
    def pending_row_count(self) -> int:
        """The number of prompt and answer tokens that are not in the KV cache yet."""
        return self._prompt_length + len(self._tokens) - self._cached_length

    def build_input(self, slot: int, max_row_count: int, max_draft_count: int, min_probability: float) -> SequenceInput:
        """The next pass's rows. A prompt of more than `max_row_count` rows is prefilled in several passes."""
        start, prompt = self._cached_length, self._prompt
        end = self._cached_length = start + min(self.pending_row_count, max_row_count)
        draft_count = min(max_draft_count, start + max_row_count - end, prompt.positions.shape[1] - end)
        self._drafts = DraftTree()
        if self._drafter and draft_count and self._decoder.chain_costs:
            # The rows of tokens that the grammar forced are paid for already.
            base_cost, *costs = self._decoder.chain_costs[end - start - 1 :] or [0.0]
            draft_costs = [(cost - base_cost) / _TOKEN_COST for cost in costs[:draft_count]]
            self._drafts = self._drafter.propose_chain(self._tokens, draft_costs)
        elif self._drafter and draft_count:
            self._drafts = self._drafter.propose_tree(self._tokens, draft_count, min_probability)
        accepted_indices, self._accepted_indices = self._accepted_indices, []
        return SequenceInput(
            slot,
            start,
            prompt.embeddings[start - prompt.prefix_length : end - prompt.prefix_length],
            prompt.positions[:, [*range(start, end), *(end + depth for depth in self._drafts.depths)]],
            self._tokens[max(start - self._prompt_length, 0) : max(end - self._prompt_length, 0)],
            self._drafts,
            accepted_indices,
        )

    def advance(self, output: SequenceOutput) -> Answer | None:
        """Consume the output of the pass that `build_input` described. Return the answer once it is complete."""
        try:
            if not self.pending_row_count:
                self._steps.send(output)
        except StopIteration as stop:
            return stop.value
        return None

    def _generate_answer(self) -> Steps[Answer]:
        request, grammar = self.request, self._grammar
        rule = grammar.build_answer_rule(request.duration, request.explain)
        if not grammar.is_label_first:
            return (yield from self._decode_rule(rule, None))
        # A rationale reveals its conclusion, so only a label predicted before it has an informative probability.
        self._tokens = list(grammar.encode(DETECTION_PREFIX))
        label = self._select_label((yield).states[0])
        if not (request.explain and request.locate_spans and grammar.is_measured):
            return (yield from self._decode_rule(rule, label))
        verdict = yield from self._decode_rule(grammar.build_answer_rule(request.duration, explain=False), label)
        spans = tuple(request.locate_spans(verdict))
        if not request.measure_cues:
            rationale_rule = grammar.build_rationale_rule(spans, request.duration)
        elif cue_input := request.measure_cues(spans):
            rationale_rule = grammar.build_cue_rule(Answer(label, spans), cue_input, request.duration)
        else:  # no claim is true, and training has no rationale for such a clip
            return verdict
        return replace(verdict, rationale=(yield from self._decode_rule(rationale_rule, label)))

    def _decode_rule(self, rule: GrammarRule[T], label: Label | None) -> Steps[T]:
        """Decode `rule` from the end of the prompt. If `label` is None, it is selected when the rule reaches it."""
        self._cached_length = min(self._cached_length, self._prompt_length)  # KV cache rollback
        self._tokens, self._accepted_indices, self._drafter = [], [], Drafter(self._draft_table)
        label_tokens = self._grammar.label_tokens
        output: SequenceOutput | None = None
        node, first_draft_index = ROOT, 0
        try:
            allowed = next(rule)
            while True:
                if allowed is label_tokens and label:
                    allowed = (label_tokens[LABELS.index(label)],)
                if allowed and len(allowed) == 1:
                    token = allowed[0]
                else:
                    if output is None:
                        output = yield
                        node, first_draft_index = ROOT, self._cached_length
                    token = self._select_token(output, node + 1, allowed)
                token = self._append_token(token)
                allowed = rule.send(token)
                # If the token was drafted, its state and its cache entry have already been computed.
                if output and (node, token) in self._drafts.children:
                    node = self._drafts.children[node, token]
                    self._accepted_indices.append(first_draft_index + node)
                    self._cached_length += 1
                else:
                    output = None
        except StopIteration as stop:
            return stop.value

    def _append_token(self, token: int) -> int:
        self._tokens.append(token)
        return token

    def _select_token(self, output: SequenceOutput, row: int, allowed: Tokens | None) -> int:
        if allowed is None:
            logits = output.get_shortlist(row)
            _require_finite(sum(logits.values()))
            return max(self._grammar.filter_text_tokens(list(logits)), key=lambda token: logits.get(token, 0.0))
        if allowed is self._grammar.label_tokens:
            return allowed[LABELS.index(self._select_label(output.states[row]))]
        return allowed[self._compute_logits(output.states[row], allowed).argmax()]

    def _select_label(self, state: np.ndarray) -> Label:
        return self.request.select_label(self._compute_logits(state, self._grammar.label_tokens))

    def _compute_logits(self, state: np.ndarray, tokens: Tokens) -> np.ndarray:
        logits = self._decoder.compute_logits(state, tokens)
        _require_finite(logits.sum())
        return logits


def _require_finite(logit_sum: float) -> None:
    if not math.isfinite(logit_sum):
        raise ModelError("the Thinker's logits are NaN or infinite; its weights may be corrupted")
