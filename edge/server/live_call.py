"""Screening of one live call, for every protocol: reads a `CallInput`, and yields the stream's events."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import suppress

from thinkomni.audio.io import Resampler
from thinkomni.edge.screening.pcm import PcmDecoder
from thinkomni.edge.screening.streaming import Event, StreamSession
from thinkomni.edge.server.call_input import CallInput

_STREAM_NAME = "<stream>"


class LiveCall:
    def __init__(self, call_input: CallInput, stream: StreamSession, executor: Executor, max_duration_s: float) -> None:
        self.input, self._stream, self._executor, self._max_duration_s = call_input, stream, executor, max_duration_s
        self._decoder = PcmDecoder(call_input.raw_format.encoding, call_input.raw_format.channel_count)
        self._resampler = Resampler(_STREAM_NAME)
        self._is_shutting_down = False

    async def iter_events(self) -> AsyncGenerator[Event]:
        """The last event is the result. Close the generator to cancel the call."""
        receiving = asyncio.create_task(self.input.receive_messages(self._stream.session.cancellation))
        try:
            while not self.input.is_exhausted:
                events = self._feed_audio(await self._read_audio())
                while event := await self._get_next_event(events):
                    yield event
            events = self._finish_stream()
            while event := await self._get_next_event(events):
                if event.result:
                    await self.input.confirm_end()
                yield event
        finally:
            receiving.cancel()
            self._stream.cancel()

    def request_shutdown(self) -> None:
        """End the call with a result for the audio that is already processed."""
        self._is_shutting_down = True
        self.input.interrupt()

    async def _read_audio(self) -> bytes:
        if self._is_shutting_down:
            self.input.truncate("to shut down", discards_buffer=True)
        elif self._stream.session.splitter.duration > self._max_duration_s:
            self.input.truncate(f"at the limit of {self._max_duration_s:g} s", discards_buffer=True)
        else:
            with suppress(TimeoutError):
                # This many bytes are at most 1 s of audio, which bounds the work between checks for a disconnect.
                return await self.input.read(self.input.raw_format.sample_rate)
            self.input.truncate("at the idle timeout")
        return b""

    def _feed_audio(self, data: bytes) -> Iterator[Event]:
        for block in self._resampler.resample_array(self._decoder.decode(data), self.input.raw_format.sample_rate):
            yield from self._stream.feed(block)

    def _finish_stream(self) -> Iterator[Event]:
        self._stream.session.warnings.extend(self.input.warnings)
        for block in self._resampler.flush():
            yield from self._stream.feed(block)
        yield from self._stream.finish(_STREAM_NAME)

    async def _get_next_event(self, events: Iterator[Event]) -> Event | None:
        """Advancing `events` runs inference, so it is done outside the event loop."""

        def advance_events() -> Event | None:
            with suppress(CancelledError):  # caused by a failure of the input, which is raised instead
                return next(events, None)
            return None

        event = await asyncio.get_running_loop().run_in_executor(self._executor, advance_events)
        self.input.raise_if_failed()
        return event
