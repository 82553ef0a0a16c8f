"""The FMIL stages, the FCML loss, resuming, and multi-process training."""

import json
import logging
import math
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from thinkomni import Detector, manifest, profile
from thinkomni.audio.io import read_audio, write_audio
from thinkomni.benchmarks import ablations
from thinkomni.cli import main
from thinkomni.data.examples import make_example
from thinkomni.errors import DataError, ModelError
from thinkomni.inference.prompt import train_tokenizer
from thinkomni.model.loading import read_checkpoint
from thinkomni.model.weights import load_initial_tokenizer
from thinkomni.text.answer import Answer, Reason
from thinkomni.text.grammar import Grammar, TokenizedAnswer
from thinkomni.train import fmil, resume_state, trainer
from thinkomni.train.encoder_cache import CachedEncoder
from thinkomni.train.fcml import FcmlLoss, compute_localization_loss, get_token_weights
from thinkomni.train.objectives import AnswerObjective, FrameObjective

TINY, PAPER_TRAINING = profile.load_profile("tiny"), profile.load_profile("paper").training
CPU = torch.device("cpu")


def load_trained_tensors(checkpoint):
    return load_file(checkpoint / "trained.safetensors")


@pytest.fixture
def on_stage_end(monkeypatch):
    """`on_stage_end(callback)` makes the trainer call `callback(stage, model)` after each stage."""

    def register_callback(callback):
        train_stage = trainer.Trainer.train_stage

        def train_stage_then_call(self, stage, *args):
            train_stage(self, stage, *args)
            callback(stage, self.model)

        monkeypatch.setattr(trainer.Trainer, "train_stage", train_stage_then_call)

    return register_callback


def summarize_parameter_names(names):
    """Reduce each name to its top-level module, marking LoRA adapters. The acoustic encoder's names stay complete."""
    modules = {name: name if name.startswith("acoustic.") else name.split(".")[0] for name in names}
    return {f"{name.split('.')[0]}+lora" if ".lora_" in name else module for name, module in modules.items()}


