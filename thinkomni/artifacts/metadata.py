"""The metadata file of a checkpoint or a bundle: its schema, loading, saving and integrity checks."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypedDict

from pydantic import GetPydanticSchema, ValidationError

from thinkomni.errors import ModelError, summarize_error
from thinkomni.inference.decision import Calibration
from thinkomni.profile import Profile, Settings, format_validation_error
from thinkomni.utils.hashing import compute_fingerprint, get_file_signature, hash_file

FORMAT_VERSION = 4

# Hashing gigabytes would double the start-up time, so only the size of a larger file is checked.
_MAX_HASHED_BYTES = 256 << 20


class FileRecord(Settings):
    size: int
    sha256: str


class Provenance(TypedDict, total=False):
    weights: str
    authors_checkpoint: str
    fingerprint: str
    training_clips: int
    processes: int
    thinkomni: str
    calibration_clips: int
    errors_against_torch: dict[str, float]


class Artifact(Settings):
    FILE: ClassVar[str]

    format: int = FORMAT_VERSION
    profile: Profile
    calibration: Calibration = Calibration()
    # Validated as a plain dict, which preserves unknown keys and the key order.
    provenance: Annotated[Provenance, GetPydanticSchema(lambda _, get_schema: get_schema(dict[str, Any]))] = {}
    files: dict[str, FileRecord] = {}

    @classmethod
    def exists_in(cls, directory: Path) -> bool:
        return (directory / cls.FILE).is_file()

    @classmethod
    def load(cls, directory: Path, check_sizes: bool = True) -> Self:
        path, kind = directory / cls.FILE, cls.__name__.lower()
        if not path.is_file():
            reason = f"it has no {cls.FILE}" if directory.exists() else "no such directory"
            raise ModelError(f"{directory}: not a {kind}: {reason}")
        try:
            data = json.loads(path.read_bytes())
            if isinstance(data, dict) and isinstance(data.get("format"), int) and data["format"] > FORMAT_VERSION:
                raise ModelError(f"{path}: format {data['format']} needs a newer release of thinkomni")
            artifact = cls.model_validate(data)
        except ValidationError as error:
            raise ModelError(f"{path}: corrupt: {format_validation_error(error)}") from error
        except ValueError as error:
            raise ModelError(f"{path}: corrupt: {summarize_error(error)}") from error
        for name, record in artifact.files.items() if check_sizes else ():
            if not (directory / name).is_file():
                raise ModelError(f"{directory / name}: missing from the {kind}")
            if (size := (directory / name).stat().st_size) != record.size:
                raise ModelError(f"{directory / name}: corrupt: {size} bytes where the {kind} lists {record.size}")
        return artifact

    def verify_files(self, directory: Path, prefix: str | tuple[str, ...] = "") -> None:
        """Verify the checksums of the files whose names start with `prefix`."""
        for name, record in self.files.items():
            should_verify = name.startswith(prefix) and record.size <= _MAX_HASHED_BYTES
            if should_verify and hash_file(directory / name) != record.sha256:
                raise ModelError(f"{directory / name}: corrupt: its checksum differs from that in {self.FILE}")

    def verify_shards(self, directory: Path, prefix: str | tuple[str, ...]) -> None:
        """As `verify_files`, but the size limit applies to the sum of the files."""
        if sum(record.size for name, record in self.files.items() if name.startswith(prefix)) <= _MAX_HASHED_BYTES:
            self.verify_files(directory, prefix)

    def save_with_checksums(self, directory: Path) -> Self:
        """Write the metadata file, with the size and checksum of every other file in `directory`."""
        paths = sorted(path for path in directory.rglob("*") if path.is_file() and path != directory / self.FILE)
        files = {
            path.relative_to(directory).as_posix(): FileRecord(size=path.stat().st_size, sha256=hash_file(path))
            for path in paths
        }
        artifact = self.model_copy(update={"files": files})
        artifact.save(directory)
        for path in paths:
            shutil.copymode(directory / self.FILE, path)  # safetensors ignores the umask and uses mode 0600
        return artifact

    def save(self, directory: Path) -> None:
        current = self.model_copy(update={"format": FORMAT_VERSION})  # `load` has migrated any older format
        (directory / self.FILE).write_text(current.model_dump_json(indent=1) + "\n", "utf-8")


class Checkpoint(Artifact):
    """The trained parameters. The profile references the pretrained weights, which are not copied."""

    FILE = "checkpoint.json"
    WEIGHTS_FILE: ClassVar[str] = "trained.safetensors"

    @classmethod
    def resolve_directory(cls, directory: Path) -> Path:
        """Return the checkpoint's directory, given either that or the output directory of `train`."""
        return directory / "checkpoint" if cls.exists_in(directory / "checkpoint") else directory


class Quantization(Settings):
    bits: int
    group_size: int
    method: str
    encoder_bits: int


class Bundle(Artifact):
    FILE = "bundle.json"

    quantization: Quantization


def compute_model_fingerprint(directory: Path) -> str:
    """Hash the metadata file, which lists every file's checksum. For other formats, hash the files or the hub name."""
    for path in (directory / Bundle.FILE, Checkpoint.resolve_directory(directory) / Checkpoint.FILE):
        if path.is_file():
            return hash_file(path)
    digests = {
        path.name: hash_file(path) if path.stat().st_size <= _MAX_HASHED_BYTES else get_file_signature(path)
        for path in directory.glob("*")
        if path.is_file()
    }
    return compute_fingerprint(digests or directory)


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ModelError(f"{directory}: already exists and is not an empty directory; pass a different output path")
