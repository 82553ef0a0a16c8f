import sys

import numpy as np
import pytest

from thinkomni.audio.io import encode_audio
from thinkomni.data.importers import import_corpus
from thinkomni.errors import DataError

SPAN = ((1.38, 1.9),)


@pytest.fixture
def import_sheet(tmp_path):
    """Import `text` beside recordings of 6.2 s."""

    def import_text(text, *names, encoding="utf-8", channel_count=1):
        for name in names or ["x.wav"]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(encode_audio([np.zeros((channel_count, 99_200), np.int16)], "wav"))
        (tmp_path / "s.csv").write_bytes(text.encode(encoding))
        return import_corpus("csv", tmp_path / "s.csv")

    return import_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('audio,label,"notes, free",speaker\nx.wav,real,"a, b",s4', "s4"),
        ('audio,label,"notes\nfree",speaker\nx.wav,real,"a\nb",s4', "s4"),
        ("sep=;\nAudio File;Label;Speaker ID\nx.wav;real;s4\nTotal;;1", "s4"),
        (",audio,label,speaker\n0,x.wav,real,4.0", "4"),
        ('"","audio","label","speaker","duration","track"\n"1","x.wav","real",NA,NA,NA', None),
    ],
)
def test_import_reads_speaker(import_sheet, text, expected):
    assert [clip.speaker for clip in import_sheet(text)] == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("speaker", ["Müller", "Åsa", "Søren", "€5"])
def test_import_decodes_excel_encodings(import_sheet, encoding, speaker):
    [clip] = import_sheet(f"audio\tlabel\tspeaker\r\nx.wav\treal\t{speaker}\r\n", encoding=encoding)
    assert clip.speaker == speaker


def test_import_rejects_other_code_page(import_sheet):
    with pytest.raises(DataError, match="save it as UTF-8"):
        import_sheet("audio,label,speaker\n" + "x.wav,real,Иван Петров\n" * 20, encoding="cp1251")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("audio,label,start,end\nx.wav,fake,1.38,1.9", SPAN),
        ("audio;label;Start (s);End (s)\nx.wav;fake;1,380;1,9", SPAN),
        ("audio,label,start_ms,end_ms\nx.wav,partial,1380,1900", SPAN),
        ("audio,label,Fake start,Fake end\nx.wav,fake,0:01.38,00:00:01.900", SPAN),
        ("audio,label,from,to\nx.wav,real,0,1.38\nx.wav,fake,1.38,1.9\nx.wav,fake,3,4", (*SPAN, (3, 4))),
        ("audio,label,segments\nx.wav,fake,1.38-1.9; 3-4", (*SPAN, (3, 4))),
        ("audio,label,edit_start,edit_end\nx.wav,fake,1.38,1.9", SPAN),
        ("audio,label,start_timestamp,end_timestamp\nx.wav,fake,1.38,1.9", SPAN),
        ("audio,label,tmin,tmax\nx.wav,fake,1.38,1.9", SPAN),
        ("audio,label,In,Out\nx.wav,fake,1.38,1.9", SPAN),
        ("audio,label,fake_region\nx.wav,fake,1.38-1.9", SPAN),
        ('audio,label,fake_periods\nx.wav,fake,"[[1.38, 1.9]]"', SPAN),
        ("audio,label,class,from,to,start,end\nx.wav,partial,fake,101,102,1.38,1.9", SPAN),
        ('audio,label,spans\nx.wav,fake,"[(1.38, 1.9)]"', SPAN),
    ],
)
def test_import_reads_spans_from_cells(import_sheet, text, expected):
    assert [(clip.label, clip.segments) for clip in import_sheet(text)] == [("partial", expected)]


@pytest.mark.parametrize("cells", [",", "0,6.2", "2025-03-01 10:32:05,2025-03-01 10:32:11", "+15550100,+15550101"])
def test_import_keeps_fake_label_without_partial_span(import_sheet, cells):
    assert [clip.label for clip in import_sheet(f"audio,label,start,end\nx.wav,fake,{cells}")] == ["fake"]


