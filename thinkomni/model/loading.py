"""Read a checkpoint that `train` wrote, or that of the paper's authors, whose keys the `authors` profile maps."""

from pathlib import Path

from thinkomni.artifacts.authors_checkpoint import is_authors_checkpoint
from thinkomni.artifacts.metadata import Checkpoint
from thinkomni.errors import ModelError
from thinkomni.model import weights
from thinkomni.model.checkpoint import LazyCheckpoint, read_trained_checkpoint
from thinkomni.model.network import ThinkOmni
from thinkomni.profile import Profile, load_profile
from thinkomni.text.draft_table import DraftTable

PROFILE_FILE = "profile.toml"
SKIPPED_PREFIXES = (
    "talker.",  # speech generation
    "token2wav.",  # speech generation
    "thinker.xlsr.w2v2_model.masked_spec_embed",  # for pre-training only
    "thinker.cross_attn.pos_encoding.pe",  # a constant table that SAFE recomputes
)


def read_checkpoint(path: Path) -> LazyCheckpoint:
    return read_authors_checkpoint(path) if is_authors_checkpoint(path) else read_trained_checkpoint(path)


def read_authors_checkpoint(path: Path) -> LazyCheckpoint:
    """`path` is a directory or a hub name. A `profile.toml` in the directory replaces the `authors` profile."""
    source = str(path.resolve()) if path.is_dir() else path.as_posix()
    profile = load_profile(path / PROFILE_FILE if (path / PROFILE_FILE).is_file() else "authors")
    profile = profile.apply_overrides({"pretrained": {name: {"source": source} for name in profile.pretrained}})
    tokenizer = weights.load_initial_tokenizer(profile)
    _validate_tensors(profile, source)
    metadata = Checkpoint(profile=profile, provenance={"authors_checkpoint": source})
    return LazyCheckpoint(metadata, weights.create_initial_loader(profile), tokenizer, DraftTable({}))


def _validate_tensors(profile: Profile, source: str) -> None:
    """Check all tensor names and shapes first: export loads layers lazily, and would otherwise fail hours later."""
    tensors = weights.read_pretrained_tensors(source, profile.pretrained["thinker"].revision)
    parameters = ThinkOmni(profile).named_parameters()
    shapes = {weights.resolve_pretrained_key(profile, name)[1]: tuple(value.shape) for name, value in parameters}
    unknown = {key for key in tensors.keys() - shapes.keys() if not key.startswith(SKIPPED_PREFIXES)}
    for message, keys in (("lacks the tensor", shapes.keys() - tensors.keys()), ("has the unknown tensor", unknown)):
        if keys:
            raise ModelError(f"{source}: {message} {min(keys)}" + f" and {len(keys) - 1} more" * (len(keys) > 1))
    for key, expected_shape in shapes.items():
        if (actual_shape := tuple(tensors[key]().shape)) != expected_shape:
            raise ModelError(f"{source}: tensor {key} has shape {actual_shape}, expected {expected_shape}")
