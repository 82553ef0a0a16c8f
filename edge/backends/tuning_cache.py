"""Caches the result of a timing measurement on disk, so that every later run on this machine makes the same choice."""

import json
import logging
from collections.abc import Callable
from typing import Any

from thinkomni.utils.cache import get_cache_directory
from thinkomni.utils.files import write_text_atomically
from thinkomni.utils.hashing import compute_fingerprint

logger = logging.getLogger(__name__)


def load_or_measure(key: list[Any], measure: Callable[[], list[Any]]) -> list[Any]:
    """`key` and the result of `measure` must be serialisable as JSON."""
    path = get_cache_directory() / "tuning" / f"{compute_fingerprint(json.dumps(key))[:16]}.json"
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        result = measure()
    try:
        write_text_atomically(path, json.dumps(result))
    except OSError as error:
        logger.warning("%s: the tuning result cannot be cached: %s", path, error)
    return result
