"""Calibration of the stream's alert threshold, by replaying the scans of long real recordings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from thinkomni.edge.engine import Engine
from thinkomni.edge.pooling import WindowResult
from thinkomni.edge.screening.streaming import AlertTracker, Event, StreamSession

DEFAULT_ALERTS_PER_HOUR = 6.0


class ScanLog(AlertTracker):
    """Records the calls that one stream makes, so that they can be replayed with any threshold."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[WindowResult | float] = []  # the first argument of `add_spans` or `close_alerts`
        self.duration = 0.0

    def add_spans(self, result: WindowResult, elapsed_s: float) -> Iterator[Event]:
        if result.spans:
            self.calls.append(result)
        return iter(())

    def close_alerts(self, ended_before_s: float, elapsed_s: float) -> Iterator[Event]:
        self.calls.append(ended_before_s)
        self.duration = elapsed_s
        return iter(())

    def count_alerts(self, threshold: float) -> int:
        tracker, alert_count = AlertTracker(threshold), 0
        for call in self.calls:
            events = tracker.add_spans(call, 0) if isinstance(call, WindowResult) else tracker.close_alerts(call, 0)
            alert_count += sum(event.kind == "open" for event in events)
        return alert_count


@dataclass(frozen=True)
class AlertFit:
    threshold: float
    alert_count: int  # on the calibration audio, at `threshold`
    duration: float  # of the calibration audio


def record_scans(engine: Engine, blocks: Iterable[np.ndarray]) -> ScanLog:
    stream = StreamSession(engine, "scan")
    # A stream that lags skips scans, which would make the threshold depend on the load of this machine.
    stream.alerts, stream.max_lag_s = (log := ScanLog()), math.inf
    list(stream.process_stream("", stream.session.splitter.bind_tracks(blocks)))
    return log


def fit_alert_threshold(logs: Sequence[ScanLog], alerts_per_hour: float) -> AlertFit:
    """Return the lowest threshold at which new real audio is expected to raise at most `alerts_per_hour` alerts."""
    duration = sum(log.duration for log in logs)
    # New audio of the same duration exceeds the k-th highest of these alerts k times on average.
    max_count = max(math.floor(round(alerts_per_hour * duration / 3600, 9)) - 1, 0)
    scores = {call.classification.probability for log in logs for call in log.calls if isinstance(call, WindowResult)}
    alert_count = 0
    for score in sorted(scores, reverse=True):
        if (next_count := sum(log.count_alerts(score) for log in logs)) > max_count:
            return AlertFit(min(math.nextafter(score, 1), 1.0), alert_count, duration)
        alert_count = next_count
    return AlertFit(0.0, alert_count, duration)
