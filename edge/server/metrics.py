"""The server's Prometheus metrics. No label value comes from a client, so the number of series is bounded."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from thinkomni.result import Result

_LATENCY_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SCORE_BUCKETS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("thinkomni_requests", "Uploads, by HTTP status", ["status"], registry=registry)
        self.route_requests = Counter(
            "thinkomni_route_requests", "Completed uploads and live calls", ["route", "status"], registry=registry
        )
        self.results = Counter("thinkomni_results", "Results, by label", ["label"], registry=registry)
        self.scores = Histogram(
            "thinkomni_score", "Scores of results", ["route"], buckets=_SCORE_BUCKETS, registry=registry
        )
        self.alerts = Counter("thinkomni_alerts", "Alerts opened in live calls", ["route"], registry=registry)
        self.audio_seconds = Counter("thinkomni_audio_seconds", "Duration of screened audio", registry=registry)
        self.in_flight = Gauge("thinkomni_in_flight", "Active uploads and streams", ["kind"], registry=registry)
        self.queue_depth = Gauge("thinkomni_queue_depth", "Items awaiting a worker", ["queue"], registry=registry)
        self.stream_lag = Gauge(
            "thinkomni_stream_lag_seconds", "Maximum unprocessed audio of an active live call", registry=registry
        )
        self.latency = Histogram(
            "thinkomni_request_seconds", "Upload latency", buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.webhook_events = Counter(
            "thinkomni_webhook_events", "Webhook events, by final outcome", ["outcome"], registry=registry
        )

    def record_result(self, result: Result, route: str) -> None:
        self.results.labels(result.label).inc()
        self.audio_seconds.inc(result.duration)
        if result.score is not None:
            self.scores.labels(route).observe(result.score)
