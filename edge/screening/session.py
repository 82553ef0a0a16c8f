"""Screening of one recording: selects the windows that the Thinker classifies and explains, and builds the result."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import get_args

import numpy as np

from thinkomni.audio.condition import DEFAULT_CONDITION
from thinkomni.edge.engine import EncodedWindow, Engine, WindowPrediction
from thinkomni.edge.pooling import WindowResult
from thinkomni.edge.screening.verdicts import Verdict, decide_recording
from thinkomni.edge.screening.window_encoding import SpeechWindow, encode_windows
from thinkomni.edge.screening.windowing import MIN_DURATION_S, AudioWindow, WindowSplitter
from thinkomni.errors import ModelError
from thinkomni.inference.decision import Judge, find_forged_spans, sigmoid
from thinkomni.result import ChannelResult, Result, Segment
from thinkomni.text.answer import Reason
from thinkomni.utils.intervals import FRAME_S, Span, find_runs, get_total_duration, merge_spans
from thinkomni.utils.iterables import prefetch_items

ProgressCallback = Callable[[float], object]  # called before each window with the seconds decoded; may raise to abort

# The number of highest-scoring windows that `cascade` explains, by whether the recording is forged.
_MAX_EXPLAINED = {True: 3, False: 1}
# Per recording. Each window retains its encoder outputs, and one thread cannot decode and encode audio for more.
_MAX_WINDOWS_IN_FLIGHT = 8


@dataclass
class _ThinkerResult:
    window_result: WindowResult
    window: SpeechWindow | None  # released once it can no longer be selected for explanation
    explanation: WindowPrediction | None = None


class ScreeningSession:
    """The state of one recording. One thread may call `scan_window` while another calls `run_thinker`."""

    def __init__(
        self, engine: Engine, mode: str | None = None, judge: Judge = "both", channels: Sequence[int] | None = None
    ) -> None:
        if judge not in get_args(Judge):
            raise ModelError(f"judge must be one of {', '.join(get_args(Judge))}, got {judge!r}")
        self.engine, self.mode = engine, engine.resolve_mode(mode)
        if not engine.profile.has_frame_head:
            if judge == "frames":
                raise ModelError("this model has no frame head, which judge='frames' requires")
            judge = "thinker"
        self.judge: Judge = "frames" if judge == "both" and self.mode == "scan" else judge
        self._rule = engine.calibration.rules[self.judge]
        self.threshold = self._rule.get_thresholds(DEFAULT_CONDITION).forged
        self.splitter = WindowSplitter(engine.profile.window_s, channels)
        self.warnings: list[str] = []
        self.cancellation = threading.Event()  # if set, the next window or forward pass raises `CancelledError`
        self._scan_results: list[WindowResult] = []
        self._thinker_results: list[_ThinkerResult] = []
        self._explanation_candidates: dict[bool, list[_ThinkerResult]] = {True: [], False: []}
        self._frame_scores: dict[tuple[int | None, int | None], list[tuple[float, np.ndarray]]] = defaultdict(list)

    @property
    def window_results(self) -> list[WindowResult]:
        """The windows that are classified so far. Another thread may read this during screening."""
        return self._scan_results + [result.window_result for result in self._thinker_results]

    def raise_if_cancelled(self) -> None:
        if self.cancellation.is_set():
            raise CancelledError

    def run(self, name: str, blocks: Iterable[np.ndarray], progress: ProgressCallback | None = None) -> Result:
        def iter_audio_windows() -> Iterator[AudioWindow]:
            for audio_window in self.splitter.split(blocks):
                self.raise_if_cancelled()
                if progress:
                    progress(self.splitter.duration)
                yield audio_window

        windows = encode_windows(self.engine, iter_audio_windows())
        self._run_thinker_concurrently(window for window in windows if not self.scan_window(window))
        return self.build_result(name)

    def scan_window(self, window: SpeechWindow) -> bool:
        """Return whether the frame head's classification is final. If not, pass `window` to `run_thinker`."""
        if (logits := window.window.frame_logits) is not None:
            self._frame_scores[window.track, window.channel].append((window.start, sigmoid(logits).astype(np.float32)))
        if self.judge == "thinker" or (self.judge == "both" and self.mode != "cascade"):
            return False
        classification = (prediction := self.engine.classify_frames(window.window)).classification
        # The frame head's rule has its own threshold, but a skipped window must also be below the result's.
        real_threshold = self._rule.get_thresholds(window.window.condition).real
        max_probability = min(real_threshold, self.engine.calibration.clearly_real)
        skips_thinker = classification.label == "real" and classification.probability < max_probability
        if is_final := self.judge == "frames" or skips_thinker:
            self._scan_results.append(self.to_window_result(window, prediction))
        return is_final

    def run_thinker(self, window: SpeechWindow) -> tuple[WindowResult, tuple[Reason, ...]]:
        """Classify one window of a stream. A forged one is explained now, as later windows' scores are unknown."""
        result = self._record_prediction(window, self._predict_window(window))
        if self.mode not in ("explain", "cascade") or result.window_result.classification.is_inconclusive:
            return result.window_result, ()
        if result.window_result.classification.label != "real" and not result.explanation:
            result.explanation = self._predict_window(window, explain=True)
        return result.window_result, result.explanation.rationale if result.explanation else ()

    def build_result(self, name: str) -> Result:
        duration, warnings, keys = self.splitter.duration, tuple(self.warnings), self.splitter.examined_channels
        result = Result(
            name,
            duration,
            "too_short" if duration < MIN_DURATION_S else "no_speech",
            None,
            warnings=warnings,
            complete=not warnings,
            threshold=self.threshold,
            real_threshold=self._rule.get_thresholds(DEFAULT_CONDITION).real,
            channels=tuple(ChannelResult(channel, "no_speech", None, track) for track, channel in keys),
            version=_get_package_version(),
            model=self.engine.fingerprint,
        )
        if not (window_results := self.window_results):
            return result
        verdict, channels = decide_recording(window_results, keys, self._rule, duration)
        explanations = self._explain_verdict(verdict)
        rationale = tuple(dict.fromkeys(reason for explanation in explanations for reason in explanation.rationale))
        channel_frames = {key: _merge_frame_scores(scores, duration) for key, scores in self._frame_scores.items()}
        return replace(
            result,
            label=verdict.label,
            score=verdict.score,
            segments=tuple(part for segment in verdict.segments for part in self._remove_gaps(segment)),
            rationale=rationale,
            frames=np.max(list(channel_frames.values()), axis=0) if channel_frames else None,
            channel_frames=channel_frames,
            claims=tuple(claim for explanation in explanations for claim in explanation.claims),
            rationale_checked=not rationale or self.engine.profile.rationale == "measured",
            reason=verdict.reason,
            condition=verdict.condition,
            threshold=verdict.thresholds.forged,
            real_threshold=verdict.thresholds.real,
            channels=channels,
        )

    def to_window_result(self, window: SpeechWindow, prediction: WindowPrediction) -> WindowResult:
        """Convert the spans of `prediction` to seconds from the start of the recording."""
        encoded, spans, classification = window.window, list(prediction.spans), prediction.classification
        speech_spans = _find_speech_spans(encoded)
        speech_s, forged_s = get_total_duration(speech_spans), get_total_duration(_intersect_spans(spans, speech_spans))
        if classification.label == "fake":
            # In a longer recording, a fake window may start or end with real speech, or contain a pause.
            if encoded.frame_logits is not None and self.judge != "thinker":
                spans = find_forged_spans(encoded.frame_logits, self.engine.calibration.frame_logit, encoded.duration)
                spans = [(spans[0][0], spans[-1][1])]
            spans = _intersect_spans(spans, speech_spans) or spans
        return WindowResult(
            classification,
            window.start,
            window.channel,
            _shift_spans(spans, window.start),
            speech_s,
            forged_s,
            window.track,
            _shift_spans(speech_spans, window.start),
            encoded.condition,
        )

    def _explain_verdict(self, verdict: Verdict) -> list[WindowPrediction]:
        supporting_windows = set(verdict.supporting_windows)
        selected = [result for result in self._thinker_results if result.window_result in supporting_windows]
        if self.mode != "explain":
            max_count = _MAX_EXPLAINED[verdict.label != "real"] if self.mode == "cascade" else 0
            selected = _sort_by_descending_logit(selected)[:max_count]
        selected.sort(key=lambda result: result.window_result.start)
        return list(filter(None, map(self._explain_window, selected)))

    def _remove_gaps(self, segment: Segment) -> list[Segment]:
        """Return the parts of `segment` in which its track has audio."""
        tracks = self.splitter.tracks if segment.track is None else [self.splitter.tracks[segment.track]]
        spans: list[Span] = []
        for track in tracks:
            edges = [segment.start, *chain.from_iterable(track.find_gaps(segment.start, segment.end)), segment.end]
            spans += zip(edges[::2], edges[1::2], strict=True)
        return [replace(segment, start=start, end=end) for start, end in merge_spans(spans)] or [segment]

    def _run_thinker_concurrently(self, windows: Iterable[SpeechWindow]) -> None:
        """Keep several windows in flight so that they share forward passes, and record them in order."""
        max_in_flight = min(self.engine.concurrency, _MAX_WINDOWS_IN_FLIGHT)
        with ThreadPoolExecutor(max_in_flight, "window") as pool:
            submitted = ((window, pool.submit(self._predict_window, window)) for window in windows)
            try:
                for window, future in prefetch_items(submitted, max_in_flight - 1):
                    self._record_prediction(window, future.result())
            except BaseException:
                self.cancellation.set()
                raise

    def _explains_immediately(self, window: SpeechWindow) -> bool:
        is_always_selected = self.mode == "explain" or (self.mode == "cascade" and window.is_entire_recording)
        return is_always_selected or not self.engine.profile.supports_verdict_mode

    def _predict_window(self, window: SpeechWindow, explain: bool = False) -> WindowPrediction:
        explain = explain or self._explains_immediately(window)
        return self.engine.run_thinker(window.window, explain, self.judge, window.start, self.cancellation)

    def _record_prediction(self, window: SpeechWindow, prediction: WindowPrediction) -> _ThinkerResult:
        explanation = prediction if self._explains_immediately(window) else None
        is_candidate = self.mode == "cascade" and not prediction.classification.is_inconclusive
        retained_window = window if is_candidate else None
        result = _ThinkerResult(self.to_window_result(window, prediction), retained_window, explanation)
        self._thinker_results.append(result)
        if not is_candidate:
            return result
        candidates = self._explanation_candidates[is_forged := prediction.classification.label != "real"]
        candidates[:] = _sort_by_descending_logit([*candidates, result])
        if len(candidates) > _MAX_EXPLAINED[is_forged]:
            candidates.pop().window = None
        return result

    def _explain_window(self, result: _ThinkerResult) -> WindowPrediction | None:
        if result.window and not result.explanation:
            result.explanation = self._predict_window(result.window, explain=True)
        return result.explanation


