import json
import shutil
from pathlib import Path

import pytest

from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.cli import main

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED / "format-2" / "bundle", tmp_path / "bundle")


@pytest.fixture
def run_inspect(capsys):
    def run_command(*argv):
        status = main(["inspect", *map(str, argv)])
        stdout, stderr = capsys.readouterr()
        return status, json.loads(stdout) if "--json" in argv else stdout or stderr

    return run_command


@pytest.mark.parametrize("kind", ["bundle", "checkpoint"])
@pytest.mark.parametrize("format_version", [1, 2])
def test_inspect_verifies_a_stored_model(run_inspect, format_version, kind):
    status, report = run_inspect(directory := STORED / f"format-{format_version}" / kind, "--json")
    assert (status, report["kind"], report["format"], report["problems"]) == (0, kind, format_version, [])
    assert report["model"] == compute_model_fingerprint(directory)
    assert run_inspect(directory)[1].endswith("verified: every checksum matches\n")


def test_inspect_lists_every_damaged_file(run_inspect, bundle, monkeypatch):
    monkeypatch.setattr("thinkomni.artifacts.metadata._MAX_HASHED_BYTES", 0)  # loading hashes no file
    missing, truncated, modified = "decoder/decoder.onnx", "decoder/head.onnx", "drafts.json"
    (bundle / missing).rename(bundle / "moved")
    (bundle / truncated).write_bytes(b"")
    (bundle / modified).write_bytes((bundle / modified).read_bytes()[::-1])
    status, report = run_inspect(bundle, "--json")
    assert (status, report["verified"], report["unlisted_files"]) == (1, False, ["moved"])
    expected = f"{missing}: missing", f"{truncated}: has 0 bytes", f"{modified}: its checksum differs"
    assert [problem[: len(start)] for problem, start in zip(report["problems"], expected, strict=True)] == [*expected]


def test_inspect_gives_the_thresholds_of_each_condition(run_inspect, bundle):
    metadata = json.loads((bundle / "bundle.json").read_text())
    conditions = {"narrowband": {"forged": 0.8, "real": 0.2, "long_forged": 0.9}}
    metadata["calibration"]["rules"]["both"]["conditions"] = conditions
    (bundle / "bundle.json").write_text(json.dumps(metadata))
    rows = [line.split() for line in run_inspect(bundle)[1].splitlines()]
    assert ["both", "narrowband", "0.2", "0.8", "0.9"] in rows
    assert ["both", "wideband", "0", "0.5", "0.5"] in rows and ["frames", "any", "0.5", "0.5", "0.5"] in rows


def test_inspect_rejects_a_directory_that_is_not_a_model(run_inspect, tmp_path):
    assert run_inspect(tmp_path) == (1, f"thinkomni: {tmp_path}: not a bundle: it has no bundle.json\n")
