"""The screening result for one recording, and its JSON schema."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NotRequired, TypedDict, cast, final

import numpy as np

from thinkomni.audio.condition import Condition as Condition
from thinkomni.text.answer import Label, Reason

ResultLabel = Label | Literal["inconclusive", "no_speech", "too_short"]


class SegmentRecord(TypedDict):
    start: float
    end: float
    score: float
    channel: NotRequired[int]
    track: NotRequired[int]


class ChannelRecord(TypedDict):
    channel: int
    label: ResultLabel
    score: float | None
    track: NotRequired[int]
    condition: NotRequired[Condition]


@final
class SuccessRecord(TypedDict):
    """The object that `thinkomni screen --json` prints."""

    audio: str
    duration: float
    label: ResultLabel
    score: float | None
    segments: list[SegmentRecord]
    rationale: list[dict[str, str]]
    rationale_checked: NotRequired[bool]
    warnings: NotRequired[list[str]]
    complete: NotRequired[bool]
    # The results of releases up to 0.3.1 have none of the following.
    reason: NotRequired[str]
    condition: NotRequired[Condition]
    threshold: NotRequired[float]
    real_threshold: NotRequired[float]
    channels: NotRequired[list[ChannelRecord]]
    version: NotRequired[str]
    model: NotRequired[str]


@final
class ErrorRecord(TypedDict):
    audio: str
    error: str
    no_answer: NotRequired[bool]  # the Thinker failed on valid audio


ResultRecord = SuccessRecord | ErrorRecord  # both are `final`, so `"error" in record` narrows the type


@dataclass(frozen=True)
class Segment:
    """A forged span, in seconds from the start of the recording."""

    start: float
    end: float
    score: float
    channel: int | None = None  # zero-based; None if the recording is mono or its channels are duplicates in this span
    track: int | None = None  # zero-based index among the audio tracks; None if the recording has only one

    def to_dict(self) -> SegmentRecord:
        return cast(SegmentRecord, _drop_none_values(asdict(self)))


@dataclass(frozen=True)
class ChannelResult:
    """The label and score of one examined channel."""

    channel: int  # zero-based, within its track
    label: ResultLabel
    score: float | None  # None if the channel has no speech
    track: int | None = None  # as `Segment.track`
    condition: Condition | None = None

    def to_dict(self) -> ChannelRecord:
        return cast(ChannelRecord, _drop_none_values(asdict(self)) | {"score": self.score})


@dataclass(frozen=True)
class Result:
    audio: str
    duration: float
    label: ResultLabel
    score: float | None  # probability that any of the speech is forged; None if no speech was scored
    segments: tuple[Segment, ...] = ()
    rationale: tuple[Reason, ...] = ()
    frames: np.ndarray | None = field(default=None, repr=False, compare=False)  # forgery probability per 20 ms
    claims: tuple[bool, ...] = field(default=(), repr=False)  # whether each generated claim was confirmed
    rationale_checked: bool = True  # False for a free-text rationale, which cannot be verified
    warnings: tuple[str, ...] = ()  # why part of the recording was not screened
    complete: bool = True  # False if some of the audio was not examined; `warnings` has the cause
    reason: str | None = None  # why the label is "inconclusive"
    condition: Condition | None = None  # measured from the audio; None if no speech was scored
    threshold: float | None = None  # minimum score of a forged recording
    real_threshold: float | None = None  # a lower score is real; equal to `threshold` if no score is inconclusive
    channels: tuple[ChannelResult, ...] = ()
    version: str | None = None  # of the package
    model: str | None = None  # the model's fingerprint
    # As `frames`, by the track and channel of a `Segment`.
    channel_frames: dict[tuple[int | None, int | None], np.ndarray] = field(
        default_factory=dict, repr=False, compare=False
    )

    def to_dict(self) -> SuccessRecord:
        record: SuccessRecord = {
            "audio": self.audio,
            "duration": self.duration,
            "label": self.label,
            "score": self.score,
            "segments": [segment.to_dict() for segment in self.segments],
            "rationale": [asdict(reason) for reason in self.rationale],
        }
        if not self.rationale_checked:
            record["rationale_checked"] = False
        if self.warnings:
            record["warnings"] = list(self.warnings)
        if not self.complete:
            record["complete"] = False
        details = {
            "reason": self.reason,
            "condition": self.condition,
            "threshold": self.threshold,
            "real_threshold": self.real_threshold,
            "channels": [channel.to_dict() for channel in self.channels] or None,
            "version": self.version,
            "model": self.model,
        }
        return cast(SuccessRecord, record | _drop_none_values(details))


def _drop_none_values(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}
