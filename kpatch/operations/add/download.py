"""Parse the SOURCE argument of `kpatch add`, and read or download the diff."""

from __future__ import annotations

import os
import queue
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from kpatch.diffs.parser import MAX_MEGABYTES, read_diff_bytes
from kpatch.errors import KpatchError

_PULL_REQUESTS_URL = "https://github.com/vllm-project/vllm/pull"
_MAX_BYTES = MAX_MEGABYTES << 20
_RETRY_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_MIN_RETRY_SECONDS = 1
_SOURCE_HINT = "Pass a pull request number, the http or https URL of a diff, or a file path."
_DOWNLOAD_HINT = "Nothing was saved. Check the URL, or download the diff and add that file."


class DiffSource(NamedTuple):
    label: str
    """The source for display: one line, without the query string, which may contain a token."""
    name: str
    """The default patch name."""
    location: str | Path

    def read_bytes(self, timeout_seconds: float, progress: Callable[[str], None]) -> bytes:
        if isinstance(self.location, Path):
            return read_diff_bytes(self.location)
        try:
            return _download_with_retries(timeout_seconds, self.location, progress)
        except HTTPError as error:
            error_message = f"the server returned HTTP {error.code}"
        except URLError as error:
            error_message = str(error.reason)
        except (OSError, ValueError, OverflowError, HTTPException) as error:
            error_message = str(error)
        raise KpatchError(f"Cannot download {self.label}: {error_message}.", hint=_DOWNLOAD_HINT)


def parse_source(source: str) -> DiffSource:
    """Parse `source`, which is a pull request number, a URL or a file path."""
    pull_requests_url = (os.environ.get("KPATCH_PULL_REQUESTS") or _PULL_REQUESTS_URL).rstrip("/")
    if number_match := re.fullmatch(r"#?([0-9]+)", source):
        source = f"{pull_requests_url}/{number_match[1]}"
    elif "://" not in source:
        if not os.path.exists(source):
            raise KpatchError(f"The file {source} does not exist.", hint=_SOURCE_HINT)
        return DiffSource(
            source if source.isprintable() else ascii(source),
            _derive_patch_name(source),
            Path(source),
        )
    try:
        url = urlsplit(source.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    # The message omits the URL, because the URL may contain a secret.
    if not is_valid or "@" in url.netloc:
        raise KpatchError(
            "SOURCE is not an http or https URL, or it contains credentials.", hint=_SOURCE_HINT
        )
    path, query = (quote(os.fsencode(part), safe="/%:@+,;=&?") for part in (url.path, url.query))
    url = url._replace(path=path, query=query, fragment="")
    label = url._replace(query="").geturl()
    pull_url_pattern = rf"{re.escape(pull_requests_url)}|https://github\.com/[^/]+/[^/]+/pull"
    if page_match := re.fullmatch(rf"((?:{pull_url_pattern})/(\d+))(/files|/changes)?/?", label):
        return DiffSource(page_match[1], f"pr-{page_match[2]}", f"{page_match[1]}.diff")
    number_match = re.search(r"/pull/(\d+)\.(diff|patch)$", url.path)
    return DiffSource(
        label,
        f"pr-{number_match[1]}" if number_match else _derive_patch_name(unquote(url.path)),
        url.geturl(),
    )


def _derive_patch_name(path: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", Path(path).stem).strip("-._+")


def _download_with_retries(
    timeout_seconds: float, url: str, progress: Callable[[str], None]
) -> bytes:
    """Download `url`, and obey `Retry-After` while the wait ends within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return _download_with_timeout(max(deadline - time.monotonic(), 0), url)
        except queue.Empty:
            raise TimeoutError(f"timed out after {timeout_seconds:g} s (--timeout)") from None
        except HTTPError as error:
            error.close()
            delay = _parse_retry_delay(error)
            if delay is None:
                raise
            message = f"HTTP {error.code}, and asks to retry in {delay:.0f} s"
            if time.monotonic() + delay >= deadline:
                raise TimeoutError(
                    f"the server returned {message}, after --timeout {timeout_seconds:g} expires"
                ) from None
        progress(f"The server returned {message}")
        time.sleep(delay)


def _parse_retry_delay(error: HTTPError) -> float | None:
    """Return the seconds to wait for `Retry-After`, which is a number or a date, or None."""
    if error.code not in _RETRY_STATUSES:
        return None
    value = error.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return max(float(value), _MIN_RETRY_SECONDS)
    if (retry_date := parsedate_tz(value)) is None:
        return None
    # Prefer the server's clock, which may differ from ours.
    response_date = parsedate_tz(error.headers.get("Date", ""))
    now = mktime_tz(response_date) if response_date else time.time()
    return max(mktime_tz(retry_date) - now, _MIN_RETRY_SECONDS)


def _download_with_timeout(timeout_seconds: float, url: str) -> bytes:
    """Download `url` in a thread, and raise `queue.Empty` after `timeout_seconds` in total.

    A socket timeout restarts with every byte received, and does not cover the DNS lookup.
    """
    results: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

    def run_download() -> None:
        try:
            results.put(_download_diff(url))
        except Exception as error:
            results.put(error)

    threading.Thread(target=run_download, daemon=True).start()
    result = results.get(timeout=timeout_seconds)
    if isinstance(result, Exception):
        raise result
    return result


def _download_diff(url: str) -> bytes:
    with urllib.request.build_opener(_NoDowngradeRedirectHandler).open(url) as response:
        if response.headers.get_content_type() in ("text/html", "application/xhtml+xml"):
            raise ValueError("the response is a web page (HTML), not a diff")
        content_length = response.length or 0
        data: bytes = response.read(_MAX_BYTES + 1) if content_length <= _MAX_BYTES else b""
    if max(content_length, len(data)) > _MAX_BYTES:
        raise ValueError(f"the response is over the size limit of {MAX_MEGABYTES} MB for a diff")
    # A truncated response may be a valid diff that lacks its last files.
    if len(data) < content_length:
        raise ValueError(f"the response was truncated after {len(data)} of {content_length} bytes")
    return data


class _NoDowngradeRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Rejects redirects from https to other schemes, because the diff is code for a server."""

    def redirect_request(self, req: urllib.request.Request, *arguments: Any) -> Any:
        if (scheme := urlsplit(arguments[-1]).scheme) not in ("https", req.type):
            raise ValueError(f"the server redirects from {req.type} to {scheme}")
        return super().redirect_request(req, *arguments)
