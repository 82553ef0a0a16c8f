"""The self-contained HTML report, with plots and audio playback. The review page shows the same sections."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from thinkomni.audio.io import AudioSource, RawFormat, decode_blocks
from thinkomni.edge.output.lanes import build_lanes, compute_span_score, describe_channel
from thinkomni.edge.output.preview import COLUMN_COUNT, build_preview
from thinkomni.edge.output.writers import (
    INCOMPLETE_NOTE,
    LABEL_TEXT,
    UNCHECKED_NOTE,
    escape_unprintable,
    format_timestamp,
)
from thinkomni.result import Result

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"

_LABEL_SENTENCES = {
    "real": "No sign of forged speech was found.",
    "fake": "All of the speech appears to be forged.",
    "partial": "Part of the speech appears to be forged.",
    "inconclusive": "The model cannot tell whether this speech is real or forged.",
    "no_speech": "No speech was found, so there is no score.",
    "too_short": "The recording is too short to score.",
}
_CONDITION_TEXT = {
    "wideband": "full bandwidth, little noise",
    "wideband_noisy": "full bandwidth, noisy",
    "narrowband": "telephone bandwidth, little noise",
    "narrowband_noisy": "telephone bandwidth, noisy",
}
_TICK_STEPS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MAX_TICK_COUNT = 8
_SCORE_DECIMALS = range(2, 7)
# The times in a rationale, as in "in 2.58-3.60 s" and "across 2.58 s".
_RATIONALE_TIME = re.compile(r"\b(?:(\d{1,6}\.\d\d)-|(?<=across ))(\d{1,6}\.\d\d) s\b")


def _reformat_times(text: str) -> str:
    def format_match(match: re.Match[str]) -> str:
        return " to ".join(format_timestamp(float(seconds)) for seconds in match.groups() if seconds)

    return _RATIONALE_TIME.sub(format_match, text)


_LOADER = jinja2.FileSystemLoader(TEMPLATE_DIRECTORY)
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
_TEMPLATES.filters |= {
    "base64": lambda data: base64.b64encode(data).decode(),
    "timestamp": format_timestamp,
    "escape_unprintable": escape_unprintable,
    "reformat_times": _reformat_times,
    "label_text": lambda label: LABEL_TEXT.get(label, label),
    "condition_text": _CONDITION_TEXT.__getitem__,
}


def render_page(sections: Iterable[str]) -> str:
    return _render_document("page.html", ["report.css"], sections=map(Markup, sections))


def render_review_page(settings: Mapping[str, Any]) -> str:
    """Render the server's page. Its scripts read `settings` as JSON."""
    return _render_document(
        "review.html", ["report.css", "review.css"], settings={**settings, "label_text": LABEL_TEXT}
    )


def render_section(
    result: Result,
    source: AudioSource,
    check_cancelled: Callable[[], None] = lambda: None,
    raw_format: RawFormat | None = None,
) -> str:
    """Render `result`, decoding `source` again for the preview. `check_cancelled` may raise to abort decoding."""
    blocks = decode_blocks(source, lambda _: None, name=result.audio, raw_format=raw_format)

    def iter_blocks() -> Iterator[np.ndarray]:
        for block in blocks.unmixed_blocks:
            check_cancelled()
            yield block

    preview = None if result.label == "too_short" else build_preview(iter_blocks(), result.duration)
    valid_steps_s = (step_s for step_s in _TICK_STEPS_S if result.duration / step_s <= _MAX_TICK_COUNT)
    tick_step_s = next(valid_steps_s, 3600 * (result.duration // 14400))
    return _TEMPLATES.get_template("section.html").render(
        result=result,
        result_json=f"{json.dumps(result.to_dict(), indent=2)}\n".encode(),
        download_name=PurePath(result.audio).name,
        sentence=_LABEL_SENTENCES[result.label],
        score_format=f"%.{_count_score_decimals(result)}f",
        incomplete_note=INCOMPLETE_NOTE,
        unchecked_note=UNCHECKED_NOTE,
        preview=preview,
        column_count=COLUMN_COUNT,
        lanes=build_lanes(result, blocks.tracks, preview.peaks) if preview else [],
        spans=[
            (segment, describe_channel(segment.track, segment.channel), compute_span_score(result, segment))
            for segment in result.segments
        ],
        ticks=[tick_step_s * index for index in range(math.ceil(0.92 * result.duration / tick_step_s))],
    )


def render_error(message: str) -> str:
    return Markup('<section><p class="note">{}</p></section>').format(escape_unprintable(message))


def _render_document(template_name: str, style_names: list[str], **context: Any) -> str:
    script, *styles = ((TEMPLATE_DIRECTORY / name).read_text("utf-8") for name in ["report.js", *style_names])
    return _TEMPLATES.get_template(template_name).render(
        script=Markup(script),
        script_hash=hashlib.sha256(script.encode()).digest(),
        style=Markup("".join(styles)),
        **context,
    )


def _count_score_decimals(result: Result) -> int:
    """Return enough decimals that rounding does not hide on which side of a threshold a score is."""
    scores = {result.score, *(channel.score for channel in result.channels)}
    thresholds = {result.threshold, result.real_threshold}
    pairs = [(score, limit) for score in scores for limit in thresholds if score and limit and score < limit]
    counts = (count for count in _SCORE_DECIMALS if all(round(low, count) < round(high, count) for low, high in pairs))
    return next(counts, _SCORE_DECIMALS[-1])
