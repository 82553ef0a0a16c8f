"""The grammar that constrains the Thinker's answer."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from thinkomni.cues import Cues
from thinkomni.errors import ModelError
from thinkomni.inference.prompt import train_tokenizer
from thinkomni.profile import load_profile
from thinkomni.text.answer import Answer, Reason, parse_answer
from thinkomni.text.claims import check_claims
from thinkomni.text.grammar import Grammar, get_max_answer_tokens

TOKENIZER = train_tokenizer([], 320)
PROFILES = {kind: load_profile("tiny").apply_overrides({"rationale": kind}) for kind in ("measured", "free")}
GRAMMARS = {kind: Grammar(profile, TOKENIZER) for kind, profile in PROFILES.items()}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["measured", "free"]), st.floats(0.1, 8), st.booleans(), st.integers())
def test_answer_rule_yields_parsable_answer_within_clip_for_any_tokens(run_grammar_rule, kind, duration, explain, seed):
    rng, text_tokens = random.Random(seed), GRAMMARS[kind].encode("a \n")
    answer, tokens = run_grammar_rule(
        GRAMMARS[kind].build_answer_rule(duration, explain), lambda allowed, _: rng.choice(allowed or text_tokens)
    )
    parsed, times = parse_answer(TOKENIZER.decode(tokens)), [time for span in answer.spans for time in span]
    assert parsed.label == answer.label and len(tokens) <= get_max_answer_tokens(PROFILES[kind])
    assert times == sorted(set(times)) and all(0 <= time <= duration + 1e-6 for time in times)
    assert bool(times) == (answer.label != "real")
    assert answer.label != "partial" or parsed.spans == answer.spans


def test_answer_rule_round_trips_tokenized_answer(run_grammar_rule):
    rationale = (
        Reason("Vocal Texture", "jitter is lower in 0.40-1.25"),
        Reason("Boundary Analysis", "pitch jumps in 2.00-3.10"),
    )
    expected = Answer("partial", ((0.4, 1.25), (2.0, 3.1)), rationale)
    for grammar in GRAMMARS.values():
        tokens = grammar.tokenize_answer(expected).tokens
        rule = grammar.build_answer_rule(3.1, True)
        assert run_grammar_rule(rule, lambda _, prefix, tokens=tokens: tokens[len(prefix)]) == (expected, tokens)
        assert parse_answer(TOKENIZER.decode(tokens)) == expected


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([(), ((0.0, 3.127),), ((0.4, 0.9), (2.0, 2.5))]), st.integers())
def test_rationale_rule_yields_claims_that_match_verdict_and_spans(run_grammar_rule, spans, seed):
    rng = random.Random(seed)
    reasons, _ = run_grammar_rule(
        GRAMMARS["measured"].build_rationale_rule(spans, 3.127), lambda allowed, _: rng.choice(allowed)
    )
    expected_suffixes = ("0.40-0.90", "2.00-2.50") if len(spans) == 2 else "0.00-3.12"
    assert reasons and all(reason.text.endswith(expected_suffixes) for reason in reasons)
    checks = check_claims(reasons, Cues(np.zeros(50_000, np.float32)))
    assert {check.indicates_forgery for check in checks} == {bool(spans)}


def test_answer_rule_raises_on_unterminated_line(run_grammar_rule):
    letter_tokens = GRAMMARS["free"].encode("a")
    with pytest.raises(ModelError, match="without ending a line"):
        run_grammar_rule(GRAMMARS["free"].build_answer_rule(3, True), lambda allowed, _: (allowed or letter_tokens)[0])


@pytest.fixture(scope="module")
def merging_tokenizer():
    """Like Qwen's, it has one token for ">" and the blank line after it."""
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_tokens([">\n\n", "\n\n"])
    return tokenizer


@pytest.mark.parametrize(
    ("profile_name", "parts"),
    [
        ("authors", ["<think>\nVocal Texture: flat\n</think>", "\n\nDetection Result: 2"]),
        ("paper", ["<think>\nVocal Texture: flat\n</think>\n\n", "Detection Result: 2"]),
    ],
)
def test_grammar_forces_the_tokens_of_the_training_targets(run_grammar_rule, merging_tokenizer, profile_name, parts):
    grammar = Grammar(load_profile(profile_name), merging_tokenizer)
    parts = [*parts, "\nLocalization Result: 0.40-1.25", "<|im_end|>"]
    expected = [token for part in parts for token in grammar.encode(part)]
    assert (merging_tokenizer.token_to_id(">\n\n") in expected) == (profile_name == "paper")

    def select_token(allowed, prefix):
        assert allowed is None or expected[len(prefix)] in allowed
        return expected[len(prefix)]

    answer, tokens = run_grammar_rule(grammar.build_answer_rule(3, True), select_token)
    assert answer == parse_answer("".join(parts))
    assert tokens == expected == grammar.tokenize_answer(answer).tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2.0-3.0, 0.4-0.9", ((0.4, 0.9), (2.0, 3.0))), ("0.45-0.94, 0.91-1.71", ((0.45, 1.71),))],
)
def test_authors_grammar_accepts_unsorted_and_overlapping_spans(run_grammar_rule, text, expected):
    grammar = Grammar(load_profile("authors"), TOKENIZER)
    tokens = grammar.encode(f"Detection Result: 2\nLocalization Result: {text}<|im_end|>")

    def select_token(allowed, prefix):
        assert tokens[len(prefix)] in allowed
        return tokens[len(prefix)]

    assert run_grammar_rule(grammar.build_answer_rule(3, False), select_token)[0].spans == expected
