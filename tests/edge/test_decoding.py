"""Compares speculative decoding with the KV cache against greedy decoding without either."""

import json

import numpy as np
import pytest
import torch

from thinkomni import manifest
from thinkomni.audio.io import read_audio
from thinkomni.benchmarks import drafts as drafts_benchmark
from thinkomni.edge.backends import cpu_decoder
from thinkomni.edge.decoding import Thinker
from thinkomni.edge.generation import GenerationRequest
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.inference.encoding import encode_media_tokens, run_acoustic_encoder
from thinkomni.inference.prompt import Prompt
from thinkomni.model.float_backend import FloatBackend
from thinkomni.model.loading import read_checkpoint


@pytest.mark.parametrize("overrides", [{}, {"rationale": "free", "training": {"rationale_dropout": 0}}])
@torch.no_grad()
def test_speculative_decoding_matches_greedy_decoding_on_float_back_end(
    tiny_checkpoint, training_clips, run_grammar_rule, overrides
):
    checkpoint = read_checkpoint(tiny_checkpoint)
    model = checkpoint.load()
    profile, backend = model.profile.apply_overrides(overrides), FloatBackend(model)
    thinker = Thinker(backend, profile, checkpoint.tokenizer, checkpoint.draft_table)
    prompt = Prompt(profile, checkpoint.tokenizer, True)
    forward_passes, greedy_steps, run_forward_pass = [], [], backend.run_forward_pass
    backend.run_forward_pass = lambda *args: forward_passes.append(1) or run_forward_pass(*args)

    for clip in training_clips[::2]:
        samples = read_audio(clip.audio)
        media = encode_media_tokens(backend, profile, samples, run_acoustic_encoder(backend, profile, samples))

        def select_greedy_token(allowed, tokens, media=media):
            """Recompute the entire sequence for each token, without a KV cache."""
            if allowed and len(allowed) == 1:
                return allowed[0]
            embeddings, positions = model.embed_sequence(prompt, *map(torch.from_numpy, media), tokens)
            logits = model.lm_head(model.decoder.compute_states(embeddings[None], positions[:, None])[0, -1])
            greedy_steps.append(1)
            return max(
                allowed or thinker.grammar.filter_text_tokens(range(len(logits))), key=logits.tolist().__getitem__
            )

        expected, _ = run_grammar_rule(thinker.grammar.build_answer_rule(clip.duration, True), select_greedy_token)
        assert thinker.generate(GenerationRequest(*media, clip.duration, explain=True)) == expected
    assert len(forward_passes) < 0.8 * len(greedy_steps)


def test_chain_costs_are_measured_once_for_each_machine(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("THINKOMNI_CACHE", str(tmp_path))
    monkeypatch.setattr(cpu_decoder, "_MIN_TIMED_WIDTH", 0)
    costs = open_engine(tiny_bundle).thinker.decoder.chain_costs
    assert len(costs) == 8 and costs[0] == 1 and costs == sorted(costs)
    monkeypatch.delattr(cpu_decoder, "timeit")
    assert open_engine(tiny_bundle).thinker.decoder.chain_costs == costs


@pytest.mark.parametrize(("row_cost", "max_draft_count"), [(0.01, 7), (1, 0)])
def test_cpu_draft_length_follows_the_chain_costs(tiny_bundle, training_clips, row_cost, max_draft_count):
    engine = open_engine(tiny_bundle)
    decoder, draft_counts = engine.thinker.decoder, []
    decoder.chain_costs, run_forward_pass = [1 + row_cost * index for index in range(8)], decoder.run_forward_pass
    decoder.run_forward_pass = lambda batch: draft_counts.append(len(batch[0].drafts.tokens)) or run_forward_pass(batch)
    assert engine.run_thinker(engine.encode_window(read_audio(training_clips[-1].audio)), True).rationale
    assert max(draft_counts) == max_draft_count


def test_first_request_uses_same_pass_boundaries_as_later_requests(tiny_bundle, training_clips):
    # Pass boundaries affect rounding only on some CPUs, so compare the boundaries instead of the scores.
    engine = open_engine(tiny_bundle)
    window, decoder = engine.encode_window(read_audio(training_clips[-1].audio)), engine.thinker.decoder
    starts, run_forward_pass = [], decoder.run_forward_pass
    decoder.run_forward_pass = lambda sequences: starts.append(sequences[0].start) or run_forward_pass(sequences)
    engine.run_thinker(window, False)
    first_starts = starts.copy()
    starts.clear()
    engine.run_thinker(window, False)
    assert first_starts == starts and starts[0] > 0


def test_nan_logits_raise_model_error_and_do_not_affect_next_request(tiny_bundle, training_clips, monkeypatch):
    engine = open_engine(tiny_bundle)
    window = engine.encode_window(read_audio(training_clips[-1].audio))
    expected = engine.run_thinker(window, True)
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="NaN or infinite"):
        patch.setattr(engine.thinker.decoder, "embed", lambda tokens: np.full((len(tokens), 64), np.nan, np.float32))
        engine.run_thinker(window, True)
    actual = engine.run_thinker(window, True)
    assert actual.classification.label == expected.classification.label
    assert (actual.spans, actual.rationale) == (expected.spans, expected.rationale)
    assert actual.classification.logit == pytest.approx(expected.classification.logit, abs=0.05)


def test_speculative_decoding_preserves_labels_at_4_bits(tiny_bundle, training_clips, tmp_path, capsys):
    manifest.write(tmp_path / "clips.jsonl", training_clips)
    drafts_benchmark.main([str(tmp_path / "clips.jsonl"), "--bundle", str(tiny_bundle)])
    counts = json.loads(capsys.readouterr().out)
    assert (counts["windows"], counts["other_label"]) == (6, 0) and counts["other_rationale"] <= 1
