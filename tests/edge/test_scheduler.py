"""Continuous batching: each request gets the answer that it gets alone."""

import random
import threading
from concurrent.futures import CancelledError, wait
from dataclasses import replace

import numpy as np
import pytest

from thinkomni import Detector
from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.edge.generation import GenerationRequest
from thinkomni.engine_factory import open_engine
from thinkomni.errors import ModelError
from thinkomni.inference.encoding import encode_media_tokens


def build_requests(engine, clips):
    requests = []
    for index, clip in enumerate(clips):
        window = engine.encode_window(read_audio(clip.audio))
        media = encode_media_tokens(engine.encoders, engine.profile, window.samples, window.acoustic_outputs)
        requests.append(GenerationRequest(*media, window.duration, explain=index % 3 != 0))
    return requests


def observe_passes(monkeypatch, decoder, observer):
    def run_forward_pass(sequences):
        observer(sequences)
        return type(decoder).run_forward_pass(decoder, sequences)

    monkeypatch.setattr(decoder, "run_forward_pass", run_forward_pass)


@pytest.fixture(scope="module")
def float_workload(tiny_checkpoint, packaged_clips):
    engine = open_engine(tiny_checkpoint)
    requests = build_requests(engine, packaged_clips[:32])
    return engine.thinker, requests, [engine.thinker.generate(request) for request in requests]


@pytest.mark.parametrize(("seed", "slot_count", "max_row_count"), [(0, 32, 4096), (1, 3, 48)])
def test_32_clips_in_any_order_with_cancellations_give_their_own_answers(
    float_workload, monkeypatch, seed, slot_count, max_row_count
):
    thinker, requests, expected = float_workload
    monkeypatch.setattr(thinker.decoder, "slot_count", slot_count)
    monkeypatch.setattr(thinker.decoder, "max_row_count", max_row_count)
    rng, futures, batch_sizes = random.Random(seed), {}, []
    order = rng.sample(range(32), 32)
    to_cancel = set(order[2::5])

    def submit_and_cancel(sequences):
        """On the scheduler's thread, so that requests join and leave at reproducible steps."""
        assert sum(sequence.row_count for sequence in sequences) <= max_row_count
        batch_sizes.append(len(sequences))
        for index in sorted(to_cancel & futures.keys()):
            if rng.random() < 0.5:
                futures[index].cancel()
        for index in order[len(futures) : len(futures) + rng.randint(1, 6)]:
            futures[index] = thinker.submit(requests[index])
        if len(futures) == 32:
            all_submitted.set()

    all_submitted = threading.Event()
    observe_passes(monkeypatch, thinker.decoder, submit_and_cancel)
    thinker.generate(requests[1])
    assert all_submitted.wait(60)
    wait([future for index, future in futures.items() if index not in to_cancel], 120)
    cancelled = {index for index, future in futures.items() if future.cancelled()}
    assert cancelled and cancelled <= to_cancel
    assert all(future.result(60) == expected[index] for index, future in futures.items() if index not in cancelled)
    assert min(slot_count, 8) <= max(batch_sizes) <= slot_count


def test_a_failing_request_does_not_affect_its_batch(float_workload):
    thinker, requests, expected = float_workload
    corrupted = replace(requests[2], audio=requests[2].audio * np.nan)
    futures = [thinker.submit(request) for request in (requests[1], corrupted, requests[4])]
    assert isinstance(futures[1].exception(60), ModelError)
    assert [futures[0].result(60), futures[2].result(60)] == [expected[1], expected[4]]


def test_a_failing_pass_fails_its_requests_and_the_next_request_succeeds(float_workload, monkeypatch):
    thinker, requests, expected = float_workload
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        observe_passes(patch, thinker.decoder, lambda _: 1 / 0)
        thinker.generate(requests[1])
    assert thinker.generate(requests[1]) == expected[1]


def test_cancellation_frees_the_only_slot_of_the_cpu_back_end(tiny_bundle, training_clips, monkeypatch):
    engine = open_engine(tiny_bundle)
    thinker, requests = engine.thinker, build_requests(engine, training_clips)
    expected, cancellation, starts = [thinker.generate(request) for request in requests], threading.Event(), []
    observe_passes(
        monkeypatch, thinker.decoder, lambda sequences: (starts.append(sequences[0].start), cancellation.set())
    )
    cancelled = thinker.submit(replace(requests[1], cancellation=cancellation))
    futures = [thinker.submit(request) for request in requests]
    assert [future.result(60) for future in futures] == expected
    assert starts[0] == starts[1]  # the second pass is already the next request's prefill
    with pytest.raises(CancelledError):
        cancelled.result()


def test_windows_of_one_recording_share_passes_and_give_the_same_result(tiny_checkpoint, make_speech, monkeypatch):
    detector, samples, batch_sizes = Detector(tiny_checkpoint), make_speech(30), []
    expected = detector.screen(samples, SAMPLE_RATE, "explain").to_dict()
    detector.engine.concurrency = 4
    decoder = detector.engine.thinker.decoder
    # Hold the first pass until another window is queued, so that the test does not depend on timing.
    queue = detector.engine.thinker._scheduler

    def hold_first_pass(sequences):
        while not batch_sizes and len(sequences) == 1 and not queue._waiting:
            threading.Event().wait(0.01)
        batch_sizes.append(len(sequences))

    observe_passes(monkeypatch, decoder, hold_first_pass)
    assert detector.screen(samples, SAMPLE_RATE, "explain").to_dict() == expected
    assert max(batch_sizes) > 1
