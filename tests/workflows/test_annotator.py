from dataclasses import replace

import numpy as np

from thinkomni import manifest
from thinkomni.audio.io import write_audio
from thinkomni.cli import main
from thinkomni.manifest import Clip
from thinkomni.text.answer import Reason
from thinkomni.workflows.annotator import Annotator

RATIONALES = {"real": (Reason("Vocal Texture", "hum"),), "fake": (Reason("Prosodic Features", "whine"),)}
PROFILE = """
extends = "tiny"
[training]
stages = ["sfa"]
schedule.sfa = { batch = 2, micro_batch = 2, steps = 120 }
"""


def write_tone_clip(path, label, frequency_hz):
    write_audio(path, 0.2 * np.sin(2 * np.pi * frequency_hz * np.arange(8000) / 16000))
    return Clip(path, label, 0.5)


def test_expand_trains_on_seeds_annotates_remaining_clips_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tones = [("real", 200), ("fake", 5000), ("real", 205), ("fake", 5010), ("fake", 201)]
    clips = [write_tone_clip(tmp_path / f"{frequency_hz}.wav", label, frequency_hz) for label, frequency_hz in tones]
    (tmp_path / "quick.toml").write_text(PROFILE)
    argv = ["data", "annotate", "in.jsonl", "--expand", "run", "--profile", "quick.toml", "--out", "out.jsonl"]
    manifest.write(tmp_path / "in.jsonl", clips)
    assert main(argv) == 1
    assert "requires seed rationales" in capsys.readouterr().err

    clips[:2] = [
        replace(clip, rationale=RATIONALES[clip.label], rationale_method="model-labelled") for clip in clips[:2]
    ]
    manifest.write(tmp_path / "in.jsonl", clips)
    for _ in range(2):
        assert main(argv) == 0
        annotated = manifest.read(tmp_path / "out.jsonl")
        # The last clip is labelled fake but has the frequency of the real class, so its rationale is discarded.
        assert [clip.rationale for clip in annotated] == [*RATIONALES.values(), *RATIONALES.values(), ()]
        assert [clip.rationale_method for clip in annotated[1:3]] == [
            "model-labelled",
            "model-labelled by a quick annotator",
        ]
        monkeypatch.setattr(Annotator, "generate_rationale", None)  # The second run must reuse the journal.
