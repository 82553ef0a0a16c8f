import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import httpx2
import psutil
import pytest

from thinkomni import Detector
from thinkomni.audio.io import read_audio, write_audio
from thinkomni.benchmarks import field
from thinkomni.benchmarks.scenarios import soak, streams
from thinkomni.benchmarks.scenarios.corruption import encode_as
from thinkomni.cli import main
from thinkomni.edge.batch import open_journal
from thinkomni.errors import ModelError
from thinkomni.utils.assets import PACKAGED_SPEECH

# Runs the CLI with the training dependencies blocked, because the runtime must not import them.
CLI_COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.modules.update(torch=None, scipy=None, sklearn=None); "
    "from thinkomni.cli import main; sys.exit(main())",
]


@pytest.fixture
def run_screen(tiny_bundle, capsys):
    def run_command(*argv):
        status = main(["screen", "--bundle", str(tiny_bundle), "--mode", "scan", *map(str, argv)])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def audio_directory(training_clips, tmp_path):
    (audio_directory := tmp_path / "calls").mkdir()
    for index in range(60):
        shutil.copy(training_clips[index % 6].audio, audio_directory / f"{index:02}.flac")
    return audio_directory


def parse_records(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_journal_complete(path, audio_directory, training_clips):
    expected = [(str(audio_directory / f"{index:02}.flac"), training_clips[index % 6].label) for index in range(60)]
    assert [(record["audio"], record["label"]) for record in parse_records(path.read_text())] == expected


def test_screen_reports_invalid_files_and_continues(run_screen, training_clips, tmp_path):
    (audio_directory := tmp_path / "in").mkdir()
    (tmp_path / "empty").mkdir()
    content = encode_as(read_audio(training_clips[0].audio), "m4a")
    (audio_directory / "a.m4a").write_bytes(content[: len(content) // 2])
    (audio_directory / "notes.txt").write_text("not audio")
    shutil.copy(training_clips[2].audio, audio_directory / "b.flac")
    inputs = (audio_directory, tmp_path / "missing.wav", tmp_path / "empty")
    status, stdout, _ = run_screen(*inputs, "--json", "--csv", tmp_path / "s.csv", "--report", tmp_path / "r.html")
    assert status == 1
    outcomes, error_keys = [record.get("label") or set(record) for record in parse_records(stdout)], {"audio", "error"}
    assert outcomes == [error_keys, "fake", error_keys, error_keys]
    assert len((tmp_path / "s.csv").read_text().splitlines()) == 5
    assert (tmp_path / "r.html").read_text().count("</section>") == 4
    status, stdout, stderr = run_screen(*inputs)
    assert stdout.startswith(f"{audio_directory / 'b.flac'}: fake, score") and len(stderr.splitlines()) == 4 + 2
    assert stderr.startswith(f"warning: {audio_directory}: skipped 1 of 3 files")


def test_screen_rejects_options_that_would_lose_data(run_screen, training_clips, tmp_path):
    clip = training_clips[0].audio
    with pytest.raises(SystemExit):
        run_screen("--csv", tmp_path / "first.wav", clip)
    assert "one recording" in run_screen(clip, clip, "--labels", tmp_path / "labels.txt")[2]
    text = '{"audio": "a.wav", "label": "real"}\n{"audio": "b'
    (manifest_path := tmp_path / "manifest.jsonl").write_text(text)
    assert "pass a different path" in run_screen(clip, "--output", manifest_path)[2]
    assert manifest_path.read_text() == text
    assert run_screen(clip, clip, "--output", journal_path := tmp_path / "out.jsonl")[0] == 0
    assert "other settings" in run_screen(clip, "--output", journal_path, "--threshold", "0.9")[2]
    assert len(parse_records(journal_path.read_text())) == 1
    with open_journal(tmp_path / "busy.jsonl", {}), ThreadPoolExecutor(1) as pool:
        assert "another run" in pool.submit(run_screen, clip, "--output", tmp_path / "busy.jsonl").result()[2]


@pytest.fixture
def screen_with_engine(monkeypatch, capsys):
    def run_command(engine, concurrency, *argv):
        engine.concurrency = concurrency
        monkeypatch.setattr("thinkomni.detector.open_engine", lambda *_: engine)
        return main(["screen", *map(str, argv)]), *capsys.readouterr()

    return run_command


@pytest.mark.parametrize(("option", "file_name"), [("--report", "report.html"), ("--output", "results.jsonl")])
def test_concurrent_screening_gives_same_outputs_in_same_order(
    screen_with_engine, engine, make_speech, tmp_path, option, file_name
):
    paths = [tmp_path / f"{index}.wav" for index in range(8)]
    for path, duration_s in zip(paths, (20, 3, 2, 9, 4, 2), strict=False):
        write_audio(path, make_speech(duration_s, (1, 2)))
    paths[6].write_bytes(b"not audio")  # and paths[7] does not exist
    inputs = [*paths[:4], paths[6], paths[7], paths[1], *paths[4:6]]

    def collect_outputs(concurrency):
        output_paths = tmp_path / str(concurrency) / file_name, tmp_path / str(concurrency) / "segments.csv"
        printed = screen_with_engine(engine, concurrency, *inputs, option, output_paths[0], "--csv", output_paths[1])
        return *printed, *(path.read_bytes() for path in output_paths)

    thread_ids = set()
    engine.encoders.before_run = lambda: thread_ids.add(threading.get_ident())
    expected = collect_outputs(1)
    assert expected[0] == 1 and thread_ids == {threading.get_ident()}

    def wait_for_all_threads():
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait(60)

    barrier, engine.encoders.before_run = threading.Barrier(4), wait_for_all_threads
    assert collect_outputs(4) == expected
    assert len(thread_ids) == 1 + 4


@pytest.mark.parametrize(("failure", "expected_status"), [("interrupt", 130), ("error", 1)])
def test_concurrent_screening_stops_within_long_files(
    screen_with_engine, engine, make_speech, tmp_path, failure, expected_status
):
    write_audio(long_path := tmp_path / "long.wav", make_speech(600))  # 84 windows
    write_audio(short_path := tmp_path / "short.wav", make_speech(2))
    encode_window = engine.encode_window

    def fail_on_short_file(samples, *args):
        if len(samples) > 3 * 16_000:
            time.sleep(0.1)
        elif failure == "error":
            raise ModelError("out of memory")
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return encode_window(samples, *args)

    engine.encode_window = fail_on_short_file
    status, stdout, stderr = screen_with_engine(engine, 3, long_path, long_path, short_path, *[long_path] * 9)
    assert (status, stdout, "out of memory" in stderr) == (expected_status, "", failure == "error")
    assert engine.encoders.run_count < 40
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("file")]


def test_interrupt_cancels_thinker_requests_of_all_files(
    screen_with_engine, stalled_engine, training_clips, wait_until
):
    def interrupt():
        wait_until(lambda: len(stalled_engine.requests) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    assert screen_with_engine(stalled_engine, 3, *(clip.audio for clip in training_clips), "--mode=explain")[0] == 130
    assert len(stalled_engine.requests) == 3


def test_screen_stream_and_serve_match_detector_without_torch(tiny_bundle, training_clips):
    content, bundle = training_clips[4].audio.read_bytes(), f"--bundle={tiny_bundle}"
    expected = Detector(tiny_bundle).screen(content, name="-").to_dict()
    pcm_bytes = read_audio(content).tobytes()
    for argv, stdin in (
        (["screen", "--json", "-"], content),
        (["stream", "--encoding=f32le", "--rate=16000"], pcm_bytes),
    ):
        process = subprocess.run([*CLI_COMMAND, *argv, bundle], input=stdin, capture_output=True, check=True)
        assert expected.items() <= parse_records(process.stdout)[-1].items()
    with soak.run_server([*CLI_COMMAND, "serve", bundle]) as (_, port):
        response = httpx2.post(
            f"http://127.0.0.1:{port}/v1/screen", files={"file": ("-", content)}, trust_env=False, timeout=60
        )
    assert response.json() == expected and expected["label"] == "partial"


def test_screen_resumes_batch_after_sigkill(run_screen, tiny_bundle, training_clips, audio_directory, tmp_path):
    journal_path = tmp_path / "results.jsonl"
    command = [
        *CLI_COMMAND,
        "screen",
        audio_directory,
        "--bundle",
        tiny_bundle,
        "--mode",
        "scan",
        "--output",
        journal_path,
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert 1 <= len(parse_records(journal_path.read_text())) < 60
    journal_path.write_bytes(journal_path.read_bytes() + b'{"audio": "truncated')
    # Screening the first recording again would restore its duration.
    journal_path.write_bytes(re.sub(rb'"duration": [\d.]+', b'"duration": 99.0', journal_path.read_bytes(), count=1))
    status, stdout, _ = run_screen(audio_directory, "--output", journal_path, "--json")
    rows = parse_records(journal_path.read_text())
    assert all(row.pop("resume") for row in rows) and rows[0]["duration"] == 99
    assert (status, parse_records(stdout)) == (0, rows)
    assert_journal_complete(journal_path, audio_directory, training_clips)


@mock.patch.dict(os.environ)  # Dask's settings would leave every later test's subprocess one thread
def test_cluster_batch_completes_after_worker_is_killed(
    run_screen, training_clips, audio_directory, tmp_path, wait_until
):
    distributed = pytest.importorskip("distributed")
    journal_path, host = tmp_path / "results.jsonl", "127.0.0.1"
    settings = {"dashboard_address": f"{host}:0", "worker_dashboard_address": f"{host}:0"}
    settings |= {"scheduler_kwargs": {"dashboard": False}, "local_directory": tmp_path, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, host=host, **settings) as cluster:
        worker, active_task_counts = cluster.workers[0], []

        def kill_worker():
            state = cluster.scheduler.workers[worker.worker_address]
            wait_until(lambda: state.processing and journal_path.exists() and journal_path.stat().st_size)
            active_task_counts.append(len(state.processing))
            psutil.Process(worker.pid).kill()

        (thread := threading.Thread(target=kill_worker)).start()
        assert run_screen(audio_directory, "--output", journal_path, "--scheduler", cluster.scheduler_address)[0] == 0
        thread.join()
    assert active_task_counts[0] > 0
    assert_journal_complete(journal_path, audio_directory, training_clips)


def test_field_benchmark_times_short_files_through_the_command_and_the_server(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["field", str(PACKAGED_SPEECH), "--checks=files", "--scale=0.01", "--clients=2"])
    field.main()
    record = json.loads(capsys.readouterr().out)
    assert record["files"] == 10 and min(record["screen_times_real_time"], record["server_times_real_time"]) > 0


def test_stream_benchmark_measures_alert_delay_from_forgery_start(detector, make_speech, packaged_clips, tmp_path):
    write_audio(tmp_path / "fake.flac", make_speech(3, (0, 3)))
    clips = [packaged_clips[0], replace(packaged_clips[0], audio=tmp_path / "fake.flac", label="fake", duration=3)]
    metrics = streams.measure_streams(detector, clips, stream_count=2, duration_s=6, mode=None)
    assert (metrics["alerted"], metrics["false_alerts"], metrics["escalated_share"]) == (2, 0, 1)
    assert 0.05 < metrics["alert_delay_p50_s"] <= metrics["alert_delay_p99_s"] < 6
