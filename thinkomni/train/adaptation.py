"""Adapt a trained checkpoint to new audio: first its frame head, then the Thinker that reads the head's states."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from thinkomni.artifacts.metadata import Checkpoint
from thinkomni.data.examples import make_example
from thinkomni.manifest import Clip
from thinkomni.model.checkpoint import get_trained_tensors, read_trained_checkpoint, save_checkpoint
from thinkomni.model.weights import read_tensors
from thinkomni.profile import Profile
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fmil import Stage, build_stages
from thinkomni.train.summary_regression import refit_summary
from thinkomni.train.trainer import Trainer

_FRAME_BATCH, _THINKER_BATCH = 16, 8
_FRAME_STEPS_PER_THINKER_STEP = 5
_LEARNING_RATE_FACTOR = 1 / 3
# Weight decay towards the initial weights (L2-SP). With Adam, no weight moves further than about its reciprocal.
_ANCHOR_DECAY = 20.0


def adapt_checkpoint(
    initial_directory: Path,
    frame_clips: Sequence[Clip],
    thinker_clips: Sequence[Clip],
    run_directory: Path,
    fingerprint: str,
    step_count: int,
) -> None:
    """Write `run_directory / "checkpoint"`. Of the encoder graphs, only "acoustic" differs from the initial one."""
    trainer = _AdaptationTrainer(initial_directory, run_directory, fingerprint, step_count)
    profile = trainer.model.profile
    thinker_stage = replace(build_stages(profile)[-1], trainable_prefixes=("decoder.",), use_frame_loss=False)
    stages = [(Stage("frames", ("frame_head.",)), frame_clips), (thinker_stage, thinker_clips)]
    for stage, clips in stages[trainer.state.stage_index :]:
        if stage is thinker_stage and trainer.state.step == 0:
            examples = [make_example(clip, profile) for clip in frame_clips]
            refit_summary(trainer.model, CachedEncoder(trainer.model, run_directory / "cache"), examples)
        trainer.examples = [make_example(clip, profile) for clip in clips]
        trainer.train_stage(stage, [], run_directory / "cache")
    trainer.save_adapted_checkpoint(run_directory / "checkpoint", len(frame_clips))


def _override_training(profile: Profile, step_count: int) -> Profile:
    thinker_schedule = {"batch": _THINKER_BATCH, "steps": max(step_count // _FRAME_STEPS_PER_THINKER_STEP, 1)}
    schedule = dict.fromkeys(profile.training.stages, thinker_schedule)
    frame_schedule = {"batch": _FRAME_BATCH, "micro_batch": _FRAME_BATCH, "steps": step_count}
    rates = profile.training.model_dump(include={"frames_lr", "scratch_lr", "decoder_lr"})
    training = {name: rate * _LEARNING_RATE_FACTOR for name, rate in rates.items()}
    # Decay towards zero would also change `to_thinker`, and with it the fusion graph.
    training |= {"weight_decay": 0, "cache": True, "schedule": schedule | {"frames": frame_schedule}}
    return profile.apply_overrides({"training": training})


class _AdaptationTrainer(Trainer):
    def __init__(self, initial_directory: Path, run_directory: Path, fingerprint: str, step_count: int) -> None:
        self._initial = read_trained_checkpoint(initial_directory)
        self._anchors: dict[torch.Tensor, torch.Tensor] = {}
        profile = _override_training(self._initial.metadata.profile, step_count)
        super().__init__(profile, [], run_directory, fingerprint, initial_directory / Checkpoint.WEIGHTS_FILE)

    def save_adapted_checkpoint(self, directory: Path, clip_count: int) -> None:
        """Keep the initial profile, drafts and calibration. The last is the prior for a calibration on few clips."""
        initial = self._initial.metadata
        provenance = initial.provenance | {"fingerprint": self.state.fingerprint, "training_clips": clip_count}
        metadata = Checkpoint(profile=initial.profile, calibration=initial.calibration, provenance=provenance)
        save_checkpoint(directory, metadata, self.model, self.tokenizer, self._initial.draft_table)
        self.state.path.unlink()
        self.accelerator.end_training()

    def _load_tokenizer(self, profile: Profile) -> Tokenizer:
        return self._initial.tokenizer

    def _load_weights(self, path: Path) -> None:
        readers = read_tensors(path)
        for name, parameter in get_trained_tensors(self.model).items():
            parameter.data.copy_(readers[name]())
            self._anchors[parameter] = parameter.data.clone()

    def _initialize_stage(self, stage: Stage, encoder: CachedEncoder) -> None:
        """Keep the trained input normalisation and fusion."""

    def _create_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        def decay_towards_anchors(optimizer: torch.optim.Optimizer, *_: object) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.data.lerp_(self._anchors[parameter], min(_ANCHOR_DECAY * group["lr"], 1))

        optimizer = super()._create_optimizer(groups)
        optimizer.register_step_post_hook(decay_towards_anchors)
        return optimizer
