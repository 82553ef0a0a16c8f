"""The derived vocabulary, the Thinker's cue input, and training with a frame head from another run."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from thinkomni.cues import Cues
from thinkomni.data.examples import make_example
from thinkomni.edge.generation import Generation
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.profile import load_profile
from thinkomni.text.answer import Answer, Reason
from thinkomni.text.claims import CLAIMS, measure_cue_input
from thinkomni.text.grammar import Grammar, get_max_answer_tokens
from thinkomni.train.cue_objective import CueObjective
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fmil import build_model
from thinkomni.train.trainer import train_model
from thinkomni.train.vocabulary import derive_tokenizer

OVERRIDES = {"vocabulary": "derived", "cue_input": True, "rationale": "measured", "decoder": {"vocab_size": 512}}
CUE_SCHEDULE = {"cues": {"batch": 4, "micro_batch": 4, "steps": 3}}
PROFILE = load_profile("tiny").apply_overrides(OVERRIDES | {"training": {"cache": True, "schedule": CUE_SCHEDULE}})
TOKENIZER = derive_tokenizer(PROFILE, [])
GRAMMAR = Grammar(PROFILE, TOKENIZER)


@pytest.fixture(scope="module")
def checkpoint(training_clips, tmp_path_factory):
    return train_model(training_clips, tmp_path_factory.mktemp("cue-input"), PROFILE)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text())
def test_derived_tokenizer_round_trips_any_text(text):
    assert TOKENIZER.decode(GRAMMAR.encode(text)) == text


def test_derive_tokenizer_keeps_the_most_frequent_words_up_to_vocab_size():
    free_profile = PROFILE.apply_overrides({"rationale": "free"})
    vocab_size = derive_tokenizer(free_profile, []).get_vocab_size() + 1
    answers = [Answer("fake", (), (Reason("Vocal Texture", "hollow metallic metallic"),))]
    tokenizer = derive_tokenizer(free_profile.apply_overrides({"decoder": {"vocab_size": vocab_size}}), answers)
    assert tokenizer.get_vocab_size() == vocab_size
    assert [len(tokenizer.encode(text).ids) for text in (" metallic", " hollow", "<|im_end|>")] == [1, 7, 1]


def test_derive_tokenizer_rejects_a_vocab_size_below_the_bytes_and_special_tokens():
    with pytest.raises(ModelError, match=r"vocab_size must be at least \d+, got 320"):
        derive_tokenizer(PROFILE.apply_overrides({"decoder": {"vocab_size": 320}}), [])


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [("tiny", {"cue_input": True}, "requires vocabulary"), ("paper", {"vocabulary": "derived"}, "not pretrained")],
)
def test_profile_rejects_inconsistent_vocabulary_settings(name, overrides, message):
    with pytest.raises(ModelError, match=message):
        load_profile(name).apply_overrides(overrides)


def test_cue_rule_matches_the_training_tokens_and_allows_claims_outside_the_input(run_grammar_rule):
    rationale = (
        Reason("Vocal Texture", "jitter is lower in 2.00-3.10"),
        Reason("Boundary Analysis", "pitch jumps in 2.00-3.10"),
    )
    answer = Answer("partial", ((0.4, 1.25), (2.0, 3.1)), rationale)
    cue_input = [claim for claim in CLAIMS if claim.subject not in ("jitter", "pitch")]
    tokens = GRAMMAR.tokenize_answer(answer, cue_input).tokens

    def select_token(allowed, prefix):
        assert tokens[len(prefix)] in allowed
        return tokens[len(prefix)]

    assert run_grammar_rule(GRAMMAR.build_cue_rule(answer, cue_input, 3.1), select_token) == (rationale, tokens)
    assert len(tokens) == len(GRAMMAR.tokenize_answer(answer).tokens) + len(cue_input) <= get_max_answer_tokens(PROFILE)
    # The label is predicted before the cue input, exactly as in a verdict.
    verdict_tokens = GRAMMAR.tokenize_answer(replace(answer, rationale=())).tokens
    assert tokens[: len(verdict_tokens)] == verdict_tokens


def test_make_example_keeps_only_the_claims_about_the_longest_span(training_clips):
    lines = [Reason("Vocal Texture", f"jitter is lower in {span} s: 1%") for span in ("0.10-0.30", "1.00-2.01")]
    clip = replace(training_clips[-1], segments=((0.1, 0.3), (1.0, 2.0)), rationale=tuple(lines))
    assert make_example(clip, PROFILE).answer.rationale == (Reason("Vocal Texture", "jitter is lower in 1.00-2.00"),)


def test_explain_gives_the_thinker_the_measured_cues_without_changing_the_score(
    checkpoint, training_clips, monkeypatch
):
    tokens, append_token = [], Generation._append_token
    monkeypatch.setattr(Generation, "_append_token", lambda self, t: tokens.append(t) or append_token(self, t))
    engine, samples = open_engine(checkpoint), training_clips[-1].read_samples()
    window = engine.encode_window(samples)
    verdict, explanation = (engine.run_thinker(window, explain) for explain in (False, True))
    claim_by_token = {TOKENIZER.token_to_id(claim.cue_token): claim for claim in CLAIMS}
    cue_input = [claim_by_token[token] for token in tokens if token in claim_by_token]
    assert cue_input and cue_input == measure_cue_input(Cues(samples), explanation.spans)
    assert explanation.claims and explanation.classification == verdict.classification


@torch.no_grad()
def test_cue_objective_cites_only_its_input_and_does_not_depend_on_micro_batches(training_clips, tmp_path, monkeypatch):
    model = build_model(PROFILE, torch.device("cpu"), torch.float32)
    batch = [make_example(clip, PROFILE) for clip in training_clips]
    objective, calls = CueObjective(model, CachedEncoder(model, tmp_path), TOKENIZER, batch), []
    tokenize_answer = Grammar.tokenize_answer
    monkeypatch.setattr(Grammar, "tokenize_answer", lambda *args: calls.append(args) or tokenize_answer(*args))
    summed_loss = sum(objective.compute_loss(batch, range(index, index + 1), [0]) for index in range(len(batch)))
    assert objective.compute_loss(batch, range(len(batch)), [0]).item() == pytest.approx(summed_loss.item(), rel=1e-4)
    for _, answer, cue_input in calls:
        phrases = tuple(f"{phrase} in " for claim in cue_input for phrase in claim.phrases)
        assert answer.rationale and all(reason.text.startswith(phrases) for reason in answer.rationale)


def test_train_loads_the_frame_head_of_another_run(checkpoint, training_clips, tmp_path):
    profile = PROFILE.apply_overrides({"training": {"seed": 1, "acoustic_lora": False, "stages": ["afa"]}})
    source = load_file(checkpoint / "trained.safetensors")
    trained = load_file(train_model(training_clips, tmp_path, profile, frames_from=checkpoint) / "trained.safetensors")
    for name in ("frame_head.classify.weight", "acoustic.backbone.feature_projection.projection.weight"):
        assert torch.equal(trained[name], source[name])
    with pytest.raises(ModelError, match="finished run with different clips or settings"):
        train_model(training_clips, tmp_path, profile)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frame_head.classify.bias": None}, "lacks the tensor frame_head.classify.bias"),
        ({"frame_head.classify.bias": torch.ones(7)}, r"has shape \(7,\), expected \(2,\)"),
        ({"frame_head.extra": torch.ones(1)}, "has the tensor frame_head.extra"),
    ],
)
def test_train_rejects_a_frame_head_that_differs_from_the_profile(
    checkpoint, training_clips, tmp_path, changes, message
):
    tensors = load_file(checkpoint / "trained.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, path := tmp_path / "w.safetensors")
    with pytest.raises(ModelError, match=message):
        train_model(training_clips, tmp_path / "run", PROFILE, frames_from=path)
