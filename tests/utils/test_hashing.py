"""Stored fingerprints must not change when the code is refactored."""

import hashlib
from dataclasses import make_dataclass
from pathlib import Path

from pydantic import create_model

from thinkomni import profile
from thinkomni.benchmarks.harness.jobs import BenchmarkModel
from thinkomni.utils.hashing import compute_fingerprint


def test_compute_fingerprint_hashes_canonical_json():
    expected = hashlib.sha256(b'[{"a": [1, 2.5], "b": null}, "clip.wav"]').hexdigest()
    assert compute_fingerprint({"b": None, "a": (1, 2.5)}, Path("clip.wav")) == expected


def test_compute_fingerprint_ignores_class_names_and_field_order():
    values = [
        make_dataclass("First", ["seed", "count"])(seed=1, count=2),
        make_dataclass("Second", ["count", "seed"])(seed=1, count=2),
        create_model("Third", seed=(int, 1), count=(int, 2))(),
    ]
    assert {compute_fingerprint(value) for value in values} == {compute_fingerprint({"count": 2, "seed": 1})}
    assert compute_fingerprint(values[0]) != compute_fingerprint({"count": 1, "seed": 2})


def test_benchmark_digest_ignores_repr(monkeypatch):
    model = BenchmarkModel(profile.load_profile("tiny"))
    expected = model.compute_digest()
    monkeypatch.setattr(profile.Profile, "__repr__", lambda self: "Renamed()")
    assert model.compute_digest() == expected
