"""Runs the documentation's Python snippets, with the tiny bundle substituted for the default model."""

import re
from pathlib import Path

import numpy as np
import pytest

from thinkomni import Detector, engine_factory, manifest
from thinkomni.audio.io import read_audio
from thinkomni.benchmarks.scenarios.corruption import encode_as

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "expected_pattern"),
    [
        ("README.md", r"^partial 0\.\d+ \(Segment"),
        ("docs/python-api.md", r"^partial 0\.\d+\n[\d.]+ [\d.]+ None\n(.*\n)*suspect from"),
        ("docs/evaluation.md", r"^100\.0$"),
        ("docs/server.md", r'"event": ?"result"'),
    ],
)
def test_python_snippets_print_expected_output(
    page, expected_pattern, tiny_bundle, training_clips, run_server, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(engine_factory, "DEFAULT_BUNDLE", tiny_bundle)
    monkeypatch.chdir(tmp_path)
    samples = read_audio(training_clips[-1].audio)
    Path("call.m4a").write_bytes(encode_as(samples, "flac"))  # the format is detected from the content
    Path("call.ul").write_bytes(bytes(range(256)) * 32)
    manifest.write(Path("test.jsonl"), training_clips)
    code = "\n".join(re.findall(r"```python\n(.+?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))
    with run_server(Detector().engine) as (address, _):
        exec(code.replace("127.0.0.1:8000", address), {"chunks": np.array_split(samples, 20)})
    assert re.search(expected_pattern, capsys.readouterr().out)
