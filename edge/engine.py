"""Inference on one window of audio with a loaded model."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from thinkomni.audio.condition import DEFAULT_CONDITION, Condition
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.cues import Cues
from thinkomni.edge.decoding import Thinker
from thinkomni.edge.generation import GenerationRequest
from thinkomni.errors import ModelError
from thinkomni.inference import decision
from thinkomni.inference.decision import Calibration, Classification, Judge
from thinkomni.inference.encoding import encode_media_tokens, run_acoustic_encoder
from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import EncoderBackend
from thinkomni.profile import Mode, Profile
from thinkomni.text.answer import Answer, Label, Reason
from thinkomni.text.claims import check_claims, measure_cue_input
from thinkomni.utils.intervals import Span, merge_spans

_MIN_RESCORED_S, _MAX_RESCORED_FRACTION, _MAX_RESCORED_GAP_S = 1.0, 0.75, 0.5


@dataclass(frozen=True)
class EncodedWindow:
    """At most `profile.window_s` seconds of one channel, and the acoustic encoder's outputs for them."""

    samples: np.ndarray
    acoustic_outputs: Arrays
    speech_mask: np.ndarray | None = None  # one value per 20 ms frame; None if all frames are speech
    span_logit: float = 0.0  # from `Engine.rescore_span`; added to the window's logit with `span_weight`
    condition: Condition = DEFAULT_CONDITION  # selects the thresholds

    @property
    def duration(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @cached_property
    def cues(self) -> Cues:
        return Cues(self.samples)

    @property
    def frame_logits(self) -> np.ndarray | None:
        return self.acoustic_outputs["logits"][:, decision.FORGED] if "logits" in self.acoustic_outputs else None

    @property
    def local_logits(self) -> np.ndarray | None:
        return decision.get_local_logits(self.acoustic_outputs["logits"]) if "logits" in self.acoustic_outputs else None

    def build_features(self, label_logits: np.ndarray | None = None) -> np.ndarray:
        logits = self.acoustic_outputs.get("logits")
        speech_logits = logits if logits is None or self.speech_mask is None else logits[self.speech_mask]
        return decision.build_feature_vector(speech_logits, label_logits)


@dataclass(frozen=True)
class WindowPrediction:
    classification: Classification
    features: np.ndarray
    spans: tuple[Span, ...]  # in seconds from the start of the window
    rationale: tuple[Reason, ...] = ()
    claims: tuple[bool, ...] = ()  # whether each generated claim was confirmed


class Engine:
    """Thread-safe inference on one window. Concurrent calls share the Thinker's forward passes."""

    def __init__(
        self,
        profile: Profile,
        calibration: Calibration,
        encoders: EncoderBackend,
        open_thinker: Callable[[], Thinker],
        device: str,
        worker_count: int = 1,
        concurrency: int = 1,
    ) -> None:
        """`worker_count` is the number of threads that must encode windows to use all cores.

        `concurrency` is the number of windows that the back ends can batch, and that callers should keep in flight.
        """
        self.profile, self.calibration, self.encoders, self.device = profile, calibration, encoders, device
        self.fingerprint: str | None = None  # of the bundle or checkpoint; set by `open_engine`
        self.concurrency, self.worker_count = concurrency, worker_count
        # Copies of this engine share both, so the Thinker is loaded once.
        self._get_thinker, self._loading_lock = cache(open_thinker), threading.Lock()

    @property
    def thinker(self) -> Thinker:
        with self._loading_lock:
            return self._get_thinker()

    def resolve_mode(self, requested_mode: str | None) -> Mode:
        """Validate `requested_mode`. None selects `cascade` if the model supports it, and otherwise `explain`."""
        modes = self.profile.modes
        if (mode := requested_mode or ("cascade" if "cascade" in modes else "explain")) not in modes:
            raise ModelError(f"this model has no mode {mode!r}; it has {', '.join(modes)}")
        return modes[modes.index(mode)]

    def encode_window(self, samples: np.ndarray, speech_mask: np.ndarray | None = None) -> EncodedWindow:
        acoustic_outputs = run_acoustic_encoder(self.encoders, self.profile, samples)
        if not all(np.isfinite(output).all() for output in acoustic_outputs.values()):
            raise ModelError("the acoustic encoder's output is NaN or infinite; its weights may be corrupted")
        return EncodedWindow(samples, acoustic_outputs, speech_mask)

    def encode_media(self, window: EncodedWindow) -> tuple[np.ndarray, np.ndarray]:
        return encode_media_tokens(self.encoders, self.profile, window.samples, window.acoustic_outputs)

    def classify_frames(self, window: EncodedWindow) -> WindowPrediction:
        """Classify `window` with the frame head only."""
        if window.frame_logits is None:
            raise ModelError("this model has no frame head")
        features = window.build_features()
        classification = self.calibration.classify("frames", features, window.span_logit, window.condition)
        return WindowPrediction(classification, features, self._find_spans(window, classification.label))

    def rescore_span(self, window: EncodedWindow) -> float:
        """Span rescoring: re-encode the longest suspect span and return its logit, or 0 if none is suitable.

        A second speaker differs from the rest of the window as a forgery does, but scores as real in isolation.
        """
        classification = self.classify_frames(window).classification
        if classification.logit <= 0 or classification.is_fully_fake:
            return 0.0
        spans = merge_spans(self._find_spans(window, "partial"), gap=_MAX_RESCORED_GAP_S)
        start, end = max(spans, key=lambda span: span[1] - span[0])
        if not _MIN_RESCORED_S <= end - start <= _MAX_RESCORED_FRACTION * window.duration:
            return 0.0
        span_window = self.encode_window(window.samples[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)])
        return self.classify_frames(span_window).classification.logit

    def run_thinker(
        self,
        window: EncodedWindow,
        explain: bool,
        judge: Judge = "both",
        offset: float = 0.0,
        cancellation: threading.Event | None = None,
    ) -> WindowPrediction:
        """`offset` seconds are added to the rationale's times. Setting `cancellation` raises `CancelledError`."""
        judge = judge if self.profile.has_frame_head else "thinker"
        calibration, features = self.calibration, window.build_features()

        def select_label(label_logits: np.ndarray) -> Label:
            features[:] = window.build_features(label_logits)
            return calibration.classify(judge, features, window.span_logit, window.condition).label

        def locate_spans(answer: Answer) -> tuple[Span, ...]:
            is_from_thinker = judge == "thinker" or (judge == "both" and calibration.spans_from == "thinker")
            if is_from_thinker and answer.label == "partial" and answer.spans:
                return answer.spans
            return self._find_spans(window, answer.label)

        (audio, image), explain = self.encode_media(window), explain and self.profile.rationale != "none"
        measure_cues = None
        if explain and self.profile.has_cue_input:
            window.cues.compute_lazy_features()  # on the scheduler's thread, it would delay every other request
            measure_cues = partial(measure_cue_input, window.cues)
        request = GenerationRequest(
            audio, image, window.duration, explain, select_label, locate_spans, cancellation, measure_cues
        )
        answer = self.thinker.generate(request)
        spans = locate_spans(answer)
        rationale, claims = self._verify_rationale(answer.rationale, window, bool(spans), offset)
        classification = calibration.classify(judge, features, window.span_logit, window.condition)
        return WindowPrediction(classification, features, spans, rationale, claims)

    def _find_spans(self, window: EncodedWindow, label: Label) -> tuple[Span, ...]:
        if label == "real":
            return ()
        if label == "fake" or window.local_logits is None:
            return ((0.0, window.duration),)
        return tuple(decision.find_forged_spans(window.local_logits, self.calibration.frame_logit, window.duration))

    def _verify_rationale(
        self, rationale: tuple[Reason, ...], window: EncodedWindow, is_forged: bool, offset: float
    ) -> tuple[tuple[Reason, ...], tuple[bool, ...]]:
        """Retain the confirmed claims that agree with `is_forged`. Free text cannot be verified, so all is retained."""
        if self.profile.rationale != "measured" or not rationale:
            return rationale, ()
        checks = check_claims(rationale, window.cues, offset)
        reasons = tuple(check.reason for check in checks if check.confirmed and check.indicates_forgery == is_forged)
        return reasons, tuple(check.confirmed for check in checks)
