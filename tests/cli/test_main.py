"""Command dispatch, logging and error handling in `cli.main`."""

import logging
import re
import subprocess
import sys

import pytest

from thinkomni.cli import doctor, main


def test_main_reraises_when_a_module_of_this_package_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "thinkomni.cli.doctor", None)
    with pytest.raises(ModuleNotFoundError, match=r"thinkomni\.cli\.doctor"):
        main(["doctor"])


def test_main_names_the_extra_when_a_dependency_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.setattr(doctor, "run", lambda args: __import__("uvicorn"))
    assert main(["doctor"]) == 1
    assert "thinkomni[serve]" in capsys.readouterr().err


def test_main_prints_info_and_higher_records_once_to_stderr(monkeypatch, capsys):
    def log_at_each_level(args):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logging.getLogger("thinkomni.example").log(level, "level %d", level)

    monkeypatch.setattr(doctor, "run", log_at_each_level)
    for _ in range(2):
        assert main(["doctor"]) == 0
        assert capsys.readouterr() == ("", "level 20\nlevel 30\n")
    logger = logging.getLogger("thinkomni")
    assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)


def test_data_help_lists_only_the_data_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["data", "--help"])
    commands = re.findall(r"^    (\w+)", capsys.readouterr().out, re.MULTILINE)
    assert commands == ["import", "split", "forge", "annotate", "filter"]


@pytest.mark.parametrize("argv", [["scream"], ["data", "merge"], ["--verbose"], ["doctor", "--verbose"]])
def test_main_rejects_an_unknown_command_or_option(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert argv[-1] in capsys.readouterr().err


@pytest.mark.parametrize(("argv", "expected"), [([], []), (["doctor", "--help"], ["thinkomni.cli.doctor"])])
def test_main_imports_only_the_selected_command(argv, expected):
    script = (
        "import atexit, sys; from thinkomni.cli import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    process = subprocess.run([sys.executable, "-c", script, *argv], capture_output=True, text=True, check=True)
    assert [name for name in process.stderr.split() if name.startswith("thinkomni.cli.")] == expected
