"""Timing `Detector.screen` end to end and by stage, for one clip and for concurrent clips."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

from thinkomni.audio.io import SAMPLE_RATE
from thinkomni.benchmarks.harness.jobs import Timing, TimingCase
from thinkomni.benchmarks.harness.replay import Replay
from thinkomni.detector import Detector
from thinkomni.edge.engine import Engine
from thinkomni.edge.generation import GenerationRequest
from thinkomni.edge.screening.vad import detect_speech
from thinkomni.errors import ModelError
from thinkomni.inference.features import Arrays
from thinkomni.inference.protocols import GraphName
from thinkomni.profile import Mode, Profile
from thinkomni.text.answer import Answer

GenerateFunction = Callable[[GenerationRequest, Replay], Answer]

_WARM_UP_IMAGE_SIZE = (336, 112)


class StageTimer:
    """Screens one clip. It acts as an engine's encoders and Thinker, and times the calls that it forwards."""

    def __init__(
        self, engine: Engine, generate: GenerateFunction, case: TimingCase, profile: Profile | None = None
    ) -> None:
        self._encoders, self._generate, self._case = engine.encoders, generate, case
        thinker: Any = self
        self._engine = Engine(profile or engine.profile, engine.calibration, self, lambda: thinker, engine.device)
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._replays: list[Replay] = []

    def generate_tokens(self, explain: bool) -> list[int]:
        self._engine.run_thinker(self._engine.encode_window(self._case.samples), explain)
        return self._replays[-1].tokens or []

    def time_case(self, mode: Mode) -> Timing:
        start_time = time.perf_counter()
        result = Detector.from_engine(self._engine).screen(self._case.samples, SAMPLE_RATE, mode)
        elapsed_s = time.perf_counter() - start_time
        if result.score is None:
            raise ModelError(f"a timed clip must contain speech, got label {result.label!r}")
        return Timing(
            elapsed_s,
            {**self._stages, "other": elapsed_s - sum(self._stages.values())},
            sum(len(replay.tokens or ()) for replay in self._replays),
            sum(len(replay.pass_end_times) - 1 for replay in self._replays),
            max((replay.prompt_length for replay in self._replays), default=0),
        )

    def run(self, graph: GraphName, inputs: Arrays) -> Arrays:
        start_time = time.perf_counter()
        outputs = self._encoders.run(graph, inputs)
        self._stages[graph] += time.perf_counter() - start_time
        return outputs

    def generate(self, request: GenerationRequest) -> Answer:
        self._replays.append(replay := Replay(self._case.forced_tokens.get(request.explain), self._case.draft_table))
        start_time = time.perf_counter()
        answer = self._generate(request, replay)
        self._stages["prefill"] += replay.pass_end_times[0] - start_time
        self._stages["decode"] += time.perf_counter() - replay.pass_end_times[0]
        return answer


def warm_up(engine: Engine, generate: GenerateFunction, case: TimingCase) -> None:
    """Load every component. Padding and a large image would take as long as a timed run, and load nothing more."""
    profile = engine.profile
    overrides = {
        "acoustic_pad_s": min(profile.acoustic_pad_s, 2),
        "image_size": min(profile.image_size, _WARM_UP_IMAGE_SIZE),
    }
    StageTimer(engine, generate, case, profile.apply_overrides(overrides)).generate_tokens(explain=True)
    detect_speech(case.samples)


def measure_throughput(
    engine: Engine, generate: GenerateFunction, cases: Sequence[TimingCase], concurrency: int, clip_count: int
) -> float:
    """Return the clips per second in `explain` mode, with `concurrency` clips in flight at all times."""
    timers = [StageTimer(engine, generate, case) for case in islice(cycle(cases), clip_count)]
    with ThreadPoolExecutor(concurrency) as pool:
        start_time = time.perf_counter()
        list(pool.map(lambda timer: timer.time_case("explain"), timers))
        return clip_count / (time.perf_counter() - start_time)