def test_import_reads_one_row_per_channel(import_sheet):
    clips = import_sheet("audio,label,channel\nx.wav,real,0\nx.wav,fake,1", channel_count=2)
    assert [(clip.label, clip.channel) for clip in clips] == [("real", 0), ("fake", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end\nx.wav,fake,1.38,", "2: start '1.38': give spans as"),
        ("start,duration\nx.wav,fake,1.38,0.52", "2: start '1.38': give spans as"),
        ("start,end\nx.wav,fake,1.9,1.38", "2: start '1.9' and end '1.38': expected"),
        ("start,end\nx.wav,fake,1380,1900", r"2: segment 1380-1900 .* \(6.2 s\)"),
        ('start,end\nx.wav,fake,"1,380",2', "2: start '1,380' is ambiguous; write 1.38 or 1380"),
        ("start_frame,end_frame\nx.wav,fake,1,2", "2: start_frame '1' is not in seconds"),
        ("start,end\nx.wav,fake,1,3\nx.wav,real,2,4", "3: span 2-4 overlaps .*s.csv:2"),
        ("start,end\nx.wav,fake,,\nx.wav,fake,2,4", "3: .* already has a label"),
        ("channel\nx.wav,real,\nx.wav,fake,1", "3: .* already has a label"),
        ("start,onset,end\nx.wav,fake,1,2,3", "1: columns 'start' and 'onset'"),
        ("ground truth\nx.wav,real,fake", "2: label 'real' and ground truth 'fake' disagree"),
        ("class\nx.wav,fake,partial", "2: label 'fake' and class 'partial' disagree"),
        ("from,to\nx.wav,fake,1380,1900\ny.wav,real,,", "2: segment 1380-1900"),
        ("start,end\nx.wav,fake,00:00:01,00:00:09", "2: segment 1-9"),
        ('notes\nx.wav,fake,"a\ny.wav,real,b', "2: unexpected end of data"),
        ("duration\nx.wav,real,6200", "2: duration is 6200 s, but .* lasts 6.20 s"),
    ],
)
def test_import_reports_ambiguous_cell(import_sheet, text, message):
    with pytest.raises(DataError, match=f"s.csv:{message}"):
        import_sheet(f"audio,label,{text}")


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (r"C:\calls\18.wav", "18.wav"),
        (r"\\server\share\a\18.WAV", "a/18.wav"),
        ("/home/ann/calls/18.wav", "a/18.wav"),
        (r"Calls\Ann.wav", "calls/ann.wav"),
        ("Zo\u00eb.wav", "Zoe\u0308.wav"),
        ("Zoe\u0308.wav", "Zo\u00eb.wav"),
        pytest.param("é.wav", "\udce9.wav", marks=pytest.mark.skipif(sys.platform != "linux", reason="byte names")),
    ],
)
def test_import_finds_recording_by_name(import_sheet, tmp_path, cell, name):
    [clip] = import_sheet(f"audio,label\n{cell},real", name)
    assert clip.audio.samefile(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "ignored_columns"),
    [
        ("audio,label,from,to\nx.wav,fake,1001,1002\ny.wav,real,1001,1003", "'from', 'to'"),
        ("audio,label,from,to\nx.wav,fake,anonymous,+441234567891\ny.wav,real,101,102", "'from', 'to'"),
        (
            "audio,label,Start time,End time\nx.wav,fake,09:30:00,09:30:06\ny.wav,real,23:59:59,00:00:05",
            "'Start time', 'End time'",
        ),
        ("audio,label,Start time\nx.wav,fake,9:30 AM\ny.wav,real,9:45 PM", "'Start time'"),
        ("recording,filename,label\n1,x.wav,fake\n2,y.wav,real", "'recording'"),
        ("file,class,ground truth\nx.wav,A01,fake\ny.wav,none,real", "'class'"),
        ('audio,label,notes\n"x.wav" ,"fake" ,"a"" ,b" \n"y.wav","real" ', "'notes'"),
        ("audio,label,t0,\nx.wav,fake,1,2\ny.wav,real", "'t0', column 4 (no header)"),
        ("audio,label,channel\nx.wav,fake,-1\ny.wav,real,0", "'channel' (values such as '-1')"),
    ],
)
def test_import_reports_uninterpreted_columns(import_sheet, caplog, text, ignored_columns):
    clips = import_sheet(text, "x.wav", "y.wav")
    assert [(clip.audio.name, clip.label) for clip in clips] == [("x.wav", "fake"), ("y.wav", "real")]
    assert caplog.messages[-1].endswith(f"these columns are not interpreted: {ignored_columns}")


@pytest.mark.parametrize(("header", "cell"), [("Channel No", "1"), ("channel", "ch1"), ("ch", "Right channel")])
def test_import_reads_channel_aliases(import_sheet, header, cell):
    assert import_sheet(f"audio,label,{header}\nx.wav,fake,{cell}", channel_count=2)[0].channel == 1


def test_import_rejects_one_based_channels(import_sheet):
    with pytest.raises(DataError, match=r"s\.csv:3: channel 2 is out of range.* one-based"):
        import_sheet("audio,label,channel\nx.wav,real,1\nx.wav,fake,2", channel_count=2)


def test_import_keeps_channel_of_mono_file_as_extra_key(import_sheet):
    [clip] = import_sheet("audio,label,channel\nx.wav,fake,1")
    assert (clip.channel, clip.extra) == (None, {"channel": 1})


def test_import_finds_label_track_by_name(import_sheet, tmp_path):
    (tmp_path / "x.txt").write_text("1.38\t1.9\tword")
    assert import_sheet("audio,track\nx.wav,C:\\calls\\x.txt")[0].segments == SPAN


@pytest.mark.parametrize(("names", "message"), [(["a/1.wav", "b/1.wav"], "ambiguous"), (["fake/1.wav"], "not found")])
def test_import_does_not_guess_recording(import_sheet, names, message):
    with pytest.raises(DataError, match=message):
        import_sheet("audio,label\nC:\\real\\1.wav,real", *names)
