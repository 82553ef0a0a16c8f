import shutil
from pathlib import Path

import pytest

from thinkomni.artifacts.metadata import Bundle, Checkpoint
from thinkomni.errors import ModelError
from thinkomni.workflows import default_model

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
CHECKPOINT, BUNDLE = STORED_DIRECTORY / "format-2/checkpoint", STORED_DIRECTORY / "format-2/bundle"


@pytest.fixture
def output_directory(tmp_path):
    (directory := tmp_path / "default").mkdir()
    (directory / "stale.bin").touch()
    return directory


def test_package_model_replaces_the_directory_and_copies_the_calibration(tmp_path, output_directory):
    bundle = Bundle.load(bundle_directory := shutil.copytree(BUNDLE, tmp_path / "bundle"))
    calibration = bundle.calibration.model_copy(update={"frame_logit": 1.25})
    bundle.model_copy(update={"calibration": calibration}).save(bundle_directory)
    default_model.package_model(CHECKPOINT, bundle_directory, output_directory)
    assert sorted(path.name for path in output_directory.iterdir()) == ["bundle", "checkpoint"]
    assert Checkpoint.load(output_directory / "checkpoint").calibration == calibration
    assert Bundle.load(output_directory / "bundle").files == bundle.files


def test_package_model_rejects_the_bundle_of_another_checkpoint(output_directory):
    with pytest.raises(ModelError, match="was not exported from"):
        default_model.package_model(CHECKPOINT, STORED_DIRECTORY / "format-1/bundle", output_directory)


def test_package_model_rejects_a_large_file_and_keeps_the_previous_model(output_directory, monkeypatch):
    monkeypatch.setattr(default_model, "MAX_FILE_BYTES", 500_000)
    with pytest.raises(ModelError, match=r"trained\.safetensors: is larger than 500000 bytes"):
        default_model.package_model(CHECKPOINT, BUNDLE, output_directory)
    assert [path.name for path in output_directory.iterdir()] == ["stale.bin"]
