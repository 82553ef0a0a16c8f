"""HTTP client that requests rationales from an audio model at an OpenAI-compatible endpoint."""

import base64
import re
from contextlib import suppress

import urllib3

from thinkomni.audio.io import encode_audio
from thinkomni.errors import ModelError, summarize_error
from thinkomni.manifest import Clip
from thinkomni.text.answer import DIMENSIONS, Reason, format_span, parse_rationale

TIMEOUT_S = 120.0

_MAX_HTTP_RETRIES = 5
_MAX_ERROR_LENGTH = 500
_MAX_ATTEMPTS = 3  # Per clip, while responses are malformed.
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_CLIP_REJECTED_STATUS_CODES = (400, 413, 422)
_LABEL_TEXTS = {"real": "real throughout", "fake": "forged throughout", "partial": "real except in {} seconds"}
_PROMPT_TEMPLATE = (
    "You are an audio forensic analyst. This recording of {duration:.2f} seconds is known to be {label}. "
    "Give the audible evidence for that in two to four lines, each of the form 'Dimension: one sentence'. "
    "Use each dimension once at most, give times in seconds, and mention only what you hear. "
    "The dimensions are: {dimensions}."
)
_MARKDOWN_PATTERN = re.compile(r"\*\*|^[ \t]*(?:[-*#]+|\d+[.)])[ \t]+", re.MULTILINE)


class NoRationaleError(ModelError):
    """The endpoint is reachable, but returned no valid rationale for this clip."""


class Endpoint:
    def __init__(
        self, url: str, model: str, api_key: str | None = None, timeout_s: float = TIMEOUT_S, backoff_s: float = 1.0
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ModelError(f"the endpoint URL must start with http:// or https://, got {url!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ModelError("the API key contains a line break or another character that is invalid in an HTTP header")
        self.model, self._api_key = model, api_key
        self._url = f"{url.rstrip('/')}/chat/completions"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        retry = urllib3.Retry(
            _MAX_HTTP_RETRIES,
            allowed_methods=["POST"],
            status_forcelist=_RETRYABLE_STATUS_CODES,
            backoff_factor=backoff_s,
            retry_after_max=300,
            raise_on_status=False,
        )
        self._pool = urllib3.PoolManager(maxsize=64, headers=headers, timeout=timeout_s, retries=retry)

    def request_rationale(self, clip: Clip) -> tuple[Reason, ...]:
        """Send the audio with its ground-truth label and spans, and return the model's explanation."""
        label_text = _LABEL_TEXTS[clip.label].format(", ".join(map(format_span, clip.segments)))
        prompt = _PROMPT_TEMPLATE.format(duration=clip.duration, label=label_text, dimensions=", ".join(DIMENSIONS))
        wav_base64 = base64.b64encode(encode_audio([clip.read_samples()[None]], "wav")).decode()
        audio_part = {"type": "input_audio", "input_audio": {"data": wav_base64, "format": "wav"}}
        message = {"role": "user", "content": [audio_part, {"type": "text", "text": prompt}]}
        for _ in range(_MAX_ATTEMPTS):
            response = self._post_json({"model": self.model, "messages": [message]})
            if response.status in _CLIP_REJECTED_STATUS_CODES:
                raise NoRationaleError(
                    f"{clip.audio}: the endpoint rejected the clip with {self._format_error(response)}"
                )
            if response.status in _RETRYABLE_STATUS_CODES:
                raise ModelError(f"{self._url}: request failed after retries: {self._format_error(response)}")
            if response.status != 200:
                raise ModelError(f"{self._url}: {self._format_error(response)}; check the URL, model name and API key")
            if rationale := _parse_response(response):
                return rationale
        summary = f"{_MAX_ATTEMPTS} consecutive responses were malformed or truncated"
        raise NoRationaleError(f"{clip.audio}: {summary}; the last was {self._format_error(response)}")

    def _format_error(self, response: urllib3.BaseHTTPResponse) -> str:
        """Return the status and the start of the body as one line, without the API key, which some servers echo."""
        text = response.data.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(response.json()["error"]["message"])
        text = re.sub(rf"(?<!\w){re.escape(self._api_key)}(?!\w)", "[redacted]", text) if self._api_key else text
        text = " ".join("".join(char if char.isprintable() else " " for char in text[:_MAX_ERROR_LENGTH]).split())
        return f"HTTP {response.status}: {text}" if text else f"HTTP {response.status}"

    def _post_json(self, body: dict[str, object]) -> urllib3.BaseHTTPResponse:
        try:
            # Following a redirect would upload the recording to a URL that the user did not specify.
            return self._pool.request("POST", self._url, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            message = summarize_error(getattr(error, "reason", error))
            raise ModelError(f"{self._url}: request failed: {message}") from error


def _parse_response(response: urllib3.BaseHTTPResponse) -> tuple[Reason, ...]:
    """Return the lines that name one of `DIMENSIONS`, or none if `response` is malformed or truncated."""
    try:
        choice = response.json()["choices"][0]
        reasons = parse_rationale(_MARKDOWN_PATTERN.sub("", choice["message"]["content"]))
    except (ValueError, LookupError, TypeError):
        return ()
    texts = {reason.dimension.title(): reason.text for reason in reasons if reason.dimension.title() in DIMENSIONS}
    return () if choice.get("finish_reason") == "length" else tuple(Reason(*item) for item in texts.items())
