"""The training objectives: FCML on the Thinker's answers, and the frame head's binary cross-entropy.

`compute_loss` returns the contribution of the examples at `indices` to the loss of `batch`.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from thinkomni.data.examples import Example
from thinkomni.inference.decision import BOUNDARY, LOCAL
from thinkomni.inference.features import FRAMES_PER_BLOCK
from thinkomni.inference.prompt import Prompt
from thinkomni.model.network import ThinkOmni
from thinkomni.text.answer import Label
from thinkomni.text.grammar import Grammar
from thinkomni.train.cue_objective import CueObjective
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fcml import FcmlLoss
from thinkomni.train.fmil import Stage
from thinkomni.utils.intervals import to_frame_mask

CROP_FRAMES = 160
BOUNDARY_WEIGHT = 2.0
# Per-label loss weights of the `CombHead` logits: forged, boundary, summary, comb, local. The clip-level summary
# cannot localise a partial forgery, and the local view has no contrast to learn from in a fully fake clip.
_VIEW_WEIGHTS: dict[Label, tuple[float, ...]] = {
    "real": (0, BOUNDARY_WEIGHT, 1, 1, 1),
    "fake": (0, 0, 1, 1, 0),
    "partial": (0, 2 * BOUNDARY_WEIGHT, 0, 2, 2),
}


def build_frame_targets(example: Example, frame_count: int) -> Tensor:
    """Return [frame_count, 2] targets: the frame is forged; the frame is within 40 ms of a span boundary."""
    forged = to_frame_mask(example.answer.spans, frame_count) | (example.answer.label == "fake")
    boundary = np.convolve(np.diff(forged, prepend=forged[0]), np.ones(4))[2 : frame_count + 2] > 0
    return torch.from_numpy(np.stack([forged, boundary], axis=1)).float()


def compute_frame_loss(logits: Tensor, targets: Tensor, label: Label) -> Tensor:
    column_count = logits.shape[1]
    targets = targets.to(logits.device)[:, [int(column == BOUNDARY) for column in range(column_count)]]
    losses = functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").mean(dim=0)
    return (losses * losses.new_tensor(_VIEW_WEIGHTS[label] if column_count > LOCAL else (1, BOUNDARY_WEIGHT))).sum()


class FrameObjective:
    def __init__(self, model: ThinkOmni, encoder: CachedEncoder) -> None:
        self._model, self._encoder = model, encoder

    def compute_loss(self, batch: Sequence[Example], indices: range, seed: Sequence[int]) -> Tensor:
        crops, targets, comb_crops = [], [], []
        for index in indices:
            layers = self._encoder.encode_layers(batch[index])
            max_block = max(layers.shape[1] - CROP_FRAMES, 0) // FRAMES_PER_BLOCK
            block = np.random.default_rng([*seed, index]).integers(max_block + 1)
            start = block * FRAMES_PER_BLOCK
            if (comb_features := self._encoder.compute_comb_features(batch[index])) is not None:
                comb_crops.append(comb_features[block : block + CROP_FRAMES // FRAMES_PER_BLOCK])
            crops.append(layers[:, start : start + CROP_FRAMES].transpose(0, 1))
            targets.append(build_frame_targets(batch[index], layers.shape[1])[start : start + CROP_FRAMES])
        padded = pad_sequence(crops, batch_first=True)  # [clips, frames, layers, width]
        mask = pad_sequence([torch.ones(len(crop), 1) for crop in crops], batch_first=True).to(padded.device)
        padded_combs = pad_sequence(comb_crops, batch_first=True) if comb_crops else None
        _, logits = self._model.frame_head([padded.flatten(2).float()], mask, padded_combs)
        losses = [
            compute_frame_loss(clip_logits[: len(target)], target, batch[index].answer.label)
            for index, clip_logits, target in zip(indices, logits, targets, strict=True)
        ]
        return torch.stack(losses).sum() / len(batch)


class AnswerObjective:
    def __init__(self, model: ThinkOmni, encoder: CachedEncoder, stage: Stage, tokenizer: Tokenizer) -> None:
        self._model, self._encoder, self._stage = model, encoder, stage
        self._grammar = Grammar(model.profile, tokenizer)
        self._prompt = Prompt(model.profile, tokenizer, stage.use_image)

    def compute_loss(self, batch: Sequence[Example], indices: range, seed: Sequence[int]) -> Tensor:
        model, training = self._model, self._model.profile.training
        answers = [example.answer for example in batch]
        drop_rationale = np.random.default_rng(seed).random(len(batch)) < training.rationale_dropout
        if not self._grammar.has_cue_input:  # otherwise the verdict precedes the rationale, so one answer trains both
            for index in np.flatnonzero(drop_rationale).tolist():
                answers[index] = replace(answers[index], rationale=())
        tokenized = list(map(self._grammar.tokenize_answer, answers))
        # Cue input has no loss weight, so the batch totals need it only for the examples of this micro-batch.
        for index in indices:
            if self._grammar.has_cue_input and answers[index].rationale:
                cue_input = self._encoder.measure_cue_input(batch[index])
                tokenized[index] = self._grammar.tokenize_answer(answers[index], cue_input)
        fcml = FcmlLoss(list(zip(answers, tokenized, strict=True)), training)

        sequences, losses = [], []
        for index in indices:
            audio, image, logits = self._encoder.encode_media(batch[index], self._stage)
            sequences.append(model.embed_sequence(self._prompt, audio, image, tokenized[index].tokens[:-1]))
            if self._stage.use_frame_loss and logits is not None:
                targets = build_frame_targets(batch[index], len(logits))
                losses.append(compute_frame_loss(logits, targets, batch[index].answer.label) / len(batch))
        padded_states = model.decoder.compute_states(
            pad_sequence([embeddings for embeddings, _ in sequences], batch_first=True),
            pad_sequence([positions.T for _, positions in sequences], batch_first=True).permute(2, 0, 1),
        )
        for index, (embeddings, _), states in zip(indices, sequences, padded_states, strict=True):
            answer_states = states[len(embeddings) - len(tokenized[index].tokens) : len(embeddings)]
            spans = None
            if training.localization_weight:
                spans = model.boundary_head(answer_states[tokenized[index].span_starts].float()) * batch[index].duration
            losses.append(fcml.compute_clip_loss(index, model.lm_head(answer_states), spans))
        return torch.stack(losses).sum()


Objective = CueObjective | FrameObjective | AnswerObjective
