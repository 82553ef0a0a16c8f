"""Runs a model once over labelled recordings, as screening does, and rescores them under any calibration."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from thinkomni.audio.condition import Condition
from thinkomni.audio.io import decode_blocks
from thinkomni.audio.timeline import concatenate_blocks
from thinkomni.calibration.scores import Observation
from thinkomni.calibration.thresholds import ScoredRecording
from thinkomni.edge.engine import EncodedWindow, Engine
from thinkomni.edge.pooling import FULLY_FAKE_FRACTION, WindowResult, compute_window_weights, file_logit
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.screening.verdicts import ChannelKey, find_dominant_condition, group_by_channel
from thinkomni.edge.screening.window_encoding import SpeechWindow, encode_speech
from thinkomni.inference.decision import Calibration, Judge, sigmoid
from thinkomni.manifest import Clip
from thinkomni.text.answer import Label
from thinkomni.utils.intervals import clip_spans, get_total_duration

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SpooledWindow:
    """A window whose span is rescored later. Its samples are in a temporary file, since there may be hours of them."""

    window: EncodedWindow
    offset: int
    sample_count: int

    @classmethod
    def write(cls, window: EncodedWindow, spool: BinaryIO) -> "_SpooledWindow":
        offset = spool.seek(0, os.SEEK_END)
        spool.write(window.samples.astype(np.float32).tobytes())
        outputs = {"logits": window.acoustic_outputs["logits"]}
        return cls(replace(window, samples=np.zeros(0), acoustic_outputs=outputs), offset, len(window.samples))

    def read(self, spool: BinaryIO) -> EncodedWindow:
        spool.seek(self.offset)
        return replace(self.window, samples=np.frombuffer(spool.read(4 * self.sample_count), np.float32).copy())


@dataclass
class ObservedRecording:
    clip_index: int
    is_forged: bool
    duration: float
    channel_keys: list[ChannelKey]
    observations: dict[WindowResult, Observation]
    spooled_windows: dict[WindowResult, _SpooledWindow]

    def rescore_spans(self, engine: Engine, spool: BinaryIO) -> None:
        """The rule of the frame head selects the spans and scores them, so `engine` must have the fitted one."""
        for result, spooled in self.spooled_windows.items():
            span_logit = engine.rescore_span(spooled.read(spool))
            self.observations[result] = replace(self.observations[result], span_logit=span_logit)

    def compute_scores(self, calibration: Calibration, judge: Judge, may_skip: bool = False) -> list[ScoredRecording]:
        """With `may_skip`, a window for which `cascade` may skip the Thinker gets the worse of its two scores."""

        def compute_logit(observation: Observation) -> float:
            logit = observation.classify(calibration, judge).logit
            if (
                may_skip
                and (scan := observation.classify(calibration, "frames")).probability < calibration.clearly_real
            ):
                return (min if self.is_forged else max)(logit, scan.logit)
            return logit

        channel_scores = []
        for windows in group_by_channel(list(self.observations), self.channel_keys).values():
            logits = [compute_logit(self.observations[window]) for window in windows]
            score = float(sigmoid(file_logit(logits, compute_window_weights(windows))))
            channel_scores.append((find_dominant_condition(windows), score))
        return to_scored_recordings(self.clip_index, self.is_forged, self.duration, channel_scores)


def to_scored_recordings(
    clip_index: int, is_forged: bool, duration: float, channel_scores: Sequence[tuple[Condition, float]]
) -> list[ScoredRecording]:
    """Keep the highest channel score in each condition, since the most suspect channel decides a recording."""
    scores = dict(sorted(channel_scores))
    return [ScoredRecording(clip_index, is_forged, duration, *item) for item in scores.items()]


def read_blocks(clip: Clip, simulated_condition: str | None = None, seed: int = 0) -> Iterable[np.ndarray]:
    """Return the audio that `clip` labels. `simulated_condition` has keys of `CONDITIONS`, joined by "+"."""
    if clip.channel is not None:
        blocks = [clip.read_samples()[None]]
    else:
        decoded = decode_blocks(clip.audio, lambda text: logger.warning("warning: %s: %s", clip.audio, text))
        if not simulated_condition:
            return decoded
        blocks = list(decoded.unmixed_blocks)
    if not (simulated_condition and blocks):
        return blocks
    from thinkomni.data.channel import CONDITIONS

    rows = list(concatenate_blocks(blocks))
    for name in simulated_condition.split("+"):
        # All channels get the same seed, so that duplicates remain duplicates.
        rows = [CONDITIONS[name](row, np.random.default_rng(seed)) for row in rows]
    return [np.stack(rows).astype(np.float32)]


def observe_recording(
    engine: Engine, clip: Clip, clip_index: int, blocks: Iterable[np.ndarray], runs_thinker: bool, spool: BinaryIO
) -> ObservedRecording:
    """Run the encoders once per window. The Thinker generates no rationale, unless its label follows one."""
    session = ScreeningSession(engine, judge="thinker" if runs_thinker else "frames")
    observations, spooled_windows = {}, {}
    for speech_window, rescores_spans in _iter_windows(session, blocks):
        window, start = speech_window.window, speech_window.start
        spans = tuple(clip_spans(clip.segments, start, start + window.duration))
        is_mostly_forged = get_total_duration(spans) >= FULLY_FAKE_FRACTION * window.duration
        is_fully_fake = clip.label == "fake" or (is_mostly_forged and not speech_window.is_entire_recording)
        label: Label = "fake" if is_fully_fake else "partial" if spans else "real"
        if runs_thinker:
            prediction = engine.run_thinker(window, not engine.profile.supports_verdict_mode, "thinker")
        else:
            prediction = engine.classify_frames(window)
        result = session.to_window_result(speech_window, prediction)
        outputs = prediction.features, window.local_logits, prediction.spans if runs_thinker else ()
        observations[result] = Observation(label, spans, window.duration, *outputs, condition=window.condition)
        if rescores_spans and window.frame_logits is not None:
            spooled_windows[result] = _SpooledWindow.write(window, spool)
    if (is_forged := clip.label != "real") and len({(result.track, result.channel) for result in observations}) > 1:
        clip.read_samples()  # raises if the label may apply to only some of the channels
    duration, keys = session.splitter.duration, session.splitter.examined_channels
    return ObservedRecording(clip_index, is_forged, duration, keys, observations, spooled_windows)


def _iter_windows(session: ScreeningSession, blocks: Iterable[np.ndarray]) -> Iterator[tuple[SpeechWindow, bool]]:
    """Yield each window without its span logit, and whether screening would compute one."""
    for audio_window in session.splitter.split(blocks):
        for window in encode_speech(session.engine, replace(audio_window, rescores_spans=False)):
            yield window, audio_window.rescores_spans
