"""Print the percentiles of each cue in real speech as JSON. Claims are verified against these ranges."""

import argparse
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from thinkomni import manifest
from thinkomni.cues import Cues
from thinkomni.text.claims import PERCENTILE_BANDS, RANGED_CUES

_MAX_CLIPS = 500


def measure_ranges(clips: Sequence[manifest.Clip]) -> dict[str, Any]:
    """Return the content of `assets/cue_ranges.json`, measured on a seeded sample of the real `clips`."""
    real_clips = [clip for clip in clips if clip.label == "real"]
    sampled_clips = random.Random(0).sample(real_clips, min(_MAX_CLIPS, len(real_clips)))
    clip_cues = (Cues(clip.read_samples()) for clip in sampled_clips)
    values = np.array([[cues.measure(name) for name in RANGED_CUES] for cues in clip_cues])
    ranks = sorted(rank for band in PERCENTILE_BANDS for rank in band)
    percentiles = {
        name: {str(rank): round(float(np.nanpercentile(column, rank)), 4) for rank in ranks}
        for name, column in zip(RANGED_CUES, values.T, strict=True)
    }
    return {"clips": len(sampled_clips), "percentiles": percentiles}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    print(json.dumps(measure_ranges(manifest.read(parser.parse_args().manifest)), indent=1))
