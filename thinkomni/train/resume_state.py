"""Save and restore the state of an unfinished training run, so that it can resume after an interruption."""

import time
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from thinkomni.errors import ModelError, reraise_as
from thinkomni.model.checkpoint import get_trained_tensors
from thinkomni.model.network import ThinkOmni
from thinkomni.utils.files import write_atomically

SAVE_INTERVAL_S = 60.0
_LOAD_ERRORS = (RuntimeError, UnpicklingError, EOFError, OSError)


class ResumeState:
    def __init__(self, path: Path, fingerprint: str, model: ThinkOmni, is_writer: bool) -> None:
        """If `path` exists, restore the stage, step and optimiser state, and copy the weights into `model`."""
        self.path, self.fingerprint, self._model, self._is_writer = path, fingerprint, model, is_writer
        self._saved_at = time.monotonic()
        self.stage_index, self.step = 0, 0
        self.optimizer_state: dict[str, Any] | None = None
        if not path.exists():
            return
        with reraise_as(ModelError, f"{path}: corrupt; remove it to restart training", *_LOAD_ERRORS):
            state = torch.load(path, "cpu", weights_only=True)
        if state["fingerprint"] != fingerprint:
            raise ModelError(f"{path.parent}: contains an unfinished run with different clips or settings")
        self.stage_index, self.step, self.optimizer_state = state["stage"], state["step"], state["optimizer"]
        for name, tensor in get_trained_tensors(model).items():
            tensor.data.copy_(state["weights"][name])

    def record_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.step += 1
        if time.monotonic() - self._saved_at >= SAVE_INTERVAL_S:
            self._save(optimizer.state_dict())

    def finish_stage(self) -> None:
        self.stage_index, self.step, self.optimizer_state = self.stage_index + 1, 0, None
        self._save(None)

    def _save(self, optimizer_state: dict[str, Any] | None) -> None:
        if self._is_writer:
            weights = {name: tensor.data for name, tensor in get_trained_tensors(self._model).items()}
            progress = {"fingerprint": self.fingerprint, "stage": self.stage_index, "step": self.step}
            with write_atomically(self.path) as temporary_path:
                torch.save(progress | {"weights": weights, "optimizer": optimizer_state}, temporary_path)
        self._saved_at = time.monotonic()
