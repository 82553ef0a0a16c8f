import json
from collections import defaultdict

import numpy as np
import pytest
import soundfile

from thinkomni import manifest
from thinkomni.audio.io import write_audio
from thinkomni.cli import main
from thinkomni.data import importers
from thinkomni.errors import DataError

FULL_SPAN = ((0, 2),)


@pytest.fixture
def write_corpus(tmp_path):
    """Write `texts`, and 2 s of silence to each audio path. Video files are empty, so decoding one fails."""

    def write_files(texts, *recordings):
        for name in (*texts, *recordings):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith((".wav", ".flac")):
                write_audio(tmp_path / name, np.zeros(32_000))
            else:
                (tmp_path / name).write_bytes(texts.get(name, "").encode())
        return tmp_path

    return write_files


def extract_fields(clips, *keys):
    return [(clip.label, clip.segments, *(getattr(clip, key) for key in keys)) for clip in clips]


def test_import_asvspoof2019_reads_speaker_generator_and_split(write_corpus):
    labels = {
        "LA/protocols/ASVspoof2019.LA.cm.dev.trl.txt": "LA_02 LA_D_1 - - bonafide\n",
        "LA/protocols/ASVspoof2019.LA.cm.train.trn.txt": "LA_01 LA_T_2 - A01 spoof\n",
    }
    clips = importers.import_corpus(
        "asvspoof2019", write_corpus(labels, "LA/dev/flac/LA_D_1.flac", "LA/train/flac/LA_T_2.flac")
    )
    assert extract_fields(clips, "speaker", "generator", "split") == [
        ("real", (), "LA_02", None, "validation"),
        ("fake", FULL_SPAN, "LA_01", "A01", "train"),
    ]


def test_import_asvspoof5_reads_label_from_ninth_column(write_corpus):
    rows = "E_1 E_01 F - - - AC3 A17 spoof -\nE_1 E_02 F - - - - bonafide bonafide -\n"
    root = write_corpus({"ASVspoof5.eval.track_1.tsv": rows}, "flac_E_eval/E_01.flac", "flac_E_eval/E_02.flac")
    assert extract_fields(importers.import_corpus("asvspoof5", root), "generator", "split") == [
        ("fake", FULL_SPAN, "A17", "test"),
        ("real", (), None, "test"),
    ]


def write_partialspoof(write_corpus, frame_labels):
    protocol = {"protocols/cm/PartialSpoof.LA.cm.dev.trl.txt": "LA_1 CON_D_1 - CON spoof\nLA_1 LA_D_2 - - bonafide\n"}
    root = write_corpus(protocol, "dev/con_wav/CON_D_1.wav", "dev/con_wav/LA_D_2.wav", "segment_labels/README")
    np.save(root / "segment_labels/dev_seglab_0.01.npy", frame_labels)
    return root


def test_import_partialspoof_treats_zero_frames_as_forged(write_corpus):
    forged = np.array(["1"] * 50 + ["0"] * 25 + ["1"] * 125, "<U21")
    root = write_partialspoof(write_corpus, defaultdict(list, CON_D_1=forged, LA_D_2=np.array(["1"] * 200)))
    assert extract_fields(importers.import_corpus("partialspoof", root), "duration") == [
        ("partial", ((0.5, 0.75),), 2),
        ("real", (), 2),
    ]


def test_import_partialspoof_rejects_disallowed_pickle_global(write_corpus):
    with pytest.raises(DataError, match=r"pickle global builtins\.print is not allowed"):
        importers.import_corpus("partialspoof", write_partialspoof(write_corpus, {"CON_D_1": print}))


def test_import_had_derives_label_from_segments(write_corpus):
    rows = "a 0.00-2.00-T 1\nb 0.00-1.20-T/1.20-1.80-F/1.80-2.00-T 0\nc 0.00-2.00-F 0\n"
    root = write_corpus({"HAD_dev/HAD_dev_label.txt": rows}, *(f"HAD_dev/conbine/x/{name}.wav" for name in "abc"))
    assert extract_fields(importers.import_corpus("had", root), "split") == [
        ("real", (), "validation"),
        ("partial", ((1.2, 1.8),), "validation"),
        ("fake", FULL_SPAN, "validation"),
    ]


def test_import_add2023_reads_split_from_clip_name(write_corpus):
    root = write_corpus({"t/label.txt": "ADD2023_T2_T_01 0.00-0.50-F/0.50-2.00-T 0"}, "t/wav/ADD2023_T2_T_01.wav")
    assert extract_fields(importers.import_corpus("add2023", root), "split") == [("partial", ((0, 0.5),), "train")]


def test_import_sine_labels_resynthesis_as_fake(write_corpus):
    edit, resyn = "dev_edit_medium-100-book-ch_7", "dev_resyn_medium-100-book-ch_7"
    labels = {"medium_edit.txt": f"{edit} 0.00-0.90-T/0.90-2.00-F 0", "medium_resyn.txt": f"{resyn} 0.00-2.00-T 1"}
    clips = importers.import_corpus("sine", write_corpus(labels, f"combine/{edit}.wav", f"combine/{resyn}.wav"))
    assert extract_fields(clips, "speaker", "generator") == [
        ("partial", ((0.9, 2),), "100", "sine-edit"),
        ("fake", FULL_SPAN, "100", "sine-resyn"),
    ]


