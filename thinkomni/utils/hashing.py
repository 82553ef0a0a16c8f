"""Digests that are stored on disk to detect changed inputs."""

import hashlib
import json
from dataclasses import is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydantic import BaseModel

_get_package_version = cache(lambda: version("thinkomni"))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(*values: object) -> str:
    """Return the SHA-256 of `values` as canonical JSON, which does not depend on class names or field order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_to_json_value).encode()).hexdigest()


def compute_recording_fingerprint(path: Path, *decoding_options: object) -> str:
    """Return the cache key of anything computed from the audio in `path`. Releases may decode or score differently."""
    return compute_fingerprint(_get_package_version(), hash_file(path), decoding_options)


def _to_json_value(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True)
    if is_dataclass(value):
        return vars(value)
    if isinstance(value, Path | np.generic):
        return str(value)
    raise TypeError(f"cannot fingerprint a value of type {type(value).__name__}")


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size in bytes and the modification time in nanoseconds, which change when the file does."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns
