import json

import pytest

from thinkomni.utils.result_journal import open_result_journal


@pytest.mark.parametrize(
    ("is_absolute", "old_score", "new_score", "expected_scores"),
    [
        (False, 0.1, 0.9, [0.1, 0.9]),
        (False, 0.9999991, 0.9999992, [0.9999991, 0.9999992]),
        (False, None, None, [None, None]),
        (False, 0.9, 0.9000001, [0.9000001]),
        (True, 0.1, 0.9, [0.9]),
    ],
)
def test_row_of_0_3_1_is_replaced_only_for_the_same_recording(
    tmp_path, monkeypatch, is_absolute, old_score, new_score, expected_scores
):
    (directory := tmp_path.resolve() / "feb").mkdir()
    (directory / "1.flac").write_bytes(b"audio")
    monkeypatch.chdir(directory)
    old_row = {"audio": str(directory / "1.flac") if is_absolute else "1.flac", "duration": 2.0, "score": old_score}
    (path := tmp_path / "r.jsonl").write_text(json.dumps(old_row) + "\n")
    for _ in range(2):
        with open_result_journal(path, {"audio"}, {}) as journal:
            journal.add_result(journal.compute_key("1.flac"), {"audio": "1.flac", "duration": 2.0, "score": new_score})
        assert [json.loads(line)["score"] for line in path.read_text().splitlines()] == expected_scores
