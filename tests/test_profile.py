"""Inheritance between profiles."""

from pathlib import Path

import pytest

from thinkomni.errors import ModelError
from thinkomni.profile import load_profile


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        ('"a.toml"', "a.toml: 'extends' forms a cycle: a.toml -> a.toml"),
        ('"sub/b.toml"', "a.toml: 'extends' forms a cycle: a.toml -> sub/b.toml -> sub/../a.toml"),
        ('["tiny"]', "a.toml: 'extends' must be a profile name or a path, got ['tiny']"),
    ],
)
def test_load_profile_rejects_an_invalid_extends(tmp_path, monkeypatch, base, expected):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("a.toml").write_text(f"extends = {base}")
    Path("sub/b.toml").write_text('extends = "../a.toml"')
    with pytest.raises(ModelError) as error:
        load_profile("a.toml")
    assert str(error.value) == expected


def test_load_profile_extends_the_packaged_profile_of_the_same_name(tmp_path):
    (tmp_path / "tiny.toml").write_text('extends = "tiny"')
    assert load_profile(tmp_path / "tiny.toml") == load_profile("tiny")
