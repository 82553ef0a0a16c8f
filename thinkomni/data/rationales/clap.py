"""CLAP audio-text similarity, and fine-tuning on seed rationales."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.signal import resample_poly
from transformers import AutoConfig, ClapModel, ClapProcessor

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.errors import DataError, ModelError, reraise_as
from thinkomni.manifest import Clip
from thinkomni.model.devices import require_device
from thinkomni.text.answer import Reason
from thinkomni.utils.files import write_atomically
from thinkomni.utils.progress import tqdm

_BATCH_SIZE = 16


class Clap:
    def __init__(self, model_name: str, device: str) -> None:
        require_device(device)
        # An interrupted download raises the HTTP client's own errors.
        with reraise_as(ModelError, f"{model_name}: cannot load the --clap model", Exception):
            if (model_type := AutoConfig.from_pretrained(model_name).model_type) != "clap":
                raise ModelError(f"{model_name}: model_type must be 'clap', got {model_type!r}")
            self._processor: Any = ClapProcessor.from_pretrained(model_name)
            self._model: Any = ClapModel.from_pretrained(model_name, dtype=torch.float32)
        self._extractor, self._tokenizer = self._processor.feature_extractor, self._processor.tokenizer
        self._model.to(device).eval()

    @torch.inference_mode()
    def compute_similarities(self, clip: Clip) -> list[float]:
        """Return the cosine similarity of each rationale line to the most similar window of `clip`."""
        output = self._run_model(self._read_windows(clip), clip.rationale)
        return (output.text_embeds @ output.audio_embeds.T).amax(dim=1).tolist()

    def fine_tune(self, clips: Sequence[Clip], epoch_count: int, learning_rate: float, seed: int) -> None:
        """Train with CLAP's contrastive loss. Each epoch pairs one random window and rationale line per clip."""
        seed_clips = [clip for clip in clips if clip.rationale]
        if len(seed_clips) < 2:
            raise DataError(f"fine-tuning CLAP requires at least 2 clips with rationales, got {len(seed_clips)}")
        rng = random.Random(seed)
        torch.manual_seed(seed)
        optimizer = torch.optim.AdamW(self._model.parameters(), learning_rate)
        batch_count = math.ceil(len(seed_clips) / _BATCH_SIZE)
        self._model.train()
        for step in tqdm(range(epoch_count * batch_count), "fine-tuning CLAP", unit="step", disable=None):
            if step % batch_count == 0:
                rng.shuffle(seed_clips)
            batch = seed_clips[step % batch_count :: batch_count]
            windows = [rng.choice(self._read_windows(clip)) for clip in batch]
            self._run_model(windows, [rng.choice(clip.rationale) for clip in batch], return_loss=True).loss.backward()
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        self._model.eval()

    def save(self, output_directory: Path) -> None:
        with write_atomically(output_directory) as staging_directory:
            self._model.save_pretrained(staging_directory)
            self._processor.save_pretrained(staging_directory)

    def _read_windows(self, clip: Clip) -> list[np.ndarray]:
        """Split the audio into windows within CLAP's input limit, because it crops longer input at random."""
        samples = resample_poly(clip.read_samples(), self._extractor.sampling_rate, SAMPLE_RATE)
        return np.array_split(samples, math.ceil(len(samples) / self._extractor.nb_max_samples))

    def _run_model(self, windows: list[np.ndarray], reasons: Sequence[Reason], return_loss: bool = False) -> Any:
        audio_inputs = self._extractor(windows, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        # With feature fusion, the extractor marks one random short clip per batch as long.
        audio_inputs["is_longer"][:] = False
        texts = [f"{reason.dimension}: {reason.text}" for reason in reasons]
        max_length = self._model.config.text_config.max_position_embeddings - 2
        tokens = self._tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        text_inputs = {name: tokens[name].to(self._model.device) for name in ("input_ids", "attention_mask")}
        return self._model(**text_inputs, **audio_inputs.to(self._model.device, torch.float32), return_loss=return_loss)
