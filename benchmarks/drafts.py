"""Measurements of speculative decoding. Prints one JSON object.

python -m thinkomni.benchmarks.drafts MANIFEST [--split test] [--bundle DIR] [--limit 100]
    How often drafts change a bundle's answer, by changing the rounding at a near tie.
python -m thinkomni.benchmarks.drafts --answers FILE [--tokenizer FILE] [--rows 32]
    Tokens per pass on these answers, each with drafts learned from the other answers only. It runs no model.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from thinkomni import manifest
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.benchmarks.harness.workload import load_tokenizer, read_answers
from thinkomni.detector import Detector
from thinkomni.manifest import Clip
from thinkomni.profile import load_profile
from thinkomni.text.answer import parse_answer
from thinkomni.text.draft_table import ROOT, Drafter, DraftTable
from thinkomni.text.grammar import Grammar
from thinkomni.workflows.evaluate import select_clips


def measure_tokens_per_pass(answers: list[list[int]], row_count: int) -> float:
    """Counts no gain from the tokens that the grammar forces. An answer's first token comes with the prefill."""
    pass_count = 0
    for index, tokens in enumerate(answers):
        drafter, length = Drafter(DraftTable.from_sequences(answers[:index] + answers[index + 1 :])), 1
        while length < len(tokens):
            tree, pass_count = drafter.propose_tree(tokens[:length], row_count - 1, 0.0), pass_count + 1
            node: int | None = ROOT
            while node is not None and length < len(tokens):
                node, length = tree.children.get((node, tokens[length])), length + 1
    return sum(len(tokens) - 1 for tokens in answers) / pass_count


def count_changed_answers(detector: Detector, clips: Sequence[Clip]) -> dict[str, int]:
    engine, decoder = detector.engine, detector.engine.thinker.decoder
    draft_limits = 0, decoder.max_draft_tokens
    counts = dict.fromkeys(("windows", "other_label", "other_spans", "other_rationale"), 0)
    for window in (window for clip in clips for window in detector.windows(clip.read_samples(), SAMPLE_RATE)):
        predictions = []
        for limit in draft_limits:
            decoder.max_draft_tokens = limit
            predictions.append(engine.run_thinker(window.window, explain=True, judge="thinker"))
        undrafted, drafted = predictions
        counts["windows"] += 1
        counts["other_label"] += drafted.classification.label != undrafted.classification.label
        counts["other_spans"] += drafted.spans != undrafted.spans
        counts["other_rationale"] += (drafted.rationale, drafted.claims) != (undrafted.rationale, undrafted.claims)
    return counts


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("manifest", type=Path, nargs="?")
    source.add_argument("--answers", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--split")
    parser.add_argument("--bundle", type=Path, metavar="DIR")
    parser.add_argument("--limit", type=int, default=100)
    args = parser.parse_args(argv)
    if args.manifest:
        clips = select_clips(manifest.read(args.manifest), args.split, args.limit)
        print(json.dumps(count_changed_answers(Detector(args.bundle), clips)))
        return
    texts, profile = read_answers(args.answers), load_profile("paper")
    grammar = Grammar(profile, load_tokenizer(args.tokenizer, texts, profile))
    answers = [grammar.tokenize_answer(parse_answer(text)).tokens for text in texts]
    tokens_per_pass = measure_tokens_per_pass(answers, args.rows)
    print(json.dumps({"answers": len(answers), "tokens_per_pass": round(tokens_per_pass, 3)}))


if __name__ == "__main__":
    main()