def _merge_frame_scores(window_scores: list[tuple[float, np.ndarray]], duration: float) -> np.ndarray:
    """Return each frame's maximum score over the windows, or 0 for a frame outside all of them."""
    merged = np.zeros(int(np.ceil(round(duration / FRAME_S, 6))), np.float32)
    for start, scores in window_scores:
        scores = np.pad(scores, (0, 2), mode="edge")  # the last frame ends up to 25 ms before the window does
        target = merged[round(start / FRAME_S) :][: len(scores)]
        np.maximum(target, scores[: len(target)], out=target)
    return merged


@cache
def _get_package_version() -> str:
    return version("thinkomni")


def _sort_by_descending_logit(results: list[_ThinkerResult]) -> list[_ThinkerResult]:
    return sorted(results, key=lambda result: -result.window_result.classification.logit)


def _find_speech_spans(window: EncodedWindow) -> list[Span]:
    if (mask := window.speech_mask) is None:
        return [(0.0, window.duration)]
    return [(start * FRAME_S, window.duration if end == len(mask) else end * FRAME_S) for start, end in find_runs(mask)]


def _shift_spans(spans: list[Span], offset_s: float) -> tuple[Span, ...]:
    return tuple((round(offset_s + start, 7), round(offset_s + end, 7)) for start, end in spans)


def _intersect_spans(spans: list[Span], other_spans: list[Span]) -> list[Span]:
    return merge_spans((max(start, other[0]), min(end, other[1])) for start, end in spans for other in other_spans)
