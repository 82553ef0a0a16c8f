"""Paths of the data files that ship with the package."""

from pathlib import Path

ASSETS_DIRECTORY = Path(__file__).parents[1] / "assets"
COLORMAP = ASSETS_DIRECTORY / "magma.png"
CUE_RANGES = ASSETS_DIRECTORY / "cue_ranges.json"
DEFAULT_BUNDLE = ASSETS_DIRECTORY / "default" / "bundle"
DEFAULT_CHECKPOINT = ASSETS_DIRECTORY / "default" / "checkpoint"
PACKAGED_SPEECH = ASSETS_DIRECTORY / "speech" / "manifest.jsonl"
VAD_MODEL = ASSETS_DIRECTORY / "silero" / "silero_vad_16k_sequence.onnx"
