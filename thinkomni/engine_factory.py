"""Opens a bundle or checkpoint as an `Engine`."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from thinkomni.artifacts.authors_checkpoint import is_authors_checkpoint
from thinkomni.artifacts.metadata import Bundle, Checkpoint, compute_model_fingerprint
from thinkomni.edge.decoding import Thinker
from thinkomni.edge.engine import Engine
from thinkomni.errors import ModelError
from thinkomni.profile import DEVICES
from thinkomni.utils.assets import DEFAULT_BUNDLE

if TYPE_CHECKING:
    from thinkomni.model.checkpoint import LazyCheckpoint
    from thinkomni.model.network import ThinkOmni


def open_engine(
    directory: str | os.PathLike[str] | None, device: str = "cpu", thread_count: int | None = None
) -> Engine:
    """Open a bundle, or a checkpoint on the float back end. If `directory` is None, open the default bundle."""
    if device not in DEVICES:
        raise ModelError(f"device must be one of {', '.join(DEVICES)}, got {device!r}")
    path = DEFAULT_BUNDLE if directory is None else Path(directory)
    engine = _open_directory(path, device, thread_count)
    engine.fingerprint = compute_model_fingerprint(path)
    return engine


def _open_directory(path: Path, device: str, thread_count: int | None) -> Engine:
    is_checkpoint = not Bundle.exists_in(path) and Checkpoint.exists_in(Checkpoint.resolve_directory(path))
    if is_checkpoint or is_authors_checkpoint(path):
        from thinkomni.model.devices import select_dtype
        from thinkomni.model.loading import read_checkpoint

        checkpoint = read_checkpoint(path)
        dtype = select_dtype(checkpoint.metadata.profile, device)
        return create_float_engine(checkpoint, checkpoint.load(dtype, device))
    from thinkomni.edge.loading import open_bundle

    return open_bundle(path, device, thread_count)


def create_float_engine(checkpoint: "LazyCheckpoint", model: "ThinkOmni") -> Engine:
    from thinkomni.model.float_backend import FloatBackend

    backend, metadata = FloatBackend(model), checkpoint.metadata
    open_thinker = partial(Thinker, backend, metadata.profile, checkpoint.tokenizer, checkpoint.draft_table)
    return Engine(metadata.profile, metadata.calibration, backend, open_thinker, model.lm_head.weight.device.type)
