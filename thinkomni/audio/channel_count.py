"""Read a recording's channel count without decoding it."""

from contextlib import suppress
from pathlib import Path

import av

from thinkomni.audio.containers import open_container
from thinkomni.audio.io import decode_blocks
from thinkomni.errors import AudioError


def read_channel_count(path: Path) -> int | None:
    """Return the total over all audio tracks, or None if `path` is not a readable regular file."""
    if not path.is_file():
        return None
    with suppress(av.FFmpegError, OSError, ValueError), path.open("rb") as file, open_container(file) as container:
        if channel_count := sum(stream.codec_context.layout.nb_channels for stream in container.streams.audio):
            return channel_count
    with suppress(AudioError):  # a raw telephony file has no header
        return len(next(decode_blocks(path), ())) or None
    return None
