"""Run the encoders on a training example, caching the outputs of frozen encoders on disk."""

import hashlib
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from thinkomni.audio.vocoder_comb import FEATURE_COUNT
from thinkomni.cues import Cues
from thinkomni.data.examples import Example
from thinkomni.inference import features
from thinkomni.model.checkpoint import get_trained_tensors
from thinkomni.model.network import ThinkOmni, as_tensors
from thinkomni.text import claims
from thinkomni.train.fmil import Stage
from thinkomni.utils.files import write_atomically
from thinkomni.utils.hashing import compute_fingerprint, compute_recording_fingerprint
from thinkomni.utils.parsing import error_location


class CachedEncoder:
    """Valid for one stage only: the cache keys depend on which parameters are frozen, and on their values."""

    def __init__(self, model: ThinkOmni, cache_directory: Path) -> None:
        self._model, self._profile, self._cache_directory = model, model.profile, cache_directory
        self._device = model.lm_head.weight.device
        self._read_samples = lru_cache(maxsize=1)(Example.read_samples)  # one decode serves all encoders
        self._get_example_key = cache(_compute_example_key)
        self._fingerprints = {name: self._compute_fingerprint(name) for name in ("semantic", "acoustic")}
        floor_db, dither_db = (getattr(model.profile.frame_head, name, None) for name in ("floor_db", "dither_db"))
        self._fingerprints["lines"] = f"{FEATURE_COUNT}-{model.profile.acoustic_pad_s:g}-{dither_db}-{floor_db}"
        self._fingerprints["fused"] = self._compute_fusion_fingerprint()
        self._fingerprints["patches"] = "{}x{}".format(*model.profile.image_size)
        self._fingerprints["cues"] = compute_fingerprint(claims.CLAIM_PREFIXES, claims.load_cue_ranges())[:16]

    def encode_layers(self, example: Example) -> Tensor:
        """Return the acoustic encoder's hidden states, [layers, frames, width]."""

        def run_encoder(samples: np.ndarray) -> Tensor:
            inputs = features.build_waveform_input(samples, self._profile)
            return torch.stack(self._model.acoustic(**as_tensors(inputs, self._device)))

        return self._load_or_compute("acoustic", example, run_encoder)

    def compute_comb_features(self, example: Example) -> Tensor | None:
        """Return the vocoder comb features, [blocks, rates, features], or None if the model has no `CombHead`."""

        def analyze_comb(samples: np.ndarray) -> Tensor:
            return as_tensors(features.build_head_input(samples, self._profile), self._device)["lines"]

        return self._load_or_compute("lines", example, analyze_comb).float() if self._profile.has_comb_head else None

    def measure_cue_input(self, example: Example) -> list[claims.Claim]:
        def compute_claim_mask(samples: np.ndarray) -> Tensor:
            confirmed = set(claims.measure_cue_input(Cues(samples), example.answer.spans))
            return torch.tensor([claim in confirmed for claim in claims.CLAIMS])

        mask = self._load_or_compute("cues", example, compute_claim_mask, compute_fingerprint(example.answer.spans)[:8])
        return list(compress(claims.CLAIMS, mask.tolist()))

    def encode_semantic(self, example: Example) -> Tensor:
        def run_encoder(samples: np.ndarray) -> Tensor:
            inputs = features.build_semantic_input(samples, self._profile)
            return self._model.semantic(**as_tensors(inputs, self._device))

        return self._load_or_compute("semantic", example, run_encoder).float()

    def encode_media(self, example: Example, stage: Stage) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the audio tokens, the image tokens and the frame logits; None for those that `stage` does not use."""
        if not stage.use_acoustic:
            audio, logits = self.encode_semantic(example), None
        elif self._fingerprints["fused"]:  # frozen, so there is no frame loss that would need the logits
            audio, logits = self._load_or_compute("fused", example, lambda _: self._fuse(example)[0]).float(), None
        else:
            audio, logits = self._fuse(example)
        return audio, self._encode_image(example) if stage.use_image else None, logits

    def _fuse(self, example: Example) -> tuple[Tensor, Tensor | None]:
        semantic, layers = self.encode_semantic(example), self.encode_layers(example).float().unbind()
        outputs = self._model.run_acoustic_heads(layers, self.compute_comb_features(example))
        return self._model.fuse(semantic, outputs["mix"], outputs.get("states")), outputs.get("logits")

    def _encode_image(self, example: Example) -> Tensor:
        size = self._profile.image_size

        def build_patches(samples: np.ndarray) -> Tensor:
            return torch.tensor(features.build_vision_input(samples, size)["patches"], device=self._device)

        layout = as_tensors(features.build_patch_layout(*features.get_image_grid(size)), self._device)
        return self._model.vision(self._load_or_compute("patches", example, build_patches).float(), **layout)

    def _compute_fusion_fingerprint(self) -> str | None:
        """Hash everything that the audio tokens depend on. Return None if any of it is being trained."""
        prefixes = ("semantic.", "acoustic.", "fusion.", "frame_head.")
        tensors = [tensor for name, tensor in get_trained_tensors(self._model).items() if name.startswith(prefixes)]
        return self._hash_frozen_tensors(self._profile.model_dump_json(), tensors)

    def _compute_fingerprint(self, encoder_name: str) -> str | None:
        """Hash the encoder's settings and trained weights. Return None if it is not cached."""
        tensors = [
            tensor
            for name, tensor in get_trained_tensors(self._model).items()
            if name.startswith(f"{encoder_name}.") and name != "acoustic.mix"  # the mix is applied after the cache
        ]
        fields = {"pretrained", encoder_name, "acoustic_layers", "acoustic_pad_s"}
        return self._hash_frozen_tensors(self._profile.model_dump_json(include=fields), tensors)

    def _hash_frozen_tensors(self, settings_json: str, tensors: list[Tensor]) -> str | None:
        if not self._profile.training.cache or any(tensor.requires_grad for tensor in tensors):
            return None
        digest = hashlib.sha256(settings_json.encode())
        for tensor in tensors:
            digest.update(tensor.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _load_or_compute(
        self, name: str, example: Example, compute_output: Callable[[np.ndarray], Tensor], key_suffix: str = ""
    ) -> Tensor:
        if not self._profile.training.cache or self._fingerprints[name] is None:
            return compute_output(self._read_samples(example))
        key = self._get_example_key(example) + key_suffix
        path = self._cache_directory / f"{name}-{self._fingerprints[name]}" / f"{key}.npy"
        if not path.exists():
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, compute_output(self._read_samples(example)).half().cpu().numpy())
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays; this one is only read
            return torch.from_numpy(np.load(path, mmap_mode="r")).to(self._device)


def _compute_example_key(example: Example) -> str:
    """The label is part of the key, so that a relabelled clip passes the channel check of `Clip.read_samples` again."""
    clip = example.clip
    with error_location(clip.audio):
        return compute_recording_fingerprint(clip.audio, clip.channel, clip.label, example.start, example.duration)[:24]
