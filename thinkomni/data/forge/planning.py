"""Select the host, donor, synthesiser and crop of each forged clip, so that only forgery distinguishes the classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from thinkomni.data.forge.analysis import AnalyzedClip, find_aligned_fakes
from thinkomni.data.neural_vocoders import NEURAL_VOCODERS
from thinkomni.data.splice import Edit
from thinkomni.text.answer import LABELS, Label

PIPER = "piper"

# Signal-processing vocoders generalise poorly to neural generators, so most forgeries use the manifest's fakes.
_VOCODER_PROBABILITY, _PIPER_PROBABILITY = 0.03, 0.04
_ALIGNED_EDIT_PROBABILITY = 0.9
# Oversample real hosts that resemble the fakes, so that recording quality does not predict the label.
_SHARED_SOURCE_WEIGHT, _ALIGNED_HOST_WEIGHT = 2.0, 6.0
_MAX_SILENCE_STEPS = 80
_EDITS: tuple[Edit, ...] = ("replacement", "replacement", "insertion", "insertion", "splice")


@dataclass(frozen=True)
class ClipPlan:
    label: Label
    host: AnalyzedClip
    synthesiser: str | None = None  # Generates an entire fake clip, or the donor of a partial clip.
    edit: Edit | None = None
    donor: AnalyzedClip | None = None
    lag: int = 0
    start: int = 0
    step_count: int = 0
    group: int = 0  # A group has one clip per class, all with the same length, level and channel.


class _WeightedPool:
    def __init__(self, clips: Sequence[AnalyzedClip], weights: Sequence[float]) -> None:
        self.clips, self.cumulative_weights = clips, np.cumsum(weights)
        self.by_attribute: dict[tuple[str, str | None], list[AnalyzedClip]] = defaultdict(list)
        for analyzed in clips:
            self.by_attribute["speaker", analyzed.clip.speaker].append(analyzed)
            self.by_attribute["source", analyzed.clip.source].append(analyzed)

    def sample_systematic(self, count: int, rng: np.random.Generator) -> list[AnalyzedClip]:
        """Draw `count` clips by systematic sampling, so that each occurs within one of its expected count."""
        if not count:
            return []
        positions = (rng.permutation(count) + rng.random()) / count * self.cumulative_weights[-1]
        return [self.clips[index] for index in np.searchsorted(self.cumulative_weights, positions)]


class Planner:
    """Plans the clips of one split, drawing all hosts and donors from `inputs`."""

    def __init__(
        self, inputs: Sequence[AnalyzedClip], synthesisers: list[str], seam_fraction: float, rng: np.random.Generator
    ) -> None:
        self.seam_fraction, self.rng = seam_fraction, rng
        reals, fakes, partials = ([analyzed for analyzed in inputs if analyzed.clip.label == label] for label in LABELS)
        self.aligned_fakes = find_aligned_fakes(reals, fakes)
        generator_counts = Counter(fake.clip.generator for fake in fakes)
        self.fakes = _WeightedPool(fakes, [generator_counts[fake.clip.generator] ** -0.5 for fake in fakes])
        self.reals = _WeightedPool(reals, [self._get_host_weight(real) for real in reals])
        self.partials = _WeightedPool(partials, [1.0] * len(partials))
        neural = {name: vocoder.probability for name, vocoder in NEURAL_VOCODERS.items()} | {PIPER: _PIPER_PROBABILITY}
        vocoder_probability = _VOCODER_PROBABILITY / max(len(set(synthesisers) - set(neural)), 1)
        self.synthesiser_probabilities = {name: neural.get(name, vocoder_probability) for name in synthesisers}

    def plan_clips(self, clip_count: int, max_steps: int) -> Iterator[ClipPlan]:
        group_count = math.ceil(clip_count / len(LABELS))
        real_count, partial_count = len(self.reals.clips), len(self.partials.clips)
        reused_count = round(group_count * partial_count / (partial_count + real_count / 2))
        hosts = self.reals.sample_systematic(2 * group_count - reused_count, self.rng)
        plans_by_class = (
            [self._maybe_add_seam(ClipPlan("real", host), self.reals) for host in hosts[:group_count]],
            self._plan_fakes(group_count),
            [self._plan_partial(host) for host in hosts[group_count:]]
            + [ClipPlan("partial", host) for host in self.partials.sample_systematic(reused_count, self.rng)],
        )
        # Grouping by duration rank equalises the durations of the classes with the least cropping.
        sorted_plans = [sorted(plans, key=lambda plan: plan.host.step_count) for plans in plans_by_class]
        for group, rank in enumerate(self.rng.permutation(group_count)):
            plans = [class_plans[rank] for class_plans in sorted_plans]
            step_count, starts = self._sample_crops([plan.host for plan in plans], max_steps)
            for plan, start in zip(plans[: clip_count - group * len(LABELS)], starts, strict=False):
                yield replace(plan, start=start, step_count=step_count, group=group)

    def _sample_crops(self, hosts: Sequence[AnalyzedClip], max_steps: int) -> tuple[int, list[int]]:
        """Return a common length and a start per host, in steps, that give all `hosts` equal silence at their ends."""
        speech_steps = min(int(min(host.step_count for host in hosts) * self.rng.uniform(0.88, 0.96)), max_steps)
        # Leading and trailing silence identifies the corpus, so at most one side keeps any.
        silent_side = self.rng.choice(("start", "end", "neither"), p=(0.35, 0.25, 0.4))
        if silent_side == "neither" or any(host.clip.label == "partial" for host in hosts):
            return speech_steps, [host.sample_crop_start(speech_steps, self.rng) for host in hosts]
        silences = (host.start if silent_side == "start" else len(host.envelope) - host.end for host in hosts)
        silence = min(*silences, _MAX_SILENCE_STEPS, speech_steps // 4)
        step_count = min(speech_steps + silence, max_steps)
        starts = [host.start - silence if silent_side == "start" else host.end + silence - step_count for host in hosts]
        return step_count, starts

    def _get_host_weight(self, real: AnalyzedClip) -> float:
        if real in self.aligned_fakes:
            return _ALIGNED_HOST_WEIGHT
        return _SHARED_SOURCE_WEIGHT if ("source", real.clip.source) in self.fakes.by_attribute else 1.0

    def _sample_synthesiser(self) -> str | None:
        """Return the name of a synthesiser, or None to use a fake from the manifest."""
        probabilities = np.array(list(self.synthesiser_probabilities.values()))
        if self.fakes.clips and self.rng.random() >= probabilities.sum():
            return None
        return str(self.rng.choice(list(self.synthesiser_probabilities), p=probabilities / probabilities.sum()))

    def _plan_fakes(self, count: int) -> list[ClipPlan]:
        synthesisers = [name for _ in range(count) if (name := self._sample_synthesiser())]
        hosts = self.reals.sample_systematic(len(synthesisers), self.rng)
        plans = [ClipPlan("fake", host, name) for host, name in zip(hosts, synthesisers, strict=True)]
        plans += [ClipPlan("fake", host) for host in self.fakes.sample_systematic(count - len(plans), self.rng)]
        return [self._maybe_add_seam(plan, self.reals if plan.synthesiser else self.fakes) for plan in plans]

    def _plan_partial(self, host: AnalyzedClip) -> ClipPlan:
        if host in self.aligned_fakes and self.rng.random() < _ALIGNED_EDIT_PROBABILITY:
            aligned = self.aligned_fakes[host][self.rng.integers(len(self.aligned_fakes[host]))]
            return ClipPlan("partial", host, edit="aligned", donor=aligned.fake, lag=aligned.lag)
        if synthesiser := self._sample_synthesiser():
            return ClipPlan("partial", host, synthesiser, self._sample_edit() if synthesiser == PIPER else "aligned")
        return ClipPlan("partial", host, edit=self._sample_edit(), donor=self._sample_donor(host, self.fakes))

    def _maybe_add_seam(self, plan: ClipPlan, pool: _WeightedPool) -> ClipPlan:
        """Randomly add a splice within the same class, so that a splice boundary alone does not predict the label."""
        if self.rng.random() >= self.seam_fraction:
            return plan
        return replace(plan, edit=self._sample_edit(), donor=self._sample_donor(plan.host, pool))

    def _sample_edit(self) -> Edit:
        return _EDITS[self.rng.integers(len(_EDITS))]

    def _sample_donor(self, host: AnalyzedClip, pool: _WeightedPool) -> AnalyzedClip:
        """Draw a donor from `pool`, preferring the speaker of `host`, then its source."""
        attributes = [("speaker", host.clip.speaker), ("source", host.clip.source)]
        for name, value in attributes[self.rng.choice(3, p=(0.6, 0.25, 0.15)) :]:
            # Match a real donor only where a fake donor could match too, or a change of voice would predict the label.
            can_match = value and ((name, value) in self.fakes.by_attribute or not self.fakes.clips)
            if can_match and (candidates := pool.by_attribute.get((name, value))):
                donor = candidates[self.rng.integers(len(candidates))]
                if donor is not host:
                    return donor
        return pool.sample_systematic(1, self.rng)[0]
