"""The clips to time, and the answers that a model with random weights replays for them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from thinkomni import manifest
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.benchmarks.harness.jobs import TimingCase
from thinkomni.calibration.clips import select_calibration_clips
from thinkomni.errors import DataError, ModelError
from thinkomni.inference.prompt import read_tokenizer, train_tokenizer
from thinkomni.profile import Profile
from thinkomni.text.answer import DIMENSIONS, Answer, Reason, parse_answer
from thinkomni.text.draft_table import DraftTable
from thinkomni.text.grammar import MAX_LINE_TOKENS, MAX_SPANS, Grammar
from thinkomni.utils import intervals, parsing
from thinkomni.utils.assets import PACKAGED_SPEECH

DEFAULT_ANSWERS = Path(__file__).parents[1] / "assets" / "answers.jsonl"
_WARM_UP_ANSWER = Answer("real", (), (Reason(DIMENSIONS[0], "none"),))


def make_cases(profile: Profile, durations_s: Sequence[float], run_count: int) -> list[TimingCase]:
    """Return a warm-up case, then `run_count` class-balanced cases per duration, from the packaged clips."""
    if invalid := [duration_s for duration_s in durations_s if not 1 <= duration_s <= profile.window_s]:
        raise ModelError(f"--seconds must be 1 to {profile.window_s:g} for profile {profile.name}, got {invalid[0]:g}")
    clips = select_calibration_clips(manifest.read(PACKAGED_SPEECH), run_count)
    waveforms = [clips[index % len(clips)].read_samples() for index in range(run_count)]
    pairs = [(1.0, waveforms[0]), *product(durations_s, waveforms)]
    return [TimingCase(seconds, np.resize(samples, round(seconds * SAMPLE_RATE))) for seconds, samples in pairs]


def read_answers(path: Path) -> list[str]:
    texts = []
    for location, row in parsing.read_json_objects(path):
        if not isinstance(row.get("response"), str):
            raise DataError(f"{location}: 'response' must be a string, got {row.get('response')!r}")
        texts.append(row["response"])
    if len(texts) < 2:
        raise DataError(f"{path}: needs at least 2 answers, one to replay and one for drafts, got {len(texts)}")
    return texts


def load_tokenizer(path: Path | None, texts: Sequence[str], profile: Profile) -> Tokenizer:
    """Read `path`, or train a substitute for Qwen's tokenizer that also produces about one token per English word."""
    if path:
        return read_tokenizer(path)
    return train_tokenizer([*texts, *profile.prompt.model_dump().values()], profile.decoder["vocab_size"])


def assign_forced_tokens(cases: Sequence[TimingCase], run_count: int, texts: Sequence[str], grammar: Grammar) -> None:
    """Give every duration the same answers, at `run_count` evenly spaced quantiles of answer length."""

    def get_tokens(answer: Answer) -> list[int]:
        return grammar.tokenize_answer(answer).tokens

    answers = sorted(map(parse_answer, texts), key=lambda answer: len(get_tokens(answer)))
    for index, case in enumerate(cases, -1):
        candidates = [_constrain_answer(answer, case.duration_s, grammar) for answer in answers]
        quantile = (index % run_count + 0.5) / run_count
        selected = _WARM_UP_ANSWER if index < 0 else candidates.pop(int(quantile * len(candidates)))
        case.forced_tokens = {True: get_tokens(selected), False: get_tokens(replace(selected, rationale=()))}
        case.draft_table = DraftTable.from_sequences(map(get_tokens, candidates))


def _constrain_answer(answer: Answer, duration_s: float, grammar: Grammar) -> Answer:
    """Return the nearest answer that `grammar` allows for a clip of `duration_s`."""
    end_s = intervals.to_centiseconds(duration_s) / 100
    rounded_spans = ((round(start, 2), round(end, 2)) for start, end in answer.spans)
    spans = intervals.clip_spans(rounded_spans, 0, end_s)[:MAX_SPANS]
    if answer.label == "fake" or (answer.label == "partial" and not spans):
        spans = [(0.0, end_s)]
    reasons = {reason.dimension: reason for reason in answer.rationale if reason.dimension in DIMENSIONS}
    if not reasons or any(len(grammar.encode(reason.text)) >= MAX_LINE_TOKENS - 2 for reason in reasons.values()):
        raise DataError(
            f"each answer needs a rationale in the paper's dimensions, under {MAX_LINE_TOKENS} tokens per line"
        )
    return Answer(answer.label, tuple(spans), tuple(reasons.values()))
