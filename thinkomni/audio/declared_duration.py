"""Compare the durations that labels declare with those of their recordings."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import av

from thinkomni.audio.containers import open_container
from thinkomni.audio.io import measure_duration
from thinkomni.errors import AudioError

_TOLERANCE_S = 1.0  # allows for durations in whole seconds
_OUTLIER_COUNT = 50


def check_duration(path: Path, declared_s: float) -> None:
    """Raise ValueError unless `declared_s` matches the header or the audio. Decoding reports an unreadable file."""
    with suppress(av.FFmpegError, OSError, ValueError), path.open("rb") as file, open_container(file) as container:
        if container.duration and abs(container.duration / av.time_base - declared_s) <= _TOLERANCE_S:
            return
    with suppress(AudioError):
        if abs((measured_s := measure_duration(path)) - declared_s) > _TOLERANCE_S:
            raise ValueError(
                f"duration is {declared_s:g} s, but {path} lasts {measured_s:.2f} s; correct the duration or omit it"
            )


def select_duration_outliers(paths: Sequence[Path], durations: Sequence[float]) -> list[int]:
    """Return the indices of the files with the lowest and the highest byte rates, without opening any of them."""
    byte_rates = {}
    for index, (path, duration) in enumerate(zip(paths, durations, strict=True)):
        with suppress(OSError, ValueError):
            if size := path.stat().st_size:  # a pipe has no size, and must not be opened
                byte_rates[index] = size / duration
    indices = sorted(byte_rates, key=byte_rates.__getitem__)
    return sorted({*indices[:_OUTLIER_COUNT], *indices[-_OUTLIER_COUNT:]})
