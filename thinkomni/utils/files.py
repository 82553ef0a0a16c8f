"""Atomic writes of files and directories."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# `write` and `fsync` raise these without a file name.
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def attribute_errors(path: Path, internal_path: Path | None = None) -> Iterator[None]:
    """Name `path` in an `OSError` that concerns `internal_path`, or that a full disk raised without a file name."""
    try:
        yield
    except OSError as error:
        if not isinstance(error.filename, str | os.PathLike):
            if error.errno in _STORAGE_ERRNOS:
                error.filename = os.fspath(path)
        elif internal_path:
            for filename in map(Path, filter(None, (error.filename, error.filename2))):
                if filename.is_relative_to(internal_path):
                    error.filename = os.fspath(path / filename.relative_to(internal_path))
        raise


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds.

    A killed process leaves the temporary path behind, so do any long computation before entering the block.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        with attribute_errors(path, temporary_path):
            yield temporary_path
            temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        with suppress(OSError):  # a read-only file system raises even if the file does not exist
            temporary_path.unlink()


def write_text_atomically(path: Path, text: str, errors: str = "strict") -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", errors)


def check_writable(path: Path) -> None:
    """Create the parent directories, and raise an `OSError` that names `path` unless a file can be written there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        error.filename = os.fspath(path)
        raise
