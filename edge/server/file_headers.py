"""Validation of the first bytes of a WebSocket stream, which must be raw samples in the format of its query."""

import io

from thinkomni.audio.byte_ranges import FileRange
from thinkomni.audio.containers import PROBE_BYTES, is_self_describing, read_wav_header
from thinkomni.audio.formats import RawFormat
from thinkomni.audio.signatures import identify_format
from thinkomni.errors import AudioError

PROTOCOL_HINT = "send raw samples as binary messages, and then the text message 'end'"
_WAV_SIGNATURE_BYTES = 12
_MAX_WAV_HEADER_BYTES = 1 << 16


class HeaderFilter:
    """Removes a WAV header that matches `raw_format`, and raises AudioError for any other file format."""

    def __init__(self, raw_format: RawFormat) -> None:
        self._raw_format = raw_format
        self._pending: bytes | None = b""  # None after the start of the samples
        self._first_samples, self._probed_count = b"", 0

    def extract_samples(self, data: bytes, is_last: bool = False) -> bytes:
        """Return the samples in `data`. Only bytes that may be a WAV header are withheld until a later call."""
        if self._pending is not None:
            data = self._remove_wav_header(self._pending + data, is_last)
        if self._probed_count < PROBE_BYTES:
            self._first_samples += data[: PROBE_BYTES - len(self._first_samples)]
            # Probing only when the size has doubled bounds the work for small messages.
            if is_last or len(self._first_samples) >= min(2 * self._probed_count, PROBE_BYTES):
                self._probed_count = len(self._first_samples)
                if is_self_describing(self._first_samples):
                    raise AudioError(
                        f"the stream starts with the file header {self._first_samples[:8]!r}; {PROTOCOL_HINT}"
                    )
        return data

    def _remove_wav_header(self, data: bytes, is_last: bool) -> bytes:
        self._pending = None
        if header := read_wav_header(FileRange(io.BytesIO(data), 0, len(data))):
            actual = (header.encoding, header.sample_rate, header.channel_count)
            expected = (self._raw_format.encoding, self._raw_format.sample_rate, self._raw_format.channel_count)
            if header.data_start <= len(data):
                if actual != expected:
                    template = "encoding={}, rate={}, channels={}"
                    raise AudioError(
                        f"the WAV header has {template.format(*actual)}, but the query has {template.format(*expected)}"
                    )
                return data[header.data_start :]
        may_be_wav = b"RIFF".startswith(data[:4]) and (
            len(data) < _WAV_SIGNATURE_BYTES or identify_format(data) == "wav"
        )
        if may_be_wav and not is_last and len(data) < _MAX_WAV_HEADER_BYTES:
            self._pending = data
            return b""
        return data
