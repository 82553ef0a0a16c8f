"""The training loop. Each step is seeded by its index, so results do not depend on resuming or on process count."""

import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from tokenizers import Tokenizer

from thinkomni.artifacts.metadata import Checkpoint, Provenance
from thinkomni.data.examples import MIN_CLIP_S, Example, detect_rationale_kind, make_example
from thinkomni.errors import DataError, ModelError
from thinkomni.manifest import TRAIN, VALIDATION, Clip
from thinkomni.model.checkpoint import save_checkpoint
from thinkomni.model.heads import CombHead
from thinkomni.model.weights import load_initial_tokenizer
from thinkomni.profile import Profile
from thinkomni.text.draft_table import DraftTable
from thinkomni.text.grammar import Grammar
from thinkomni.train.cue_objective import CueObjective
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fmil import Stage, build_model, build_stages, set_training_mode, unfreeze_stage
from thinkomni.train.frame_weights import load_frame_weights, resolve_weights_path
from thinkomni.train.objectives import AnswerObjective, FrameObjective, Objective
from thinkomni.train.resume_state import ResumeState
from thinkomni.train.vocabulary import derive_tokenizer
from thinkomni.utils.hashing import compute_fingerprint, hash_file
from thinkomni.utils.progress import tqdm

logger = logging.getLogger(__name__)

VALIDATIONS_PER_STAGE = 2
MAX_DRAFT_ANSWERS = 5000
MAX_NORMALIZATION_CLIPS = 200
_FINGERPRINT_PREFIX = "v2:"  # releases up to 0.3.1 stored a hash of `repr()`, with no prefix


def train_model(
    clips: Sequence[Clip],
    run_directory: Path,
    profile: Profile,
    cache_path: Path | None = None,
    frames_from: Path | None = None,
) -> Path:
    """Train on the clips whose split is `train` or unset, and return `run_directory / "checkpoint"`.

    `frames_from` is a checkpoint or a safetensors file whose trained frame head replaces the frames stage.
    """
    weights_path = resolve_weights_path(frames_from) if frames_from else None
    clips = [clip for clip in clips if clip.duration >= MIN_CLIP_S]
    training_clips = [clip for clip in clips if clip.split in (TRAIN, None)]
    if len({clip.label == "real" for clip in training_clips}) < 2:
        raise DataError("training requires both real and forged clips; create forged clips with 'thinkomni data forge'")
    if missing_path := next((clip.audio for clip in training_clips if not clip.audio.is_file()), None):
        raise DataError(f"{missing_path}: no such file")
    if profile.rationale != "none":
        profile = profile.apply_overrides({"rationale": detect_rationale_kind(training_clips)})
    examples = [make_example(clip, profile) for clip in training_clips]
    validation_examples = [make_example(clip, profile) for clip in clips if clip.split == VALIDATION]
    input_fingerprints = [
        *map(Example.compute_fingerprint, examples),
        *([hash_file(weights_path)] if weights_path else []),
    ]
    fingerprint = _FINGERPRINT_PREFIX + compute_fingerprint(profile, input_fingerprints)

    checkpoint_directory = run_directory / "checkpoint"
    if not checkpoint_directory.exists():
        trainer = Trainer(profile, examples, run_directory, fingerprint, weights_path)
        for stage in build_stages(profile)[trainer.state.stage_index :]:
            if stage.name == "frames" and weights_path:
                trainer.state.finish_stage()
            else:
                trainer.train_stage(stage, validation_examples, cache_path or run_directory / "cache")
        trainer.finish_run(checkpoint_directory)
    elif not _is_same_run(checkpoint_directory, fingerprint, profile, len(examples)):
        raise ModelError(f"{run_directory}: contains a finished run with different clips or settings")
    return checkpoint_directory


