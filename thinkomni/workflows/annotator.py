"""The paper's rationale expansion: fine-tune an annotator on the seed rationales, and run it on the other clips."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from thinkomni.artifacts.metadata import compute_model_fingerprint
from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.data.examples import MIN_CLIP_S
from thinkomni.data.rationales.seeds import MODEL_LABELLED, is_model_labelled
from thinkomni.edge.generation import GenerationRequest
from thinkomni.engine_factory import create_float_engine
from thinkomni.errors import AnswerError, DataError
from thinkomni.manifest import TRAIN, Clip
from thinkomni.model.devices import select_dtype
from thinkomni.model.loading import read_checkpoint
from thinkomni.profile import Profile
from thinkomni.text.answer import Reason, format_rationale, parse_rationale
from thinkomni.train.trainer import train_model
from thinkomni.utils.hashing import compute_recording_fingerprint
from thinkomni.utils.journal import Journal
from thinkomni.utils.parsing import error_location
from thinkomni.utils.progress import tqdm


class Annotator:
    def __init__(self, checkpoint_directory: Path) -> None:
        checkpoint = read_checkpoint(checkpoint_directory)
        self.fingerprint = compute_model_fingerprint(checkpoint_directory)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = checkpoint.load(select_dtype(checkpoint.metadata.profile, device), device)
        self._engine = create_float_engine(checkpoint, model)

    def generate_rationale(self, clip: Clip) -> tuple[Reason, ...]:
        """Generate an answer from the audio alone, and return its rationale only if it predicts `clip.label`."""
        samples = clip.read_samples()[: round(self._engine.profile.window_s * SAMPLE_RATE)]
        audio, image = self._engine.encode_media(window := self._engine.encode_window(samples))
        try:
            answer = self._engine.thinker.generate(GenerationRequest(audio, image, window.duration, explain=True))
        except AnswerError:
            return ()
        return answer.rationale if answer.label == clip.label else ()


def expand_rationales(clips: Sequence[Clip], profile: Profile, run_directory: Path) -> list[Clip]:
    """Train in `run_directory`, then annotate the clips without a model-labelled rationale. Both phases resume."""
    seed_clips = [clip for clip in clips if is_model_labelled(clip) and clip.split in (None, TRAIN)]
    if len({clip.label == "real" for clip in seed_clips}) < 2:
        raise DataError("--expand requires seed rationales for both real and forged clips; create them with --endpoint")
    # Without rationale dropout the label is generated after the rationale, so it shows which class that supports.
    overrides = {"rationale": "free", "frame_head": False, "training": {"rationale_dropout": 0}}
    annotator = Annotator(train_model(seed_clips, run_directory, profile.apply_overrides(overrides)))
    method = f"{MODEL_LABELLED} by a {profile.name} annotator"
    journal = Journal(run_directory / "rationales.jsonl", {"text"})
    annotated_clips = []
    for clip in tqdm(clips, "annotating", unit="clip", disable=None):
        if not is_model_labelled(clip) and MIN_CLIP_S <= clip.duration <= profile.window_s:
            with error_location(clip.audio):
                # The label is part of the key, because a rationale is kept only if it supports the label.
                key = compute_recording_fingerprint(clip.audio, clip.channel, clip.label, annotator.fingerprint)
            if key not in journal:
                journal.add({"audio": key, "text": format_rationale(annotator.generate_rationale(clip))})
            if rationale := parse_rationale(journal[key]["text"]):
                clip = replace(clip, rationale=rationale, rationale_method=method)
        annotated_clips.append(clip)
    return annotated_clips
