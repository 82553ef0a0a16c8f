"""The objective of the `cues` stage, in which the Thinker learns to read its cue input from text alone.

A sequence without audio tokens is several times cheaper, and random removal of cues gives unlimited examples.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from thinkomni.data.examples import Example
from thinkomni.data.rationales.measured import MAX_LINES, Evidence, select_reasons
from thinkomni.inference.prompt import Prompt
from thinkomni.model.network import ThinkOmni
from thinkomni.text.claims import Claim, list_cited_spans, select_span_reasons
from thinkomni.text.grammar import Grammar, TokenizedAnswer
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.utils.progress import tqdm

MAX_CUE_DROPOUT = 0.6
_IGNORED = -100  # the target that `cross_entropy` skips


class CueObjective:
    def __init__(
        self, model: ThinkOmni, encoder: CachedEncoder, tokenizer: Tokenizer, examples: Sequence[Example]
    ) -> None:
        """`examples` determine how often each claim is confirmed, by which claims are ranked as in `annotate`."""
        self._model, self._grammar = model, Grammar(model.profile, tokenizer)
        prompt = Prompt(model.profile, tokenizer, has_image=False)
        self._prompt_tokens = [*prompt.prefix, *prompt.middle, *prompt.suffix]
        self._measure_cue_input = cache(encoder.measure_cue_input)
        self._claim_counts: dict[str, Counter[Claim]] = defaultdict(Counter)
        for example in tqdm(examples, "measuring cues", unit="clip", disable=None):
            self._claim_counts[example.answer.label].update(self._measure_cue_input(example))

    def compute_loss(self, batch: Sequence[Example], indices: range, seed: Sequence[int]) -> Tensor:
        inputs, targets = [], []
        for index in indices:
            answer = self._sample_answer(batch[index], random.Random(str([*seed, index])))
            pairs = zip(answer.tokens, answer.parts, strict=True)
            labels = [token if part == "rationale" else _IGNORED for token, part in pairs]
            inputs.append(torch.tensor([*self._prompt_tokens, *answer.tokens[:-1]]))
            targets.append(torch.tensor([_IGNORED] * (len(self._prompt_tokens) - 1) + labels))
        model, device = self._model, self._model.lm_head.weight.device
        tokens = pad_sequence(inputs, batch_first=True).to(device)
        target = pad_sequence(targets, batch_first=True, padding_value=_IGNORED).to(device)
        positions = torch.arange(tokens.shape[1], device=device).expand(3, *tokens.shape)
        states, mask = model.decoder.compute_states(model.decoder.embed_tokens(tokens), positions), target != _IGNORED
        return functional.cross_entropy(model.lm_head(states[mask]).float(), target[mask], reduction="sum") / len(batch)

    def _sample_answer(self, example: Example, rng: random.Random) -> TokenizedAnswer:
        answer, dropout = example.answer, rng.uniform(0, MAX_CUE_DROPOUT)
        cue_input = [claim for claim in self._measure_cue_input(example) if rng.random() >= dropout]
        span = list_cited_spans(answer.spans, example.duration)[0]
        evidence = [Evidence(claim, span, "") for claim in cue_input]
        reasons = select_reasons(evidence, self._claim_counts[answer.label], MAX_LINES, rng)
        return self._grammar.tokenize_answer(replace(answer, rationale=select_span_reasons(reasons, span)), cue_input)
