"""Pretrained sources, the authors' published answers, and the files that other tools read."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import httpx2
import pytest

from thinkomni.cli import main
from thinkomni.errors import ModelError
from thinkomni.export import bundle
from thinkomni.model import weights
from thinkomni.model.loading import read_checkpoint
from thinkomni.profile import load_profile
from thinkomni.utils.assets import PACKAGED_SPEECH


@pytest.mark.parametrize("error", [httpx2.RemoteProtocolError("peer closed"), RuntimeError("peer closed\nin Xet")])
def test_interrupted_download_is_a_one_line_error(monkeypatch, error):
    monkeypatch.setattr(weights, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(ModelError, match=r"^owner/name: .*download failed: peer closed$"):
        weights.resolve_model_directory("owner/name", None, ["*"])


@pytest.mark.parametrize("name", ["compact-lm", "paper", "paper-3b"])
def test_profile_pins_each_source_to_its_own_commit(name):
    profile = load_profile(name)
    assert all(len(base.revision) == 40 for base in profile.pretrained.values())
    replaced = profile.apply_overrides({"pretrained": {"thinker": {"source": "owner/name"}}})
    assert replaced.pretrained["thinker"].revision is None
    assert replaced.pretrained["acoustic"] == profile.pretrained["acoustic"]


def test_authors_profile_inherits_no_revision_and_alone_stores_a_grammar():
    assert {base.revision for base in load_profile("authors").pretrained.values()} == {None}
    assert load_profile("authors").model_dump()["grammar"] == "authors"
    assert "grammar" not in load_profile("paper").model_dump()


def test_export_restarts_when_pretrained_weights_are_replaced(tiny_checkpoint, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    checkpoint = read_checkpoint(tiny_checkpoint)
    profile = checkpoint.metadata.profile.apply_overrides({"pretrained": {"thinker": {"source": str(source)}}})
    checkpoint = replace(checkpoint, metadata=checkpoint.metadata.model_copy(update={"profile": profile}))
    monkeypatch.setattr(bundle, "write_encoder", write_encoder := mock.Mock(return_value=0.0))
    monkeypatch.setattr(bundle, "_write_thinker", mock.Mock(side_effect=KeyboardInterrupt))
    call_counts = []
    for content in (b"old", b"old", b"new"):
        (source / "model.safetensors").write_bytes(content)
        with pytest.raises(KeyboardInterrupt):
            bundle.export_bundle(checkpoint, tmp_path / "out", None, bundle.ExportSettings(method="rtn"))
        call_counts.append(write_encoder.call_count)
    assert call_counts == [4, 4, 8]


def test_agree_screens_each_clip_once_and_counts_each_distinct_answer(detector, tmp_path, monkeypatch, capsys):
    answers = {"a": ("real-00", 0), "a_copy": ("real-00", 0), "a_other": ("real-00", 1), "b": ("real-01", 0)}
    for name, (clip_name, digit) in answers.items():
        shutil.copy(PACKAGED_SPEECH.with_name(f"{clip_name}.flac"), tmp_path / f"{name}.flac")
        row = {"response": f"Detection Result: {digit}", "audios": ["/original/clip.flac"]}
        (tmp_path / f"{name}.txt").write_text(json.dumps(row))
    monkeypatch.setattr("thinkomni.cli.agree.Detector", lambda *_: detector)
    monkeypatch.setattr(detector, "screen", screen := mock.Mock(wraps=detector.screen))
    assert main(["agree", str(tmp_path), str(tmp_path / "b.txt"), "--least", "0.5"]) == 0
    assert screen.call_count == 2 and "2 of 3 clips agree" in capsys.readouterr().out
