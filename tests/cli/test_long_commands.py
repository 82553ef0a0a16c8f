"""The heartbeat and the thread pool settings that `cli.main` gives every command."""

import os
import re
import subprocess
import sys
import threading
import time

import pytest

from thinkomni.cli import doctor, main
from thinkomni.utils import progress, threads


@pytest.fixture
def run_command(monkeypatch):
    """`run_command(function)` runs `function` as a command, with a heartbeat every 10 ms."""
    monkeypatch.setattr(progress, "HEARTBEAT_INTERVAL_S", 0.01)

    def run_function(function):
        monkeypatch.setattr(doctor, "run", lambda args: function())
        assert main(["doctor"]) == 0

    return run_function


def is_heartbeat_running():
    return any(thread.name == "heartbeat" for thread in threading.enumerate())


def test_heartbeat_logs_elapsed_time_and_counts_while_a_step_blocks(run_command, capfd, wait_until):
    lines = []

    def has_logged_count():
        output, errors = capfd.readouterr()
        assert not output and "\r" not in errors
        lines.extend(errors.splitlines())
        return any(re.fullmatch(r"doctor: running for \d\d:\d\d; .*solving 2 of 5", line) for line in lines)

    def block_in_third_step():
        with progress.tqdm(desc="solving", total=5, disable=None) as bar:
            bar.update(2)
            wait_until(has_logged_count, 10)

    run_command(block_in_third_step)
    wait_until(lambda: not is_heartbeat_running(), 10)


def test_heartbeat_interval_is_within_30_s():
    assert progress.HEARTBEAT_INTERVAL_S < 30


def test_heartbeat_is_silent_on_a_terminal(run_command, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run_command(lambda: time.sleep(0.1))
    assert capsys.readouterr() == ("", "")


def test_stop_heartbeat_ends_it_before_the_command_returns(run_command, wait_until):
    def start_serving():
        progress.stop_heartbeat()
        wait_until(lambda: not is_heartbeat_running(), 10)

    run_command(start_serving)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a.slice/b", {"a.slice/cpu.max": "300000 100000", "a.slice/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/id\n0::/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        (None, {}, 16),
    ],
)
def test_get_thread_count_is_limited_by_the_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_PROCESS_CGROUPS", tmp_path / "membership")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.get_thread_count() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert threads.get_thread_count() == 5


def test_main_sets_only_unset_thread_variables_and_restores_them(run_command, monkeypatch):
    monkeypatch.setattr(threads, "get_thread_count", lambda: 3)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", "26")
    actual, expected = {}, {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "26"}
    run_command(lambda: actual.update(os.environ))
    assert {name: actual[name] for name in expected} == expected
    assert expected.keys() & os.environ.keys() == {"OPENBLAS_THREAD_TIMEOUT"}


def test_numpy_is_not_imported_before_the_thread_variables_are_set():
    imports = "import sys, thinkomni.cli, thinkomni.utils.progress, thinkomni.utils.threads"
    subprocess.run([sys.executable, "-c", f"{imports}; sys.exit('numpy' in sys.modules)"], check=True)
