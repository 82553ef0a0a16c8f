"""Streaming capacity benchmark: plays concurrent calls in real time, each with forgeries at known times."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.benchmarks.scenarios.synthetic_calls import CallGenerator
from thinkomni.detector import Detector
from thinkomni.edge.screening.streaming import SCAN_INTERVAL_S, StreamSession, throttle_to_real_time
from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.utils.intervals import Span

FORGERY_INTERVAL_S = 20
_TOLERANCE_S = 0.2  # an alert that starts later than this after a forgery ends is false


def measure_streams(
    detector: Detector, clips: Sequence[Clip], stream_count: int, duration_s: float, mode: str | None, seed: int = 0
) -> dict[str, Any]:
    """The alert delay is the wall time from a forgery's start to its `open` event. It excludes missed forgeries."""
    if stream_count < 1 or duration_s < 6:
        raise DataError(f"stream_count must be >= 1 and duration_s >= 6, got {stream_count} and {duration_s:g}")
    generator, forgery_count = CallGenerator(clips, seed), max(int(duration_s // FORGERY_INTERVAL_S), 1)
    interval_s = duration_s / forgery_count
    intervals = [(interval_s * index + 1, interval_s * (index + 1) - 1) for index in range(forgery_count)]
    calls = [generator.make_real_call(duration_s) for _ in range(stream_count)]
    forged_spans = [[generator.insert_forgery(call, *interval) for interval in intervals] for call in calls]
    detector.warm_up(mode)

    def play_call(index: int) -> tuple[list[float], int, bool, int]:
        time.sleep(SCAN_INTERVAL_S * index / stream_count)  # stagger the calls, as in real traffic
        return _measure_call(StreamSession(detector.engine, mode), calls[index], forged_spans[index])

    with ThreadPoolExecutor(stream_count) as pool:
        call_metrics = list(pool.map(play_call, range(stream_count)))
    delays_by_call, false_alert_counts, lag_flags, verdict_counts = zip(*call_metrics, strict=True)
    window_counts = [max(sum(1 for _ in detector.windows(call, SAMPLE_RATE)), 1) for call in calls]
    delays = [delay for call_delays in delays_by_call for delay in call_delays]
    return {
        "streams": stream_count,
        "mode": detector.engine.resolve_mode(mode),
        "seconds": duration_s,
        "forgeries": forgery_count * stream_count,
        "alerted": len(delays),
        **{f"alert_delay_p{rank}_s": float(np.percentile(delays, rank)) if delays else None for rank in (50, 95, 99)},
        "false_alerts": sum(false_alert_counts),
        "streams_behind": sum(lag_flags),
        "escalated_share": float(np.mean(np.divide(verdict_counts, window_counts))),
    }


def _measure_call(stream: StreamSession, call: np.ndarray, spans: list[Span]) -> tuple[list[float], int, bool, int]:
    """Return the alert delays for `spans`, the false alert count, whether `stream` lagged, and its verdict count."""
    delays: dict[Span, float] = {}
    false_alert_count, has_lagged, verdict_count, start_time = 0, False, 0, time.monotonic()
    for event in stream.process_stream("call", throttle_to_real_time([call[None]])):
        has_lagged |= event.kind == "behind"
        verdict_count += event.kind == "verdict"
        if event.kind == "open" and (alert := event.span):
            hits = [(start, end) for start, end in spans if alert.end > start and alert.start < end + _TOLERANCE_S]
            false_alert_count += not hits
            for hit in hits:
                delays.setdefault(hit, time.monotonic() - start_time - hit[0])
    return list(delays.values()), false_alert_count, has_lagged, verdict_count
