"""Detect a checkpoint in the paper authors' format without importing torch."""

from pathlib import Path

from thinkomni.artifacts.metadata import Bundle, Checkpoint

# Only this Hugging Face account's repositories are downloaded, so that a mistyped path never starts a download.
HUB_ACCOUNT = "beyond0814"


def is_authors_checkpoint(path: Path) -> bool:
    """Return whether `path` is a directory of transformers weights, or a repository id of `HUB_ACCOUNT`."""
    if not path.exists():
        return len(path.parts) == 2 and path.parts[0].lower() == HUB_ACCOUNT
    return any(path.glob("model*.safetensors")) and not (Bundle.exists_in(path) or Checkpoint.exists_in(path))
