"""The pipeline from a manifest to a benchmarked bundle, through the command line, with the `tiny` profile."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from thinkomni import Detector, manifest
from thinkomni.benchmarks.harness.report import write_report
from thinkomni.cli import main


def test_pipeline_completes_and_skips_finished_steps_on_resume(packaged_clips, tmp_path, capfd):
    # The 12 real clips have too few speakers for a speaker-disjoint split, so assign one speaker per clip.
    real_clips = [replace(clip, speaker=clip.audio.stem) for clip in packaged_clips if clip.label == "real"]
    manifest.write(tmp_path / "real.jsonl", real_clips)
    output_directory = tmp_path / "out"
    # The default model's acoustic encoder. The other tests of export use wav2vec 2.0, which is slower to trace.
    profile_text = 'extends = "tiny"\nacoustic.model_type = "whisper"\ntraining.stages = ["afa"]'
    (profile_path := tmp_path / "whisper.toml").write_text(profile_text)
    command = ["pipeline", str(tmp_path / "real.jsonl"), "--out", str(output_directory), f"--profile={profile_path}"]
    command += [
        "--forge=--count 120 --max-seconds 2 --synthesisers griffin-lim --workers 1",
        "--export=--clips 3 --cpu-only",
    ]
    command += ["--calibrate=--false-alarm-rate 0.5", "--bench=--runs 1 --limit 6 --mode scan explain"]
    assert main([*command, "--calibrate=--false-alarm-rate 0.001"]) == 1
    assert "cannot calibrate on the validation split" in capfd.readouterr().err
    assert not (output_directory / "logs").exists()
    assert main(command) == 0
    assert Detector(output_directory / "bundle").screen(packaged_clips[0].audio).score is not None
    assert not list((output_directory / "bundle" / "encoders").glob("*.batched.*"))

    rows = {
        (row["name"], row["mode"]): row
        for row in map(json.loads, (output_directory / "bench.jsonl").read_text().splitlines())
    }
    assert set(rows) == {(name, mode) for name in ("baseline", "edge") for mode in ("scan", "explain")}
    edge, baseline = rows["edge", "explain"], rows["baseline", "explain"]
    assert edge["weights"] == "trained" and edge["agreement"] >= 50
    assert edge["answer_tokens"] == baseline["answer_tokens"] > 0
    assert edge["speedup"] == pytest.approx(baseline["latency_p50_s"] / edge["latency_p50_s"], rel=0.02)
    assert 0 < edge["peak_memory_gib"] < baseline["peak_memory_gib"]
    assert "<svg" in (output_directory / "report" / "frontier.html").read_text()

    capfd.readouterr()
    evaluate_options = [f"--bundle={output_directory}/bundle", "--split=test", "--limit=6", "--mode=explain"]
    assert main(["evaluate", str(output_directory / "annotated.jsonl"), *evaluate_options, "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["clips"], report["unjudged"]["failed"]) == (6, 0)
    assert (edge["strict_map"], edge["accuracy"]) == (report["strict_map"], report["accuracy"])

    assert main(command) == 0
    assert capfd.readouterr().err.count("(already done)") == 7
    assert main([*command, "--train=--steps 9"]) == 1
    assert "other settings" in capfd.readouterr().err


def test_pipeline_refuses_to_resume_when_audio_is_replaced(packaged_clips, tmp_path, monkeypatch, capsys):
    clip = replace(packaged_clips[0], audio=shutil.copyfile(packaged_clips[0].audio, tmp_path / "clip.flac"))
    manifest.write(tmp_path / "clips.jsonl", [clip])
    command = ["pipeline", str(tmp_path / "clips.jsonl"), "--out", str(tmp_path), "--profile", "tiny"]
    monkeypatch.setattr("subprocess.call", lambda *args, **kwargs: 3)  # the first unfinished step fails
    assert main(command) == 3
    (tmp_path / "split.jsonl").touch()

    state = json.loads((tmp_path / "pipeline.json").read_text())
    del state["audio"]  # release 0.3.1 did not write this key
    (tmp_path / "pipeline.json").write_text(json.dumps(state))
    assert main(command) == 3
    assert "(already done)" in capsys.readouterr().err

    shutil.copyfile(packaged_clips[1].audio, clip.audio)
    assert main(command) == 1
    assert "other audio" in capsys.readouterr().err


@pytest.fixture
def run_stub_pipeline(packaged_clips, tmp_path, monkeypatch, capsys):
    """Run `pipeline` with stub steps whose models differ on every run. Return the steps that ran, or the error."""
    monkeypatch.chdir(tmp_path)
    manifest.write(Path("clips.jsonl"), packaged_clips[:1])
    steps = []

    def run_step(command, **_):
        argv = command[command.index("thinkomni") + 1 :]
        steps.append(step := argv[1] if argv[0] == "data" else argv[0])
        output_path = Path(argv[argv.index("--out") + 1])
        if argv[0] == "data":
            manifest.write(output_path / "manifest.jsonl" if step == "forge" else output_path, packaged_clips[:1])
        elif step != "bench":
            (directory := output_path / "checkpoint" if step == "train" else output_path).mkdir()
            (directory / "bundle.json").write_text(str(len(steps)))
        return b"{}"

    def run_command(*options):
        start = len(steps)
        status = main(["pipeline", "clips.jsonl", "--out", "out", "--profile", "tiny", *options])
        return capsys.readouterr().err if status else steps[start:]

    monkeypatch.setattr("subprocess.check_call", run_step)
    monkeypatch.setattr("subprocess.check_output", run_step)
    monkeypatch.setattr("thinkomni.workflows.pipeline._check_validation_split", lambda *_: None)
    return run_command


def test_pipeline_does_not_reuse_the_bundle_of_an_earlier_checkpoint(run_stub_pipeline):
    assert (len(run_stub_pipeline()), run_stub_pipeline()) == (7, [])
    shutil.rmtree("out/checkpoint")
    assert "delete uncalibrated, bundle, bench.jsonl to rebuild" in run_stub_pipeline()
    for name in "uncalibrated", "bundle":
        shutil.rmtree(f"out/{name}")
    assert run_stub_pipeline() == ["export", "calibrate", "bench"]
    assert run_stub_pipeline("--bench=--runs 2") == ["bench"]


def test_pipeline_detects_a_replaced_noise_recording(run_stub_pipeline):
    Path("noise").mkdir()
    Path("noise/a.wav").write_bytes(b"first")
    assert len(run_stub_pipeline("--forge=--count 9 --noise noise")) == 7
    Path("noise/a.wav").write_bytes(b"other")
    assert "manifest.jsonl: its inputs have changed" in run_stub_pipeline("--forge=--count 9 --noise noise")


def test_bench_with_random_weights_replays_the_same_answer_in_every_variant(tmp_path, capsys):
    (tmp_path / "small.toml").write_text('extends = "tiny"\n[decoder]\nvocab_size = 2048\n[training]\nstages = ["sfa"]')
    command = ["bench", "--profile", str(tmp_path / "small.toml"), "--seconds", "3", "--without-drafts", "--json"]
    assert main([*command, "--runs", "2", "--concurrency", "2"]) == 0
    baseline, edge, without_drafts, *throughputs = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["name"] for row in (baseline, edge, without_drafts)] == ["baseline", "edge", "edge-no-drafts"]
    assert (edge["weights"], edge["strict_map"]) == ("random", None)
    assert baseline["answer_tokens"] == edge["answer_tokens"] == without_drafts["answer_tokens"] > 100
    assert baseline["decoder_passes"] == baseline["answer_tokens"] - 1
    assert baseline["decoder_passes"] > without_drafts["decoder_passes"] > edge["decoder_passes"]
    assert [(row["name"], row["concurrency"]) for row in throughputs[:3]] == [
        ("edge", 2),
        ("baseline", 2),
        ("baseline", 4),
    ]
    best_baseline_rate = max(row["clips_per_s"] for row in throughputs[1:])
    assert throughputs[0]["speedup"] == pytest.approx(throughputs[0]["clips_per_s"] / best_baseline_rate, rel=0.01)


def test_write_report_escapes_the_variant_name(tmp_path):
    row = {"name": "=1+<script>$", "mode": "scan", "profile": "tiny", "weights": "random", "hardware": "a CPU"}
    write_report([row | {"latency_p50_s": 0.1, "peak_memory_gib": 1.0}], tmp_path)
    assert "<script>" not in (tmp_path / "frontier.html").read_text()
    with (tmp_path / "frontier.csv").open() as file:
        assert next(csv.DictReader(file))["name"] == "'=1+<script>$"
