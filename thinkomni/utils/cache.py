"""The directory for tuned GPU kernel settings and for the benchmark's temporary bundles."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    return Path(os.environ.get("THINKOMNI_CACHE") or user_cache_path("thinkomni"))
