"""FCML, the paper's loss: cross-entropy weighted by answer part, plus a localisation loss on the predicted spans.

Each term is normalised by a batch total that is known before the forward pass. The per-clip losses therefore sum to
the batch loss for any split into micro-batches and processes.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from thinkomni.profile import TokenWeights, Training
from thinkomni.text.answer import LABELS, Answer
from thinkomni.text.grammar import TokenizedAnswer

IOU_WEIGHT = 0.5
REAL_WEIGHT = 0.3


def get_token_weights(answer: Answer, tokenized: TokenizedAnswer, weights: TokenWeights) -> list[float]:
    weight_by_part = weights.model_dump() | {"detection": weights.detection[LABELS.index(answer.label)], "input": 0}
    return [weight_by_part[part] for part in tokenized.parts]


def compute_localization_loss(predicted: Tensor, answer: Answer) -> Tensor:
    """Return one clip's loss. `predicted` is [spans, 2] in seconds; a real clip has one row, with target (0, 0)."""
    if answer.label == "real":
        return REAL_WEIGHT * functional.smooth_l1_loss(predicted, torch.zeros_like(predicted))
    if answer.label == "fake" or not answer.spans:
        return predicted.new_zeros(())
    target = predicted.new_tensor(answer.spans)
    predicted = predicted.sort(dim=1).values
    overlap = (torch.minimum(predicted[:, 1], target[:, 1]) - torch.maximum(predicted[:, 0], target[:, 0])).clamp(min=0)
    iou = overlap / (predicted.diff()[:, 0] + target.diff()[:, 0] - overlap)
    return IOU_WEIGHT * (1 - iou).mean() + (1 - IOU_WEIGHT) * functional.smooth_l1_loss(predicted, target)


class FcmlLoss:
    def __init__(self, batch: Sequence[tuple[Answer, TokenizedAnswer]], training: Training) -> None:
        self._batch, self._localization_weight = batch, training.localization_weight
        self._token_weights = [get_token_weights(*target, training.token_weights) for target in batch]
        self._total_weight = sum(map(sum, self._token_weights))
        self._class_counts = Counter(answer.label for answer, _ in batch)

    def compute_clip_loss(self, index: int, logits: Tensor, spans: Tensor | None) -> Tensor:
        """Return the loss term of `batch[index]`, from the logits of its answer tokens and its predicted spans."""
        answer, tokenized = self._batch[index]
        targets = torch.tensor(tokenized.tokens, device=logits.device)
        losses = functional.cross_entropy(logits.float(), targets, reduction="none")
        loss = (losses * losses.new_tensor(self._token_weights[index])).sum() / self._total_weight
        if spans is None:
            return loss
        localization_loss = compute_localization_loss(spans.float(), answer)
        return loss + self._localization_weight * localization_loss / self._class_counts[answer.label]
