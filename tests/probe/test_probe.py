"""The layer study: probes, subset search, CCA, feature extraction and the `probe` command."""

import json
import os
import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sklearn.cross_decomposition import CCA
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from thinkomni import manifest
from thinkomni.audio.io import encode_audio, read_audio, write_audio
from thinkomni.cli import main
from thinkomni.errors import ModelError
from thinkomni.manifest import SPLITS, Clip
from thinkomni.probe import cca, linear, sampling, subsets
from thinkomni.probe.extract import PoolingEncoder, extract_features
from thinkomni.probe.feature_store import FeatureStore
from thinkomni.utils.assets import PACKAGED_SPEECH

SPEECH = manifest.read(PACKAGED_SPEECH)


def make_feature_store(directory, layer_count, informative_layers, clip_count=240, width=16):
    """Store random vectors with noise shared across layers. Only `informative_layers` correlate with the label."""
    rng, store = np.random.default_rng(0), FeatureStore(directory / "db", layer_count)
    clips = [Clip(directory / f"{index}.wav", ("real", "fake", "real")[index % 3], 1.0) for index in range(clip_count)]
    vectors = 5 + rng.standard_normal((clip_count, layer_count, width)) + rng.standard_normal((clip_count, 1, width))
    for layer in informative_layers:
        vectors[sampling.get_forged_mask(clips), layer, :8] += 2
    for clip, pooled in zip(clips, vectors, strict=True):
        clip.audio.touch()
        store.add_clip(clip, pooled, np.zeros(17))
    return store, clips, vectors


def predict_with_sklearn(vectors, clips, train_count, penalty):
    flat, labels = vectors.reshape(len(vectors), -1), sampling.get_forged_mask(clips[:train_count])
    model = make_pipeline(StandardScaler(), Ridge(penalty * flat.shape[1])).fit(flat[:train_count], labels)
    return model.predict(flat[train_count:]) - labels.mean()


