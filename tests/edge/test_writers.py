"""Inconclusive results and per-channel results in each output format, and the summary of a batch."""

import csv
import io

import pytest

from thinkomni.data.importers.label_track import read_forged_spans
from thinkomni.edge.output import writers
from thinkomni.edge.output.summary import BatchSummary
from thinkomni.errors import DataError
from thinkomni.result import ChannelResult, Result, Segment

REASON = "the score is between the thresholds"
INCONCLUSIVE = Result(
    "a.wav",
    3.0,
    "inconclusive",
    0.62,
    reason=REASON,
    condition="narrowband_noisy",
    threshold=0.9,
    real_threshold=0.2,
    channels=(ChannelResult(0, "no_speech", None), ChannelResult(1, "inconclusive", 0.62)),
).to_dict()
PARTIAL = Result(
    "=b.mkv",
    60.0,
    "partial",
    0.95,
    (Segment(1, 3, 0.9, 0, 0), Segment(2, 4, 0.95, 0, 1)),
    channels=(ChannelResult(0, "partial", 0.9, 0), ChannelResult(0, "partial", 0.95, 1)),
    complete=False,
).to_dict()
ERROR = {"audio": "c.wav", "error": "c.wav: damaged"}


@pytest.fixture
def write_output(tmp_path):
    """Return the text that `write` gives for `records`, after checking that a later run may overwrite it."""

    def write_and_check(kind, write, *records):
        write(file := io.StringIO(), records)
        (path := tmp_path / kind).write_text(file.getvalue())
        assert [name for name, output_format in writers.OUTPUT_FORMATS.items() if output_format.matches(path)] == [kind]
        return file.getvalue()

    return write_and_check


def test_terminal_shows_the_reason_the_condition_and_each_channel():
    assert writers.format_for_terminal(INCONCLUSIVE).splitlines() == [
        "a.wav: inconclusive, score 0.62",
        f"  [{'?' * 48}] 0:03.00, noisy narrowband audio",
        f"  {REASON}",
        "  channel 0: no speech",
        "  channel 1: inconclusive, score 0.62",
    ]


def test_csv_appends_the_condition_and_reason_to_the_columns_of_0_3_1(write_output):
    header, row = write_output("csv", writers.write_csv, INCONCLUSIVE).splitlines()
    assert header.startswith("audio,duration,label,score,start,end,segment_score,channel,rationale,note,")
    assert row == f"a.wav,3.0,inconclusive,0.620,,,,,,,,,narrowband_noisy,{REASON}"


def test_summary_csv_has_one_row_per_recording_and_columns_per_channel(write_output):
    text = write_output("summary-csv", writers.write_summary_csv, INCONCLUSIVE, PARTIAL, ERROR)
    rows = [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(text))]
    assert rows[0].items() >= {"reason": REASON, "threshold": "0.900", "channel_0_label": "no_speech"}.items()
    assert (rows[0]["channel_1_score"], "channel_0_score" in rows[0]) == ("0.620", False)
    assert rows[1].items() >= {"audio": "'=b.mkv", "forged_s": "3", "track_1_channel_0_score": "0.950"}.items()
    assert rows[2:] == [{"audio": "c.wav", "label": "error", "note": "c.wav: damaged"}]


def test_inconclusive_recording_is_neither_absent_nor_forged_in_label_files(write_output, tmp_path):
    rttm = write_output("rttm", writers.write_rttm, INCONCLUSIVE)
    assert rttm == "NOSCORE a 1 0.000 3.000 <NA> <NA> inconclusive 0.620 <NA>\n"
    labels = write_output("labels", writers.write_audacity, INCONCLUSIVE)
    assert labels == f"0.000000\t3.000000\tinconclusive, score 0.62: {REASON}\n"
    with pytest.raises(DataError, match="is not a label"):
        read_forged_spans(tmp_path / "labels", None)


def test_summary_counts_the_latest_result_of_each_recording():
    summary = BatchSummary()
    for record in (ERROR | {"audio": "a.wav"}, INCONCLUSIVE, PARTIAL):
        summary.add_record(record)
    assert not summary.has_errors
    assert summary.format_text().splitlines() == [
        "2 recordings, 1:03.00 of audio: 1 partly fake, 1 inconclusive",
        f"1 {writers.INCOMPLETE_NOTE}",
        "  0.95  partly fake  =b.mkv",
    ]
    for index in range(11):
        summary.add_record(PARTIAL | {"audio": f"{index}.wav", "score": 0.96})
    assert summary.format_text().endswith("9.wav\n  and 2 more with lower scores")
