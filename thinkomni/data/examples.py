"""Examples for training and quantisation: one window of a clip, with its target answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.profile import Profile
from thinkomni.text.answer import Answer, Reason
from thinkomni.text.claims import list_cited_spans, select_span_reasons, strip_measurements
from thinkomni.utils.hashing import compute_fingerprint, hash_file
from thinkomni.utils.intervals import clip_spans, merge_spans, to_centiseconds
from thinkomni.utils.parsing import error_location

MIN_CLIP_S = 0.2


@dataclass(frozen=True)
class Example:
    clip: Clip
    start: float
    duration: float
    answer: Answer

    def read_samples(self) -> np.ndarray:
        offset, sample_count = round(self.start * SAMPLE_RATE), round(self.duration * SAMPLE_RATE)
        samples = (recording := self.clip.read_samples())[offset : offset + sample_count]
        if len(samples) < max(sample_count - SAMPLE_RATE // 4, MIN_CLIP_S * SAMPLE_RATE / 2):
            raise DataError(
                f"{self.clip.audio}: audio is shorter than its manifest duration: "
                f"{len(recording) / SAMPLE_RATE:.2f} s instead of {self.clip.duration:g} s"
            )
        return samples

    def compute_fingerprint(self) -> str:
        """Hash the audio file's content, the channel, the crop and the answer, but not the file's path."""
        with error_location(self.clip.audio):
            checksum = hash_file(self.clip.audio)
        crop = (self.start, self.duration) + (() if self.clip.channel is None else (self.clip.channel,))
        return compute_fingerprint(checksum, *crop, self.answer.label, self.answer.spans, self.answer.rationale)


def detect_rationale_kind(clips: Sequence[Clip]) -> Literal["measured", "free", "none"]:
    reasons = [reason for clip in clips for reason in clip.rationale]
    if not reasons:
        return "none"
    return "measured" if all(map(strip_measurements, reasons)) else "free"


def make_example(clip: Clip, profile: Profile) -> Example:
    """Crop `clip` to `profile.window_s` around its first forged span. Cropping discards the rationale."""
    duration = min(clip.duration, profile.window_s)
    midpoint = sum(clip.segments[0]) / 2 if clip.segments else 0
    offset = min(max(midpoint - duration / 2, 0), clip.duration - duration)
    max_time = to_centiseconds(duration) / 100  # The grammar rejects times past the end of the clip.
    cropped_spans = clip_spans(clip.segments, offset, offset + max_time)
    spans = merge_spans((round(start, 2), round(end, 2)) for start, end in cropped_spans)
    label = "fake" if spans == [(0, max_time)] else clip.label
    rationale: tuple[Reason, ...] = clip.rationale if duration == clip.duration and profile.rationale != "none" else ()
    if profile.rationale == "measured":
        rationale = tuple(filter(None, map(strip_measurements, rationale)))
    if profile.has_cue_input:  # it describes only the longest span
        rationale = select_span_reasons(rationale, list_cited_spans(spans, duration)[0])
    return Example(clip, offset, duration, Answer(label, tuple(spans), rationale))
