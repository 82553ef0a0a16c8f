"""Shared fixtures: a tiny model that is trained and exported once, and a stub model for screening."""

import json
import os
import signal
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock

from thinkomni import Detector, manifest
from thinkomni.audio.io import SAMPLE_RATE, read_audio
from thinkomni.edge.engine import Engine
from thinkomni.engine_factory import open_engine
from thinkomni.inference.decision import FEATURES, Calibration
from thinkomni.profile import load_profile
from thinkomni.text.answer import LABELS, Answer, Reason
from thinkomni.utils.assets import PACKAGED_SPEECH

TONE_HZ = 3_500

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_collection_modifyitems(items):
    """While one worker builds the tiny model, the other runs the files that do not need it, slowest first."""
    model_paths = {item.path for item in items if "tiny_checkpoint" in item.fixturenames}
    first_names = "test_calibration.py", "test_pipeline.py"  # the first builds the model
    items.sort(key=lambda item: 0 if item.path.name in first_names else 1 + (item.path in model_paths))


@pytest.fixture(scope="session", autouse=True)
def enable_keyboard_interrupt():
    """A background job inherits an ignored SIGINT, and Python then installs no handler for it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def packaged_clips():
    """The packaged clips: twelve each of real, fake and partial."""
    return manifest.read(PACKAGED_SPEECH)


@pytest.fixture(scope="session")
def training_clips(packaged_clips):
    """The two shortest clips of each class, with measured rationales."""
    from thinkomni.data.rationales.measured import annotate_clips

    sorted_clips = sorted(packaged_clips, key=lambda clip: clip.duration)
    clips_by_label = [[clip for clip in sorted_clips if clip.label == label] for label in LABELS]
    return annotate_clips([clip for clips in clips_by_label for clip in clips[:2]])


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory, worker_id):
    """Set THINKOMNI_TEST_MODELS to a directory to cache the tiny model between runs."""
    worker_directory = tmp_path_factory.getbasetemp()
    shared_directory = worker_directory if worker_id == "master" else worker_directory.parent
    return Path(os.environ.get("THINKOMNI_TEST_MODELS") or shared_directory / "tiny")


@pytest.fixture(scope="session")
def tiny_checkpoint(training_clips, tiny_directory):
    """Overfitted to `training_clips`."""
    from thinkomni.train.trainer import train_model

    step_counts = {"sfa": 40, "frames": 200, "afa": 200, "mfr": 60}
    schedule = {name: {"steps": count, "batch": 6, "micro_batch": 6} for name, count in step_counts.items()}
    profile = load_profile("tiny").apply_overrides({"training": {"schedule": schedule, "cache": True}})
    with FileLock(tiny_directory / "training.lock"):
        return train_model(training_clips, tiny_directory / "run", profile)


@pytest.fixture(scope="session")
def tiny_bundle(tiny_checkpoint, training_clips, tiny_directory):
    bundle_directory = tiny_directory / "bundle"
    with FileLock(tiny_directory / "export.lock"):
        if not bundle_directory.exists():
            from thinkomni.export.bundle import export_bundle
            from thinkomni.model.loading import read_checkpoint

            export_bundle(read_checkpoint(tiny_checkpoint), bundle_directory, training_clips)
    return bundle_directory


@pytest.fixture(scope="session")
def pretrained_models(tmp_path_factory):
    """Stock transformers models of the `tiny` size in the Hugging Face Hub layout, and a profile that loads them."""
    from safetensors.torch import save_file
    from transformers import Qwen2_5OmniThinkerForConditionalGeneration, Wav2Vec2Config, Wav2Vec2ForPreTraining

    from thinkomni.inference.prompt import train_tokenizer
    from thinkomni.model.omni import build_thinker_config

    tiny_profile = load_profile("tiny")
    omni_directory, xlsr_directory = tmp_path_factory.mktemp("omni"), tmp_path_factory.mktemp("xlsr")
    torch.manual_seed(0)
    thinker = Qwen2_5OmniThinkerForConditionalGeneration(build_thinker_config(tiny_profile)).eval()
    acoustic = Wav2Vec2ForPreTraining(Wav2Vec2Config(**tiny_profile.acoustic)).eval()
    for value in (*thinker.parameters(), *acoustic.parameters()):
        value.data += 0.05 * torch.randn_like(value)

    # The checkpoint is sharded, prefixes its keys with `thinker.`, and includes the speech synthesis modules.
    tensors = {
        "talker.codec_head.weight": torch.ones(4, 4),
        "token2wav.code2wav_dit_model.proj_out.bias": torch.ones(4),
    }
    for name, value in thinker.state_dict().items():
        tensors["thinker." + name.removeprefix("model.").replace("language_model.", "model.")] = value
    weight_map = {name: f"model-{index % 3 + 1:05d}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: value for name, value in tensors.items() if weight_map[name] == shard}, omni_directory / shard)
    (omni_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    train_tokenizer([], 320).save(str(omni_directory / "tokenizer.json"))

    # The legacy PyTorch format, in which weight norm is not a parametrisation.
    legacy_tensors = {
        name.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): value
        for name, value in acoustic.state_dict().items()
    }
    torch.save(legacy_tensors, xlsr_directory / "pytorch_model.bin")

    sources = {"thinker": {"source": str(omni_directory)}, "acoustic": {"source": str(xlsr_directory)}}
    profile = tiny_profile.apply_overrides({"pretrained": sources, "scratch": load_profile("paper").scratch})
    return SimpleNamespace(profile=profile, thinker=thinker, acoustic=acoustic)


class ToneEncoders:
    """A stub acoustic encoder that scores a frame as forged if it contains a tone of `TONE_HZ`."""

    def __init__(self):
        self.run_count = 0
        self.before_run = lambda: None

    def run(self, graph, inputs):
        self.before_run()
        self.run_count += 1
        frames = np.lib.stride_tricks.sliding_window_view(inputs["waveform"], 400)[::320]
        tone_amplitude = np.abs(np.fft.rfft(frames[:, :320])[:, TONE_HZ // 50]) / 160
        return {"logits": np.where(tone_amplitude > 0.4, 9, -9).astype(np.float32)[:, None].repeat(2, axis=1)}


class ToneThinker:
    """A stub Thinker whose log-odds equal the frame head's, so that all judges agree."""

    def __init__(self, engine):
        self._engine = engine

    def generate(self, request):
        self._engine.before_thinker()
        features = dict(zip(FEATURES, request.audio, strict=True))
        forged_logit, fake_logit = features["frames_peak"], features["frames_floor"]
        label = request.select_label(np.array([np.logaddexp(fake_logit, 0) - forged_logit, fake_logit, 0]))
        return Answer(label, (), (Reason("Vocal Texture", label),) if request.explain else ())


