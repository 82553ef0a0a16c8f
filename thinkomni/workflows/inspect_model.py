"""Describe a bundle or checkpoint from its metadata, and verify the checksum of each of its files."""

from pathlib import Path
from typing import Any, TypedDict, cast

from thinkomni.artifacts.metadata import Artifact, Bundle, Checkpoint, FileRecord, compute_model_fingerprint
from thinkomni.audio.condition import CONDITION_NAMES, DEFAULT_CONDITION
from thinkomni.errors import summarize_error
from thinkomni.inference.decision import MIN_LONG_DURATION_S
from thinkomni.utils.hashing import hash_file
from thinkomni.utils.printable import escape_unprintable
from thinkomni.utils.progress import tqdm
from thinkomni.utils.tables import Table


class ThresholdRow(TypedDict):
    judge: str
    condition: str | None  # None if the thresholds apply to all audio
    real_threshold: float
    threshold: float
    long_threshold: float


class Inspection(TypedDict):
    """The object that `thinkomni inspect --json` prints; docs/screening.md defines its keys."""

    path: str
    kind: str
    format: int
    model: str
    profile: str
    window_s: float
    modes: list[str]
    quantization: dict[str, Any] | None
    provenance: dict[str, Any]
    calibrated_on: str | None
    thresholds: list[ThresholdRow]
    file_count: int
    size_bytes: int
    verified: bool
    problems: list[str]
    unlisted_files: list[str]


def inspect_model(directory: Path) -> Inspection:
    """Raise `ModelError` if the metadata is unreadable. Damage to any other file is listed in `problems`."""
    artifact: Artifact
    if not Bundle.exists_in(directory) and Checkpoint.exists_in(checkpoint := Checkpoint.resolve_directory(directory)):
        directory, artifact = checkpoint, Checkpoint.load(checkpoint, check_sizes=False)
    else:
        artifact = Bundle.load(directory, check_sizes=False)
    files = tqdm(artifact.files.items(), "verifying", unit=" files", delay=1, leave=False, disable=None)
    problems = [f"{name}: {problem}" for name, record in files if (problem := _verify_file(directory / name, record))]
    if not artifact.files:
        problems.append(f"{artifact.FILE}: lists no checksums")
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
    return {
        "path": str(directory.absolute()),
        "kind": type(artifact).__name__.lower(),
        "format": artifact.format,
        "model": compute_model_fingerprint(directory),
        "profile": artifact.profile.name,
        "window_s": artifact.profile.window_s,
        "modes": list(artifact.profile.modes),
        "quantization": artifact.quantization.model_dump() if isinstance(artifact, Bundle) else None,
        "provenance": dict(artifact.provenance),
        "calibrated_on": artifact.calibration.fitted_on,
        "thresholds": _list_thresholds(artifact),
        "file_count": len(artifact.files),
        "size_bytes": sum(record.size for record in artifact.files.values()),
        "verified": not problems,
        "problems": problems,
        "unlisted_files": sorted(names - {artifact.FILE, *artifact.files}),
    }


def _verify_file(path: Path, record: FileRecord) -> str | None:
    """Return what is wrong with the file, if anything. Unlike loading, this hashes a file of any size."""
    try:
        if not path.is_file():
            return "missing"
        if (size := path.stat().st_size) != record.size:
            return f"has {size} bytes, expected {record.size}"
        return None if hash_file(path) == record.sha256 else "its checksum differs"
    except OSError as error:
        return f"cannot be read: {summarize_error(error)}"


def _list_thresholds(artifact: Artifact) -> list[ThresholdRow]:
    rows: list[ThresholdRow] = []
    for judge, rule in artifact.calibration.rules.items():
        for condition in CONDITION_NAMES if rule.conditions else [None]:
            short, long = (
                rule.get_thresholds(condition or DEFAULT_CONDITION, time) for time in (0, MIN_LONG_DURATION_S)
            )
            thresholds = {"real_threshold": short.real, "threshold": short.forged, "long_threshold": long.forged}
            rows.append(cast(ThresholdRow, {"judge": judge, "condition": condition, **thresholds}))
    return rows


def format_inspection(inspection: Inspection) -> str:
    fields = {
        inspection["kind"]: inspection["path"],
        "format": inspection["format"],
        "fingerprint": inspection["model"],
        "profile": f"{inspection['profile']}, with windows of {inspection['window_s']:g} s",
        "modes": ", ".join(inspection["modes"]),
        "quantisation": _format_mapping(inspection["quantization"] or {}) or "none",
        "provenance": _format_mapping(inspection["provenance"]) or "unknown",
        "calibrated on": inspection["calibrated_on"] or "not calibrated",
        "files": f"{inspection['file_count']}, {inspection['size_bytes'] / 2**20:.1f} MiB",
    }
    header = ["judge", "condition", "real below", "forged from", f"forged from, at {MIN_LONG_DURATION_S:g} s or longer"]
    rows = [
        [row["judge"], row["condition"] or "any"]
        + [f"{value:.4g}" for value in (row["real_threshold"], row["threshold"], row["long_threshold"])]
        for row in inspection["thresholds"]
    ]
    status = [f"not part of the {inspection['kind']}: {name}" for name in inspection["unlisted_files"]]
    status += [f"FAILED {problem}" for problem in inspection["problems"]] or ["verified: every checksum matches"]
    description = "\n".join(escape_unprintable(f"{name:<15}{value}") for name, value in fields.items())
    return "\n\n".join([description, Table(header, rows).format_text(), "\n".join(map(escape_unprintable, status))])


def _format_mapping(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items() if not isinstance(value, dict))
