"""The paper's rationale filter: keep only the lines whose CLAP similarity to the audio reaches a threshold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from thinkomni.manifest import Clip
from thinkomni.text.answer import format_rationale, parse_rationale
from thinkomni.utils.progress import tqdm

_UNFILTERED_KEY = "unfiltered_rationale"


def filter_rationales(
    clips: Sequence[Clip], compute_scores: Callable[[Clip], list[float]], threshold: float
) -> list[Clip]:
    """Remove the lines that score below `threshold`. No clip is removed, and `restore_rationale` reverts the change."""
    filtered_clips = []
    for clip in tqdm(list(map(restore_rationale, clips)), "filtering", unit="clip", disable=None):
        scores = compute_scores(clip) if clip.rationale else []
        rationale = tuple(line for line, score in zip(clip.rationale, scores, strict=True) if score >= threshold)
        if rationale != clip.rationale:
            extra = clip.extra | {_UNFILTERED_KEY: format_rationale(clip.rationale)}
            clip = replace(clip, rationale=rationale, extra=extra)
        filtered_clips.append(clip)
    return filtered_clips


def restore_rationale(clip: Clip) -> Clip:
    """Restore the lines that the filter removed, unless the rationale has been rewritten since."""
    extra = dict(clip.extra)
    original = parse_rationale(str(extra.pop(_UNFILTERED_KEY, "")))
    return replace(clip, rationale=original if set(clip.rationale) <= set(original) else clip.rationale, extra=extra)