def test_each_stage_updates_only_its_own_parameters(pretrained_models, training_clips, tmp_path, on_stage_end):
    test_profile = pretrained_models.profile.apply_overrides({"training": {"gradient_checkpointing": True}})
    # The frame head of `paper` has no comb input.
    test_profile = test_profile.model_copy(update={"frame_head": profile.load_profile("paper").frame_head})
    initial_model = fmil.build_model(test_profile, CPU, torch.float32)
    previous = {name: value.clone() for name, value in initial_model.named_parameters()}
    updated_modules, models = {}, []

    def record_updates(stage, model):
        names = [name for name, value in model.named_parameters() if not torch.equal(value, previous[name])]
        updated_modules[stage.name] = summarize_parameter_names(names)
        previous.update({name: value.clone() for name, value in model.named_parameters()})
        models.append(model)

    on_stage_end(record_updates)
    checkpoint = trainer.train_model(training_clips, tmp_path, test_profile)
    thinker = {"decoder+lora", "boundary_head"}
    assert updated_modules == {
        "sfa": thinker | {"semantic+lora"},
        "frames": {"frame_head"},
        "afa": thinker | {"acoustic+lora", "acoustic.mix", "fusion", "frame_head"},
        "mfr": thinker | {"vision+lora"},
    }
    adapters = {"decoder+lora", "semantic+lora", "acoustic+lora", "vision+lora"}
    new_modules = {"acoustic.mix", "fusion", "frame_head", "boundary_head"}
    assert summarize_parameter_names(load_trained_tensors(checkpoint)) == adapters | new_modules
    assert list((tmp_path / "logs").glob("events.out.tfevents.*"))

    # Merging the adapters into the pretrained weights must preserve the hidden states.
    inputs = torch.randn(1, 9, 64), torch.arange(9).expand(3, 1, 9)
    with torch.no_grad():
        actual = read_checkpoint(checkpoint).load().eval().decoder.compute_states(*inputs)
        expected = models[-1].eval().decoder.compute_states(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_train_logs_the_validation_loss_twice_per_stage(training_clips, tmp_path, caplog):
    clips = [*training_clips, replace(training_clips[0], split="validation")]
    with caplog.at_level(logging.INFO, "thinkomni"):
        trainer.train_model(clips, tmp_path, TINY.apply_overrides({"training": {"stages": ["sfa"]}}))
    assert re.findall(r"sfa, step (\d): validation loss \d+\.\d{3}", caplog.text) == ["1", "3"]


@pytest.mark.parametrize("use_frame_objective", [False, True])
@torch.no_grad()
def test_batch_loss_equals_the_sum_over_micro_batches(training_clips, tmp_path, use_frame_objective):
    test_profile = TINY.apply_overrides({"rationale": "measured"})
    model = fmil.build_model(test_profile, CPU, torch.float32)
    encoder, stage = CachedEncoder(model, tmp_path), fmil.build_stages(test_profile)[-1]
    objective = (
        FrameObjective(model, encoder)
        if use_frame_objective
        else AnswerObjective(model, encoder, stage, load_initial_tokenizer(test_profile))
    )
    batch = [make_example(clip, test_profile) for clip in training_clips]
    assert len({example.duration for example in batch}) > 1
    summed_loss = sum(objective.compute_loss(batch, range(index, index + 1), [0]) for index in range(len(batch)))
    assert objective.compute_loss(batch, range(len(batch)), [0]).item() == pytest.approx(summed_loss.item(), rel=1e-5)


def test_fcml_matches_precomputed_values():
    tokenized = TokenizedAnswer([0] * 4, ["rationale", "detection", "localization", "end"])
    batch = [(Answer("real"), tokenized), (Answer("partial", ((1, 3), (4, 5))), tokenized)]
    fcml = FcmlLoss(batch, PAPER_TRAINING)  # localization_weight is 0.5
    logits = torch.tensor([[1.0, 1], [1, 3], [1, 7], [3, 1]]).log()  # target probabilities: 1/2, 1/4, 1/8 and 3/4
    total_weight = 2 * (0.2 + 0.6 + 1) + 0.2 * 0.36 + 0.2 * 0.40
    shared_loss = 0.2 * math.log(2) + 0.6 * math.log(8) + math.log(4 / 3)

    # The smooth L1 loss against zero is 0.125 for 0.5, and 1.5 for 2.
    expected = (shared_loss + 0.072 * math.log(4)) / total_weight + 0.5 * 0.3 * (0.125 + 1.5) / 2
    assert fcml.compute_clip_loss(0, logits, torch.tensor([[0.5, 2.0]])).item() == pytest.approx(expected)

    # (4, 2) is sorted to (2, 4): its IoU is 1/3 and both endpoints are off by 1 s. The second span is exact.
    localization_loss = 0.5 * (2 / 3 + 0) / 2 + 0.5 * (0.5 + 0.5 + 0 + 0) / 4
    expected = (shared_loss + 0.08 * math.log(4)) / total_weight + 0.5 * localization_loss
    assert fcml.compute_clip_loss(1, logits, torch.tensor([[4.0, 2.0], [4.0, 5.0]])).item() == pytest.approx(expected)
    assert compute_localization_loss(torch.tensor([[1.0, 2.0]]), Answer("fake", ((0, 5),))) == 0


def test_token_weights_depend_on_the_answer_part():
    answer = Answer("fake", ((0, 2),), (Reason("Vocal Texture", "buzzy"),))
    tokenized = Grammar(TINY, train_tokenizer([], 320)).tokenize_answer(answer)  # one token per character
    rationale = "<think>\nVocal Texture: buzzy\n</think>\n\n"
    detection, localization = "Detection Result: 1", "\nLocalization Result: 0.00-2.00"
    expected = [0.2] * len(rationale) + [0.048] * len(detection) + [0.6] * len(localization) + [1]
    assert get_token_weights(answer, tokenized, PAPER_TRAINING.token_weights) == expected


def test_localization_loss_backpropagates_to_the_thinker(training_clips, tmp_path):
    def compute_gradient(weight):
        test_profile = TINY.apply_overrides({"training": {"localization_weight": weight}})
        model, stage = fmil.build_model(test_profile, CPU, torch.float32), fmil.build_stages(test_profile)[0]
        fmil.unfreeze_stage(model, stage)
        objective = AnswerObjective(model, CachedEncoder(model, tmp_path), stage, load_initial_tokenizer(test_profile))
        objective.compute_loss([make_example(training_clips[-1], test_profile)], range(1), [0]).backward()
        return model.decoder.layers[0].mlp.up_proj.weight.grad

    assert (compute_gradient(0.5) - compute_gradient(0)).norm() > 0.01 * compute_gradient(0).norm()


@pytest.fixture(scope="module")
def finished_run(training_clips, tmp_path_factory):
    return trainer.train_model(training_clips, tmp_path_factory.mktemp("uninterrupted"), TINY).parent


@pytest.fixture(scope="module")
def reference_tensors(finished_run):
    return load_trained_tensors(finished_run / "checkpoint")


def test_train_resumes_to_identical_weights_after_interrupt(training_clips, reference_tensors, tmp_path, monkeypatch):
    record_step = resume_state.ResumeState.record_step

    def record_step_then_interrupt(self, optimizer):
        record_step(self, optimizer)
        if (self.stage_index, self.step) == (2, 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resume_state, "SAVE_INTERVAL_S", 0)
        patch.setattr(resume_state.ResumeState, "record_step", record_step_then_interrupt)
        trainer.train_model(training_clips, tmp_path, TINY)
    with pytest.raises(ModelError, match="unfinished run with different clips or settings"):
        trainer.train_model(training_clips[1:], tmp_path, TINY)
    torch.testing.assert_close(
        load_trained_tensors(trainer.train_model(training_clips, tmp_path, TINY)), reference_tensors, atol=0, rtol=0
    )
    with pytest.raises(ModelError, match="finished run with different clips or settings"):
        trainer.train_model(training_clips[1:], tmp_path, TINY)


def test_train_reuses_its_checkpoint_when_repr_changes(training_clips, finished_run, monkeypatch):
    for renamed_class in (profile.Profile, Answer):
        monkeypatch.setattr(renamed_class, "__repr__", lambda self: "Renamed()")
    assert trainer.train_model(training_clips, finished_run, TINY) == finished_run / "checkpoint"


def test_train_compares_audio_by_content(training_clips, finished_run, tmp_path):
    moved_clip = replace(
        training_clips[0], audio=shutil.copyfile(training_clips[0].audio, tmp_path / training_clips[0].audio.name)
    )
    clips = [moved_clip, *training_clips[1:]]
    assert trainer.train_model(clips, finished_run, TINY) == finished_run / "checkpoint"
    write_audio(moved_clip.audio, read_audio(moved_clip.audio)[::-1])
    with pytest.raises(ModelError, match="finished run with different clips or settings"):
        trainer.train_model(clips, finished_run, TINY)


def test_example_fingerprint_depends_on_the_crop(training_clips):
    example = make_example(training_clips[0], TINY)
    variants = example, replace(example, start=0.5), replace(example, duration=0.5)
    assert len({variant.compute_fingerprint() for variant in variants}) == 3


def test_train_keeps_a_checkpoint_with_a_0_3_1_fingerprint(training_clips, finished_run, tmp_path, caplog):
    directory = shutil.copytree(finished_run / "checkpoint", tmp_path / "checkpoint")
    metadata = json.loads((directory / "checkpoint.json").read_text())
    metadata["provenance"]["fingerprint"] = "0123456789abcdef" * 4
    (directory / "checkpoint.json").write_text(json.dumps(metadata))
    expected = {path: path.read_bytes() for path in directory.iterdir()}

    assert trainer.train_model(training_clips, tmp_path, TINY) == directory
    assert "only its profile and clip count were compared" in caplog.text
    for clips, requested_profile in (
        (training_clips[1:], TINY),
        (training_clips, TINY.apply_overrides({"training": {"seed": 99}})),
    ):
        with pytest.raises(ModelError, match="finished run with different clips or settings"):
            trainer.train_model(clips, tmp_path, requested_profile)
    assert {path: path.read_bytes() for path in directory.iterdir()} == expected
    assert Detector(tmp_path).screen(training_clips[0].audio, mode="scan").score is not None


def assert_weights_close(actual, expected):
    # Adam amplifies rounding errors in near-zero gradients.
    differences = torch.cat(
        [(actual[name].float() - value.float()).abs().flatten() for name, value in expected.items()]
    )
    assert differences.mean() < 2e-5 and differences.quantile(0.99) < 5e-4


def test_two_process_training_matches_single_process(training_clips, reference_tensors, tmp_path):
    manifest.write(tmp_path / "clips.jsonl", training_clips)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--num_machines=1"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "thinkomni"]
    arguments = ["train", tmp_path / "clips.jsonl", "--out", tmp_path, "--profile", "tiny"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, *launch, *arguments], env=environment, capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    assert read_checkpoint(tmp_path).metadata.provenance["processes"] == 2
    assert_weights_close(load_trained_tensors(tmp_path / "checkpoint"), reference_tensors)


def test_encoder_cache_is_reused_until_the_weights_change(training_clips, tmp_path):
    test_profile = TINY.apply_overrides({"training": {"cache": True}})
    model, example = fmil.build_model(test_profile, CPU, torch.float32), make_example(training_clips[0], test_profile)
    calls = []
    model.acoustic.register_forward_hook(lambda *_: calls.append(1))
    expected = CachedEncoder(model, tmp_path).encode_layers(example)
    assert torch.equal(CachedEncoder(model, tmp_path).encode_layers(example), expected) and len(calls) == 1
    model.acoustic.backbone.feature_projection.projection.weight.data *= 2
    assert not torch.equal(CachedEncoder(model, tmp_path).encode_layers(example), expected)


def test_qlora_trains_adapters_over_4_bit_layers(pretrained_models, training_clips, tmp_path, on_stage_end):
    test_profile = pretrained_models.profile.apply_overrides({"training": {"qlora": True, "stages": ["sfa"]}})
    dtypes = []
    on_stage_end(lambda _, model: dtypes.append(model.decoder.layers[0].mlp.up_proj.weight.dtype))
    checkpoint = trainer.train_model(training_clips, tmp_path, test_profile)
    assert dtypes == [torch.uint8]
    assert load_trained_tensors(checkpoint)["decoder.layers.0.mlp.up_proj.lora_B.default.weight"].abs().max() > 0


def test_ablate_option_changes_the_trained_model(training_clips, tmp_path):
    manifest.write(tmp_path / "clips.jsonl", training_clips)
    options = ["--ablate", "joint", "concat", "cross-entropy", "no-rationale", "no-filter"]
    options += ["--layers", "1,0", "--steps", "1"]
    assert main(["train", str(tmp_path / "clips.jsonl"), "--out", str(tmp_path), "--profile", "tiny", *options]) == 0
    names = set(load_trained_tensors(tmp_path / "checkpoint"))
    assert {name for name in names if name.startswith(("fusion", "boundary"))} == {
        "fusion.merge.weight",
        "fusion.merge.bias",
    }
    assert not any("backbone.encoder.layers.1" in name for name in names)
    trained_profile = read_checkpoint(tmp_path).metadata.profile
    assert (
        trained_profile.rationale,
        trained_profile.training.stages,
        trained_profile.training.token_weights.rationale,
    ) == ("none", ("joint",), 1)


def test_ablation_benchmark_uses_equal_step_counts(training_clips, tmp_path, capsys):
    for overrides in ablations.VARIANTS.values():
        training = ablations.scale_schedule(profile.load_profile("compact").apply_overrides(overrides), 37).training
        assert sum(training.schedule[stage].steps for stage in training.stages) == 37
    manifest.write(
        tmp_path / "clips.jsonl", [*training_clips, *(replace(clip, split="test") for clip in training_clips[::2])]
    )
    options = ["--out", str(tmp_path), "--profile", "tiny", "--steps", "3", "--variants", "sfa"]
    ablations.main([str(tmp_path / "clips.jsonl"), *options])
    full_model, sfa = map(json.loads, capsys.readouterr().out.splitlines())
    assert (full_model["accuracy_change"], sfa["variant"], sfa["clips"]) == ([0, [0, 0]], "sfa", 3)


def test_make_example_crops_a_long_clip_around_its_forged_span(training_clips):
    example = make_example(replace(training_clips[-1], duration=60.0, segments=((41.0, 42.5),)), TINY)
    assert (example.start, example.duration, example.answer) == (37.75, 8, Answer("partial", ((3.25, 4.75),)))


def test_train_rejects_clips_of_a_single_class(training_clips, tmp_path):
    with pytest.raises(DataError, match="both real and forged"):
        trainer.train_model(training_clips[:2], tmp_path, TINY)
