"""ASVspoof protocol files, and PartialSpoof, which adds frame labels to the ASVspoof 2019 format."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni.data.importers.segment_labels import build_row
from thinkomni.errors import DataError, reraise_as
from thinkomni.manifest import parse_label
from thinkomni.utils.intervals import find_runs
from thinkomni.utils.parsing import read_lines, split_fields

_FRAMES_PER_S = 100
_LOAD_ERRORS = (pickle.UnpicklingError, EOFError, ValueError, TypeError, AttributeError)
_ALLOWED_PICKLE_GLOBALS = {
    "numpy._core.multiarray": ("_reconstruct", "scalar"),
    "numpy": ("ndarray", "dtype"),
    "collections": ("defaultdict",),
    "builtins": ("list",),
}


def parse_asv2019(line: str) -> dict[str, Any]:
    speaker, name, _, attack, key = split_fields(line, 5)
    return _build_protocol_row(speaker, name, attack, key)


def parse_asv5(line: str) -> dict[str, Any]:
    fields = split_fields(line, 6, 10)
    attack, key = fields[7:9] if len(fields) == 10 else fields[4:]
    return _build_protocol_row(fields[0], fields[1], attack, key)


def _build_protocol_row(speaker: str, name: str, attack: str, key: str) -> dict[str, Any]:
    label = parse_label(key)
    return {"audio": name, "label": label, "speaker": speaker, "generator": None if label == "real" else attack}


def read_partialspoof(protocol_path: Path) -> Iterator[tuple[str, tuple[str, dict[str, np.ndarray]]]]:
    split = next((part for part in protocol_path.name.split(".") if part in ("train", "dev", "eval")), None)
    name = f"segment_labels/{split}_seglab_{1 / _FRAMES_PER_S}.npy"
    label_path = next((parent / name for parent in protocol_path.parents if (parent / name).is_file()), None)
    if not label_path:
        raise DataError(f"{protocol_path}: {name} not found in any parent directory")
    with reraise_as(DataError, f"{label_path}: cannot read frame labels", *_LOAD_ERRORS), label_path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        frame_labels = dict(_RestrictedUnpickler(file).load().item())
    return ((location, (line, frame_labels)) for location, line in read_lines(protocol_path))


def parse_partialspoof(record: tuple[str, dict[str, np.ndarray]]) -> dict[str, Any]:
    line, frame_labels = record
    row = parse_asv2019(line) | {"generator": None}  # The attack column is always "CON", not a generator name.
    if row["audio"] not in frame_labels:
        raise ValueError(f"{row['audio']} has no frame labels")
    is_fake = np.asarray(frame_labels[row["audio"]]).astype(str) == "0"
    spans = [(start / _FRAMES_PER_S, end / _FRAMES_PER_S) for start, end in find_runs(is_fake)]
    return row | build_row(spans, len(is_fake) / _FRAMES_PER_S, is_real=row["label"] == "real")


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only arrays and containers, because an unrestricted pickle can execute arbitrary code."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if name not in _ALLOWED_PICKLE_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"pickle global {module}.{name} is not allowed")
        return super().find_class(module, name)
