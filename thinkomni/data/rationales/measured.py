"""Measured rationales: annotate each clip with claims that its acoustic cues confirm."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from joblib import Parallel, delayed

from thinkomni.cues import Cues
from thinkomni.manifest import Clip
from thinkomni.text.answer import Reason
from thinkomni.text.claims import Claim, find_confirmed_claims, format_claim, list_cited_spans
from thinkomni.utils.intervals import Span
from thinkomni.utils.progress import tqdm

MEASURED_METHOD = "measured"
MAX_LINES = 2
_MIN_CLIPS_FOR_PARALLELISM = 100  # Below this, starting worker processes takes longer than the work.


class Evidence(NamedTuple):
    claim: Claim
    span: Span
    measurement_text: str


def annotate_clips(clips: Sequence[Clip], seed: int = 0, max_lines: int = MAX_LINES) -> list[Clip]:
    """Give each clip up to `max_lines` confirmed claims that support its label, at most one per dimension."""
    parallel = Parallel(n_jobs=-1 if len(clips) >= _MIN_CLIPS_FOR_PARALLELISM else 1, return_as="generator")
    results = parallel(map(delayed(_collect_evidence), clips))
    evidence_by_clip = list(tqdm(results, "measuring cues", len(clips), unit="clip", disable=None))
    claim_counts: dict[str, Counter[Claim]] = defaultdict(Counter)
    for clip, evidence in zip(clips, evidence_by_clip, strict=True):
        claim_counts[clip.label].update(item.claim for item in evidence)
    rng = random.Random(seed)
    annotated = []
    for clip, evidence in zip(clips, evidence_by_clip, strict=True):
        rationale = select_reasons(evidence, claim_counts[clip.label], max_lines, rng)
        annotated.append(replace(clip, rationale=rationale, rationale_method=MEASURED_METHOD if rationale else None))
    return annotated


def _collect_evidence(clip: Clip) -> list[Evidence]:
    cues = Cues(clip.read_samples())
    return [
        Evidence(claim, span, text)
        for span in list_cited_spans(clip.segments, clip.duration)
        for claim, text in find_confirmed_claims(cues, span, clip.label != "real").items()
    ]


def select_reasons(
    evidence: list[Evidence], claim_counts: Counter[Claim], max_lines: int, rng: random.Random
) -> tuple[Reason, ...]:
    """Prefer the longest span, then the vocoder comb, then frequent claims, which a small model can learn."""
    rationale: list[Reason] = []
    spans = list(dict.fromkeys(item.span for item in evidence))  # longest first

    def get_rank(item: Evidence) -> tuple[int, bool, int]:
        return spans.index(item.span), not item.claim.is_comb_claim, -claim_counts[item.claim]

    while evidence and len(rationale) < max_lines:
        claim, span, measurement_text = min(evidence, key=get_rank)
        rationale.append(format_claim(claim, rng.choice(claim.phrases), span, measurement_text))
        evidence = [item for item in evidence if item.claim.dimension != claim.dimension]
    return tuple(rationale)
