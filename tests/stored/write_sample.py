"""Store a tiny model in the current format, and print its rows for `test_format_compatibility.py`."""

from pathlib import Path
from tempfile import TemporaryDirectory

from thinkomni import Detector, manifest
from thinkomni.artifacts.metadata import FORMAT_VERSION
from thinkomni.cli import main
from thinkomni.data.rationales.measured import annotate_clips
from thinkomni.export.bundle import ExportSettings, export_bundle
from thinkomni.model.loading import read_checkpoint
from thinkomni.profile import load_profile
from thinkomni.train.trainer import train_model
from thinkomni.utils.assets import PACKAGED_SPEECH
from thinkomni.workflows.default_model import package_model

sample_directory = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
assert not sample_directory.exists(), f"{sample_directory}: already exists"
overrides = {"vocabulary": "derived", "cue_input": True, "decoder": {"vocab_size": 512}}
overrides |= {"frame_head": {"floor_db": -55}}
schedule = {"frames": {"steps": 40}, "afa": {"steps": 20}}
profile = load_profile("tiny").apply_overrides(overrides | {"training": {"cache": True, "schedule": schedule}})
clips = annotate_clips(manifest.read(PACKAGED_SPEECH)[::6])
with TemporaryDirectory() as directory:
    exported, calibrated = Path(directory, "exported"), Path(directory, "calibrated")
    checkpoint = train_model(clips, Path(directory, "run"), profile)
    export_bundle(read_checkpoint(checkpoint), exported, clips, ExportSettings(cpu_only=True))
    assert not main(["calibrate", str(PACKAGED_SPEECH), "--bundle", str(exported), "--out", str(calibrated)])
    package_model(checkpoint, calibrated, sample_directory)
for kind in ("bundle", "checkpoint"):
    result = Detector(sample_directory / kind).screen(PACKAGED_SPEECH.with_name("real-01.flac"), mode="explain")
    print(f'("{sample_directory.name}/{kind}", "{result.label}", {result.score:.4f}, {result.frames.mean():.4f}),')
