from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni import manifest
from thinkomni.cli import main
from thinkomni.data.split import split_clips
from thinkomni.errors import DataError
from thinkomni.manifest import SPLITS, UNUSED, Clip


def make_clips(pairs, source=None):
    return [
        Clip(
            Path(f"/{i}.wav"), "fake" if generator else "real", 1.0, source=source, speaker=speaker, generator=generator
        )
        for i, (speaker, generator) in enumerate(pairs)
    ]


def assert_disjoint(clips, keys=("speaker", "generator")):
    splits_by_value = defaultdict(set)
    for clip in clips:
        for key in keys:
            if getattr(clip, key) and clip.split != UNUSED:
                splits_by_value[key, getattr(clip, key)].add(clip.split)
    assert all(len(splits) == 1 for splits in splits_by_value.values())


@settings(derandomize=True, max_examples=10, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([None, *"abcd"]), st.sampled_from([None, *"xyz"])), max_size=12))
def test_split_preserves_rows_and_keeps_speakers_and_generators_disjoint(pairs):
    clips = make_clips(pairs)
    result = split_clips(clips)
    assert [replace(clip, split=None) for clip in result] == clips
    assert {clip.split for clip in result} <= {*SPLITS, UNUSED}
    assert_disjoint(result)


def test_split_cuts_bridges_between_dense_groups():
    groups = [
        (f"s{group}.{speaker}", generator)
        for group in range(10)
        for speaker in range(3)
        for generator in (None, f"a{group}", f"b{group}")
    ] * 2
    bridges = [(f"s{group}.0", f"a{group + 1}") for group in range(9)]
    result = split_clips(make_clips(groups + bridges))
    assert_disjoint(result)
    counts = Counter(clip.split for clip in result)
    assert counts[UNUSED] <= 4
    assert 15 <= counts["validation"] <= 22 and 15 <= counts["test"] <= 22


def test_split_assigns_forgeries_to_every_split_in_complete_bipartite_graph():
    result = split_clips(
        make_clips([(f"s{speaker}", generator) for speaker in range(30) for generator in (None, *"abcdefghijkl")] * 3)
    )
    assert_disjoint(result)
    assert {clip.split for clip in result if clip.generator} == {*SPLITS, UNUSED}


def test_split_of_large_manifest_is_disjoint_and_balanced_and_keeps_pinned_speakers():
    clips = make_clips([(f"s{i // 4}", f"g{i // 200}" if i % 2 else None) for i in range(6_000)])
    clips[0] = replace(clips[0], split="test")
    result = split_clips(clips)
    assert_disjoint(result)
    assert {clip.split for clip in result if clip.speaker == "s0" and clip.label == "real"} == {"test"}
    counts = Counter(clip.split for clip in result)
    assert counts[UNUSED] <= 60
    assert 540 <= counts["validation"] <= 660 and 540 <= counts["test"] <= 660


def test_split_command_preserves_file_name_that_is_not_utf8(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"audio": "caf\\udce9.wav", "label": "real", "duration": 1}')
    assert main(["data", "split", str(tmp_path / "in.jsonl"), "--out", str(tmp_path / "out.jsonl")]) == 0
    assert manifest.read(tmp_path / "out.jsonl")[0].audio.name == "caf\udce9.wav"


def test_split_assigns_both_classes_to_every_split_of_small_manifest():
    clips = make_clips([(f"s{i}", generator) for i in range(6) for generator in (None, f"g{i}")])
    assert len({(clip.split, clip.label) for clip in split_clips(clips)}) == 6
    assert split_clips(clips, seed=3) == split_clips(clips, seed=3)


def test_split_keeps_existing_assignment_and_pins_its_speaker():
    clips = make_clips([(f"s{i % 5}", None) for i in range(20)])
    clips[0] = replace(clips[0], split="test")
    assert {clip.split for clip in split_clips(clips) if clip.speaker == "s0"} == {"test"}


def test_split_groups_clips_without_speaker_by_source_unless_source_dominates():
    unnamed = make_clips([(None, None)] * 20, source="all")
    assert Counter(clip.split for clip in split_clips(unnamed)) == {"train": 16, "validation": 2, "test": 2}
    assert_disjoint(split_clips([replace(clip, source=f"page{i % 5}") for i, clip in enumerate(unnamed)]), ["source"])


@pytest.mark.parametrize("fractions", [(1, 1), (0, 0, 0), (1, -1, 1), (1, float("nan"), 1)])
def test_split_rejects_invalid_fractions(fractions):
    with pytest.raises(DataError, match="--shares must be"):
        split_clips(make_clips([("a", None)]), fractions)


def test_split_command_warns_when_split_has_no_forged_clips(tmp_path, capsys):
    manifest.write(
        tmp_path / "in.jsonl", make_clips([(f"s{i}", generator) for i in range(10) for generator in (None, "g")])
    )
    argv = ["data", "split", str(tmp_path / "in.jsonl"), "--out", str(tmp_path / "out.jsonl")]
    assert main(argv) == 0
    assert "'test' has no forged clips" in capsys.readouterr().err
    assert main([*argv, "--speakers-only"]) == 0
    assert not capsys.readouterr().err
    assert_disjoint(manifest.read(tmp_path / "out.jsonl"), ["speaker"])


@pytest.mark.parametrize(("agent_count", "has_caller_ids"), [(0, False), (1, False), (12, True)])
def test_split_keeps_the_channels_of_a_call_together(agent_count, has_caller_ids):
    clips = []
    for index in range(60):
        agent = Clip(Path(f"/{index}.wav"), "real", 1.0, channel=0)
        caller = replace(agent, channel=1, speaker=f"caller{index}" if has_caller_ids else None)
        clips.append(replace(agent, speaker=f"agent{index // 2 % agent_count}" if agent_count else None))
        clips.append(replace(caller, label="fake", generator=f"tts{index // 2 % 6}") if index % 2 else caller)
    result = split_clips(clips, (0.6, 0.2, 0.2))
    assert_disjoint(result, ("speaker", "generator", "audio"))
    assert {clip.split for clip in result if clip.label == "fake"} >= set(SPLITS)
    assert agent_count == 1 or sum(clip.split == UNUSED for clip in result) <= 6


def test_split_assigns_a_new_channel_row_to_the_split_of_its_call():
    agent = Clip(Path("/call.wav"), "real", 1.0, split="test", channel=0)
    assert split_clips([agent, replace(agent, label="fake", split=None, channel=1)])[1].split == "test"


def test_split_treats_composed_and_decomposed_names_as_one_speaker():
    clips = make_clips([(name, None) for name in ("Ren\u00e9", "Rene\u0301", *"abcdefgh")])
    for split in SPLITS:
        assert split_clips([replace(clips[0], split=split), *clips[1:]])[1].split == split
