"""The token-level answer grammar, which defines the training targets and constrains decoding."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from tokenizers import Tokenizer

from thinkomni.errors import AnswerError
from thinkomni.profile import Profile
from thinkomni.text import answer as syntax
from thinkomni.text.answer import DIMENSIONS, LABELS, Answer, Reason
from thinkomni.text.claims import CLAIM_PREFIXES, CLAIMS, INDICATES_FORGERY, Claim, list_cited_spans
from thinkomni.utils.intervals import Span, merge_spans, to_centiseconds

MAX_MEASURED_LINES = 3
MAX_LINE_TOKENS = 200
MAX_SPANS = 8

Tokens = tuple[int, ...]
Part = Literal["rationale", "detection", "localization", "end", "input"]  # "input" is never predicted
T = TypeVar("T")

GrammarRule = Generator[Tokens | None, int, T]
"""Yields the allowed next tokens (None for free text), receives the selected token, and returns the parsed value."""


def get_max_answer_tokens(profile: Profile) -> int:
    """Return an upper bound that holds for any tokenizer, since a token has at least one character."""
    span_length = len(" 29.98-29.99,")
    if profile.rationale == "measured":
        rationale_length = MAX_MEASURED_LINES * (max(map(len, CLAIM_PREFIXES)) + span_length)
    else:
        rationale_length = sum(len(dimension) + 1 + MAX_LINE_TOKENS for dimension in DIMENSIONS)
    markers = syntax.THINK_OPEN + syntax.THINK_CLOSE + syntax.DETECTION_PREFIX + "2" + syntax.LOCALIZATION_PREFIX
    return (
        rationale_length
        + len(CLAIMS) * profile.has_cue_input
        + len(markers + profile.prompt.end)
        + MAX_SPANS * span_length
    )


@dataclass
class TokenizedAnswer:
    tokens: list[int] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    span_starts: list[int] = field(default_factory=list)  # index of the first token of each span, or of "None"

    def add(self, tokens: Sequence[int], part: Part) -> None:
        self.tokens += tokens
        self.parts += [part] * len(tokens)


class Grammar:
    def __init__(self, profile: Profile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.is_measured, self.is_label_first = profile.rationale == "measured", profile.supports_verdict_mode
        self.has_cue_input = profile.has_cue_input
        self._has_sorted_spans = profile.grammar == "native"
        # The authors tokenise each part of an answer separately, and their detection part starts with the blank line.
        self._think_close = syntax.THINK_CLOSE.rstrip() if profile.grammar == "authors" else syntax.THINK_CLOSE
        self._prefix_after_rationale = syntax.THINK_CLOSE.removeprefix(self._think_close) + syntax.DETECTION_PREFIX
        prefixes = CLAIM_PREFIXES if self.is_measured else [f"{dimension}:" for dimension in DIMENSIONS]
        self._line_prefixes = {self.encode(prefix): prefix for prefix in prefixes}
        self._end_tokens = self.encode(profile.prompt.end)
        self._character_tokens = {character: self.encode(character)[0] for character in "0123456789.-,\n"}
        self._special_tokens = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._vocabulary_size = tokenizer.get_vocab_size()
        self.label_tokens = self._encode_characters("012")
        # Times in centiseconds. The authors' model also generates times with one decimal.
        self._time_tokens = [
            (time, self._encode_characters(f"{time / 100:.{decimals}f}"))
            for time in range(math.ceil(profile.window_s * 100) + 1)
            for decimals in ((1, 2) if time % 10 == 0 else (2,))
        ]

    def encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def filter_text_tokens(self, tokens: Sequence[int]) -> Tokens:
        """Return the `tokens` that are valid in free text, or the newline token if none are."""
        text_tokens = (token for token in tokens if token < self._vocabulary_size and token not in self._special_tokens)
        return tuple(text_tokens) or self._encode_characters("\n")

    def tokenize_answer(self, answer: Answer, cue_input: Sequence[Claim] = ()) -> TokenizedAnswer:
        """Return the tokens that `build_answer_rule` or, for a model with cue input, `build_cue_rule` matches."""
        if not (self.has_cue_input and answer.rationale):
            return self._tokenize_rationale_first(answer)
        tokenized = self._tokenize_verdict_and_cues(answer, cue_input)
        tokenized.add(self.encode(syntax.THINK_OPEN), "input")
        for reason in answer.rationale:
            prefix, _, span_text = syntax.format_rationale([reason]).rpartition(" ")
            tokenized.add(self.encode(prefix), "rationale")
            tokenized.add(self.encode(f" {span_text}"), "input")  # the grammar forces the measured span
        tokenized.add(self.encode(self._think_close), "rationale")
        return tokenized

    def _tokenize_verdict_and_cues(self, answer: Answer, cue_input: Sequence[Claim]) -> TokenizedAnswer:
        tokenized = self._tokenize_rationale_first(Answer(answer.label, answer.spans[:MAX_SPANS]))
        tokens = (self._tokenizer.token_to_id(claim.cue_token) for claim in cue_input)
        tokenized.add([token for token in tokens if token is not None], "input")
        return tokenized

    def _tokenize_rationale_first(self, answer: Answer) -> TokenizedAnswer:
        tokenized, label_token = TokenizedAnswer(), self.label_tokens[LABELS.index(answer.label)]
        if lines := [syntax.format_rationale([reason]) for reason in answer.rationale]:
            for line in (syntax.THINK_OPEN, *lines, self._think_close):
                tokenized.add(self.encode(line), "rationale")
        detection_prefix = self._prefix_after_rationale if lines else syntax.DETECTION_PREFIX
        tokenized.add([*self.encode(detection_prefix), label_token], "detection")
        tokenized.add(self.encode(syntax.LOCALIZATION_PREFIX), "localization")
        for index, text in enumerate([f" {syntax.format_span(span)}" for span in answer.spans] or [syntax.NO_SPANS]):
            tokenized.add(self._encode_characters("," if index else ""), "localization")
            tokenized.span_starts.append(len(tokenized.tokens))
            tokenized.add(self.encode(text), "localization")
        tokenized.add(self._end_tokens, "end")
        return tokenized

    def build_answer_rule(self, duration: float, explain: bool) -> GrammarRule[Answer]:
        """Match an answer, and return it with sorted spans within `duration`. The label step yields `label_tokens`."""
        max_time, rationale = to_centiseconds(duration), tuple[Reason, ...]()
        if explain:
            rationale = yield from self._match_rationale(self._line_prefixes, lambda: self._match_claim_span(max_time))
        yield from self._match_literal(self._prefix_after_rationale if explain else syntax.DETECTION_PREFIX)
        label = LABELS[self.label_tokens.index((yield self.label_tokens))]
        if label != "partial":  # the label determines the remaining tokens, so decoding stops early
            return Answer(label, ((0.0, duration),) if label == "fake" else (), rationale)
        yield from self._match_literal(syntax.LOCALIZATION_PREFIX)
        spans: list[Span] = []
        min_time = 0
        suffix = comma = self._encode_characters(",")
        while suffix == comma and min_time < max_time and len(spans) < MAX_SPANS:
            start, end, suffix = yield from self._match_span(min_time, max_time, [comma, self._end_tokens])
            spans.append((start / 100, end / 100))
            min_time = end + 1 if self._has_sorted_spans else 0
        return Answer(label, tuple(merge_spans(spans)), rationale)

    def build_rationale_rule(self, spans: Sequence[Span], duration: float) -> GrammarRule[tuple[Reason, ...]]:
        """Match claims that support a known label: of forgery in `spans` or, if there are none, of a real clip."""
        prefixes = {key: text for key, text in self._line_prefixes.items() if INDICATES_FORGERY[text] == bool(spans)}
        cited_spans = list_cited_spans(spans, duration)[: 1 if self.has_cue_input else None]
        texts = [f" {syntax.format_span(span)}" for span in cited_spans]
        span_options = {self.encode(f"{text}\n"): text for text in texts}
        return self._match_rationale(prefixes, lambda: _match_one_of(span_options))

    def build_cue_rule(
        self, verdict: Answer, cue_input: Sequence[Claim], duration: float
    ) -> GrammarRule[tuple[Reason, ...]]:
        """Force `verdict` and `cue_input`, then match a rationale. Its claims are not restricted to `cue_input`."""
        yield from _match_one_of({tuple(self._tokenize_verdict_and_cues(verdict, cue_input).tokens): None})
        return (yield from self.build_rationale_rule(verdict.spans, duration))

    def _match_rationale(
        self, prefixes: dict[Tokens, str], match_span: Callable[[], GrammarRule[str]]
    ) -> GrammarRule[tuple[Reason, ...]]:
        yield from self._match_literal(syntax.THINK_OPEN)
        lines: list[str] = []
        unused_prefixes, close_option = dict(prefixes), {self.encode(self._think_close): ""}
        while prefix := (yield from _match_one_of(unused_prefixes | (close_option if lines else {}))):
            del unused_prefixes[self.encode(prefix)]
            lines.append(prefix + (yield from match_span() if self.is_measured else self._match_free_text()))
            if self.is_measured and len(lines) == MAX_MEASURED_LINES:
                unused_prefixes.clear()
        return syntax.parse_rationale("\n".join(lines))

    def _match_claim_span(self, max_time: int) -> GrammarRule[str]:
        start, end, _ = yield from self._match_span(0, max_time, [self._encode_characters("\n")])
        return f" {syntax.format_span((start / 100, end / 100))}"

    def _match_free_text(self) -> GrammarRule[str]:
        tokens = []
        for _ in range(MAX_LINE_TOKENS):
            tokens.append((yield None))
            if "\n" in self._tokenizer.decode(tokens[-1:]):
                return self._tokenizer.decode(tokens).partition("\n")[0]
        raise AnswerError(f"the Thinker generated {MAX_LINE_TOKENS} tokens without ending a line of its rationale")

    def _match_span(self, min_time: int, max_time: int, suffixes: list[Tokens]) -> GrammarRule[tuple[int, int, Tokens]]:
        """Match " START-END" and one of `suffixes`. Return the start and end in centiseconds, and the suffix."""
        yield from self._match_literal(" ")
        dash = self._encode_characters("-")
        times = [(time, tokens) for time, tokens in self._time_tokens if min_time <= time <= max_time]
        start = yield from _match_one_of({tokens + dash: time for time, tokens in times if time < max_time})
        ends = {tokens + suffix: (time, suffix) for time, tokens in times if time > start for suffix in suffixes}
        end, suffix = yield from _match_one_of(ends)
        return start, end, suffix

    def _match_literal(self, text: str) -> GrammarRule[None]:
        return _match_one_of({self.encode(text): None})

    def _encode_characters(self, characters: str) -> Tokens:
        return tuple(self._character_tokens[character] for character in characters)


def _match_one_of(options: dict[Tokens, T]) -> GrammarRule[T]:
    """Match one key of `options` and return its value. No key may be a prefix of another."""
    candidates, depth = list(options), 0
    while depth < len(candidates[0]):
        token = yield tuple(sorted({candidate[depth] for candidate in candidates}))
        candidates = [candidate for candidate in candidates if candidate[depth] == token]
        depth += 1
    return options[candidates[0]]
