import base64
import csv
import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from thinkomni import manifest
from thinkomni.audio.io import read_audio
from thinkomni.cli import main
from thinkomni.data.rationales import review, seeds
from thinkomni.data.rationales.endpoint import Endpoint, NoRationaleError
from thinkomni.errors import DataError, ModelError
from thinkomni.text.answer import Reason
from thinkomni.utils.assets import PACKAGED_SPEECH

CLIPS = manifest.read(PACKAGED_SPEECH)
RATIONALE = (Reason("Vocal Texture", "=a ring, at 1.2 s: faint"), Reason("Prosodic Features", "Flat pitch."))
RESPONSE_TEXT = (
    "Here you are:\n1. **Vocal Texture:** =a ring, at 1.2 s: faint\n- prosodic features: Flat pitch.\nMood: calm"
)


def make_response(text=RESPONSE_TEXT, finish_reason="stop"):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


class MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers, body))
        response = self.server.responses.pop(0) if self.server.responses else make_response()
        if response == "timeout":
            time.sleep(0.6)
            return
        status, headers, text = response
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.responses, server.requests, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        server.endpoint = Endpoint(server.url, "mock-model", "key", timeout_s=0.3, backoff_s=0)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_endpoint_sends_audio_and_ground_truth(mock_server):
    clip = next(clip for clip in CLIPS if clip.label == "partial")
    assert mock_server.endpoint.request_rationale(clip) == RATIONALE
    ((path, headers, body),) = mock_server.requests
    audio_part, text_part = body["messages"][0]["content"]
    assert (path, headers["Authorization"], body["model"]) == ("/v1/chat/completions", "Bearer key", "mock-model")
    np.testing.assert_array_equal(
        read_audio(base64.b64decode(audio_part["input_audio"]["data"])), read_audio(clip.audio)
    )
    assert "{:.2f}-{:.2f}".format(*clip.segments[0]) in text_part["text"]


def test_endpoint_retries_rate_limit_timeout_and_malformed_response(mock_server):
    mock_server.responses += [
        (429, {"Retry-After": "1"}, ""),
        "timeout",
        (503, {}, ""),
        (200, {}, "<html>"),
        make_response(None),
    ]
    start_time = time.monotonic()
    assert mock_server.endpoint.request_rationale(CLIPS[0]) == RATIONALE
    assert len(mock_server.requests) == 6 and time.monotonic() - start_time > 1


@pytest.mark.parametrize(
    "response", [make_response("I cannot hear."), make_response(finish_reason="length"), (200, {}, "[]"), (413, {}, "")]
)
def test_endpoint_raises_no_rationale_error_without_valid_response(mock_server, response):
    mock_server.responses += [response] * 3
    with pytest.raises(NoRationaleError, match=CLIPS[0].audio.name):
        mock_server.endpoint.request_rationale(CLIPS[0])


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (404, '{"error": {"message": "model x does not exist"}}', "HTTP 404: model x does not exist"),
        (400, "audio is\n  not supported", "HTTP 400: audio is not supported"),
        (429, '{"detail": "quota exceeded"}', "HTTP 429: .*quota exceeded"),
        (200, '{"error": {"message": "upstream failed"}}', "HTTP 200: upstream failed"),
        (401, "invalid: key", r"HTTP 401: invalid: \[redacted\]"),
    ],
)
def test_endpoint_error_includes_response_body(mock_server, status, body, expected):
    mock_server.responses += [(status, {}, body)] * 6
    with pytest.raises(ModelError, match=expected):
        mock_server.endpoint.request_rationale(CLIPS[0])


def test_review_file_distinguishes_channels_of_one_recording(tmp_path):
    clip = replace(CLIPS[0], audio=tmp_path / "caf\udce9.wav", rationale_method="model-labelled")
    clips = [replace(clip, channel=channel, rationale=(RATIONALE[channel],)) for channel in (0, 1)]
    review.write_review(tmp_path / "review.csv", clips)
    assert review.apply_review(tmp_path / "review.csv", clips) == clips


def test_endpoint_does_not_follow_redirect(mock_server):
    mock_server.responses.append((307, {"Location": f"{mock_server.url}/elsewhere"}, ""))
    with pytest.raises(ModelError, match="HTTP 307"):
        mock_server.endpoint.request_rationale(CLIPS[0])
    assert len(mock_server.requests) == 1


@pytest.mark.parametrize(
    ("error_responses", "message"), [([(401, {}, "")], "HTTP 401"), ([(429, {}, "")] * 6, "request failed.*429")]
)
def test_write_seeds_saves_progress_and_resumes_after_failure(mock_server, tmp_path, error_responses, message):
    mock_server.responses += [make_response(), make_response(), *error_responses]
    with pytest.raises(ModelError, match=message):
        seeds.write_seeds(CLIPS, mock_server.endpoint, tmp_path / "seeds.jsonl", 6, worker_count=1)
    mock_server.requests.clear()
    clips, failure_count = seeds.write_seeds(CLIPS, mock_server.endpoint, tmp_path / "seeds.jsonl", 6, worker_count=1)
    assert (len(mock_server.requests), failure_count) == (4, 0)
    assert sorted(clip.label for clip in clips if clip.rationale) == sorted(["real", "fake", "partial"] * 2)


def test_select_seeds_uses_only_training_split():
    clips = [replace(clip, split="test" if index % 2 else "train") for index, clip in enumerate(CLIPS)]
    assert sorted(seeds.select_seeds(clips, 100, 0)) == list(range(0, len(clips), 2))


def test_annotate_command_exports_and_imports_review_file(mock_server, tmp_path):
    seeds_path, review_path = tmp_path / "seeds.jsonl", tmp_path / "seeds.review.csv"
    reviewed_path = tmp_path / "reviewed.jsonl"
    argv = ["data", "annotate", str(PACKAGED_SPEECH), "--endpoint", mock_server.url, "--model", "mock-model"]
    argv += ["--seeds", "3", "--out", str(seeds_path)]
    assert main(argv) == 0
    with review_path.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["text"].startswith("'=")
    for row, keep in zip(rows, ["Yes", "no", "yes", "", "no", "no"], strict=True):
        row["keep"] = keep
    rows[2]["text"] = "Corrected,\non two lines"
    with review_path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows), [""] * 6])
    assert main(argv) == 0  # Sends no requests and does not overwrite the review file.
    assert main(["data", "annotate", str(seeds_path), "--review", str(review_path), "--out", str(reviewed_path)]) == 0
    assert [(clip.rationale, clip.rationale_method) for clip in manifest.read(reviewed_path) if clip.rationale] == [
        (RATIONALE[:1], "model-labelled by mock-model, reviewed"),
        ((Reason("Vocal Texture", "Corrected, on two lines"), RATIONALE[1]), "model-labelled by mock-model"),
    ]
    assert len(mock_server.requests) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Flat pitch.,", "Flat pitch.,maybe", "csv:3: keep must be yes, no or empty, got 'maybe'"),
        ("Vocal Texture", "Mood", "csv:2: expected non-empty text and a dimension in .*Mood"),
        (".flac", ".wav", "csv:2: .* is not in the manifest"),
        (",", ";", "expected the comma-separated columns"),
    ],
)
def test_apply_review_reports_location_of_invalid_row(tmp_path, old, new, message):
    clips = [replace(CLIPS[0], rationale=RATIONALE, rationale_method="model-labelled")]
    review_path = tmp_path / "review.csv"
    review.write_review(review_path, clips)
    review_path.write_text(review_path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(DataError, match=message):
        review.apply_review(review_path, clips)
