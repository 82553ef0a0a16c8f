"""The public Python API."""

import copy
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Self, cast

import numpy as np

from thinkomni.audio import io as audio_io
from thinkomni.edge.engine import Engine
from thinkomni.edge.screening.session import ProgressCallback, ScreeningSession
from thinkomni.edge.screening.streaming import Event, StreamSession, throttle_to_real_time
from thinkomni.edge.screening.vad import detect_speech
from thinkomni.edge.screening.window_encoding import SpeechWindow, encode_windows
from thinkomni.edge.screening.windowing import WindowSplitter
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.inference.decision import Judge
from thinkomni.result import Result

logger = logging.getLogger(__name__)

AudioInput = audio_io.AudioSource | np.ndarray


class Detector:
    """A loaded model. Thread-safe.

    `bundle` is the directory of a bundle or checkpoint, or None for the packaged model. `threshold` overrides the
    model's minimum score for a forged recording or a stream alert, in every channel condition.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        threshold: float | None = None,
        threads: int | None = None,
    ) -> None:
        self.engine = _override_threshold(open_engine(bundle, device, threads), threshold)

    @classmethod
    def from_engine(cls, engine: Engine, threshold: float | None = None) -> Self:
        detector = cls.__new__(cls)
        detector.engine = _override_threshold(engine, threshold)
        return detector

    def screen(
        self,
        source: AudioInput,
        sample_rate: int | None = None,
        mode: str | None = None,
        judge: Judge = "both",
        *,
        name: str | None = None,
        progress: ProgressCallback | None = None,
        raw_format: audio_io.RawFormat | None = None,
        channels: Sequence[int] | None = None,
    ) -> Result:
        """Screen a path, bytes, a binary file or an array. Only an array needs `sample_rate`.

        `judge` is "frames" to use only the frame head, or "thinker" to use only the Thinker, on every window.
        `raw_format` describes a file without a header. `channels` restricts screening to those zero-based channels.
        """
        session = ScreeningSession(self.engine, mode, judge, channels)
        name = name or audio_io.get_source_name(source)
        blocks = _iter_blocks(source, sample_rate, session.warnings.append, name, raw_format=raw_format)
        return session.run(name, blocks, progress)

    def stream(
        self,
        source: AudioInput | Iterable[np.ndarray],
        sample_rate: int | None = None,
        mode: str | None = None,
        *,
        name: str | None = None,
        realtime: bool = False,
        stop: threading.Event | None = None,
        raw_format: audio_io.RawFormat | None = None,
        channels: Sequence[int] | None = None,
    ) -> Iterator[Event]:
        """Yield events as forged spans start and end. The last event has the result that `screen` would return.

        `source` may also be an iterable of [samples] or [samples, channels] arrays. `realtime` limits reading to
        playback speed. Setting `stop` ends the input.
        """
        stream = StreamSession(self.engine, mode, channels)
        if isinstance(source, str | bytes | os.PathLike | np.ndarray) or hasattr(source, "read"):
            recording = cast(AudioInput, source)
            name = name or audio_io.get_source_name(recording)
            blocks = _iter_blocks(recording, sample_rate, stream.session.warnings.append, name, True, raw_format)
        else:
            name = name or "<audio>"
            blocks = audio_io.iter_chunk_blocks(source, sample_rate, name)
        blocks = takewhile(lambda _: not (stop and stop.is_set()), stream.session.splitter.bind_tracks(blocks))
        return stream.process_stream(name, throttle_to_real_time(blocks) if realtime else blocks)

    def warm_up(self, mode: str | None = None) -> None:
        """Load the components that `mode` needs, which are otherwise loaded on first use."""
        noise = np.random.default_rng(0).normal(0, 0.1, audio_io.SAMPLE_RATE).astype(np.float32)
        detect_speech(noise)
        window = self.engine.encode_window(noise)
        if self.engine.resolve_mode(mode) != "scan":
            self.engine.run_thinker(window, explain=not self.engine.profile.supports_verdict_mode)

    def windows(self, source: AudioInput, sample_rate: int | None = None) -> Iterator[SpeechWindow]:
        """Yield each speech window that `screen` would classify, with its `start`, `channel` and `track`.

        The warnings that `screen` would return, such as for a truncated file, are logged.
        """
        name = audio_io.get_source_name(source)
        blocks = _iter_blocks(source, sample_rate, lambda text: logger.warning("warning: %s: %s", name, text), name)
        yield from encode_windows(self.engine, WindowSplitter(self.engine.profile.window_s).split(blocks))


def _iter_blocks(
    source: AudioInput,
    sample_rate: int | None,
    warn: audio_io.WarningCallback,
    name: str,
    live: bool = False,
    raw_format: audio_io.RawFormat | None = None,
) -> Iterator[np.ndarray]:
    if isinstance(source, np.ndarray):
        return audio_io.iter_array_blocks(source, sample_rate, name)
    return audio_io.decode_blocks(source, warn, live, name, raw_format)


def _override_threshold(engine: Engine, threshold: float | None) -> Engine:
    if threshold is None:
        return engine
    if not 0 <= threshold <= 1:
        raise ModelError(f"threshold must be from 0 to 1, got {threshold}")
    engine, calibration = copy.copy(engine), engine.calibration
    rules = {judge: rule.override_threshold(threshold) for judge, rule in calibration.rules.items()}
    engine.calibration = calibration.model_copy(update={"rules": rules, "alert_threshold": None})
    return engine