def test_import_llamapartialspoof_reads_speaker_and_generator_from_clip_name(write_corpus):
    rows = {
        "dev-clean_84_2_03_04": "2.0 bonafide 0.0000-2.0000-bonafide",
        "dev01-xttsv2-partial-cf_84_2_03_04": "2.0 spoof 0.0000-0.9000-bonafide 0.9000-2.0000-spoof",
        "dev01-yourtts-full_84_2_03_04": "2.0 spoof 0.0000-2.0000-spoof",
    }
    text = "\n".join(map(" ".join, rows.items()))
    root = write_corpus({"label_R01TTS.0.a.txt": text}, *(f"R01TTS.0.a/{name}.wav" for name in rows))
    assert extract_fields(importers.import_corpus("llamapartialspoof", root), "speaker", "generator") == [
        ("real", (), "84", None),
        ("partial", ((0.9, 2),), "84", "xttsv2"),
        ("fake", FULL_SPAN, "84", "yourtts"),
    ]


def test_import_speech_forensics_reads_two_line_records(write_corpus):
    text = "LJ1|words\n[2.0, 'True']\nLJ2|words\n[2.0, 'False', [0.1, 0.4, 1.0, 1.5], ['vits', 'overflow']]\n"
    clips = importers.import_corpus(
        "speech-forensics", write_corpus({"train.txt": text}, "seen/LJ1.wav", "seen/LJ2.wav")
    )
    assert extract_fields(clips, "generator") == [
        ("real", (), None),
        ("partial", ((0.1, 0.4), (1, 1.5)), "overflow+vits"),
    ]


def test_import_lav_df_labels_video_only_forgery_as_real(write_corpus):
    common_fields = {"split": "dev", "duration": 5.0, "fake_periods": [[3, 4], [1, 2]]}
    rows = [common_fields | {"file": f"dev/{index}.mp4", "modify_audio": bool(index)} for index in (0, 1)]
    clips = importers.import_corpus(
        "lav-df", write_corpus({"metadata.min.json": json.dumps(rows)}, "dev/0.mp4", "dev/1.mp4")
    )
    assert extract_fields(clips, "split") == [("real", (), "validation"), ("partial", ((1, 2), (3, 4)), "validation")]


@pytest.mark.parametrize("name", ["av-deepfake1m", "arenav"])
def test_import_av_deepfake_resolves_duplicate_file_names(write_corpus, name):
    common_fields = {"split": "val", "audio_frames": 80_000, "fake_segments": [[1, 4]], "audio_model": "vits"}
    rows = [
        common_fields | {"file": "a/x.mp4", "modify_type": "visual_modified", "audio_fake_segments": []},
        common_fields | {"file": "b/x.mp4", "modify_type": "both-modified", "audio_fake_segments": [[1, 2]]},
    ]
    root = write_corpus({"val_metadata.json": json.dumps(rows)}, "val/val/a/x.mp4", "val/val/b/x.mp4")
    assert extract_fields(importers.import_corpus(name, root), "audio", "duration", "generator") == [
        ("real", (), root / "val/val/a/x.mp4", 5, None),
        ("partial", ((1, 2),), root / "val/val/b/x.mp4", 5, "vits"),
    ]


def test_import_lav_df_uses_audio_duration(write_corpus):
    row = {"file": "a.mp4", "split": "test", "duration": 4.224, "audio_frames": 65_536, "modify_audio": False}
    [clip] = importers.import_corpus("lav-df", write_corpus({"metadata.min.json": json.dumps([row])}, "a.mp4"))
    assert clip.duration == 4.096


def test_import_av_deepfake_skips_and_counts_videos_without_audio(write_corpus, caplog):
    frame_counts = {"silent_videos/s/fake.mp4": 0, "silent_videos/s/real.mp4": 480_256, "lrs3/a/real.mp4": 80_000}
    common_fields = {"split": "val", "modify_type": "real", "audio_fake_segments": None}
    rows = [common_fields | {"file": name, "audio_frames": count} for name, count in frame_counts.items()]
    root = write_corpus({"val_metadata.json": json.dumps(rows)}, *(f"val/{name}" for name in frame_counts))
    assert [clip.audio for clip in importers.import_corpus("av-deepfake1m", root)] == [root / "val/lrs3/a/real.mp4"]
    assert "skipped 2 videos that have no audio" in caplog.text


def test_import_in_the_wild_reads_label_and_speaker(write_corpus):
    root = write_corpus(
        {"r/meta.csv": "file,speaker,label\n0.wav,A B,bona-fide\n1.wav,A B,spoof\n"}, "r/0.wav", "r/1.wav"
    )
    assert extract_fields(importers.import_corpus("in-the-wild", root), "speaker") == [
        ("real", (), "A B"),
        ("fake", FULL_SPAN, "A B"),
    ]


