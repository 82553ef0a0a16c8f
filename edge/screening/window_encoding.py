"""Splits audio windows at long pauses, and runs the acoustic encoder on each speech region."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from thinkomni.audio.channels import find_distinct_channels
from thinkomni.audio.condition import measure_condition
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.edge.engine import EncodedWindow, Engine
from thinkomni.edge.screening.vad import MARGIN_S, detect_speech
from thinkomni.edge.screening.windowing import AudioWindow
from thinkomni.inference.features import ACOUSTIC_HOP
from thinkomni.utils.intervals import FRAME_S, Span, find_runs, to_frame_mask
from thinkomni.utils.iterables import prefetch_items

LONG_PAUSE_S = 1.0  # excludes the margin that voice activity detection adds around speech
_LONG_GAP_S = 0.5  # splitting at shorter gaps, as from packet loss, would leave regions too short to score
# Next to a pause with this fraction of the window's level, such as hold music, most of the margin is that sound too.
_LOUD_PAUSE_RATIO, _LOUD_PAUSE_MARGIN_FRAMES = 0.5, round(0.9 * MARGIN_S / FRAME_S)
_SEQUENTIAL_WINDOW_COUNT = 8  # concurrent runs load a second session, which a short recording does not repay
_NON_SPEECH_LOGIT = -8.0


@dataclass(frozen=True)
class SpeechWindow:
    start: float  # in seconds from the start of the recording
    window: EncodedWindow
    channel: int | None = None
    is_entire_recording: bool = False
    track: int | None = None


def encode_speech(engine: Engine, audio_window: AudioWindow) -> Iterator[SpeechWindow]:
    """Encode each speech region in each distinct channel of each track of `audio_window`."""
    uses_span_logit = any(engine.calibration.rules[judge].span_weight for judge in ("frames", "both"))
    for track in audio_window.tracks:
        channels = list(track.rows)
        for index, samples in find_distinct_channels(audio_window.samples[list(track.rows.values())]):
            channel = None if index is None and track.has_all_channels else channels[index or 0]
            regions = list(split_at_pauses(np.ascontiguousarray(samples), track.gaps))
            is_entire_recording = audio_window.is_entire_recording and len(regions) == 1
            for offset, region_samples, speech_mask in regions:
                window = _mask_non_speech(engine.encode_window(region_samples, speech_mask))
                window = replace(window, condition=measure_condition(region_samples))
                if audio_window.rescores_spans and uses_span_logit and window.frame_logits is not None:
                    window = replace(window, span_logit=engine.rescore_span(window))
                start_s = (audio_window.start_sample + offset) / SAMPLE_RATE
                yield SpeechWindow(start_s, window, channel, is_entire_recording, track.index)


def encode_windows(engine: Engine, audio_windows: Iterator[AudioWindow]) -> Iterator[SpeechWindow]:
    """Encode `audio_windows` concurrently, to use all cores during single-threaded steps, and yield them in order."""
    for audio_window in islice(audio_windows, _SEQUENTIAL_WINDOW_COUNT if engine.worker_count > 1 else None):
        yield from encode_speech(engine, audio_window)
    with ThreadPoolExecutor(engine.worker_count, "encoder") as pool:
        jobs = (encode_speech(engine, audio_window) for audio_window in audio_windows)
        futures: Iterator[Future[list[SpeechWindow]]] = (pool.submit(list, job) for job in jobs)
        for future in prefetch_items(futures, engine.worker_count):
            yield from future.result()


def split_at_pauses(samples: np.ndarray, gaps: list[Span]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the sample offset, samples and speech mask of each region between long pauses or `gaps`.

    The frame head scores each frame relative to its window, so speech next to music or silence would score as forged.
    """
    speech_mask = detect_speech(samples)
    gap_mask, retained_mask = to_frame_mask(gaps, len(speech_mask)), np.ones_like(speech_mask)
    speech_mask &= ~gap_mask
    for start, end in find_runs(~speech_mask):
        if (end - start) * FRAME_S >= LONG_PAUSE_S:
            is_loud = samples[start * ACOUSTIC_HOP : end * ACOUSTIC_HOP].std() > _LOUD_PAUSE_RATIO * samples.std()
            margin = _LOUD_PAUSE_MARGIN_FRAMES if is_loud else 0
            retained_mask[max(start - margin, 0) : end + margin] = False
    for start, end in find_runs(gap_mask):
        if (end - start) * FRAME_S >= _LONG_GAP_S or start == 0 or end == len(gap_mask):
            retained_mask[start:end] = False
    for start, end in find_runs(retained_mask):
        region = samples[start * ACOUSTIC_HOP : end * ACOUSTIC_HOP]
        # Run VAD again on the region alone: adjacent speech can cause false positives.
        if (region_mask := speech_mask if retained_mask.all() else detect_speech(region) & ~gap_mask[start:end]).any():
            yield start * ACOUSTIC_HOP, region, region_mask


def _mask_non_speech(window: EncodedWindow) -> EncodedWindow:
    """Cap the logits of non-speech frames, because the frame head is not trained on music or noise."""
    if window.frame_logits is None or window.speech_mask is None:
        return window
    logits = window.acoustic_outputs["logits"]
    speech_mask = np.pad(window.speech_mask, (0, len(logits)))[: len(logits)]
    logits = np.where(speech_mask[:, None], logits, np.minimum(logits, _NON_SPEECH_LOGIT))
    return replace(window, acoustic_outputs=window.acoustic_outputs | {"logits": logits}, speech_mask=speech_mask)
