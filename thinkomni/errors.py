"""Errors that a user can fix. Each message is one line that names the file or value, and the cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class ThinkOmniError(Exception):
    """The base class of the package's errors."""


class AudioError(ThinkOmniError):
    """A recording is missing, is corrupt or exceeds a limit."""


class DataError(ThinkOmniError):
    """A manifest, corpus or predictions file is invalid."""


class ModelError(ThinkOmniError):
    """A profile, checkpoint, bundle or device is invalid or unavailable."""


class AnswerError(ModelError):
    """The Thinker generated no valid answer for one window. Other windows can still succeed."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message, for inclusion in a `ThinkOmniError`."""
    text = getattr(error, "strerror", None) or str(error).strip()
    return text.splitlines()[0] if text else type(error).__name__


@contextmanager
def reraise_as(error_class: type[ThinkOmniError], prefix: str, *caught_classes: type[Exception]) -> Iterator[None]:
    """Re-raise any of `caught_classes` as `error_class`, with `prefix` before its summary."""
    try:
        yield
    except ThinkOmniError:
        raise
    except caught_classes as error:
        raise error_class(f"{prefix}: {summarize_error(error)}") from error
