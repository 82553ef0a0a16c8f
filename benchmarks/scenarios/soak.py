"""Soak test: concurrent clients send valid and malformed requests to a `thinkomni serve` subprocess on loopback."""

import http.client
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import psutil

from thinkomni.errors import ThinkOmniError

MALFORMED_INTERVAL = 10
_REQUEST_TIMEOUT_S = 300
_BOUNDARY = "5f2c9a41d7e8436b"
_MULTIPART_TYPE = f"multipart/form-data; boundary={_BOUNDARY}"


@contextmanager
def run_server(command: Sequence[str]) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """Start the server on a free port, and yield its process and port."""
    argv = [*command, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as pool:
        try:
            assert process.stderr
            lines = (line.strip() for line in process.stderr if not line.startswith("serve: running for"))
            if not (line := next(lines, "")).startswith("serving on"):
                raise ThinkOmniError(f"the server did not start: {line}")
            pool.submit(process.stderr.read)  # drain stderr, or the server blocks on a full pipe
            yield process, int(line.rpartition(":")[2])
        finally:
            process.terminate()


def run_soak_test(argv: Sequence[str], files: Sequence[bytes], client_count: int, duration_s: float) -> dict[str, Any]:
    with run_server(argv) as (process, port), ThreadPoolExecutor(client_count) as pool:
        _post_request(port, _encode_form(files[0]), _MULTIPART_TYPE)  # warm-up
        start_time, rss_mib = time.monotonic(), []
        futures = [pool.submit(_run_client, port, files, seed, start_time + duration_s) for seed in range(client_count)]
        while not all(future.done() for future in futures):
            rss_mib.append(psutil.Process(process.pid).memory_info().rss / 2**20)
            time.sleep(0.2)
        elapsed_s = time.monotonic() - start_time
    status_counts = sum((future.result() for future in futures), Counter[str]())
    return {
        "answers": dict(status_counts),
        "recordings_a_second": status_counts["good 200"] / elapsed_s,
        "memory_mib_by_quarter": [round(quarter.max()) for quarter in np.array_split(rss_mib, 4) if len(quarter)],
    }


def time_uploads(argv: Sequence[str], files: Sequence[bytes], client_count: int) -> float:
    """Return the seconds in which a started server screens each of `files` once."""
    with run_server(argv) as (_, port), ThreadPoolExecutor(client_count) as pool:
        start_time = time.monotonic()
        statuses = set(pool.map(lambda content: _post_request(port, _encode_form(content), _MULTIPART_TYPE), files))
        if statuses != {"200"}:
            raise ThinkOmniError(f"expected only status 200, got {', '.join(sorted(statuses))}")
        return time.monotonic() - start_time


def _run_client(port: int, files: Sequence[bytes], seed: int, deadline: float) -> Counter[str]:
    status_counts, rng = Counter[str](), np.random.default_rng(seed)
    while time.monotonic() < deadline:
        body, content_type = _encode_form(files[int(rng.integers(len(files)))]), _MULTIPART_TYPE
        if is_malformed := (seed + status_counts.total() + 1) % MALFORMED_INTERVAL == 0:
            body, content_type = [
                (_encode_form(b"no audio"), content_type),
                (_encode_form(b""), content_type),
                (body[: len(body) // 2], content_type),
                (body.replace(b'name="file"', b'name="other"'), content_type),
                (body, "multipart/form-data"),
                (b"{}", "application/json"),
            ][rng.integers(6)]
        status_counts[f"{'malformed' if is_malformed else 'good'} {_post_request(port, body, content_type)}"] += 1
    return status_counts


def _encode_form(content: bytes) -> bytes:
    header = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="clip"\r\n\r\n'
    return header.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()


def _post_request(port: int, body: bytes, content_type: str) -> str:
    """Return the HTTP status, or the exception name if there was no response."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_REQUEST_TIMEOUT_S)) as connection:
        try:
            connection.request("POST", "/v1/screen", body, {"Content-Type": content_type})
            response = connection.getresponse()
            response.read()
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
        return str(response.status)
