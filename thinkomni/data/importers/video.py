"""Audio-visual corpora. Labels describe the audio only: forged video with unmodified speech is real."""

from typing import Any

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.data.importers.segment_labels import build_row
from thinkomni.manifest import parse_spans
from thinkomni.utils.parsing import parse_number

_AUDIO_IS_REAL = {"real": True, "visual_modified": True, "audio_modified": False, "both_modified": False}


def parse_lav_df(record: dict[str, Any]) -> dict[str, Any]:
    spans = parse_spans(record["fake_periods"]) if record["modify_audio"] else []
    # "duration" is the container's, which is about 0.13 s longer than the audio.
    duration = _get_audio_duration(record) if "audio_frames" in record else parse_number(record["duration"], "duration")
    row = build_row(spans, duration, is_real=not record["modify_audio"])
    return row | {"audio": record["file"], "split": record["split"]}


def parse_av_deepfake(record: dict[str, Any]) -> dict[str, Any] | None:
    """Return None for a video without speech. AV-Deepfake1M++ gives some of those a non-zero "audio_frames"."""
    if record["file"].startswith("silent_videos/") or record["audio_frames"] == 0:
        return None
    modify_type = record["modify_type"].replace("-", "_")
    if (is_real := _AUDIO_IS_REAL.get(modify_type)) is None:
        raise ValueError(f"modify_type {modify_type!r} is not one of {', '.join(_AUDIO_IS_REAL)}")
    row = build_row(parse_spans(record["audio_fake_segments"] or ()), _get_audio_duration(record), is_real)
    generator = None if is_real else record.get("audio_model")
    return row | {"audio": f"{record['split']}/{record['file']}", "split": record["split"], "generator": generator}


def _get_audio_duration(record: dict[str, Any]) -> float:
    return parse_number(record["audio_frames"], "audio_frames") / SAMPLE_RATE
