// Playback for every result on the page. The review page's modules also call formatTimestamp and setText.

const stopTimes = new WeakMap(); // per player, the end of the span that it is playing

// The same format as format_timestamp in writers.py.
function formatTimestamp(seconds) {
  const centiseconds = Math.round(seconds * 100);
  const minutes = Math.floor(centiseconds / 6000);
  const prefix = minutes >= 60 ? `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}` : minutes;
  return `${prefix}:${((centiseconds % 6000) / 100).toFixed(2).padStart(5, "0")}`;
}

// Assigning unchanged text would make a screen reader announce it again.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showPosition(player) {
  const section = player.closest("section");
  const slider = section.querySelector(".seek");
  const seconds = Math.min(player.currentTime, slider.max);
  slider.value = seconds;
  slider.setAttribute("aria-valuetext", formatTimestamp(seconds));
  setText(section.querySelector(".position"), formatTimestamp(seconds));
  section.querySelector(".plots").style.setProperty("--position", `${(100 * seconds) / slider.max}%`);
  section.querySelector(".play").setAttribute("aria-label", player.paused ? "Play" : "Pause");
}

function pauseAtStopTime(player) {
  if (!(player.currentTime >= stopTimes.get(player))) return;
  stopTimes.delete(player);
  player.pause();
}

// timeupdate fires only about four times per second, which is too coarse to stop at the end of a span.
function followPlayback(player) {
  pauseAtStopTime(player);
  showPosition(player);
  if (!player.paused) requestAnimationFrame(() => followPlayback(player));
}

// Every seek replaces the stop time: a stale one would pause playback as soon as it starts.
function seekTo(player, seconds, stopTime = Infinity) {
  stopTimes.set(player, stopTime);
  player.currentTime = seconds;
  showPosition(player);
}

function startPlayback(player) {
  player.play().catch((error) => {
    // AbortError means only that pause() was called before playback began.
    if (error.name !== "AbortError") player.closest("section").querySelector(".playback-error").hidden = false;
  });
}

// Media events do not bubble, so these listeners capture them.
document.addEventListener("play", ({ target }) => {
  for (const player of document.querySelectorAll("audio")) if (player !== target) player.pause();
  followPlayback(target);
}, true);
// A background tab gets no animation frames.
document.addEventListener("timeupdate", ({ target }) => pauseAtStopTime(target), true);

document.addEventListener("input", ({ target }) => {
  if (target.matches(".seek")) seekTo(target.closest("section").querySelector("audio"), Number(target.value));
});

document.addEventListener("keydown", (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!direction || !event.target.matches(".seek")) return;
  event.preventDefault(); // the slider's own step of 10 ms is too small for a key press
  const player = event.target.closest("section").querySelector("audio");
  seekTo(player, Math.min(Math.max(player.currentTime + direction, 0), event.target.max));
});

document.addEventListener("click", ({ target, clientX }) => {
  const section = target.closest("section");
  const player = section?.querySelector("audio");
  if (!player) return;
  const span = target.closest("[data-start]");
  const plot = target.closest(".plot");
  if (span) {
    seekTo(player, Number(span.dataset.start), Number(span.dataset.end));
  } else if (plot) {
    const bounds = plot.getBoundingClientRect();
    seekTo(player, (section.querySelector(".seek").max * (clientX - bounds.left)) / bounds.width);
  } else if (!target.closest(".play")) {
    return;
  } else if (!player.paused) {
    return player.pause();
  }
  startPlayback(player);
});
