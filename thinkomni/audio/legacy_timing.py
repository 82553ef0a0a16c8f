"""Convert the times that releases up to 0.3.1 measured, which ignore late starts, gaps and concatenated files."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import av

from thinkomni.audio.containers import open_container
from thinkomni.audio.formats import get_suffix
from thinkomni.audio.io import decode_blocks
from thinkomni.utils.intervals import Span, clip_spans, merge_spans

HEADER_DURATION_SUFFIXES = ("wav", "flac")


def measure_legacy_duration(path: Path) -> float | None:
    """Return the duration in a WAV or FLAC header, or else of the first track's samples. None if it is unreadable."""
    errors = av.FFmpegError, OSError, ValueError, IndexError
    with suppress(*errors), path.open("rb") as file, open_container(file) as container:
        if get_suffix(path.name) in HEADER_DURATION_SUFFIXES and container.duration:
            return container.duration / av.time_base
        return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
    return None


def convert_legacy_spans(path: Path, spans: Iterable[Span]) -> list[Span]:
    """Convert `spans` from the first track's decoded samples to playback times. A span is split at each gap."""
    blocks = decode_blocks(path)
    deque(blocks.unmixed_blocks, maxlen=0)  # decoding fills `blocks.tracks`
    spans = list(spans)
    for gap_start, gap_end in blocks.tracks[0].gaps:
        later_spans = [(gap_end + start, gap_end + end) for start, end in clip_spans(spans, gap_start, float("inf"))]
        spans = clip_spans(spans, 0.0, gap_start) + later_spans
    return merge_spans((round(start, 6), round(end, 6)) for start, end in spans)
