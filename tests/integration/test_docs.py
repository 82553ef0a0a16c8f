"""The documentation's commands, profiles and links. `test_doc_snippets.py` runs its Python snippets."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from thinkomni import cli
from thinkomni.profile import load_profile

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
PLACEHOLDERS = {"N": "1", "FORMAT": "folders"}


def find_matches(pattern):
    return [
        pytest.param(path, match, id=path.name)
        for path, text in sorted(PAGES.items())
        for match in re.findall(pattern, text, re.MULTILINE)
    ]


@pytest.mark.parametrize(("page", "line"), find_matches(r"^    (?:.* \| |accelerate launch -m )?thinkomni (.+)"))
def test_documented_command_parses(page, line, monkeypatch):
    argv = [PLACEHOLDERS.get(argument, argument) for argument in shlex.split(re.sub(r"[][]", "", line), comments=True)]
    name = "_".join(argv[:2] if argv[0] == "data" else argv[:1])
    calls = []
    monkeypatch.setattr(importlib.import_module(f"thinkomni.cli.{name}"), "run", calls.append)
    assert cli.main(argv) == 0 and calls


def test_help_does_not_import_machine_learning_libraries():
    script = (
        "import contextlib, sys; from thinkomni import cli\n"
        "for name in cli.COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): cli.main([*name.split(), '--help'])\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert re.findall(r"^usage: thinkomni ([a-z ]+[a-z])", process.stdout, re.MULTILINE) == list(cli.COMMANDS)
    assert not {"torch", "transformers", "sklearn", "matplotlib"} & set(process.stderr.split())


@pytest.mark.parametrize(("page", "text"), find_matches(r"^```toml\n([^`]+)```"))
def test_documented_profile_loads_and_overrides_its_base(page, text, tmp_path):
    (tmp_path / "custom.toml").write_text(text)
    base = load_profile(re.search(r'extends = "(.+)"', text)[1])
    assert load_profile(tmp_path / "custom.toml").apply_overrides({"name": base.name}) != base


def test_links_resolve_to_a_file_and_a_heading():
    for page, link in (case.values for case in find_matches(r"\]\((?!https?:)([^)]+)\)")):
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), f"{page.name}: {link}"
        if anchor:
            headings = re.findall(r"^#+ (.+)", PAGES[target], re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name}: {link}"
