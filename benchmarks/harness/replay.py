"""Timed generation that can replay given tokens, because random weights would never finish an answer."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from thinkomni.edge.decoding import Thinker
from thinkomni.edge.generation import Generation, GenerationRequest
from thinkomni.inference.protocols import SequenceInput, SequenceOutput
from thinkomni.text.answer import Answer
from thinkomni.text.draft_table import DraftTable


@dataclass
class Replay:
    """The settings and the measurements of one timed answer."""

    tokens: list[int] | None
    """Every pass runs and every token is selected, but these replace the selected tokens. None keeps them."""
    draft_table: DraftTable | None = None
    """Replaces the bundle's draft table."""
    prompt_length: int = 0
    pass_end_times: list[float] = field(default_factory=list)
    """The first is the end of the prefill."""


class ReplayThinker:
    """Generates through the runtime's own scheduler and decoding loop."""

    def __init__(self, thinker: Thinker, use_drafts: bool) -> None:
        self._thinker, self._use_drafts = thinker, use_drafts

    def generate(self, request: GenerationRequest, replay: Replay) -> Answer:
        answer = self._thinker.submit(request, partial(_ReplayGeneration, replay, self._use_drafts)).result()
        replay.tokens = replay.tokens or self._thinker.grammar.tokenize_answer(answer).tokens
        return answer


class _ReplayGeneration(Generation):
    def __init__(self, replay: Replay, use_drafts: bool, *arguments: Any, draft_table: DraftTable) -> None:
        self._replay, self._use_drafts = replay, use_drafts
        super().__init__(*arguments, draft_table=replay.draft_table or draft_table)
        replay.prompt_length = self._prompt_length

    def build_input(self, slot: int, max_row_count: int, max_draft_count: int, min_probability: float) -> SequenceInput:
        return super().build_input(slot, max_row_count, max_draft_count if self._use_drafts else 0, min_probability)

    def advance(self, output: SequenceOutput) -> Answer | None:
        if not self.pending_row_count:
            self._replay.pass_end_times.append(time.perf_counter())
        return super().advance(output)

    def _append_token(self, token: int) -> int:
        return super()._append_token(self._replay.tokens[len(self._tokens)] if self._replay.tokens else token)
