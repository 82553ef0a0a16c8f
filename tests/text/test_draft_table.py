"""The n-gram table and the draft trees proposed from it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkomni.benchmarks.drafts import measure_tokens_per_pass
from thinkomni.text.draft_table import ROOT, Drafter, DraftTable

sequences = st.lists(st.integers(0, 5), max_size=30)


def test_drafts_stop_below_the_minimum_probability_and_at_the_maximum_size():
    drafter = Drafter(DraftTable.from_sequences([[1, 2, 3, 4, last] for last in range(10, 30)]))
    assert drafter.propose_tree([9, 1], 7, 0.3).tokens == [2, 3, 4]
    assert drafter.propose_tree([9, 1], 2, 0.3).tokens == [2, 3]
    assert drafter.propose_tree([9, 1, 8], 7, 0.3).tokens == []


@pytest.mark.parametrize(
    ("costs", "expected"),
    [([0.1, 0.2, 0.3, 0.4], [2, 3, 4]), ([0.1, 2, 3], [2]), ([1.1, 1.2, 1.3], [2, 3, 4]), ([1, 2], []), ([], [])],
)
def test_chain_has_the_length_with_the_highest_expected_gain(costs, expected):
    drafter = Drafter(DraftTable.from_sequences([[1, 2, 3, 4, last] for last in range(10, 30)]))
    chain = drafter.propose_chain([9, 1], costs)
    assert (chain.tokens, chain.parents) == (expected, list(range(ROOT, len(expected) - 1)))


def test_tree_branches_where_the_training_answers_differ():
    table = DraftTable.from_sequences([[1, 2, 3]] * 12 + [[1, 4, 5]] * 8)
    tree = Drafter(table).propose_tree([1], 4, 0.3)
    assert (tree.tokens, tree.parents, tree.depths) == ([2, 3, 4, 5], [ROOT, 0, ROOT, 2], [0, 1, 0, 1])


def test_drafter_learns_from_the_answer_so_far():
    assert Drafter(DraftTable({})).propose_tree([5, 6, 7, 8, 9, 5, 6], 3, 0.01).tokens == [7, 8, 9]


def test_table_with_one_candidate_for_each_context_loads(tmp_path):
    """Formats 1 and 2 stored only the most probable token."""
    (tmp_path / "drafts.json").write_text(json.dumps([[1, 2, 0.9], [1, 2, 3, 0.8]]))
    assert Drafter(DraftTable.load(tmp_path / "drafts.json")).propose_tree([1], 7, 0.5).tokens == [2, 3]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(answers=st.lists(sequences, max_size=5), history=sequences, max_size=st.integers(0, 31))
def test_saved_table_proposes_the_same_well_formed_tree(tmp_path_factory, answers, history, max_size):
    table, path = DraftTable.from_sequences(answers), tmp_path_factory.getbasetemp() / "drafts.json"
    table.save(path)
    tree = Drafter(table).propose_tree(history, max_size, 0.0)
    assert Drafter(DraftTable.load(path)).propose_tree(history, max_size, 0.0) == tree
    assert len(tree.children) == len(tree.tokens) <= max_size
    assert all(parent < index for index, parent in enumerate(tree.parents))


@pytest.mark.parametrize(("second_answer", "expected"), [(range(9), 4), (range(10, 19), 1)])
def test_tokens_per_pass_uses_only_the_other_answers(second_answer, expected):
    assert measure_tokens_per_pass([list(range(9)), list(second_answer)], row_count=4) == expected
