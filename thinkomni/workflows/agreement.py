"""Compare a model's results with the answers that the paper's authors published."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from thinkomni.errors import DataError
from thinkomni.result import Result
from thinkomni.text.answer import Answer, parse_answer
from thinkomni.utils.hashing import hash_file
from thinkomni.utils.intervals import clip_spans, compute_iou
from thinkomni.utils.parsing import error_location, read_json_objects

MIN_IOU = 0.5


@dataclass(frozen=True)
class ReferenceAnswer:
    audio: Path
    answer: Answer


def read_references(paths: Sequence[Path]) -> list[ReferenceAnswer]:
    """Read files of the authors' JSON objects, or directories of such `.txt` files. Every clip must exist.

    The authors publish most clips and answers under two names. Clips with equal content get the path of the first, and
    a repeated answer for a clip is dropped.
    """
    files = [file for path in paths for file in (sorted(path.rglob("*.txt")) if path.is_dir() else [path])]
    references = []
    audio_by_hash: dict[str, Path] = {}
    for file in files:
        for location, row in read_json_objects(file):
            with error_location(location):
                # The stored path is from the authors' machine; the published clip is next to the answer file.
                stored_path = file.parent / row["audios"][0]
                candidates = (stored_path, file.with_suffix(stored_path.suffix), file.with_name(stored_path.name))
                if not (audio := next(filter(Path.is_file, candidates), None)):
                    raise DataError(f"its clip {stored_path.name} is not at {stored_path} or next to the answer file")
                audio = audio_by_hash.setdefault(hash_file(audio), audio)
                references.append(ReferenceAnswer(audio, parse_answer(row["response"])))
    if not references:
        raise DataError(f"{', '.join(map(str, paths))}: no answers found")
    return list(dict.fromkeys(references))


def compute_overlap(reference: Answer, result: Result) -> float:
    """Return the IoU of the forged spans, or 0 if the labels differ. Reference spans are clipped to the duration."""
    if reference.label != result.label or reference.label != "partial":
        return float(reference.label == result.label)
    spans = [(segment.start, segment.end) for segment in result.segments]
    return compute_iou(clip_spans(reference.spans, 0, result.duration), spans)
