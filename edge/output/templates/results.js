// Finished results. Each is the section of a report that the server rendered, so a download matches the page.

import { cloneTemplate, setActions } from "./cards.js";
import { deleteAllReports, deleteReport, listKeys, readReport, writeReport } from "./storage.js";

const PAGE_SIZE = 10; // each result holds its audio in memory
const NOTICE_DURATION_MS = 10_000;
const olderButton = document.querySelector("#show-older");
const notice = document.querySelector("#notice");
let olderKeys = []; // of the stored results that are not shown, oldest first
let noticeTimer;

/** Replace `card` with the result in `report`, and store it. */
export async function showResult(card, key, report) {
  const section = createSection(key, report);
  const { top, bottom } = card.getBoundingClientRect();
  card.replaceWith(section);
  if (bottom < 0 || top > innerHeight) {
    const text = `${section.querySelector("h2").textContent}: ${section.querySelector(".label").textContent}`;
    showNotice(text, () => section.scrollIntoView());
  } else if ([...document.querySelectorAll("audio")].every((player) => player.paused) && isFirstResult(section)) {
    section.scrollIntoView({ block: "nearest" });
  }
  try {
    await writeReport(key, report);
    section.dataset.stored = "";
  } catch {
    section.querySelector("header").after(cloneTemplate("storage-warning"));
  }
}

export async function restoreResults() {
  olderButton.addEventListener("click", showOlderResults);
  olderKeys = await listKeys().catch(() => []); // if storage is blocked, each new result says so
  await showOlderResults();
}

export async function clearResults() {
  olderKeys = [];
  olderButton.hidden = notice.hidden = true;
  for (const section of document.querySelectorAll("section.result")) section.remove();
  await deleteAllReports().catch(showDeletionError);
}

async function showOlderResults() {
  olderButton.hidden = true;
  for (let count = 0; count < PAGE_SIZE && olderKeys.length; count++) {
    const key = olderKeys.pop();
    const report = await readReport(key); // undefined if another tab has deleted it
    if (report) document.querySelector("main").append(createSection(key, report));
  }
  olderButton.textContent = `Show older results (${olderKeys.length})`;
  olderButton.hidden = !olderKeys.length;
}

// Scrolling to a later result would move the one that the reviewer is reading.
function isFirstResult(section) {
  return document.querySelector("section.result") === section;
}

function createSection(key, report) {
  // An <audio> element that is adopted from a DOMParser document does not load, so parse it in this document.
  const container = document.createElement("div");
  container.innerHTML = new DOMParser().parseFromString(report, "text/html").querySelector("section").outerHTML;
  const section = container.firstElementChild;
  section.querySelector(".actions").append(...cloneTemplate("result-actions").children);
  setActions(section, {
    download: () => downloadReport(report, section.querySelector("a[download]").download.replace(/json$/, "html")),
    delete: () => {
      section.remove();
      deleteReport(key).catch(showDeletionError);
    },
  });
  return section;
}

function downloadReport(report, fileName) {
  const url = URL.createObjectURL(new Blob([report], { type: "text/html" }));
  Object.assign(document.createElement("a"), { href: url, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function showDeletionError() {
  showNotice("The browser's storage could not be changed. Clear this site's data in the browser's settings.");
}

function showNotice(text, reveal) {
  notice.hidden = false;
  notice.querySelector("span").textContent = text;
  setActions(notice, { show: reveal && (() => ((notice.hidden = true), reveal())) });
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.hidden = true), NOTICE_DURATION_MS);
}
