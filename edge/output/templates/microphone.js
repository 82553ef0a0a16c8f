// The live view: sends the microphone to /v1/stream, and draws its events. Stopping uploads the audio for a report.

import { cloneTemplate, formatTimeRange, insertCards, setActions, setState, showStopped } from "./cards.js";
import { CONNECTION_ERROR, describeTokenError, getQuery, getTokenBytes, settings } from "./settings.js";
import { addUploads } from "./uploads.js";

const VISIBLE_DURATION_S = 20;
const MAX_LAG_S = 3;
const START_TIMEOUT_MS = 20_000;
const WAV_HEADER_BYTES = 44;
const MULTIPART_OVERHEAD_BYTES = 1024;
const TRY_AGAIN_LATER = 1013; // a WebSocket close code
// Speech enhancement changes the signal that the model examines.
const AUDIO_CONSTRAINTS = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
const MICROPHONE_ERRORS = {
  NotAllowedError: "The browser did not allow the microphone. Allow it for this site, then retry.",
  NotFoundError: "No microphone was found. Connect one, then retry.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};
const startButton = document.querySelector("#start-microphone");

export function startMicrophone() {
  if (!startButton.disabled) new LiveView().start();
}

class LiveView {
  #card = cloneTemplate("live-card");
  #startTime = new Date();
  // The microphone has one channel, whichever channels are selected for uploads.
  #query = new URLSearchParams({ ...Object.fromEntries(getQuery()), only_channels: "all" });
  #blocks = [];
  #peaks = []; // one per block, from 0 to 1
  #sampleCount = 0;
  #alerts = new Map(); // the latest event of each alert
  #isStopped = false;
  #mediaStream;
  #context;
  #socket;

  get #duration() {
    return this.#sampleCount && this.#sampleCount / this.#context.sampleRate;
  }

  async start() {
    startButton.disabled = true;
    insertCards(this.#card);
    setState(this.#card, "starting", "busy", "Waiting for permission to use the microphone.");
    setActions(this.#card, { discard: () => this.#discard() });
    if (!navigator.mediaDevices) return this.#fail("The browser allows the microphone only over HTTPS or on localhost.");
    try {
      this.#context = new AudioContext();
      this.#mediaStream = await navigator.mediaDevices.getUserMedia({ audio: AUDIO_CONSTRAINTS });
      if (this.#isStopped) return this.#stopTracks();
      await this.#context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
      if (!this.#isStopped) this.#connect();
    } catch (error) {
      this.#fail(MICROPHONE_ERRORS[error.name] ?? "The microphone could not be started.", error.message);
    }
  }

  #connect() {
    const url = new URL(`v1/stream?${this.#query}&rate=${this.#context.sampleRate}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const token = getTokenBytes().map((byte) => `%${byte.toString(16).padStart(2, "0")}`).join("");
    this.#socket = new WebSocket(url, token ? ["thinkomni", `bearer.${token}`] : ["thinkomni"]);
    let serverError = "";
    this.#socket.onopen = () => this.#startCapture();
    this.#socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (event.event === "error") serverError = event.error;
      else if (!this.#isStopped) this.#handleEvent(event);
    };
    this.#socket.onclose = ({ code }) => {
      if (!serverError) this.#fail(CONNECTION_ERROR);
      else if (code === TRY_AGAIN_LATER) this.#fail("The server is too busy. Retry in a moment.", serverError);
      else if (/\btoken\b/.test(serverError)) this.#fail(describeTokenError());
      else this.#fail("The server stopped screening the microphone.", serverError);
    };
  }

  #startCapture() {
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const node = new AudioWorkletNode(this.#context, "capture", options);
    node.port.onmessage = ({ data }) => this.#addBlock(data);
    this.#context.createMediaStreamSource(this.#mediaStream).connect(node);
    this.#context.resume();
    this.#mediaStream.getAudioTracks()[0].onended = () => this.#fail("The microphone was disconnected.");
    // An AudioContext that has no output device can stay suspended without an error.
    setState(this.#card, "starting", "busy", "Waiting for audio from the microphone.");
    const message = "The browser delivered no audio. Check the microphone and the speakers, then retry.";
    setTimeout(() => this.#sampleCount || this.#fail(message), START_TIMEOUT_MS);
  }

  #addBlock(block) {
    if (this.#isStopped) return;
    if (!this.#sampleCount) {
      setActions(this.#card, { stop: () => this.#submit(), discard: () => this.#discard() });
      this.#showAlerts();
    }
    // The recording must remain within the limits of an upload.
    const maxByteCount = settings.max_upload_mb * 1e6 - WAV_HEADER_BYTES - MULTIPART_OVERHEAD_BYTES;
    const maxSampleCount = Math.min(maxByteCount / 2, settings.max_seconds * this.#context.sampleRate);
    if (this.#sampleCount + block.length >= maxSampleCount) {
      const limit = formatTimestamp(maxSampleCount / this.#context.sampleRate);
      return this.#fail(`The recording stopped at the server's limit of ${limit}.`);
    }
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(block);
    this.#blocks.push(block);
    this.#peaks.push(block.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0) / 32768);
    this.#sampleCount += block.length;
    setText(this.#card.querySelector(".position"), formatTimestamp(this.#duration));
    this.#drawWaveform(block.length / this.#context.sampleRate);
  }

  #handleEvent(event) {
    // No event says that the server has caught up, but each has the duration that the server has read.
    const lagWarning = this.#card.querySelector(".lag-warning");
    lagWarning.hidden = event.event !== "behind" && this.#duration - event.at < MAX_LAG_S;
    setText(lagWarning, `Alerts may be late: the server last reported from ${formatTimestamp(event.at)}.`);
    if (event.event === "open" || event.event === "close") {
      this.#alerts.set(event.alert, event);
      this.#showAlerts();
    } else if (event.event === "verdict") {
      const text = `${formatTimeRange(event.start, event.end)}: ${settings.label_text[event.label] ?? event.label}`;
      setText(this.#card.querySelector(".detail"), `Latest window, ${text}, score ${event.score.toFixed(2)}.`);
    } else if (event.event === "result") {
      this.#fail("The server ended the live view.", event.warnings?.join("; "));
    }
  }

  #showAlerts() {
    const alerts = [...this.#alerts.values()];
    const status = alerts.length ? `Alerts so far: ${alerts.length}.` : "No alert so far.";
    const isOpen = alerts.some((alert) => alert.event === "open");
    setState(this.#card, isOpen ? "suspect speech" : "listening", isOpen ? "fake" : "busy", status);
    const items = alerts.reverse().map(({ event, start, end, score }) => {
      const range = event === "open" ? `${formatTimestamp(start)} to now` : formatTimeRange(start, end);
      return Object.assign(document.createElement("li"), { textContent: `${range}, score ${score.toFixed(2)}` });
    });
    this.#card.querySelector(".alerts").replaceChildren(...items);
  }

  #drawWaveform(blockDuration) {
    const canvas = this.#card.querySelector("canvas");
    const context = canvas.getContext("2d");
    const { width, height } = canvas;
    const visibleStart = Math.max(this.#duration - VISIBLE_DURATION_S, 0);
    const toX = (seconds) => (width * (seconds - visibleStart)) / VISIBLE_DURATION_S;
    context.clearRect(0, 0, width, height);
    context.fillStyle = "#d92d3a40";
    for (const { event, start, end } of this.#alerts.values()) {
      context.fillRect(toX(start), 0, toX(event === "open" ? this.#duration : end) - toX(start), height);
    }
    context.fillStyle = getComputedStyle(canvas).color;
    const barWidth = (width * blockDuration) / VISIBLE_DURATION_S;
    for (let index = Math.floor(visibleStart / blockDuration); index < this.#peaks.length; index++) {
      const barHeight = Math.max(height * Math.sqrt(this.#peaks[index]), 1); // the root keeps quiet speech visible
      context.fillRect(toX(index * blockDuration), (height - barHeight) / 2, barWidth, barHeight);
    }
  }

  #stopTracks() {
    for (const track of this.#mediaStream?.getTracks() ?? []) track.stop();
  }

  #stop() {
    if (this.#isStopped) return;
    this.#isStopped = true;
    this.#stopTracks();
    this.#context?.close();
    this.#socket?.close();
    startButton.disabled = false;
  }

  #discard() {
    this.#stop();
    this.#card.remove();
  }

  #submit() {
    this.#stop();
    const localTime = new Date(this.#startTime - this.#startTime.getTimezoneOffset() * 60_000).toISOString();
    const name = `microphone-${localTime.slice(0, 19).replace("T", "-").replaceAll(":", "")}.wav`;
    const file = new File([createWavHeader(this.#sampleCount, this.#context.sampleRate), ...this.#blocks], name);
    addUploads([file], { placeholder: this.#card, query: this.#query });
  }

  #fail(message, detail) {
    if (this.#isStopped) return;
    this.#stop();
    if (this.#duration >= 1) {
      // Keep the audio, which cannot be recorded again.
      showStopped(this.#card, "stopped", "failed", message, { detail });
      setActions(this.#card, { report: () => this.#submit(), retry: startMicrophone, discard: () => this.#discard() });
    } else {
      const retry = () => (this.#card.remove(), startMicrophone());
      showStopped(this.#card, "not started", "failed", message, { detail, retry });
    }
  }
}

/** Return the header of a mono 16-bit PCM WAV file. */
function createWavHeader(sampleCount, sampleRate) {
  const header = new DataView(new ArrayBuffer(WAV_HEADER_BYTES));
  const writeText = (offset, text) => new TextEncoder().encodeInto(text, new Uint8Array(header.buffer, offset));
  writeText(0, "RIFF");
  header.setUint32(4, WAV_HEADER_BYTES - 8 + 2 * sampleCount, true);
  writeText(8, "WAVEfmt ");
  header.setUint32(16, 16, true); // the size of the format chunk
  header.setUint16(20, 1, true); // PCM
  header.setUint16(22, 1, true); // the channel count
  header.setUint32(24, sampleRate, true);
  header.setUint32(28, 2 * sampleRate, true); // bytes per second
  header.setUint16(32, 2, true); // bytes per frame
  header.setUint16(34, 16, true); // bits per sample
  writeText(36, "data");
  header.setUint32(40, 2 * sampleCount, true);
  return header.buffer;
}
