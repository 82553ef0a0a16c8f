"""The Thinker: builds the prompt for each request and submits it to the scheduler."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from tokenizers import Tokenizer

from thinkomni.edge.generation import EmbeddedPrompt, Generation, GenerationRequest
from thinkomni.edge.scheduler import Scheduler
from thinkomni.inference.features import AUDIO_TOKENS_PER_SECOND
from thinkomni.inference.prompt import Prompt
from thinkomni.inference.protocols import PREFIX_SLOT, DecoderBackend, SequenceInput
from thinkomni.profile import Profile
from thinkomni.text.answer import Answer
from thinkomni.text.draft_table import DraftTable
from thinkomni.text.grammar import Grammar, get_max_answer_tokens


def get_cache_lengths(profile: Profile, tokenizer: Tokenizer) -> tuple[int, int]:
    """The length of the prompt's prefix, and that of the longest prompt and answer."""
    prompt = Prompt(profile, tokenizer, profile.has_image)
    audio_token_count = round(profile.window_s * AUDIO_TOKENS_PER_SECOND) + 1
    return len(prompt.prefix), prompt.build_positions(audio_token_count, get_max_answer_tokens(profile)).shape[1]


class Thinker:
    """Thread-safe. Concurrent requests are batched, up to the decoder's `slot_count`."""

    def __init__(
        self, decoder: DecoderBackend, profile: Profile, tokenizer: Tokenizer, draft_table: DraftTable
    ) -> None:
        self.decoder, self.draft_table, self.grammar = decoder, draft_table, Grammar(profile, tokenizer)
        self._prompt = prompt = Prompt(profile, tokenizer, profile.has_image)
        self._middle, self._suffix = decoder.embed(prompt.middle), decoder.embed(prompt.suffix)
        self._max_answer_tokens = get_max_answer_tokens(profile)
        self._scheduler = Scheduler(decoder)
        prefix, positions = decoder.embed(prompt.prefix), prompt.build_positions(0, 0)
        for start in range(0, len(prefix), decoder.max_row_count):
            rows = slice(start, min(start + decoder.max_row_count, len(prefix)))
            decoder.run_forward_pass([SequenceInput(PREFIX_SLOT, start, prefix[rows], positions[:, rows])])

    def submit(
        self, request: GenerationRequest, create_generation: Callable[..., Generation] = Generation
    ) -> Future[Answer]:
        """Cancelling the future frees the request's slot before the next pass."""
        prompt = EmbeddedPrompt(
            len(self._prompt.prefix),
            np.concatenate([request.audio, self._middle, request.image, self._suffix]),
            self._prompt.build_positions(len(request.audio), self._max_answer_tokens),
        )
        generation = create_generation(request, prompt, self.decoder, self.grammar, draft_table=self.draft_table)
        return self._scheduler.submit(generation)

    def generate(self, request: GenerationRequest) -> Answer:
        future = self.submit(request)
        try:
            return future.result()
        finally:
            future.cancel()  # on KeyboardInterrupt
