"""Train the paper's ablations for equal step counts, score the Thinker alone, and print one JSON object per run."""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

from thinkomni import manifest
from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.detector import Detector
from thinkomni.manifest import TEST, Clip
from thinkomni.profile import Profile, load_profile
from thinkomni.result import Result
from thinkomni.train.ablations import ABLATIONS
from thinkomni.train.trainer import train_model
from thinkomni.workflows.evaluate import predict_clips, select_clips
from thinkomni.workflows.evaluate_score import compare_results, score

FULL_MODEL = "whole"
VARIANTS: dict[str, dict[str, Any]] = {
    FULL_MODEL: {},
    **{name: ABLATIONS[name] for name in ("joint", "concat", "cross-entropy", "no-rationale")},
    "sfa": {"training": {"stages": ["sfa"]}},
    "sfa-afa": {"training": {"stages": ["sfa", "afa"]}},
}
_METRICS: Final = ("accuracy", "strict_map", "eer")


def scale_schedule(profile: Profile, total_steps: int) -> Profile:
    """Scale the step counts of the profile's stages proportionally, so that they sum to `total_steps`."""
    original = {name: profile.training.schedule[name].steps or 1 for name in profile.training.stages}
    scaled = {name: max(round(total_steps * count / sum(original.values())), 1) for name, count in original.items()}
    scaled[max(original, key=original.__getitem__)] += total_steps - sum(scaled.values())
    schedule = {name: {"steps": count} for name, count in scaled.items()}
    return profile.apply_overrides({"training": {"schedule": schedule}})


def predict_with_thinker(checkpoint: Path, clips: Sequence[Clip]) -> list[Result | None]:
    detector = Detector(checkpoint)
    mode = "verdict" if detector.engine.profile.supports_verdict_mode else "explain"
    headers = [{"model": compute_model_fingerprint(checkpoint), "mode": mode}, {"mode": mode}]
    screen = partial(detector.screen, mode=mode, judge="thinker")
    return predict_clips(clips, screen, checkpoint.with_name("predictions.jsonl"), headers)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="must have the splits 'train' and 'test'")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="output directory; rerun to resume")
    parser.add_argument("--profile", default="compact")
    parser.add_argument("--steps", type=int, default=290, help="Thinker training steps per run, over all stages")
    parser.add_argument("--limit", type=int, default=150, help="number of test clips to score")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--cache", type=Path, metavar="DIR", help="encoder output cache")
    args = parser.parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("thinkomni").setLevel(logging.INFO)
    clips, results = manifest.read(args.manifest), {}
    test_clips = select_clips(clips, TEST, args.limit)
    for name in dict.fromkeys([FULL_MODEL, *args.variants]):
        profile = scale_schedule(load_profile(args.profile).apply_overrides(VARIANTS[name]), args.steps)
        checkpoint = train_model(clips, args.out / name, profile, args.cache or args.out / "cache")
        results[name] = predict_with_thinker(checkpoint, test_clips)
        row: dict[str, Any] = {"variant": name, "steps": args.steps, "clips": len(test_clips)}
        metrics = score(test_clips, results[name], groups=False)
        differences = compare_results(test_clips, results[name], results[FULL_MODEL])
        for suffix, report in (("", metrics), ("_change", differences)):
            row |= {key + suffix: [report[key], report["intervals"].get(key)] for key in _METRICS}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
