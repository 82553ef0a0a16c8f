"""The dialplan of docs/telephony.md sends a call from a real Asterisk to the server.

pytest collects this file only when given its path. It needs `asterisk` on the PATH, and runs it with a temporary
configuration that opens no network port. If Asterisk is not installed in /usr, set ASTERISK_PREFIX.

    pytest tests/interop/asterisk_interop.py
"""

import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from thinkomni.audio.io import encode_audio
from thinkomni.edge.server.app import ServerOptions
from thinkomni.edge.server.audiosocket import AudioSocketListener

PREFIX = Path(os.environ.get("ASTERISK_PREFIX", "/usr"))
MODULES = (
    *("res_timing_timerfd", "res_audiosocket", "res_clioriginate", "chan_audiosocket", "bridge_simple", "pbx_config"),
    *("app_chanspy", "app_dial", "app_originate", "app_playback", "app_system", "func_uuid"),
    *("format_sln", "codec_resample"),
)
CALL_ID = "40325ec2-5efd-4bd3-805f-53576e581d13"
TEST_CONTEXTS = """
[agent]
exten => s,1,Answer()
 same => n,Playback({directory}/agent)
 same => n,Wait(60)
[caller]
exten => s,1,Playback({directory}/caller)
 same => n,System(touch {directory}/completed)
"""


@pytest.fixture
def run_asterisk(tmp_path_factory, wait_until):
    """Yields a function that runs a console command. `recordings` maps a file name to its 16 kHz samples."""

    @contextmanager
    def start_asterisk(port, **recordings):
        directory = tmp_path_factory.mktemp("asterisk")  # short, because it contains a Unix socket
        page = (Path(__file__).parents[2] / "docs/telephony.md").read_text("utf-8")
        dialplan = re.search(r"```ini\n(.+?)```", page, re.DOTALL)[1]
        dialplan = dialplan.replace("9092", str(port)).replace("PJSIP/agent", "Local/s@agent/n")
        directories = dict.fromkeys(("etc", "varlib", "db", "key", "spool", "run", "log", "cache"), directory)
        directories |= {"mod": next(PREFIX.glob("lib*/**/asterisk/modules")), "data": PREFIX / "share/asterisk"}
        configuration = {
            "asterisk": "[directories]\n" + "".join(f"ast{name}dir => {path}\n" for name, path in directories.items()),
            "modules": "[modules]\nautoload = no\n" + "".join(f"load => {name}.so\n" for name in MODULES),
            "extensions": dialplan + TEST_CONTEXTS.format(directory=directory),
        }
        for name, text in configuration.items():
            (directory / f"{name}.conf").write_text(text)
        for name, samples in recordings.items():
            (directory / f"{name}.sln").write_bytes(encode_audio([samples[None]], "s16le", sample_rate=8000))
        command = ["asterisk", "-C", directory / "asterisk.conf"]

        def run_command(text):
            return subprocess.run([*command, "-rx", text], capture_output=True, text=True, timeout=60).stdout

        with (directory / "log.txt").open("w") as log, subprocess.Popen([*command, "-fvvv"], stdout=log) as process:
            try:
                wait_until(lambda: "fully booted" in run_command("core waitfullybooted"))
                yield run_command, directory
            finally:
                process.kill()

    return start_asterisk


@pytest.fixture
def run_audiosocket_server(run_server, engine):
    @contextmanager
    def start_server(**limits):
        with closing(AudioSocketListener("127.0.0.1", 0)) as listener:
            port = listener.socket.getsockname()[1]
            with run_server(engine, None, ServerOptions(audiosocket=listener), **limits):
                yield port

    return start_server


@pytest.fixture
def wait_for_final_event(capsys, wait_until):
    output = []

    def wait_for_output():
        wait_until(lambda: output.append(capsys.readouterr().out) or re.search('"(result|error)"', "".join(output)))
        return json.loads("".join(output).splitlines()[-1])

    return wait_for_output


def test_played_file_gives_same_result_as_screen(
    run_asterisk, run_audiosocket_server, wait_for_final_event, detector, make_speech
):
    with (
        run_audiosocket_server() as port,
        run_asterisk(port, caller=make_speech(4, (1, 2))) as (run_command, directory),
    ):
        run_command(f"channel originate AudioSocket/127.0.0.1:{port}/{CALL_ID}/c(slin) extension s@caller")
        event = wait_for_final_event()
    expected = detector.screen(directory / "caller.sln").to_dict() | {"audio": "<stream>"}
    assert event == {"event": "result", "at": 4, "call_id": CALL_ID, "route": "audiosocket"} | expected


@pytest.mark.parametrize(("forged_party", "expected_label"), [("caller", "partial"), ("agent", "real")])
def test_documented_dialplan_screens_only_the_caller(
    run_asterisk, run_audiosocket_server, wait_for_final_event, make_speech, forged_party, expected_label
):
    recordings = {"caller": make_speech(6), "agent": make_speech(6, offset_s=7), forged_party: make_speech(6, (3, 5))}
    with run_audiosocket_server() as port, run_asterisk(port, **recordings) as (run_command, _):
        run_command("channel originate Local/100@incoming/n extension s@caller")
        event = wait_for_final_event()
    assert (event["label"], event.get("warnings")) == (expected_label, None)
    assert event["duration"] == pytest.approx(6, abs=1)


@pytest.mark.parametrize("limits", [{"max_streams": 0}, {"max_seconds": 1}])
def test_call_continues_after_server_closes_connection(
    run_asterisk, run_audiosocket_server, wait_for_final_event, make_speech, wait_until, limits
):
    recordings = {"caller": make_speech(5), "agent": make_speech(5)}
    with run_audiosocket_server(**limits) as port, run_asterisk(port, **recordings) as (run_command, directory):
        run_command("channel originate Local/100@incoming/n extension s@caller")
        assert "limit of" in json.dumps(wait_for_final_event())
        wait_until((directory / "completed").exists)


def test_call_continues_if_server_is_down(run_asterisk, make_speech, wait_until):
    with closing(AudioSocketListener("127.0.0.1", 0)) as listener:
        port = listener.socket.getsockname()[1]
    with run_asterisk(port, caller=make_speech(3), agent=make_speech(3)) as (run_command, directory):
        run_command("channel originate Local/100@incoming/n extension s@caller")
        wait_until((directory / "completed").exists)
