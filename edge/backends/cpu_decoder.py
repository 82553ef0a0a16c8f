"""The Thinker on a CPU: ONNX Runtime's MatMulNBits, with a KV cache that is updated in place."""

import math
import mmap
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from thinkomni.artifacts import bundle_layout
from thinkomni.edge.backends.embedding_tables import EmbeddingTables
from thinkomni.edge.backends.onnx_runtime import onnxruntime, open_session
from thinkomni.edge.backends.tuning_cache import load_or_measure
from thinkomni.inference.prompt import compute_rotary_angles
from thinkomni.inference.protocols import SHORTLIST_SIZE, SequenceInput, SequenceOutput, create_lazy_output
from thinkomni.profile import Profile
from thinkomni.utils.hashing import hash_file

# Prefill is chunked to bound the attention scores, of which there is one per head, new token and cache entry.
_MAX_ATTENTION_SCORES, _CHUNK_SIZE_RANGE = 1 << 23, (64, 256)
_MAX_CHAIN_ROWS = 8
# For a Thinker narrower than this, a measurement would add more to the start-up time than it could save.
_MIN_TIMED_WIDTH, _SMALL_MODEL_COSTS = 1024, tuple(1 + 0.2 * index for index in range(_MAX_CHAIN_ROWS))
_TIMING_ROUNDS = 2


class CpuDecoder(EmbeddingTables):
    slot_count = 1
    max_row_count = max_output_count = 1 << 20
    max_draft_tokens = _MAX_CHAIN_ROWS - 1
    draft_cost = 0.0  # see `chain_costs`
    chain_costs: Sequence[float] = _SMALL_MODEL_COSTS

    def __init__(self, directory: Path, profile: Profile, capacity: int, thread_count: int | None = None) -> None:
        super().__init__(directory)
        self._directory, self._profile, self._thread_count = directory, profile, thread_count
        shape = bundle_layout.DecoderShape.from_profile(profile)
        self.chunk_size = int(np.clip(_MAX_ATTENTION_SCORES // (shape.head_count * capacity), *_CHUNK_SIZE_RANGE))
        self._session = open_session(directory / bundle_layout.DECODER_GRAPH, thread_count)
        self._binding = self._session.io_binding()
        # Mapped pages use no memory until written. NumPy would allocate huge pages, which commit the whole cache.
        cache_shape = (shape.layer_count, 2, 1, shape.kv_head_count, capacity, shape.head_size)
        self._cache = np.frombuffer(mmap.mmap(-1, 4 * math.prod(cache_shape)), np.float32).reshape(cache_shape)
        # The attention operator looks up rotary angles by cache index, so row i has those of entry i's 3-D position.
        self._rotary_tables = np.zeros((2, capacity, shape.head_size // 2), np.float32)
        self._binding.bind_output("states")  # bound first, so that it is output 0
        for index, layer_cache in enumerate(self._cache):
            for kind, array in zip(("key", "value"), layer_cache, strict=True):
                buffer = onnxruntime.OrtValue.ortvalue_from_numpy(array)
                self._binding.bind_ortvalue_input(f"past.{index}.{kind}", buffer)
                self._binding.bind_ortvalue_output(f"present.{index}.{kind}", buffer)
        for name, array in zip(("cos", "sin"), self._rotary_tables, strict=True):
            self._binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))

    def tune_draft_length(self) -> None:
        """Set `chain_costs` from a measurement that is cached for this CPU and model. It overwrites the KV cache."""
        if self._profile.decoder["hidden_size"] < _MIN_TIMED_WIDTH:
            return
        import cpuinfo  # the import starts a subprocess

        graph_digest = hash_file(self._directory / bundle_layout.DECODER_GRAPH)
        key = [cpuinfo.get_cpu_info().get("brand_raw"), onnxruntime.__version__, self._thread_count, graph_digest]
        self.chain_costs = load_or_measure(key, self._measure_chain_costs)

    def _measure_chain_costs(self) -> list[float]:
        def time_pass(row_count: int) -> float:
            embeddings, positions = self.embed(range(row_count)), np.tile(np.arange(row_count), (3, 1))
            return timeit(lambda: self.compute_states(embeddings, positions, 0, row_count), number=1)

        times_s = np.min([[*map(time_pass, range(1, _MAX_CHAIN_ROWS + 1))] for _ in range(_TIMING_ROUNDS)], axis=0)
        return (np.maximum.accumulate(times_s) / times_s[0]).round(2).tolist()

    def run_forward_pass(self, sequences: Sequence[SequenceInput]) -> list[SequenceOutput]:
        """The prefix and the only slot share one cache, in which an accepted draft is already at its index."""
        (sequence,) = sequences
        output_count = 1 + len(sequence.drafts.tokens)
        states = self.compute_states(sequence.embed_rows(self), sequence.positions, sequence.start, output_count)
        return [create_lazy_output(self, states, self._find_top_tokens)]

    def compute_states(self, embeddings: np.ndarray, positions: np.ndarray, start: int, tail_size: int) -> np.ndarray:
        """Append `embeddings` after a KV cache rollback to `start` entries, and return the last `tail_size` states."""
        angles = compute_rotary_angles(positions, self._profile)
        self._rotary_tables[:, start : start + len(angles)] = np.cos(angles), np.sin(angles)
        # Split from the end, so that the last chunk contains all returned states.
        split_indices = range(len(embeddings) - max(self.chunk_size, tail_size), 0, -self.chunk_size)
        for chunk in np.split(embeddings, split_indices[::-1]):
            start += len(chunk)
            inputs = {
                "embeddings": np.ascontiguousarray(chunk[None]),
                "last_place": np.array([start - 1], np.int32),
                "length": np.array(start, np.int32),
                "first_kept": np.array([-tail_size]),
            }
            for name, array in inputs.items():
                self._binding.bind_cpu_input(name, array)
            self._binding.bind_output("states")
            self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()[0].numpy()[0].copy()

    def _find_top_tokens(self, states: np.ndarray) -> np.ndarray:
        logits = self._head_session.run(None, {"states": states})[0]
        return np.argpartition(logits, -SHORTLIST_SIZE)[:, -SHORTLIST_SIZE:]

    @cached_property
    def _head_session(self) -> Any:
        """Loaded lazily, because only free text needs logits for the whole vocabulary."""
        return open_session(self._directory / bundle_layout.HEAD_GRAPH, self._thread_count)
