"""The saved report and the review page in Chromium. All tests share one browser and one server."""

import base64
import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from thinkomni import Detector
from thinkomni.audio.io import encode_audio
from thinkomni.edge.output.html_report import render_error, render_page, render_section
from thinkomni.edge.output.writers import UNCHECKED_NOTE

MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>"
TOKEN = "s\u00e9same (1)/="  # has characters that are invalid in a WebSocket subprotocol
PHONE_VIEWPORT = {"width": 320, "height": 640}
DROP_SCRIPT = """([name, base64]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(base64), (text) => text.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def encode_wav(*channels):
    return encode_audio([np.rint(np.stack(channels) * 32768).astype(np.int16)], "wav")


@pytest.fixture
def upload_file(page, tmp_path):
    def write_and_upload(content, name="call.wav"):
        (tmp_path / name).write_bytes(content)  # Playwright transfers a path much faster than a buffer
        page.set_input_files("#file-input", tmp_path / name)

    return write_and_upload


@pytest.fixture(scope="module")
def browser(tmp_path_factory, make_speech):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    (microphone_path := tmp_path_factory.mktemp("microphone") / "input.wav").write_bytes(
        encode_wav(make_speech(4, (0.5, 2)))
    )
    arguments = [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # blocks every host except the test server
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone_path}",
    ]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture(scope="module")
def server(run_server, make_tone_engine):
    engine = make_tone_engine()
    with run_server(engine, TOKEN, max_upload_mb=5, max_seconds=70, workers=1) as (address, _):
        yield SimpleNamespace(url=f"http://{address}/", engine=engine)


@pytest.fixture
def page(browser):
    """A page with its own storage. The test fails on a script error or a violation of the content security policy."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.close()
    assert errors == []


def test_saved_report_is_self_contained_plays_and_fits_phone(page, make_tone_engine, make_speech, tmp_path, wait_until):
    engine = make_tone_engine({"rationale": "free"})
    engine.rationale_template = MARKUP
    content = encode_wav(make_speech(6, offset_s=9), make_speech(6, (3, 3.75)))
    result = Detector.from_engine(engine).screen(content, name=MARKUP + "x" * 80)
    (path := tmp_path / "report.html").write_text(render_page([render_section(result, content), render_error(MARKUP)]))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [page.inner_text(selector) for selector in (".label", "h2", "dd")] == ["partly fake", result.audio, MARKUP]
    assert page.locator(".note:visible").all_inner_texts() == [f"{UNCHECKED_NOTE}.", MARKUP]
    assert page.title() == "ThinkOmni" and page.locator("img").evaluate("image => image.naturalWidth") == 1200
    marker, plot = page.locator(".span").bounding_box(), page.locator(".lane .plot").nth(1).bounding_box()
    expected = (plot["x"] + plot["width"] / 2, plot["y"], plot["width"] / 8)
    assert (marker["x"], marker["y"], marker["width"]) == pytest.approx(expected, abs=8)

    player = page.locator("audio")
    page.click(".span")
    wait_until(lambda: player.evaluate("player => player.paused && player.played.length"))
    start, end = player.evaluate("player => [player.played.start(0), player.played.end(0)]")
    assert start == pytest.approx(3, abs=0.05) and 3.7 < end < 5.9
    # Seek past the end of a span that has not finished playing.
    page.evaluate("document.querySelector('.spans button').click(); document.querySelector('.play').click()")
    page.locator(".seek").fill("5.5")
    page.click(".play")
    wait_until(lambda: player.evaluate("player => player.ended") and page.inner_text(".position") == "0:06.00")

    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]


