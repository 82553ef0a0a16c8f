"""Run a frozen encoder on clips, and pool each layer over time to its mean and standard deviation."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoFeatureExtractor, AutoModel, PreTrainedModel, logging

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.cues import Cues
from thinkomni.errors import AudioError, ModelError, reraise_as
from thinkomni.manifest import Clip
from thinkomni.model.devices import require_device
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.utils.hashing import compute_fingerprint
from thinkomni.utils.progress import tqdm

_MODEL_TYPES = ("wav2vec2", "wavlm", "hubert")
_PROVENANCE_KEYS = ("_name_or_path", "transformers_version")
_MAX_WINDOW_S = 20  # attention memory is quadratic in the window length
_MIN_DURATION_S = 0.1
_UNUSED_KEY = "masked_spec_embed"  # used only in pre-training; random on each load if the checkpoint omits it


class PoolingEncoder:
    def __init__(self, name: str, device: str = "cpu") -> None:
        require_device(device)
        # An interrupted download raises the HTTP client's own errors.
        with reraise_as(ModelError, f"cannot load --encoder {name}", Exception):
            config = AutoConfig.from_pretrained(name)
            if config.model_type not in _MODEL_TYPES:
                raise ModelError(f"{name}: model_type must be one of {_MODEL_TYPES}, got {config.model_type!r}")
            self._extractor = AutoFeatureExtractor.from_pretrained(name)
            self._model = _load_model(name)
        self.layer_count: int = config.num_hidden_layers + 1
        settings = json.loads(config.to_json_string(use_diff=False))
        architecture = {key: value for key, value in settings.items() if key not in _PROVENANCE_KEYS}
        digest = hashlib.sha256(compute_fingerprint(architecture, self._extractor.do_normalize).encode())
        for key, weight in self._model.state_dict().items():
            if key != _UNUSED_KEY:
                digest.update(weight.contiguous().numpy())
        self.fingerprint = digest.hexdigest()[:16]
        self._model.to(device)

    @torch.inference_mode()
    def pool_layers(self, samples: np.ndarray) -> np.ndarray:
        """Return [layers, 2 * hidden]. Clips are not batched, because padding would affect group normalisation."""
        windows = []
        for window in np.array_split(samples, -(-len(samples) // (_MAX_WINDOW_S * SAMPLE_RATE))):
            values = self._extractor(window, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
            states = self._model(values.to(self._model.device), output_hidden_states=True).hidden_states
            windows.append(torch.cat(states))  # [layers, frames, hidden]
        frames = torch.cat(windows, dim=1)
        mean = frames.mean(dim=1)
        deviation = (frames - mean[:, None]).square().mean(dim=1).sqrt()
        return torch.cat([mean, deviation], dim=1).cpu().numpy()


def _load_model(name: str) -> PreTrainedModel:
    """Load the encoder without warnings about unused heads. Reject missing weights, which would be random."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, loading_info = AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    finally:
        logging.set_verbosity(verbosity)
    if missing_keys := set(loading_info["missing_keys"]) - {_UNUSED_KEY}:
        raise ModelError(f"{name}: has no tensor {min(missing_keys)}")
    return model.eval()


def extract_features(encoder: PoolingEncoder, clips: Sequence[Clip], directory: Path) -> FeatureStore:
    """Open the feature store of `encoder` in `directory`, and add the `clips` that it does not contain yet."""
    store = FeatureStore(directory / f"features-{encoder.fingerprint}.sqlite", encoder.layer_count)
    missing = store.find_missing(clips)
    # One single-threaded clip per core has higher throughput than intra-op parallelism.
    thread_count = torch.get_num_threads()
    pool = Parallel(thread_count, backend="threading", return_as="generator")
    try:
        with parametrize.cached():
            outputs = pool(delayed(_extract_clip)(encoder, clip) for clip in missing)
            for clip, vectors in zip(tqdm(missing, "encoding", unit="clip", disable=None), outputs, strict=True):
                store.add_clip(clip, *vectors)
    finally:
        torch.set_num_threads(thread_count)
    return store


def _extract_clip(encoder: PoolingEncoder, clip: Clip) -> tuple[np.ndarray, np.ndarray]:
    torch.set_num_threads(1)
    samples = clip.read_samples()
    if len(samples) < _MIN_DURATION_S * SAMPLE_RATE:
        raise AudioError(f"{clip.audio}: duration must be >= {_MIN_DURATION_S} s, got {len(samples) / SAMPLE_RATE:g} s")
    pooled = encoder.pool_layers(samples)
    if not np.isfinite(pooled).all():
        raise AudioError(f"{clip.audio}: encoder output is not finite")
    return pooled, Cues(samples).compute_features()