def test_import_facot_uses_ground_truth_in_prediction_files(write_corpus):
    response = "<think>\nVocal Texture: flat\n</think>\n\nDetection Result: 2\nLocalization Result: 1.0-1.5, 0.2-0.4"
    conversation = {"messages": [{"role": "user", "content": "<audio>"}, {"role": "assistant", "content": response}]}
    ground_truth = "Detection Result: 1\nLocalization Result: 0.0-2.0"
    rows = [
        conversation | {"audios": ["/external/a/x.wav"]},
        conversation | {"audios": ["b/x.wav"], "response": response, "labels": ground_truth},
    ]
    clips = importers.import_corpus(
        "facot", write_corpus({"f.json": json.dumps(rows)}, "local/a/x.flac", "local/b/x.wav")
    )
    assert extract_fields(clips) == [("partial", ((0.2, 0.4), (1, 1.5))), ("fake", FULL_SPAN)]
    assert [[reason.text for reason in clip.rationale] for clip in clips] == [["flat"], []]


def test_import_folders_reads_metadata_from_directory_names(write_corpus):
    names = "test/Real/ann/a.wav", "train/fake/vits/b.wav", "train/partial/c.wav", "train/fake/._b.wav"
    clips = importers.import_corpus("folders", write_corpus({"train/partial/c.txt": "0.5\t1.0\n"}, *names))
    assert extract_fields(clips, "speaker", "generator", "split") == [
        ("real", (), "ann", None, "test"),
        ("fake", FULL_SPAN, None, "vits", "train"),
        ("partial", ((0.5, 1),), None, None, "train"),
    ]


@pytest.mark.parametrize(
    "csv_text",
    [
        "audio,label,track,duration\na.wav,fake,a.txt,2.0\nb.wav,real,,\n",
        '\ufeffCalls\r\n\r\nFile Name;Label;Track;Duration;\r\n"a.wav";Partial;a.txt;2,0;\r\n;;;;\r\nb.wav;REAL',
        "path\ttrack\na.wav\ta.txt\nb.wav\tb.txt\n",
    ],
)
def test_import_csv_reads_spans_from_audacity_tracks(write_corpus, csv_text):
    track = "0.000000\t0.500000\treal\n0.500000\t1.250000\tnew word\n\\\t100.0\t4000.0\n"
    root = write_corpus({"s.csv": csv_text, "a.txt": track, "b.txt": ""}, "a.wav", "b.wav")
    assert extract_fields(importers.import_corpus("csv", root / "s.csv"), "duration") == [
        ("partial", ((0.5, 1.25),), 2),
        ("real", (), 2),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b.wav,1", "label '1' is not one of"),
        ("missing.wav,real", "audio file missing.wav not found"),
        ("a.wav,fake", r"already has a label, at .*s\.csv:2"),
        ("b.wav,fake,point.txt", r"point\.txt:1: point label at 1 s"),
        ("b.wav,real,span.txt", "real clip cannot"),
        ("b.wav,real,,x", "4 cells"),
        ("c.wav,real", "could be"),
    ],
)
def test_import_reports_invalid_row_location_and_can_skip_it(write_corpus, capsys, row, message):
    texts = {"s.csv": f"audio,label,track\na.wav,real\n{row}\n", "point.txt": "1\t1\there", "span.txt": "0\t1"}
    root = write_corpus(texts, "a.wav", "b.wav", "x/c.wav", "y/c.wav")
    with pytest.raises(DataError, match=rf"s\.csv:3: .*{message}"):
        importers.import_corpus("csv", root)
    assert main(["data", "import", "csv", str(root), "--out", str(root / "m.jsonl"), "--skip-bad"]) == 0
    assert "s.csv:3" in capsys.readouterr().err
    assert [clip.audio.name for clip in manifest.read(root / "m.jsonl")] == ["a.wav"]


def test_import_rejects_label_that_contradicts_segments(write_corpus):
    with pytest.raises(DataError, match=r"label\.txt:1: clip is labelled real but has 1 forged segments"):
        importers.import_corpus("add2023", write_corpus({"label.txt": "a 0.00-2.00-F 1"}, "a.wav"))


def test_import_folders_reads_every_audio_suffix_and_counts_skipped_files(write_corpus, capsys):
    root = write_corpus({"partial/c.txt": "0.5\t1.0\n", "real/d.raw": ""}, "partial/c.wav")
    for suffix in "au", "caf", "w64":
        soundfile.write(root / "real" / f"a.{suffix}", np.zeros(32_000), 16_000)
    assert main(["data", "import", "folders", str(root), "--out", str(root / "m.jsonl")]) == 0
    assert [clip.audio.name for clip in manifest.read(root / "m.jsonl")] == ["c.wav", "a.au", "a.caf", "a.w64"]
    expected = f"warning: {root}: skipped 1 of 5 files, which have no audio or video suffix: 1 '.raw'\n"
    assert capsys.readouterr().err == expected