def save_tiny_encoder(directory, model_type="WavLM"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{model_type}Config")(**sizes, conv_dim=[8] * 7, num_conv_pos_embeddings=8)
    model = getattr(transformers, f"{model_type}Model")(config).eval()
    model.save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return model


@pytest.mark.parametrize("penalty", [linear.PENALTIES[0], linear.PENALTIES[-1]])
def test_subset_probes_match_ridge_on_concatenated_layers(tmp_path, penalty):
    store, clips, vectors = make_feature_store(tmp_path, 6, [2])
    probes = subsets.SubsetProbes(store, clips[:150], penalty)
    candidates = [(0,), (2, 5), (1, 2, 4), tuple(range(6))]
    all_scores = probes.compute_scores(candidates, probes.compute_kernels(clips[150:]))
    for subset, scores in zip(candidates, all_scores, strict=True):
        np.testing.assert_allclose(scores, predict_with_sklearn(vectors[:, subset], clips, 150, penalty), atol=2e-3)


@pytest.mark.parametrize("train_count", [12, 150])
def test_layer_probe_matches_scikit_learn(tmp_path, train_count):
    store, clips, vectors = make_feature_store(tmp_path, 1, [0])
    train, others = linear.load_standardized(store, 0, clips[:train_count], clips[train_count:])
    scores = linear.compute_ridge_scores(train, linear.build_targets(clips[:train_count]), others)
    expected = [predict_with_sklearn(vectors, clips, train_count, penalty) for penalty in linear.PENALTIES]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("layer_count", [13, 25])
def test_search_subsets_finds_the_informative_layer(tmp_path, layer_count):
    store, clips, _ = make_feature_store(tmp_path, layer_count, [4, layer_count - 1])
    eers = subsets.search_subsets(subsets.SubsetProbes(store, clips[:120], 0.1), clips[120:])
    assert len(eers) == 8191 if layer_count == 13 else len(eers) < 8191
    assert subsets.recommend_subset(eers, 5)[-1] == 4


def test_recommend_subset_returns_the_shallowest_within_tolerance():
    eers = {(0,): 9.0, (1,): 6.2, (0, 1): 6.1, (2,): 5.5, (1, 3): 5.1}
    assert [subsets.recommend_subset(eers, tolerance) for tolerance in (0, 0.5, 1, 4)] == [(1, 3), (2,), (0, 1), (0,)]


def test_group_eers_score_each_attack_against_all_real_clips():
    specs = [("real", None), ("real", None), ("fake", "easy"), ("partial", "hard")]
    clips = [Clip(Path(), label, 1.0, generator=name, family="tts") for label, name in specs]
    eers = linear.compute_group_eers(np.array([[1, 2, 3, 0]]), clips)
    assert eers["attacks"] == {"easy": {"clips": 1, "eer": [0]}, "hard": {"clips": 1, "eer": [100]}}
    assert eers["overall"] == eers["families"]["tts"]["eer"] == [50]


def test_canonical_correlations_match_reference_values():
    rng = np.random.default_rng(0)
    layer, noise = rng.standard_normal((2, 2000, 6))
    assert cca.compute_pwcca(layer, layer @ rng.standard_normal((6, 3))) == pytest.approx(1)
    assert cca.compute_pwcca(layer, noise) < 0.1
    feature = StandardScaler().fit_transform(layer[:, :1] + noise[:, :1])
    variates = CCA(1).fit_transform(layer, feature)
    assert cca.compute_pwcca(layer, feature) == pytest.approx(np.corrcoef(np.hstack(variates).T)[0, 1])
    explained = LinearRegression().fit(layer, feature).score(layer, feature)
    assert cca.compute_squared_correlations(layer - layer.mean(axis=0), feature) == pytest.approx([explained])
    # The views share one of two dimensions. PWCCA weights that dimension by its scale in each view.
    first, second = layer[:, :2], np.column_stack([layer[:, 0], noise[:, 0]])
    assert cca.compute_pwcca(first * [9, 1], second * [9, 1]) == pytest.approx(0.9, abs=0.03)


def test_sample_by_speaker_balances_speakers():
    clips = [Clip(Path(str(index)), "real", 1.0, speaker=name) for index, name in enumerate("a" * 50 + "bbcc")]
    assert sorted(clip.speaker for clip in sampling.sample_by_speaker(clips, 6, 0)) == list("aabbcc")


def test_select_splits_filters_attacks_and_replaces_the_test_split():
    def make_clips(split, source):
        specs = [("real", None), ("fake", "a"), ("fake", "b")]
        return [Clip(Path(f"{source}-{name}"), label, 1.0, generator=name, split=split) for label, name in specs]

    clips = [clip for split in SPLITS for clip in make_clips(split, split)]
    splits = sampling.select_splits(clips, make_clips(None, "external"), ["a"], None, 0)
    assert [[clip.audio.name for clip in split] for split in splits] == [
        ["train-None", "train-a"],
        ["validation-None", "validation-a"],
        ["external-None", "external-a"],
    ]


@pytest.mark.parametrize("model_type", ["WavLM", "Wav2Vec2", "Hubert"])
def test_pool_layers_matches_transformers_hidden_states(tmp_path, model_type):
    model, samples = save_tiny_encoder(tmp_path, model_type), read_audio(SPEECH[0].audio)
    with torch.no_grad():
        states = model(torch.tensor((samples - samples.mean()) / samples.std())[None], output_hidden_states=True)
    frames = torch.cat(states.hidden_states).numpy()
    expected = np.hstack([frames.mean(axis=1), frames.std(axis=1)])
    np.testing.assert_allclose(PoolingEncoder(str(tmp_path)).pool_layers(samples), expected, atol=1e-3)


def test_feature_cache_resumes_and_detects_a_modified_recording(tmp_path):
    save_tiny_encoder(tmp_path)
    clips = [replace(clip, audio=Path(shutil.copy(clip.audio, tmp_path))) for clip in SPEECH[:3]]
    extract_features(PoolingEncoder(str(tmp_path)), clips[:2], tmp_path).close()
    shutil.copy(SPEECH[5].audio, clips[0].audio)
    assert extract_features(PoolingEncoder(str(tmp_path)), [], tmp_path).find_missing(clips) == [clips[0], clips[2]]


def test_feature_cache_is_keyed_by_content_and_channel(tmp_path):
    save_tiny_encoder(tmp_path)
    encoder, path = PoolingEncoder(str(tmp_path)), tmp_path / "call.wav"
    samples = np.stack([read_audio(clip.audio)[:8000] for clip in SPEECH[:2]])
    clips = [Clip(path, "real", 0.5, channel=channel) for channel in range(2)]
    for channels in samples, samples[::-1].copy():  # the second file has the same size and modification time
        path.write_bytes(encode_audio([channels], "wav"))
        os.utime(path, (0, 0))
        with closing(extract_features(encoder, clips, tmp_path)) as store:
            expected = [encoder.pool_layers(read_audio(path, channel))[1] for channel in range(2)]
            np.testing.assert_allclose(store.read_layer(1, clips), expected, atol=1e-4)


def test_pooling_encoder_rejects_a_checkpoint_with_a_missing_weight(tmp_path):
    tensors = save_tiny_encoder(tmp_path).state_dict()
    del tensors["feature_projection.projection.bias"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"has no tensor feature_projection\.projection\.bias"):
        PoolingEncoder(str(tmp_path))


@pytest.fixture
def run_probe(tmp_path):
    save_tiny_encoder(tmp_path / "encoder")

    def run_command(clips, *options):
        manifest.write(tmp_path / "clips.jsonl", clips)
        arguments = [tmp_path / "clips.jsonl", "--out", tmp_path / "out", "--encoder", tmp_path / "encoder"]
        return main(["probe", *map(str, arguments), *options])

    return run_command


def test_probe_writes_the_report_and_selects_without_the_evaluation_set(run_probe, tmp_path, capsys):
    clips = []
    for index, clip in enumerate([clip for clip in SPEECH if clip.label == "real"] * 5):
        samples, is_fake = np.roll(read_audio(clip.audio), 1000 * index)[:32000], index // 3 % 2
        path, name = tmp_path / f"{index}.wav", r"<b>$\x$" if is_fake else None
        write_audio(path, samples * (-1) ** (is_fake * np.arange(len(samples))))  # inverts the spectrum
        label = "fake" if is_fake else "real"
        clips.append(Clip(path, label, 2.0, generator=name, family=name, split=SPLITS[index % 3]))
    assert run_probe(clips, "--tsne-layers", "1") == 0
    results = json.loads((tmp_path / "out/probe.json").read_text())
    recommended, page = results["search"]["recommended"], (tmp_path / "out/report.html").read_text()
    option = f"train --layers {','.join(map(str, recommended['layers']))}"
    assert option in capsys.readouterr().out and option in page
    assert page.count("<img") == 4 and "<b>" not in page
    assert results["search"]["subsets"] == 15
    assert recommended["evaluation_eer"] <= 20
    assert np.shape(results["alignment"]["squared_correlation"]) == (4, 17)
    swapped = {"real": "fake", "fake": "real"}
    clips = [replace(clip, label=swapped[clip.label]) if clip.split == "test" else clip for clip in clips]
    assert run_probe(clips, "--tsne-layers", "1") == 0
    swapped_result = json.loads((tmp_path / "out/probe.json").read_text())["search"]["recommended"]
    assert (swapped_result["layers"], swapped_result["evaluation_eer"]) == (
        recommended["layers"],
        100 - recommended["evaluation_eer"],
    )


@pytest.mark.parametrize(
    ("clips", "options", "message"),
    [
        ([clip for clip in SPEECH if clip.label == "real"], [], "only one class"),
        (random.Random(0).sample(SPEECH, 12), [], "too few clips"),
        (SPEECH, ["--attacks", "nothing"], "no clip has the generator or family nothing"),
    ],
)
def test_probe_rejects_invalid_sets(run_probe, capsys, clips, options, message):
    assert run_probe([replace(clip, split="train") for clip in clips], *options) == 1
    assert message in capsys.readouterr().err
