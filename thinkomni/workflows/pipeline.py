"""Run every step from a manifest to a benchmarked bundle, resuming after the steps that have finished."""

import argparse
import json
import logging
import shlex
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from thinkomni import manifest
from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.audio.discovery import find_files
from thinkomni.errors import DataError
from thinkomni.profile import load_profile
from thinkomni.utils.files import write_atomically, write_text_atomically
from thinkomni.utils.hashing import compute_fingerprint, hash_file
from thinkomni.utils.outputs import OutputFormat, check_output_file
from thinkomni.workflows.calibrate import resolve_false_alarm_rate, select_validation_clips

logger = logging.getLogger(__name__)

REPORT_DIRECTORY = "report"
_STATE_FILE = "pipeline.json"
_STATE_FORMAT = OutputFormat.from_header("the settings file of a pipeline", r'\{\s*"split\.jsonl":')
_STDERR_FILENO = 2


def run_pipeline(
    manifest_path: Path,
    output_directory: Path,
    profile: str,
    options: dict[str, list[str]],
    false_alarm_rate: float | None = None,
    false_alarms_per_hour: float | None = None,
) -> Path:
    """Return the bundle's directory, or raise `CalledProcessError` if a step fails.

    `options` has the extra arguments of the steps `forge`, `train`, `export`, `calibrate` and `bench`.
    The false-alarm targets are those in `options["calibrate"]`, and are validated before training.
    """
    check_output_file(output_directory / _STATE_FILE, _STATE_FORMAT)
    hash_cached = cache(hash_file)
    audio_checksums = _hash_audio(manifest_path, hash_cached)
    root = output_directory.absolute()
    split, forged, annotated = root / "split.jsonl", root / "forged" / "manifest.jsonl", root / "annotated.jsonl"
    checkpoint, exported, bundle = root / "checkpoint", root / "uncalibrated", root / "bundle"
    bench_inputs = ["--checkpoint", checkpoint, "--bundle", bundle, "--manifest", annotated]
    bench = root / "bench.jsonl"
    steps: dict[Path, list[object]] = {
        split: ["data", "split", manifest_path.absolute(), "--out", split],
        forged: ["data", "forge", split, "--out", forged.parent, *options["forge"]],
        annotated: ["data", "annotate", forged, "--out", annotated],
        checkpoint: ["train", annotated, "--out", root, "--profile", profile, *options["train"]],
        exported: ["export", checkpoint, "--out", exported, "--calibration", annotated, *options["export"]],
        bundle: ["calibrate", annotated, "--bundle", exported, "--out", bundle, *options["calibrate"]],
        bench: ["bench", *bench_inputs, "--out", root / REPORT_DIRECTORY, "--json", *options["bench"]],
    }
    settings: dict[Path, object] = {split: hash_file(manifest_path), forged: options["forge"]}
    settings |= {exported: options["export"], bundle: options["calibrate"]}
    settings[checkpoint] = [load_profile(profile).model_dump(mode="json"), options["train"]]
    state = _check_and_save_settings(root, settings, compute_fingerprint(audio_checksums))

    def hash_clips(path: Path) -> object:
        return hash_file(path), _hash_audio(path, hash_cached)

    # The inputs of each step. They are hashed just before the step, because an earlier step may have been rerun.
    input_hashers: dict[Path, list[Callable[[], object]]] = {
        forged: [partial(hash_file, split), partial(_hash_forge_resources, options["forge"])],
        annotated: [partial(hash_clips, forged)],
        checkpoint: [partial(hash_clips, annotated)],
        exported: [partial(compute_model_fingerprint, checkpoint)],
        bundle: [partial(compute_model_fingerprint, exported)],
        bench: [partial(compute_model_fingerprint, bundle), lambda: options["bench"]],
    }

    for output_path, arguments in steps.items():
        name, argv = output_path.relative_to(root).as_posix(), list(map(str, arguments))
        fingerprint = compute_fingerprint([hash_input() for hash_input in input_hashers.get(output_path, ())])
        if output_path.exists() and state["inputs"].get(name, fingerprint) != fingerprint:
            if output_path != bench:
                stale_paths = [path for path in list(steps)[list(steps).index(output_path) :] if path.exists()]
                names = ", ".join(str(path.relative_to(root)) for path in stale_paths)
                hint = f"delete {names} to rebuild, or pass a different --out"
                raise DataError(f"{output_path}: its inputs have changed since it was built; {hint}")
            bench.unlink()
        state["inputs"][name] = fingerprint
        write_text_atomically(root / _STATE_FILE, json.dumps(state))
        logger.info("thinkomni %s%s", shlex.join(argv), " (already done)" if output_path.exists() else "")
        if output_path.exists():
            continue
        if output_path == checkpoint:
            _check_validation_split(annotated, false_alarm_rate, false_alarms_per_hour)
        # One process per step releases the step's memory. Only `bench` writes its output to stdout.
        command = [sys.executable, "-P", "-m", "thinkomni", *argv]
        if argv[0] == "bench":
            rows = subprocess.check_output(command)
            with write_atomically(output_path) as temporary_path:
                temporary_path.write_bytes(rows)
        else:
            subprocess.check_call(command, stdout=_STDERR_FILENO)
    return bundle


def _hash_audio(manifest_path: Path, hash_path: Callable[[Path], str]) -> list[str]:
    return [hash_path(clip.audio) for clip in manifest.read(manifest_path) if clip.audio.is_file()]


def _hash_forge_resources(forge_options: list[str]) -> list[list[str]]:
    """Hash the recordings in the directories of `--noise` and `--rooms`."""
    parser = argparse.ArgumentParser("thinkomni pipeline --forge", add_help=False)
    for option in "--noise", "--rooms":
        parser.add_argument(option, type=Path)
    directories = filter(None, vars(parser.parse_known_args(forge_options)[0]).values())
    return [[hash_file(Path(name)) for name in find_files(directory)] for directory in directories]


def _check_validation_split(path: Path, false_alarm_rate: float | None, false_alarms_per_hour: float | None) -> None:
    try:
        resolve_false_alarm_rate(select_validation_clips(manifest.read(path)), false_alarm_rate, false_alarms_per_hour)
    except DataError as error:
        hint = "pass a larger --forge='--count N' with a different --out, or --calibrate='--false-alarm-rate R'"
        raise DataError(f"cannot calibrate on the validation split: {error}; {hint}") from error


def _check_and_save_settings(root: Path, settings: dict[Path, object], audio_fingerprint: str) -> dict[str, Any]:
    """Return the state. Raise `DataError` if an existing output, a key of `settings`, has other settings or audio."""
    state_path, current = root / _STATE_FILE, {str(path.relative_to(root)): settings[path] for path in settings}
    saved = json.loads(state_path.read_bytes()) if state_path.exists() else {}
    # Releases up to 0.3.1 stored no "audio" or "inputs" key.
    if saved.get("audio", audio_fingerprint) != audio_fingerprint and any(path.exists() for path in settings):
        raise DataError(f"{root}: was built from another manifest or other audio; pass a different --out")
    for name, value in current.items():
        if (root / name).exists() and saved.get(name) != value:
            raise DataError(f"{root / name}: was built from another manifest or other settings; pass a different --out")
    state = current | {"audio": audio_fingerprint, "inputs": saved.get("inputs", {})}
    write_text_atomically(state_path, json.dumps(state))
    return state
