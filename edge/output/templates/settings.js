// The server's limits, and the options that the reviewer has selected.

export const settings = JSON.parse(document.querySelector("#settings").textContent);

/** Return the token as UTF-8 bytes, which is how the server compares it. */
export function getTokenBytes() {
  return [...new TextEncoder().encode(document.querySelector("#token")?.value.trim() ?? "")];
}

/** Return the query parameters that are not at the server's default. */
export function getQuery() {
  return new URLSearchParams([...new FormData(document.querySelector("#options"))].filter(([, value]) => value));
}

export function describeTokenError() {
  const problem = getTokenBytes().length ? "The server did not accept the token." : "This server needs a token.";
  return `${problem} Enter it at the top of the page, then retry.`;
}

export const CONNECTION_ERROR = "The connection to the server was lost. Check that it is running, then retry.";
