// The upload queue. The server answers each upload with one JSON event per line; see page_progress.py.

import { cloneTemplate, formatTimeRange, insertCards, setActions, setState, showStopped } from "./cards.js";
import { showResult } from "./results.js";
import { CONNECTION_ERROR, describeTokenError, getQuery, getTokenBytes, settings } from "./settings.js";
import { createKey } from "./storage.js";

// A browser opens at most six connections to one server, and the page needs some for other requests.
const MAX_RUNNING_COUNT = Math.min(settings.workers, 4);
const IDLE_TIMEOUT_MS = 60_000; // the server sends an event at least every few seconds
const MAX_LISTED_SPAN_COUNT = 4;
const waitingUploads = new Set();
const runningUploads = new Set();
const unauthorizedUploads = new Set();

/** Queue `files`. If `placeholder` is an element, their cards replace it. */
export function addUploads(files, { placeholder, query } = {}) {
  const batchTime = Date.now();
  const uploads = files.map((file, index) => new Upload(file, createKey(batchTime, index), query));
  const cards = uploads.map((upload) => upload.card);
  if (placeholder) placeholder.replaceWith(...cards);
  else insertCards(...cards);
  for (const upload of uploads) upload.enqueue();
}

export function retryUnauthorizedUploads() {
  for (const upload of [...unauthorizedUploads]) if (upload.card.isConnected) upload.enqueue();
  unauthorizedUploads.clear();
}

function startWaitingUploads() {
  for (const upload of waitingUploads) {
    if (runningUploads.size >= MAX_RUNNING_COUNT) return;
    waitingUploads.delete(upload);
    runningUploads.add(upload);
    upload.send();
  }
}

function formatMegabytes(byteCount) {
  return `${Math.ceil(byteCount / 1e4) / 100} MB`;
}

class Upload {
  #file;
  #key;
  #query;
  #request;
  #idleTimer;

