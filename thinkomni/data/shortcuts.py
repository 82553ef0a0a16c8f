"""Shortcut detection: test whether labels can be predicted from features that are unrelated to forgery."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from thinkomni.audio.spectra import compute_power_spectrum
from thinkomni.data.signal_processing import compute_envelope, compute_rms, detect_activity
from thinkomni.errors import DataError
from thinkomni.manifest import Clip


def compute_shortcut_features(samples: np.ndarray) -> list[float]:
    envelope, rms = compute_envelope(samples), compute_rms(samples)
    is_speech = detect_activity(envelope)
    silence = [is_speech.argmax(), is_speech[::-1].argmax(), 1 - is_speech.mean(), np.quantile(envelope, 0.1) / rms]
    loudness = [rms, np.abs(samples).max()]
    cumulative_energy = compute_power_spectrum(samples, 512, 256).mean(axis=0).cumsum()
    bandwidth = np.searchsorted(cumulative_energy, cumulative_energy[-1] * np.array([0.95, 0.9999]))
    return [float(value) for value in (len(samples), *silence, *loudness, *bandwidth)]


def shortcut_accuracy(clips: Sequence[Clip]) -> float:
    """Return the five-fold balanced accuracy of a random forest on duration, silence, loudness and bandwidth."""
    if len(clips) < 30:
        raise DataError(f"the shortcut check requires at least 30 clips, got {len(clips)}")
    features = [compute_shortcut_features(clip.read_samples()) for clip in clips]
    labels = [clip.label for clip in clips]
    # Each three forged clips share a length and a channel. Separating them across folds biases accuracy below chance.
    groups = np.arange(len(clips)) // 3
    forest = RandomForestClassifier(100, min_samples_leaf=3, class_weight="balanced", random_state=0)
    predictions = cross_val_predict(forest, features, labels, groups=groups, cv=GroupKFold(5))
    return float(balanced_accuracy_score(labels, predictions))
