import pytest

from thinkomni.utils.journal import Journal


@pytest.mark.parametrize("settings", [None, {"mode": "scan"}])
def test_journal_drops_a_partial_last_row_and_resumes(tmp_path, settings):
    path, rows = tmp_path / "journal.jsonl", [{"audio": "a.wav", "text": "one"}, {"audio": "b.wav", "text": "two"}]
    Journal(path, {"text"}, settings).add(rows[0])
    path.write_bytes(path.read_bytes() + b'{"audio": "b.wav", "te')
    journal = Journal(path, {"text"}, settings)
    assert "b.wav" not in journal
    journal.add(rows[1])
    for reader in (journal, Journal(path, {"text"}, settings)):
        assert [reader["a.wav"], reader["b.wav"]] == rows