  constructor(file, key, query) {
    [this.#file, this.#key, this.#query] = [file, key, query];
    this.card = cloneTemplate("upload-card");
    this.card.querySelector("h2").textContent = file.name;
  }

  enqueue() {
    unauthorizedUploads.delete(this);
    if (this.#file.size > settings.max_upload_mb * 1e6) return this.#fail(413);
    this.card.classList.add("active");
    this.#showProgress("waiting", "Waiting for the recordings before it.", 0);
    this.#showSpans([], 1);
    setActions(this.card, { cancel: () => this.#cancel() });
    waitingUploads.add(this);
    startWaitingUploads();
  }

  // XMLHttpRequest reports the progress of an upload, which fetch does not.
  send() {
    const request = (this.#request = new XMLHttpRequest());
    request.open("POST", `page/screen?${this.#query ?? getQuery()}`);
    const token = String.fromCharCode(...getTokenBytes());
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    request.setRequestHeader("X-File-Name", encodeURIComponent(this.#file.name.toWellFormed?.() ?? this.#file.name));
    let parsedLength = 0;
    const readEvents = () => {
      this.#restartIdleTimer();
      if (request.status !== 200) return;
      const text = request.responseText;
      for (let end; this.#request === request && (end = text.indexOf("\n", parsedLength)) >= 0; parsedLength = end + 1) {
        this.#handleEvent(JSON.parse(text.slice(parsedLength, end)));
      }
    };
    request.upload.onprogress = ({ loaded, total }) => {
      if (this.#request !== request || parsedLength) return;
      this.#restartIdleTimer();
      this.#showProgress("uploading", `Sent ${formatMegabytes(loaded)} of ${formatMegabytes(total)}.`, loaded / total);
    };
    request.onprogress = readEvents;
    request.onloadend = () => {
      if (this.#request === request) readEvents();
      if (this.#request === request) this.#fail(request.status === 200 ? 0 : request.status, parseError(request));
    };
    const body = new FormData();
    body.append("file", this.#file);
    this.#showProgress("uploading", `Sending ${formatMegabytes(this.#file.size)}.`, 0);
    this.#restartIdleTimer();
    request.send(body);
  }

  #handleEvent(event) {
    if (event.event === "error") return this.#fail(event.status, event);
    if (event.event === "result") {
      this.#release({ abort: false });
      return showResult(this.card, this.#key, event.report);
    }
    if (event.spans) this.#showSpans(event.spans, event.duration);
    if (event.stage === "queued") return this.#showProgress("waiting", "The server is busy with other recordings.", 0);
    if (event.stage === "reading") return this.#showProgress("screening", "Reading the recording.", 0);
    if (event.stage === "rendering") return this.#showProgress("screening", "Drawing the report.", 1);
    const status = `Screened ${formatTimestamp(event.position)} of ${formatTimestamp(event.duration)}.`;
    this.#showProgress("screening", status, event.position / (event.duration || 1));
  }

  #showProgress(labelText, status, fraction) {
    setState(this.card, labelText, "busy", status);
    const bar = this.card.querySelector(".progress");
    bar.style.setProperty("--fraction", fraction);
    bar.setAttribute("aria-valuenow", Math.round(100 * fraction));
  }

  #showSpans(spans, duration) {
    const markers = spans.map(([start, end]) => {
      const marker = document.createElement("i");
      Object.assign(marker.style, { left: `${(100 * start) / duration}%`, width: `${(100 * (end - start)) / duration}%` });
      return marker;
    });
    this.card.querySelector(".progress").replaceChildren(...markers);
    const ranges = spans.slice(0, MAX_LISTED_SPAN_COUNT).map((span) => formatTimeRange(...span)).join(", ");
    const remainder = spans.length > MAX_LISTED_SPAN_COUNT ? ` and ${spans.length - MAX_LISTED_SPAN_COUNT} more` : "";
    setText(this.card.querySelector(".detail"), ranges && `Suspect so far, before the final result: ${ranges}${remainder}.`);
  }

  #restartIdleTimer() {
    clearTimeout(this.#idleTimer);
    this.#idleTimer = setTimeout(() => this.#fail(0), IDLE_TIMEOUT_MS);
  }

  /** Aborting closes the connection, which makes the server cancel its work. */
  #release({ abort = true } = {}) {
    const request = this.#request;
    this.#request = undefined;
    if (request) request.onprogress = null;
    if (abort) request?.abort();
    clearTimeout(this.#idleTimer);
    waitingUploads.delete(this);
    runningUploads.delete(this);
    startWaitingUploads();
  }

  #cancel() {
    this.#release();
    showStopped(this.card, "cancelled", "", "This recording has no result.", { retry: () => this.enqueue() });
  }

  /** `status` is an HTTP status code, or 0 for a lost connection. */
  #fail(status, error = {}) {
    this.#release();
    const { message, detail, isPermanent } = describeFailure(status, error, this.#file);
    showStopped(this.card, "not screened", "failed", message, { detail, retry: isPermanent ? undefined : () => this.enqueue() });
    if (status === 401) unauthorizedUploads.add(this);
  }
}

function parseError(request) {
  try {
    return JSON.parse(request.responseText);
  } catch {
    return {}; // a proxy's error page, or a truncated event
  }
}

function describeFailure(status, { audio, error = "", duration_exceeded: isTooLong }, file) {
  const detail = error.startsWith(`${audio}: `) ? error.slice(audio.length + 2) : error;
  if (isTooLong) {
    const message = `This recording is longer than the server's limit of ${formatTimestamp(settings.max_seconds)}.`;
    return { message: `${message} Split it into shorter parts.`, isPermanent: true };
  }
  switch (status) {
    case 0: case 502: case 503: case 504:
      return { message: CONNECTION_ERROR };
    case 401:
      return { message: describeTokenError() };
    case 408:
      return { message: `The upload took longer than the server's limit of ${settings.timeout} seconds.` };
    case 413: {
      const limit = error || file.size > settings.max_upload_mb * 1e6
        ? `the server's limit is ${settings.max_upload_mb} MB per upload`
        : "a proxy in front of the server has a lower limit";
      return { message: `This file is ${formatMegabytes(file.size)}, and ${limit}.`, isPermanent: true };
    }
    case 422:
      return detail.startsWith("cannot be read as audio")
        ? { message: "This file is damaged, or is not audio or video in a supported format.", detail, isPermanent: true }
        : { message: "This recording could not be screened.", detail };
    case 429:
      return { message: "The server is too busy. Retry in a moment.", detail };
    default:
      return { message: `The server could not screen this recording (status ${status}).`, detail };
  }
}
