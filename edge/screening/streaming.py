"""Streaming: incremental scans of the latest audio raise alerts, and the regular windows build the final result."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.edge.engine import Engine
from thinkomni.edge.pooling import WindowResult
from thinkomni.edge.screening.session import ScreeningSession
from thinkomni.edge.screening.window_encoding import encode_speech
from thinkomni.edge.screening.windowing import AudioWindow
from thinkomni.inference.decision import MIN_SPAN_S
from thinkomni.result import Result, ResultLabel, Segment
from thinkomni.text.answer import Reason

SCAN_INTERVAL_S, SCAN_WINDOW_S = 0.64, 2.56
MAX_LAG_S = 1.0  # above this lag, the stream warns and skips incremental scans until the lag is zero

_SCAN_INTERVAL_SAMPLES = round(SCAN_INTERVAL_S * SAMPLE_RATE)
_CLOSE_DELAY_S = 0.3
_WARNING_BACKLOG, _BLOCKING_BACKLOG = 8, 128  # in windows queued for the Thinker


@dataclass(frozen=True)
class Event:
    kind: Literal["open", "close", "verdict", "behind", "result"]
    at: float  # seconds of audio read so far
    alert: int | None = None  # the ID shared by an `open` event and its `close` event
    span: Segment | None = None  # the alert's span so far, or the window of a `verdict`
    label: ResultLabel | None = None
    rationale: tuple[Reason, ...] = ()
    rationale_checked: bool = True
    warning: str | None = None
    result: Result | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `thinkomni stream` prints."""
        record: dict[str, Any] = {"event": self.kind, "at": self.at}
        record |= {key: value for key in ("alert", "label", "warning") if (value := getattr(self, key))}
        if self.rationale:
            record |= {"rationale": list(map(asdict, self.rationale)), "rationale_checked": self.rationale_checked}
        payload = self.span or self.result
        return {**record, **payload.to_dict()} if payload else record


@dataclass
class _Alert:
    id: int
    span: Segment
    is_open: bool = True

    def is_adjacent(self, span: Segment) -> bool:
        is_same_channel = span.track == self.span.track and (
            span.channel is None or self.span.channel in (span.channel, None)
        )
        return is_same_channel and span.start <= self.span.end + MIN_SPAN_S and self.span.start <= span.end + MIN_SPAN_S


class AlertTracker:
    """Merges the spans of overlapping scans into one `open` event and one `close` event per forgery."""

    def __init__(self, min_score: float = 0.0) -> None:
        self._min_score = min_score
        self._alerts: deque[_Alert] = deque(maxlen=1024)

    def add_spans(self, result: WindowResult, elapsed_s: float) -> Iterator[Event]:
        score = result.classification.probability
        for start, end in result.spans:
            span = Segment(start, end, score, result.channel, result.track)
            adjacent = self._find_adjacent(span)
            if adjacent and adjacent.is_open:
                span = adjacent.span
                adjacent.span = replace(
                    span, start=min(span.start, start), end=max(span.end, end), score=max(span.score, score)
                )
            elif score >= self._min_score and (not adjacent or end > adjacent.span.end + _CLOSE_DELAY_S):
                span = replace(span, start=max(start, adjacent.span.end) if adjacent else start)
                yield self._open_alert(span, elapsed_s)

    def add_missing_segments(self, segments: Iterable[Segment], elapsed_s: float) -> list[Event]:
        """Open an alert for each of `segments` that has none."""
        return [self._open_alert(segment, elapsed_s) for segment in segments if not self._find_adjacent(segment)]

    def close_alerts(self, ended_before_s: float, elapsed_s: float) -> Iterator[Event]:
        for alert in self._alerts:
            if alert.is_open and alert.span.end < ended_before_s:
                alert.is_open = False
                yield Event("close", elapsed_s, alert.id, alert.span)

    def _find_adjacent(self, span: Segment) -> _Alert | None:
        return next((alert for alert in reversed(self._alerts) if alert.is_adjacent(span)), None)

    def _open_alert(self, span: Segment, elapsed_s: float) -> Event:
        self._alerts.append(_Alert(self._alerts[-1].id + 1 if self._alerts else 1, span))
        return Event("open", elapsed_s, self._alerts[-1].id, span)


