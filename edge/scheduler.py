"""Continuous batching: concurrent requests share each forward pass, and join or leave between any two passes."""

import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from thinkomni.edge.generation import Generation
from thinkomni.inference.protocols import DecoderBackend, SequenceInput
from thinkomni.text.answer import Answer

# In a large batch every row costs the same arithmetic, and a draft this probable still saves more than it costs.
_MAX_DRAFT_THRESHOLD = 0.2


@dataclass(frozen=True)
class _Task:
    generation: Generation
    future: Future[Answer]
    """Stays pending until the answer is complete, so that `cancel` succeeds at any step."""

    def poll_finished(self) -> bool:
        cancellation = self.generation.request.cancellation
        if cancellation and cancellation.is_set():
            self.future.cancel()
        return self.future.done()

    def finish(self, result: Answer | BaseException) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        if isinstance(result, BaseException):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class Scheduler:
    """Runs all passes on one thread. Requests beyond the decoder's `slot_count` wait in the order of submission."""

    def __init__(self, decoder: DecoderBackend) -> None:
        self._decoder = decoder
        self._waiting: deque[_Task] = deque()
        self._active: dict[int, _Task] = {}
        self._executor = ThreadPoolExecutor(1, "scheduler")
        self._lock = threading.Lock()

    def submit(self, generation: Generation) -> Future[Answer]:
        task = _Task(generation, Future())
        with self._lock:
            self._waiting.append(task)
        self._executor.submit(self._run_until_idle)
        return task.future

    def _run_until_idle(self) -> None:
        while self._assign_slots():
            try:
                sequences = self._build_batch()
                outputs = self._decoder.run_forward_pass(sequences)
            except BaseException as error:  # a caller would otherwise wait forever
                for task in self._active.values():
                    task.finish(error)
                continue
            for sequence, output in zip(sequences, outputs, strict=True):
                task = self._active[sequence.slot]
                try:
                    if answer := task.generation.advance(output):
                        task.finish(answer)
                except BaseException as error:  # fails this request only
                    task.finish(error)

    def _assign_slots(self) -> bool:
        """Free the slots of finished and cancelled requests, and refill them. Return whether any slot is in use."""
        self._active = {slot: task for slot, task in self._active.items() if not task.poll_finished()}
        with self._lock:
            self._waiting = deque(task for task in self._waiting if not task.poll_finished())
            # Lowest first, because a back end may allocate a slot's memory on first use.
            for slot in range(self._decoder.slot_count):
                if self._waiting and slot not in self._active:
                    self._active[slot] = self._waiting.popleft()
        return bool(self._active)

    def _build_batch(self) -> list[SequenceInput]:
        """Serve the sequences with the fewest pending rows first, so that a prefill does not stall decoding."""
        decoder, sequences = self._decoder, []
        free_row_count, tree_size = decoder.max_row_count, decoder.max_draft_tokens + 1
        max_draft_count = decoder.max_output_count // len(self._active) - 1
        min_probability = min(decoder.draft_cost * len(self._active), _MAX_DRAFT_THRESHOLD)
        for slot, task in sorted(self._active.items(), key=lambda item: item[1].generation.pending_row_count):
            if free_row_count:
                # Tokens that the grammar forced take the rows of up to half the tree.
                draft_count = min(max(tree_size - task.generation.pending_row_count, tree_size // 2), max_draft_count)
                sequences.append(task.generation.build_input(slot, free_row_count, draft_count, min_probability))
                free_row_count -= sequences[-1].row_count
        return sequences