def _is_same_run(checkpoint_directory: Path, fingerprint: str, profile: Profile, clip_count: int) -> bool:
    """Compare fingerprints. One without the prefix cannot be recomputed, so compare `profile` and `clip_count`."""
    metadata = Checkpoint.load(checkpoint_directory)
    stored_fingerprint = metadata.provenance.get("fingerprint", "")
    if stored_fingerprint.startswith(_FINGERPRINT_PREFIX):
        return stored_fingerprint == fingerprint
    if is_same := metadata.profile == profile and metadata.provenance.get("training_clips") == clip_count:
        message = "%s: reusing a checkpoint from 0.3.1 or earlier; only its profile and clip count were compared"
        logger.warning(message, checkpoint_directory)
    return is_same


class Trainer:
    def __init__(
        self,
        profile: Profile,
        examples: list[Example],
        run_directory: Path,
        fingerprint: str,
        frame_weights_path: Path | None = None,
    ) -> None:
        self.settings, self.examples = profile.training, examples
        use_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        precision, dtype = ("bf16", torch.bfloat16) if use_bf16 else ("no", torch.float32)
        self.accelerator = Accelerator(mixed_precision=precision, log_with="tensorboard", project_dir=run_directory)
        self.tokenizer = self._load_tokenizer(profile)
        self.model = build_model(profile, self.accelerator.device, dtype)
        if frame_weights_path:
            self._load_weights(frame_weights_path)
        is_writer = self.accelerator.is_main_process
        self.state = ResumeState(run_directory / "progress.pt", fingerprint, self.model, is_writer)
        self.accelerator.init_trackers("logs")

    def train_stage(self, stage: Stage, validation_examples: list[Example], cache_directory: Path) -> None:
        schedule, first_step = self.settings.schedule[stage.name], self.state.step
        step_count = schedule.steps or math.ceil(schedule.epochs * len(self.examples) / schedule.batch)
        groups = unfreeze_stage(self.model, stage)
        parameters = [parameter for group in groups for parameter in group["params"]]
        peak_rates = [group["lr"] for group in groups]
        optimizer = self._create_optimizer(groups)
        if self.state.optimizer_state:
            optimizer.load_state_dict(self.state.optimizer_state)
        encoder = CachedEncoder(self.model, cache_directory)
        if first_step == 0:
            self._initialize_stage(stage, encoder)
        objective: Objective = FrameObjective(self.model, encoder)
        if stage.name == "cues":
            objective = CueObjective(self.model, encoder, self.tokenizer, self.examples)
        elif stage.name != "frames":
            objective = AnswerObjective(self.model, encoder, stage, self.tokenizer)

        disable = None if self.accelerator.is_main_process else True
        bar = tqdm(range(first_step, step_count), stage.name, step_count, initial=first_step, disable=disable)
        for step in bar:
            set_training_mode(self.model, stage)
            seed = self.settings.seed, self.state.stage_index, step
            loss = self._run_batch(objective, self._select_batch(step, schedule.batch), schedule.micro_batch, seed)
            if not math.isfinite(loss):
                raise ModelError(f"loss is {loss} at step {step} of stage {stage.name}; lower the learning rates")
            self._all_reduce_gradients(parameters)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * _compute_lr_factor(step, step_count, self.settings.warmup)
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            self.accelerator.log({f"{stage.name}/loss": loss}, step)
            if validation_examples and (step_count - 1 - step) % math.ceil(step_count / VALIDATIONS_PER_STAGE) == 0:
                self._log_validation_loss(objective, validation_examples, stage, step)
            self.state.record_step(optimizer)
        self.state.finish_stage()

    def finish_run(self, checkpoint_directory: Path) -> None:
        """Save the checkpoint with its draft table, delete the resume state, and synchronise the processes."""
        if self.accelerator.is_main_process:
            grammar = Grammar(self.model.profile, self.tokenizer)
            answers = [example.answer for example in self._subsample_examples(MAX_DRAFT_ANSWERS)]
            drafts = DraftTable.from_sequences(grammar.tokenize_answer(answer).tokens for answer in answers)
            provenance = Provenance(fingerprint=self.state.fingerprint, training_clips=len(self.examples))
            provenance["processes"] = self.accelerator.num_processes
            metadata = Checkpoint(profile=self.model.profile, provenance=provenance)
            save_checkpoint(checkpoint_directory, metadata, self.model, self.tokenizer, drafts)
            self.state.path.unlink()
        self.accelerator.wait_for_everyone()
        self.accelerator.end_training()

    def _load_tokenizer(self, profile: Profile) -> Tokenizer:
        if profile.vocabulary == "derived":
            return derive_tokenizer(profile, [example.answer for example in self.examples])
        return load_initial_tokenizer(profile)

    def _load_weights(self, path: Path) -> None:
        load_frame_weights(self.model, path)

    def _create_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    @torch.no_grad()
    def _initialize_stage(self, stage: Stage, encoder: CachedEncoder) -> None:
        """Run the data-dependent initialisation of the modules that `stage` is the first to train."""
        self.model.eval()
        with self.accelerator.autocast():
            if stage.name == "frames":
                examples = self._subsample_examples(MAX_NORMALIZATION_CLIPS)
                frames = [encoder.encode_layers(example)[:, ::10].transpose(0, 1).flatten(1) for example in examples]
                self.model.frame_head.init_normalization(torch.cat(frames).float())
            elif "fusion." in stage.trainable_prefixes:
                self.model.fusion.init_as_identity(torch.cat([*map(encoder.encode_semantic, self.examples[:8])]))
                if isinstance(head := getattr(self.model, "frame_head", None), CombHead):
                    head.init_view_projection()

    def _subsample_examples(self, max_count: int) -> list[Example]:
        return self.examples[:: math.ceil(len(self.examples) / max_count)]

    def _select_batch(self, step: int, batch_size: int) -> list[Example]:
        count, seed = len(self.examples), (self.settings.seed, self.state.stage_index)
        positions = (divmod(index, count) for index in range(step * batch_size, (step + 1) * batch_size))
        return [self.examples[_get_permutation(count, (*seed, epoch))[offset]] for epoch, offset in positions]

    def _run_batch(self, objective: Objective, batch: list[Example], micro_batch: int, seed: tuple[int, ...]) -> float:
        """Return the batch loss, and accumulate gradients if enabled. Micro-batches go to processes round-robin."""
        accelerator, total_loss = self.accelerator, torch.zeros((), device=self.accelerator.device)
        for start in range(0, len(batch), micro_batch)[accelerator.process_index :: accelerator.num_processes]:
            torch.manual_seed(np.random.SeedSequence([*seed, start]).generate_state(1)[0])
            with accelerator.autocast():
                loss = objective.compute_loss(batch, range(start, min(start + micro_batch, len(batch))), seed)
            if loss.requires_grad:
                accelerator.backward(loss)
            total_loss += loss.detach()
        return accelerator.reduce(total_loss, "sum").item()

    def _all_reduce_gradients(self, parameters: list[torch.Tensor]) -> None:
        # DistributedDataParallel does not fit: the trainable parameters vary by stage, and the used ones by clip.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if self.accelerator.num_processes > 1:
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            gradient_sum = self.accelerator.reduce(torch.nn.utils.parameters_to_vector(gradients), "sum")
            torch.nn.utils.vector_to_parameters(gradient_sum, gradients)

    @torch.no_grad()
    def _log_validation_loss(self, objective: Objective, examples: list[Example], stage: Stage, step: int) -> None:
        self.model.eval()
        indices = np.random.default_rng(0).permutation(len(examples))[: self.settings.validation_clips]
        micro_batch = self.settings.schedule[stage.name].micro_batch
        loss = self._run_batch(objective, [examples[index] for index in indices], micro_batch, (0,))
        self.accelerator.log({f"{stage.name}/validation_loss": loss}, step)
        if self.accelerator.is_main_process:
            logger.info("%s, step %d: validation loss %.3f", stage.name, step + 1, loss)


@lru_cache(maxsize=2)
def _get_permutation(count: int, seed: tuple[int, ...]) -> list[int]:
    return np.random.default_rng(seed).permutation(count).tolist()


def _compute_lr_factor(step: int, step_count: int, warmup_fraction: float) -> float:
    """Return the learning rate multiplier at `step`: linear warm-up, then cosine decay."""
    warmup_steps = math.ceil(warmup_fraction * step_count)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return 0.5 + 0.5 * math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps))