def test_review_page_retries_downloads_restores_and_clears(page, server, make_speech, wait_until):
    name = '<b>"call"\u202f.wav'
    page.goto(server.url)
    page.fill("#token", "wrong")
    page.evaluate(DROP_SCRIPT, [name, base64.b64encode(encode_wav(make_speech(2, (1, 1.5)))).decode()])
    page.wait_for_selector("text=The server did not accept the token")
    page.route("**/page/screen*", lambda route: route.abort(), times=1)
    page.fill("#token", TOKEN)
    page.press("#token", "Enter")
    page.wait_for_selector("text=The connection to the server was lost")
    page.click("button:text('Retry')")
    page.wait_for_selector(".result[data-stored]")

    page.reload()
    assert (page.inner_text(".result h2"), page.inner_text(".label")) == (name, "partly fake")
    page.click(".span")
    wait_until(lambda: page.locator("audio").evaluate("player => player.played.length"))
    downloads = []
    for text in ("JSON", "Report"):
        with page.expect_download() as download:
            page.click(f".download:text('{text}')")
        downloads.append(download.value.path().read_text("utf-8"))
    record, report = json.loads(downloads[0]), downloads[1]
    assert (record["audio"], record["label"]) == (name, "partial")
    assert report.startswith("<!doctype html>") and "partly fake" in report and "page/scripts" not in report
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]

    page.click("#clear-results")
    wait_until(lambda: page.evaluate("import('./page/scripts/storage.js').then(storage => storage.listKeys())") == [])
    assert page.locator("section").count() == 0


def test_review_page_shows_progress_and_cancel_frees_worker(page, server, upload_file, make_speech, monkeypatch):
    encoders, resume = server.engine.encoders, threading.Event()
    blocked_run_count = encoders.run_count + 4
    monkeypatch.setattr(encoders, "before_run", lambda: encoders.run_count < blocked_run_count or resume.wait(60))
    page.goto(server.url)
    page.fill("#token", TOKEN)
    upload_file(encode_wav(make_speech(60, (2, 3))), "long.wav")
    page.wait_for_selector("text=/Suspect so far.* 0:0[12].\\d\\d to 0:0[23]/")
    assert page.inner_text(".status").endswith("of 1:00.00.")
    assert 0 < int(page.get_attribute(".progress", "aria-valuenow")) < 60
    upload_file(encode_wav(make_speech(2)), "short.wav")
    page.click("section:has-text('long.wav') >> text=Cancel")
    page.wait_for_selector("text=The server is busy with other recordings")
    resume.set()
    page.wait_for_selector(".result")
    assert page.locator(".label").all_inner_texts() == ["real", "cancelled"]
    assert encoders.run_count <= blocked_run_count + 2  # the blocked window, and the short recording


def test_review_page_explains_errors_with_their_limits(page, server, upload_file):
    page.goto(server.url)
    page.fill("#token", TOKEN)
    upload_file(b"words", '<b>"notes')
    page.wait_for_selector(".detail:text('cannot be read as audio')")
    assert "notes" not in page.inner_text(".detail")
    upload_file(bytes(5_100_000))
    page.wait_for_selector("text=This file is 5.1 MB, and the server's limit is 5 MB")
    run_count = server.engine.encoders.run_count
    upload_file(np.random.default_rng(0).bytes(8000 * 71), "call.ul")
    page.wait_for_selector("text=longer than the server's limit of 1:10.00")
    assert server.engine.encoders.run_count == run_count


def test_script_route_serves_only_scripts(page, server):
    statuses = [page.request.get(f"{server.url}page/scripts/{name}").status for name in ("review.js", "review.html")]
    assert statuses == [200, 404]


def test_review_page_alerts_on_microphone_and_reports(page, server):
    page.goto(server.url)
    page.click("#start-microphone")
    page.wait_for_selector("text=This server needs a token")
    page.fill("#token", TOKEN)
    page.click("button:text('Retry')")
    page.wait_for_selector(".alerts li")
    page.click("text=Stop and report")
    assert page.inner_text(".result h2").startswith("microphone-")
    assert page.inner_text(".label") in ("partly fake", "fake") and page.locator("section").count() == 1
