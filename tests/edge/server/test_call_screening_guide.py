"""Runs the commands of docs/call-screening.md in order, with the tiny model substituted for the default one."""

import csv
import json
import re
import shlex
import socket
import struct
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from thinkomni import cli
from thinkomni.artifacts.metadata import Bundle, Checkpoint, compute_model_fingerprint
from thinkomni.audio.io import SAMPLE_RATE, encode_audio
from thinkomni.export import bundle
from thinkomni.workflows import finetune, finetune_data

GUIDE = (Path(__file__).parents[3] / "docs" / "call-screening.md").read_text("utf-8")
CALL_COUNT, FRAUD_COUNT = 12, 4


def write_calls(packaged_clips):
    """Write stereo G.711 calls of 1.5 s with the caller on channel 0, and their CSV file."""
    real, fake = (
        [clip.read_samples()[SAMPLE_RATE // 2 : 2 * SAMPLE_RATE] for clip in packaged_clips if clip.label == label]
        for label in ("real", "fake")
    )
    Path("calls").mkdir()
    rows = [re.search(r"```csv\n(.+)", GUIDE)[1]]
    for index in range(CALL_COUNT):
        caller, label = (fake[index], "Fraud") if index < FRAUD_COUNT else (real[index - 1], "Legit")
        audio = encode_audio([np.stack([caller, real[index]])], "wav", "pcm_mulaw", 8000)
        Path(f"calls/{index}.wav").write_bytes(audio)
        rows += [f"calls/{index}.wav,0,{label},caller-{index},billing"]
        rows += [f"calls/{index}.wav,1,Legit,agent-{index},billing"]
    Path("calls.csv").write_text("\n".join(rows))
    return real[0]


def screen_live_call(argv, samples, webhook):
    """Run `serve` on free ports with a local webhook, and return the result of one AudioSocket call."""
    for option, value in (("--audiosocket-port", "0"), ("--webhook", webhook.url)):
        argv[argv.index(option) + 1] = value
    call_id, command = uuid.UUID(int=1), [sys.executable, "-m", "thinkomni", *argv, "--port=0"]
    packets = [(0x01, call_id.bytes), (0x10, encode_audio([samples[None]], "s16le", sample_rate=8000)), (0x00, b"")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(line.rpartition(":")[2] for line in server.stderr if "AudioSocket" in line)
            with socket.create_connection(("127.0.0.1", int(port)), 60) as connection:
                connection.sendall(b"".join(struct.pack(">BH", kind, len(data)) + data for kind, data in packets))
                return webhook.wait_for_final_event(str(call_id))
        finally:
            server.terminate()


def test_guide_commands_adapt_and_serve_a_model(
    tiny_checkpoint, tiny_bundle, packaged_clips, webhook, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THINKOMNI_WEBHOOK_SECRET", webhook.secret)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # starting worker processes takes longer than this forging
    monkeypatch.setattr(finetune_data, "SIMULATED_COUNT", 10)
    traced_graphs = []

    def copy_instead_of_tracing(directory, profile, weight_loader, graph, *_):
        """Tracing takes over a minute, and tests/export covers it."""
        traced_graphs.append(graph)
        return bundle._copy_encoder(tiny_bundle, directory, graph)

    monkeypatch.setattr(bundle, "write_encoder", copy_instead_of_tracing)
    samples, outputs = write_calls(packaged_clips), {}
    commands = [shlex.split(line) for line in re.findall(r"^    thinkomni (.+)", GUIDE, re.MULTILINE)]
    for argv in commands:
        if argv[0] == "finetune":
            argv += [f"--from={tiny_checkpoint}", "--clips=9", "--steps=5"]
            finetune_argv = argv
        if argv[0] in ("calibrate", "finetune") or "--save" in argv:
            argv.append(f"--bundle={tiny_bundle}")
        if argv[0] == "serve":
            live_result = screen_live_call(argv, samples, webhook)
        else:
            assert cli.main(argv) == 0, capsys.readouterr().err
            outputs[argv[0]] = capsys.readouterr().out

    bundle_directory = Path("adapted/bundle")
    assert live_result["model"] == compute_model_fingerprint(bundle_directory) and live_result["score"] is not None
    assert len(list(csv.DictReader(Path("review.csv").read_text("utf-8-sig").splitlines()))) == CALL_COUNT
    report = json.loads(Path("adapted/report.json").read_text())
    assert report["sets"]["packaged clips"]["forged_count"] == 24
    assert all(f"{title}: " in outputs["finetune"] for title in report["sets"])

    initial, adapted = (
        load_file(path / Checkpoint.WEIGHTS_FILE) for path in (tiny_checkpoint, Path("adapted/checkpoint"))
    )
    changed_names = {name for name in initial if not np.array_equal(initial[name], adapted[name])}
    assert {name.partition(".")[0] for name in changed_names} == {"frame_head", "decoder"}
    assert not changed_names & {"frame_head.centre", "frame_head.scale", "frame_head.to_thinker.weight"}
    assert traced_graphs == ["acoustic"]
    assert Bundle.load(bundle_directory).calibration.fitted_on.startswith("10 real")

    # A rerun repeats no step, and other options are refused.
    monkeypatch.setattr(finetune, "prepare_clips", None)
    monkeypatch.setattr(finetune, "adapt_checkpoint", None)
    assert cli.main(finetune_argv) == 0 and capsys.readouterr().out == outputs["finetune"]
    assert cli.main([*finetune_argv, "--steps=6"]) == 1 and "pass a different --out" in capsys.readouterr().err
