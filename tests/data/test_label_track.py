import numpy as np
import pytest

from thinkomni.audio.io import write_audio
from thinkomni.data.importers import import_corpus
from thinkomni.errors import DataError


def import_track(root, directory_name, text):
    (root / directory_name).mkdir()
    write_audio(root / directory_name / "a.wav", np.zeros(48_000))
    (root / directory_name / "a.txt").write_text(text)
    [clip] = import_corpus("folders", root)
    return clip.label, clip.segments


@pytest.mark.parametrize(
    ("directory_name", "text", "expected"),
    [
        ("fake", "1.0\t2.0\tfake", ("partial", ((1, 2),))),
        ("fake", "0\t3\tfake", ("fake", ((0, 3),))),
        ("fake", "0 48000 A transcript.", ("fake", ((0, 3),))),
        ("real", "1.0\t2.0\thello", ("real", ())),
        ("partial", "0\t1.0\treal speech\n1.0\t2.0\tfake\n2\t3\toriginal", ("partial", ((1, 2),))),
        ("partial", "0\t1\tNot fake\n0.9\t2\tnot real\n2\t3\tbona_fide2", ("partial", ((1, 2),))),
    ],
)
def test_import_folders_reads_label_track(tmp_path, directory_name, text, expected):
    assert import_track(tmp_path, directory_name, text) == expected


@pytest.mark.parametrize(
    ("directory_name", "text", "message"),
    [
        ("fake", "0\t1\treal", "has only real regions"),
        ("real", "1\t2\tfake", "real clip cannot"),
        ("partial", "0\t1\techt\n1\t2\tfake", "a.txt:1: text 'echt' is ambiguous"),
        ("partial", "1\t2\tfake, sounds real", "a.txt:1: text 'fake, sounds real' is ambiguous"),
        ("partial", "0\t3\treal\n1\t2\tfake", "a.txt:2: forged region 1-2 overlaps a real region"),
    ],
)
def test_import_folders_rejects_ambiguous_label_track(tmp_path, directory_name, text, message):
    with pytest.raises(DataError, match=message):
        import_track(tmp_path, directory_name, text)
