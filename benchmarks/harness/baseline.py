"""The baseline: the unquantised model, decoded by stock transformers `generate`."""

import threading
import time
import timeit
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2_5OmniThinkerForConditionalGeneration

from thinkomni.benchmarks.harness.replay import Replay
from thinkomni.edge.generation import GenerationRequest
from thinkomni.inference.prompt import Prompt
from thinkomni.model.devices import select_dtype
from thinkomni.model.network import ThinkOmni
from thinkomni.model.omni import build_thinker_config
from thinkomni.profile import Profile
from thinkomni.text.answer import Answer
from thinkomni.text.grammar import Grammar

_BATCH_TIMEOUT_S = 5.0  # reached only if a clip with a long pause makes the number of windows uneven


def select_fastest_dtype(profile: Profile, device: str) -> torch.dtype:
    """float16 on CUDA. On a CPU, the type that fits and is fastest at a prefill and a decode of this width."""
    widest_dtype = select_dtype(profile, device)
    if device == "cuda":
        return widest_dtype

    def measure_seconds(dtype: torch.dtype) -> float:
        width = profile.decoder["hidden_size"]
        layer = torch.nn.Linear(width, profile.decoder["intermediate_size"], bias=False, dtype=dtype)
        inputs = torch.randn(32, width, dtype=dtype)
        return min(timeit.repeat(lambda: [layer(rows) for rows in (inputs, *inputs.split(1))], number=1, repeat=3))

    with torch.inference_mode():
        return min({widest_dtype, torch.bfloat16, torch.float16}, key=measure_seconds)


def _build_stock_thinker(model: ThinkOmni) -> Any:
    """Wrap the decoder and head of `model` in transformers' Thinker class, whose `generate` accepts embeddings."""
    with init_empty_weights():
        thinker: Any = Qwen2_5OmniThinkerForConditionalGeneration(build_thinker_config(model.profile))
    del thinker.model.audio_tower, thinker.model.visual
    thinker.model.language_model, thinker.lm_head = model.decoder, model.lm_head
    return thinker.eval()


class StockThinker:
    """Replays given answers, so that lengths equal the bundle's. Concurrent requests form one left-padded batch."""

    def __init__(self, model: ThinkOmni, tokenizer: Tokenizer) -> None:
        self.batch_size = 1
        self._model, self._stock = model, _build_stock_thinker(model)
        self._prompt = Prompt(model.profile, tokenizer, model.profile.has_image)
        self._label_tokens = list(Grammar(model.profile, tokenizer).label_tokens)
        self._queue: SimpleQueue[tuple[GenerationRequest, Replay, Future[np.ndarray]]] = SimpleQueue()
        self._lock = threading.Lock()

    def generate(self, request: GenerationRequest, replay: Replay) -> Answer:
        self._queue.put((request, replay, future := Future[np.ndarray]()))
        with self._lock:  # the thread that acquires the lock runs the batch
            while not future.done():
                batch = [self._queue.get()]
                with suppress(Empty):
                    while len(batch) < self.batch_size:
                        batch.append(self._queue.get(timeout=_BATCH_TIMEOUT_S))
                requests, replays, futures = zip(*batch, strict=True)
                try:
                    for pending, label_logits in zip(futures, self._generate_batch(requests, replays), strict=True):
                        pending.set_result(label_logits)
                except Exception as error:
                    for pending in futures:
                        pending.set_exception(error)
        return Answer(request.select_label(future.result()))

    @torch.inference_mode()
    def _generate_batch(self, requests: Sequence[GenerationRequest], replays: Sequence[Replay]) -> np.ndarray:
        """Return the label logits of each request's first step."""
        device, prompts, label_logits = self._model.lm_head.weight.device, [], []
        for request, replay in zip(requests, replays, strict=True):
            audio, image = (torch.tensor(tokens, device=device) for tokens in (request.audio, request.image))
            prompts.append(self._model.embed_sequence(self._prompt, audio, image, [])[0])
            replay.prompt_length = len(prompts[-1])
        masks = [torch.ones(len(prompt), dtype=torch.long, device=device) for prompt in prompts]
        forced = pad_sequence([torch.tensor(replay.tokens) for replay in replays], batch_first=True).to(device)
        pass_end_times: list[float] = []

        def force_tokens(generated: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if not generated.shape[1]:
                label_logits.append(scores[:, self._label_tokens].float().cpu().numpy())  # also waits for the device
            pass_end_times.append(time.perf_counter())
            return scores.scatter_(1, forced[:, generated.shape[1], None], torch.inf)

        generated = self._stock.generate(
            inputs_embeds=pad_sequence(prompts, batch_first=True, padding_side="left"),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
            max_new_tokens=forced.shape[1],
            do_sample=False,
            logits_processor=[force_tokens],
        )
        assert torch.equal(generated, forced)
        for replay in replays:
            replay.pass_end_times = pass_end_times
        return label_logits[0]