class StreamSession:
    """The state of one stream. Call `feed` with each [channels, samples] block, and then `finish` or `cancel`."""

    def __init__(self, engine: Engine, mode: str | None = None, channels: Sequence[int] | None = None) -> None:
        self.session = ScreeningSession(engine, mode, channels=channels)
        self._engine, self._splitter = engine, self.session.splitter
        # This threshold is calibrated on the frame head's scores, so with it the Thinker's verdicts raise no alerts.
        self._alert_threshold = engine.calibration.alert_threshold
        self.alerts, self.max_lag_s = AlertTracker(self._alert_threshold or 0.0), MAX_LAG_S
        self._executor = ThreadPoolExecutor(1, "thinker")
        self._backlog: deque[tuple[Future[tuple[WindowResult, tuple[Reason, ...]]], float]] = deque()  # with end times
        self._lag_s = 0.0
        self._is_lagging = self._is_backlogged = False

    def process_stream(self, name: str, blocks: Iterable[np.ndarray]) -> Iterator[Event]:
        try:
            for block in blocks:
                yield from self.feed(block)
            yield from self.finish(name)
        finally:
            self.cancel()

    def feed(self, block: np.ndarray) -> Iterator[Event]:
        first_scan = _SCAN_INTERVAL_SAMPLES - self._splitter.sample_count % _SCAN_INTERVAL_SAMPLES
        scan_offsets = range(first_scan, block.shape[1], _SCAN_INTERVAL_SAMPLES)
        for chunk in np.split(block, scan_offsets, axis=1) if block.size else ():
            start_time = time.monotonic()
            events = list(self._process_chunk(chunk))
            # Lag is processing time minus audio duration, so time spent waiting for input is excluded.
            self._lag_s = max(self._lag_s + time.monotonic() - start_time - chunk.shape[1] / SAMPLE_RATE, 0.0)
            yield from events
            yield from self._emit_lag_warnings()

    def finish(self, name: str) -> Iterator[Event]:
        yield from self._scan_windows(self._splitter.flush())
        yield from self._collect_verdicts(max_backlog=0)
        yield from self.alerts.close_alerts(np.inf, self._splitter.duration)
        result = self.session.build_result(name)
        if self._alert_threshold is not None:  # a forged recording may have no window that reaches it
            yield from self.alerts.add_missing_segments(result.segments, result.duration)
            yield from self.alerts.close_alerts(np.inf, result.duration)
        yield Event("result", result.duration, result=result)

    def cancel(self) -> None:
        self.session.cancellation.set()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _process_chunk(self, chunk: np.ndarray) -> Iterator[Event]:
        yield from self._scan_windows(self._splitter.feed(chunk))
        is_scan_due = not self._splitter.sample_count % _SCAN_INTERVAL_SAMPLES
        if is_scan_due and self._engine.profile.has_frame_head and not self._is_lagging:
            yield from self._scan_windows(self._splitter.get_trailing_window(SCAN_WINDOW_S), is_incremental=True)
        yield from self._collect_verdicts(_BLOCKING_BACKLOG)

    def _scan_windows(self, audio_windows: Iterable[AudioWindow], is_incremental: bool = False) -> Iterator[Event]:
        """Open and close alerts. An incremental scan is excluded from the final result and skips the Thinker."""
        for audio_window in audio_windows:
            for window in encode_speech(self._engine, audio_window):
                if not is_incremental and not self.session.scan_window(window):
                    future = self._executor.submit(self.session.run_thinker, window)
                    self._backlog.append((future, round(window.start + window.window.duration, 7)))
                if self._engine.profile.has_frame_head:
                    result = self.session.to_window_result(window, self._engine.classify_frames(window.window))
                    yield from self.alerts.add_spans(result, self._splitter.duration)
            end_s = (audio_window.start_sample + audio_window.samples.shape[1]) / SAMPLE_RATE
            yield from self.alerts.close_alerts(end_s - _CLOSE_DELAY_S, self._splitter.duration)

    def _collect_verdicts(self, max_backlog: int) -> Iterator[Event]:
        """Yield the Thinker's completed results in order, blocking while more than `max_backlog` are pending."""
        elapsed_s, is_checked = self._splitter.duration, self._engine.profile.rationale == "measured"
        while self._backlog and (self._backlog[0][0].done() or len(self._backlog) > max_backlog):
            future, end_s = self._backlog.popleft()
            result, rationale = future.result()
            if self._alert_threshold is None:
                yield from self.alerts.add_spans(result, elapsed_s)
            span = Segment(result.start, end_s, result.classification.probability, result.channel, result.track)
            label: ResultLabel = result.classification.label
            if result.classification.is_inconclusive:
                label = "inconclusive"
            yield Event("verdict", elapsed_s, None, span, label, rationale, is_checked)

    def _emit_lag_warnings(self) -> Iterator[Event]:
        is_lagging = self._lag_s > (0 if self._is_lagging else self.max_lag_s)
        is_backlogged = len(self._backlog) > (0 if self._is_backlogged else _WARNING_BACKLOG)
        if is_lagging and not self._is_lagging:
            warning = f"the scan is {self._lag_s:.1f} s behind its input, so alerts will be delayed"
            yield Event("behind", self._splitter.duration, warning=warning)
        if is_backlogged and not self._is_backlogged:
            warning = f"{len(self._backlog)} windows are queued for the Thinker, so verdicts will be delayed"
            yield Event("behind", self._splitter.duration, warning=warning)
        self._is_lagging, self._is_backlogged = is_lagging, is_backlogged


def throttle_to_real_time(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield `blocks` in chunks of 40 ms, at no more than playback speed."""
    deadline, chunk_size = time.monotonic(), SAMPLE_RATE // 25
    for block in blocks:
        for chunk in np.split(block, range(chunk_size, block.shape[1], chunk_size), axis=1):
            deadline += chunk.shape[1] / SAMPLE_RATE
            time.sleep(max(deadline - time.monotonic(), 0))
            yield chunk
