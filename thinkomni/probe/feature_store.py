"""A SQLite cache of pooled vectors, read one layer at a time."""

import sqlite3
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from thinkomni.errors import DataError, reraise_as
from thinkomni.manifest import Clip
from thinkomni.utils.hashing import compute_recording_fingerprint

CUE_LAYER = -1  # the acoustic features are stored under this layer index


class FeatureStore:
    """One encoder's vectors. Each clip is written in one transaction, so an interrupted run can resume."""

    def __init__(self, path: Path, layer_count: int) -> None:
        self.path, self.layer_count = path, layer_count
        path.parent.mkdir(parents=True, exist_ok=True)
        self._get_key = cache(_compute_key)
        # SQLite raises this for a full or read-only disk, or a corrupt file.
        self._convert_errors = partial(reraise_as, DataError, str(path), sqlite3.DatabaseError)
        with self._convert_errors():
            self._db = sqlite3.connect(path)
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS vectors (layer INTEGER, clip BLOB, vector BLOB, PRIMARY KEY (layer, clip))"
            )

    def close(self) -> None:
        self._db.close()

    def find_missing(self, clips: Sequence[Clip]) -> list[Clip]:
        cached_keys = {key for (key,) in self._db.execute("SELECT clip FROM vectors WHERE layer = ?", (CUE_LAYER,))}
        return [clip for clip in clips if self._get_key(clip.audio, clip.channel) not in cached_keys]

    def add_clip(self, clip: Clip, pooled: np.ndarray, cues: np.ndarray) -> None:
        """Store one clip's `pooled` vectors, [layers, dims], and its acoustic `cues`."""
        key = self._get_key(clip.audio, clip.channel)
        rows = [(layer, key, vector.astype("<f4").tobytes()) for layer, vector in enumerate([cues, *pooled], CUE_LAYER)]
        with self._convert_errors(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)

    def read_layer(self, layer: int, clips: Sequence[Clip]) -> np.ndarray:
        """Return [clips, dims]."""
        buffer = bytearray()
        for clip in clips:
            query = "SELECT vector FROM vectors WHERE layer = ? AND clip = ?"
            buffer += self._db.execute(query, (layer, self._get_key(clip.audio, clip.channel))).fetchone()[0]
        return np.frombuffer(buffer, "<f4").reshape(len(clips), -1)


def _compute_key(audio: Path, channel: int | None) -> bytes:
    return b"%b %b" % (compute_recording_fingerprint(audio, channel)[:32].encode(), bytes(audio))
