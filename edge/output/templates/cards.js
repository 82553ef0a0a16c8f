// Helpers for the sections that show an upload or the microphone until there is a result.

export function cloneTemplate(id) {
  return document.importNode(document.getElementById(id).content.firstElementChild, true);
}

/** Insert `cards` above all others, and scroll the first into view. */
export function insertCards(...cards) {
  document.querySelector("main").prepend(...cards);
  cards[0]?.scrollIntoView({ block: "nearest" });
}

/** `actions` maps the data-action of each button to show to its click handler. The other buttons are hidden. */
export function setActions(card, actions) {
  for (const button of card.querySelectorAll("[data-action]")) {
    button.onclick = actions[button.dataset.action] ?? null;
    button.hidden = !button.onclick;
  }
}

/** `className` selects the label's colour, and `status` is the sentence below it. */
export function setState(card, labelText, className, status) {
  const label = card.querySelector(".label");
  label.className = `label ${className}`;
  setText(label, labelText);
  setText(card.querySelector(".status"), status);
}

/** End the activity of `card`, and offer to dismiss it and, if `retry` is a function, to retry. */
export function showStopped(card, labelText, className, status, { detail = "", retry } = {}) {
  card.classList.remove("active");
  setState(card, labelText, className, status);
  setText(card.querySelector(".detail"), detail);
  setActions(card, { retry, dismiss: () => card.remove() });
}

export function formatTimeRange(start, end) {
  return `${formatTimestamp(start)} to ${formatTimestamp(end)}`;
}