class ToneEngine(Engine):
    """An engine with stubs for the encoders, the Thinker and claim verification."""

    def __init__(self, overrides=None, calibration=None):
        profile = load_profile("tiny").apply_overrides({"rationale": "measured"} | (overrides or {}))
        super().__init__(profile, calibration or Calibration(), ToneEncoders(), lambda: ToneThinker(self), "cpu")
        self.thinker_calls = []  # the window's start and `explain`, for each answer
        self.before_thinker = lambda: None
        self.rationale_template = "{label} from {offset:.1f} s"

    def encode_media(self, window):
        return window.build_features(), None

    def _verify_rationale(self, rationale, window, is_forged, offset):
        self.thinker_calls.append((offset, bool(rationale)))
        reasons = [
            replace(reason, text=self.rationale_template.format(label=reason.text, offset=offset))
            for reason in rationale
        ]
        return tuple(reasons), (True,) * len(reasons)


@pytest.fixture(scope="session")
def make_tone_engine():
    return ToneEngine


@pytest.fixture
def engine():
    return ToneEngine()


@pytest.fixture
def detector(engine):
    return Detector.from_engine(engine)


@pytest.fixture
def stalled_engine(tiny_bundle):
    """The tiny model, whose Thinker records each request in `requests` and delays it until it is cancelled."""
    engine = open_engine(tiny_bundle)
    engine.requests, engine.timed_out, generate = [], False, engine.thinker.generate

    def generate_after_cancellation(request):
        engine.requests.append(request)
        engine.timed_out |= not request.cancellation.wait(30)
        return generate(request)

    engine.thinker.generate = generate_after_cancellation
    yield engine
    assert not engine.timed_out, "a request to the Thinker was not cancelled"


@pytest.fixture(scope="session")
def make_speech(packaged_clips):
    """`make_speech(duration_s, *spans)` returns real speech with the tone added in `spans`."""
    clips = [read_audio(clip.audio) for clip in packaged_clips if clip.label == "real"]
    speech = np.concatenate([0.05 * clip / clip.std() for clip in clips])

    def synthesize(duration_s, *spans, offset_s=0):
        samples = np.resize(np.roll(speech, -offset_s * SAMPLE_RATE), round(duration_s * SAMPLE_RATE))
        for start, end in spans:
            indices = np.arange(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE))
            samples[indices] += 0.1 * np.sin(2 * np.pi * TONE_HZ * indices / SAMPLE_RATE)
        return np.rint(samples.clip(-1, 0.99) * 32768) / np.float32(32768)

    return synthesize


@pytest.fixture(scope="session")
def wait_until():
    def poll_condition(condition, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
            time.sleep(0.01)

    return poll_condition


@pytest.fixture(scope="session")
def run_server(wait_until):
    """`with run_server(engine) as (address, server)` runs the real server on a free port of 127.0.0.1."""
    from thinkomni.edge.server import app as server_app
    from thinkomni.edge.server.access import open_listener
    from thinkomni.edge.server.limits import Limits

    @contextmanager
    def start_server(engine, token=None, options=None, **limits):
        with open_listener("127.0.0.1", 0, token) as listener:
            server = server_app.Server(engine, None, Limits(**limits), token, options)
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            wait_until(lambda: server.started)
            try:
                yield f"127.0.0.1:{listener.getsockname()[1]}", server
            finally:
                server.should_exit = True
                thread.join(60)

    return start_server


@pytest.fixture(scope="session")
def run_grammar_rule():
    """`run_grammar_rule(rule, select_token)` runs `rule` to completion, and returns its value and its tokens."""

    def run_rule(rule, select_token):
        tokens, allowed = [], next(rule)
        try:
            while True:
                tokens.append(select_token(allowed, tokens))
                allowed = rule.send(tokens[-1])
        except StopIteration as stop:
            return stop.value, tokens

    return run_rule
