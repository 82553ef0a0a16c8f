"""Group clips by a manifest column, for `evaluate --by`."""

import unicodedata
from collections.abc import Sequence

from thinkomni.errors import DataError
from thinkomni.manifest import Clip
from thinkomni.utils.columns import identify_column, is_missing, normalize_header

MISSING_GROUP = "(none)"
_FIELDS = ("audio", "label", "channel", "source", "generator", "family", "speaker", "language", "transcript", "split")
_MAX_GROUPS = 1_000  # each group has its own bootstrap


def get_group_names(clips: Sequence[Clip], column: str) -> list[str]:
    """Return each clip's value in `column`, whose name is matched as the manifest's keys are."""
    extra_keys = dict.fromkeys(key for clip in clips for key in clip.extra)
    keys = [key for key in extra_keys if normalize_header(key) == normalize_header(column)]
    keys = [column] if column in keys else keys
    identity = None if keys and column not in _FIELDS else identify_column(column)
    field_name = identity.name if identity and identity.name in (*_FIELDS, "duration", "rationale_method") else None
    names = []
    for clip in clips:
        # A "channel" such as "telephone" is an extra key.
        values = (getattr(clip, field_name) if field_name else None, *map(clip.extra.get, keys))
        names.append(next((_format_value(value) for value in values if not is_missing(value)), MISSING_GROUP))
    if set(names) == {MISSING_GROUP}:
        fields = [name for name in _FIELDS if any(getattr(clip, name) is not None for clip in clips)]
        raise DataError(f"--by {column}: no clip has that column; choose from {', '.join([*fields, *extra_keys])}")
    if (group_count := len(set(names))) > _MAX_GROUPS:
        raise DataError(f"--by {column}: has {group_count} distinct values, and the limit is {_MAX_GROUPS}")
    return names


def _format_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # pandas converts a column that has a missing value to floats
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())
