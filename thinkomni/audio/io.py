"""Audio decoding and encoding. All other modules use float32 samples at 16 kHz."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from thinkomni.audio.demuxing import TimedFrame
from thinkomni.audio.formats import MAX_CHANNELS as MAX_CHANNELS
from thinkomni.audio.formats import RAW_ENCODINGS as RAW_ENCODINGS
from thinkomni.audio.formats import RawFormat as RawFormat
from thinkomni.audio.recording import RecordingReader
from thinkomni.audio.resampling import SAMPLE_RATE as SAMPLE_RATE
from thinkomni.audio.resampling import Resampler as Resampler
from thinkomni.audio.resampling import build_frame
from thinkomni.audio.resampling import iter_array_blocks as iter_array_blocks
from thinkomni.audio.resampling import iter_chunk_blocks as iter_chunk_blocks
from thinkomni.audio.timeline import Track, TrackAligner, concatenate_blocks
from thinkomni.errors import AudioError, reraise_as

AudioSource = str | os.PathLike[str] | bytes | BinaryIO
WarningCallback = Callable[[str], None]


def get_source_name(source: AudioSource | np.ndarray) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "<audio>"


class DecodedBlocks(Iterator[np.ndarray]):
    """An iterator of [channels, samples] blocks that all have the channel count of the first.

    Channels that start later in the recording are mixed into the first. `unmixed_blocks` iterates over the same audio
    with a row for each of them, as `tracks` describes.
    """

    def __init__(self, unmixed_blocks: Iterator[np.ndarray], tracks: list[Track]) -> None:
        self.unmixed_blocks, self.tracks, self._row_count = unmixed_blocks, tracks, 0

    def __next__(self) -> np.ndarray:
        block = next(self.unmixed_blocks)
        self._row_count = self._row_count or len(block)
        if len(block) > self._row_count:
            block[0] = _downmix(block[[0, *range(self._row_count, len(block))]])
        return block[: self._row_count]


def decode_blocks(
    source: AudioSource,
    warn: WarningCallback | None = None,
    live: bool = False,
    name: str | None = None,
    raw_format: RawFormat | None = None,
) -> DecodedBlocks:
    """Decode all audio tracks of `source` incrementally, at their playback times, with silence in their gaps.

    Corrupt data raises AudioError, unless `warn` is set: then decoding continues, and `warn` is called if any audio
    was not decoded. With `live`, a pipe is decoded as data arrives, which not every container format supports.
    A source without a header is read as `raw_format`, or else by the convention for the suffix of `name`.
    """
    name = name or get_source_name(source)
    reader, aligner = RecordingReader(name, raw_format), TrackAligner(name)

    def iter_blocks() -> Iterator[np.ndarray]:
        for timed_frame in _iter_frames(reader, source, name, warn, live):
            yield from aligner.add_frame(timed_frame, reader.track_count)
        yield from aligner.flush()

    return DecodedBlocks(iter_blocks(), aligner.tracks)


def measure_duration(source: AudioSource) -> float:
    """Return the duration in seconds of the output of `decode_blocks`, without resampling."""
    end_s = max(iter_frame_end_times(source, get_source_name(source)), default=0)
    return round(SAMPLE_RATE * end_s) / SAMPLE_RATE


def iter_frame_end_times(
    source: AudioSource, name: str, warn: WarningCallback | None = None, raw_format: RawFormat | None = None
) -> Iterator[float]:
    """Yield the end of each decoded frame in seconds. The parameters are those of `decode_blocks`."""
    return (frame.end_s for frame in _iter_frames(RecordingReader(name, raw_format), source, name, warn))


def _iter_frames(
    reader: RecordingReader, source: AudioSource, name: str, warn: WarningCallback | None = None, live: bool = False
) -> Iterator[TimedFrame]:
    prefix = f"{name}: cannot be read as audio"
    with reraise_as(AudioError, prefix, av.FFmpegError, OSError, ValueError), open_source(source, not live) as file:
        yield from reader.iter_frames(file, _is_seekable(file))
    if reader.errors and not warn:
        raise AudioError(f"{prefix}: {reader.errors[0]}")
    warnings = reader.warnings + [f"part of the audio could not be decoded: {error}" for error in reader.errors]
    if warn and warnings:
        warn(warnings[0])  # one defect usually causes several warnings


@contextmanager
def open_source(source: AudioSource, seekable: bool = True) -> Iterator[BinaryIO]:
    """Open `source` for reading. With `seekable`, copy a pipe to a temporary file: an MP4 index can be at the end."""
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            # Unbuffered, so that a read from a named pipe returns the available bytes without waiting for more.
            source = stack.enter_context(Path(source).open("rb", buffering=0))
        elif isinstance(source, bytes | bytearray | memoryview):
            source = io.BytesIO(source)
        elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
            raise ValueError(f"source must be a path, bytes, binary file or NumPy array, got {type(source).__name__}")
        if seekable and not _is_seekable(source):
            temporary_file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, temporary_file)
            source = temporary_file
        if _is_seekable(source):
            source.seek(0)
        yield source


def _is_seekable(file: BinaryIO) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def read_audio(source: AudioSource, channel: int | None = None) -> np.ndarray:
    """Decode all of `source`, and return the zero-based `channel` or, by default, the downmix to mono."""
    decoded_blocks = decode_blocks(source)
    if not (blocks := list(decoded_blocks if channel is None else decoded_blocks.unmixed_blocks)):
        raise AudioError(f"{get_source_name(source)}: contains no samples")
    samples = concatenate_blocks(blocks)
    if channel is None:
        return _downmix(samples)
    if not 0 <= channel < len(samples):
        raise AudioError(f"{get_source_name(source)}: channel must be 0 to {len(samples) - 1}, got {channel}")
    return samples[channel].copy()


def _downmix(samples: np.ndarray) -> np.ndarray:
    # A channel of opposite polarity would cancel the first, so it is inverted.
    is_inverted = np.einsum("cs,s->c", samples, samples[0]) < 0
    return np.where(is_inverted[:, None], -samples, samples).mean(axis=0)


def write_audio(path: Path, samples: np.ndarray) -> None:
    """Write mono `samples` as 16-bit FLAC or WAV, depending on the suffix of `path`."""
    pcm = np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)
    path.write_bytes(encode_audio([pcm[None]], path.suffix[1:]))


def encode_audio(
    chunks: Iterable[np.ndarray],
    container_format: str,
    codec: str | None = None,
    sample_rate: int = SAMPLE_RATE,
    channel_bit_rate: int | None = None,
) -> bytes:
    """Encode 16 kHz `chunks` of shape [1 or 2, samples], int16 or float32, as a file at `sample_rate`."""
    chunks, file, position = iter(chunks), io.BytesIO(), 0
    first_chunk = next(chunks)
    layout = "stereo" if len(first_chunk) == 2 else "mono"
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec or container.default_audio_codec, rate=sample_rate, layout=layout)
        assert isinstance(stream, av.AudioStream)
        if channel_bit_rate:
            stream.codec_context.bit_rate = channel_bit_rate * len(first_chunk)
        for chunk in chain([first_chunk], chunks):
            sample_format = "s16p" if chunk.dtype == np.int16 else "fltp"
            frame = build_frame(np.ascontiguousarray(chunk), sample_format, layout, SAMPLE_RATE)
            frame.pts = position
            container.mux(stream.encode(frame))
            position += chunk.shape[1]
        container.mux(stream.encode(None))
    return file.getvalue()
