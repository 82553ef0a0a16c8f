// The review page's entry module: connects its controls to uploads, the microphone and the stored results.

import { startMicrophone } from "./microphone.js";
import { clearResults, restoreResults } from "./results.js";
import { addUploads, retryUnauthorizedUploads } from "./uploads.js";

const fileInput = document.querySelector("#file-input");
fileInput.addEventListener("change", () => {
  addUploads([...fileInput.files]);
  fileInput.value = "";
});
document.querySelector("#choose-files").addEventListener("click", () => fileInput.click());
document.querySelector("#start-microphone").addEventListener("click", startMicrophone);

document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addUploads([...event.dataTransfer.files]);
});

document.querySelector("#options").addEventListener("submit", (event) => {
  event.preventDefault();
  retryUnauthorizedUploads();
});

document.querySelector("#clear-results").addEventListener("click", () => {
  if (confirm("Delete all results, and their audio, from this browser?")) clearResults();
});

window.addEventListener("beforeunload", (event) => {
  if (document.querySelector("section.active")) event.preventDefault();
});

restoreResults();
