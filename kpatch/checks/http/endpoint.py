"""HTTP client for one server.

The API key is sent only to that host: the client uses no proxy and follows no redirect.
"""

import contextlib
import http.client
import json
import os
import re
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from kpatch.errors import KpatchError

API_KEY_VARIABLES = ("KPATCH_API_KEY", "VLLM_API_KEY")
_MAX_TIMEOUT_SECONDS = 86_400
_MAX_RESPONSE_BYTES = 64 << 20
_URL_HINT = "Pass the server's base URL, such as http://localhost:8000."
_CONNECT_FAILED = "cannot connect to"
_RESPONSE_INCOMPLETE = "no complete response from"
_TIMEOUT_MESSAGE = re.compile(
    rf"^({_RESPONSE_INCOMPLETE} \S+ within|{_CONNECT_FAILED} \S+ timed out after) ", re.MULTILINE
)


class RequestFailedError(Exception):
    """The connection failed or timed out, or the response is an error or incomplete."""


class RequestTimeoutError(RequestFailedError):
    """The request timed out, so further requests would probably time out too."""


class HttpResponse(NamedTuple):
    status: int
    text: str

    @property
    def is_html(self) -> bool:
        return self.text.lstrip().startswith("<")

    @property
    def summary(self) -> str:
        excerpt = "a web page" if self.is_html else " ".join(self.text[:300].split())
        return f"HTTP {self.status}: {excerpt}" if excerpt else f"HTTP {self.status}"


@dataclass(frozen=True)
class Endpoint:
    url: str
    timeout: float
    """The timeout for one request in seconds, from connecting to the last byte."""
    api_key: str = field(default="", repr=False)

    def send(self, path: str, body: object = None) -> HttpResponse:
        """Send a POST request with the JSON `body`, or a GET request if `body` is None."""
        return self.stream(path, body, lambda _: None)

    def stream(self, path: str, body: object, on_line: Callable[[bytes], None]) -> HttpResponse:
        """Send a request as `send` does, and pass each line to `on_line` when it arrives."""
        parts = urlsplit(self.url)
        connection_class = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        headers = {
            "Content-Type": "application/json",
            "anthropic-version": "2023-06-01",
            "X-Request-Id": create_probe_id(),
        }
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with contextlib.closing(
                connection_class(parts.netloc, timeout=self.timeout)
            ) as connection:
                self._open_connection(connection)
                with _enforce_timeout(self.timeout, connection.sock):
                    connection.request(method, quote(parts.path, safe="/%") + path, data, headers)
                    with connection.getresponse() as response:
                        text = _read_lines(response, on_line).decode(errors="replace")
        except TimeoutError:
            raise RequestTimeoutError(
                f"{_RESPONSE_INCOMPLETE} {self.url}{path} within {self.timeout:g} s"
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestFailedError(
                self.redact_api_key(f"{_RESPONSE_INCOMPLETE} {self.url}{path}: {error}")
            ) from None
        # Redact before the text is truncated, because truncation could leave a part of the key.
        return HttpResponse(
            response.status, text if response.status == 200 else self.redact_api_key(text)
        )

    def _open_connection(self, connection: http.client.HTTPConnection) -> None:
        message = f"{_CONNECT_FAILED} {self.url}"
        try:
            connection.connect()
        except TimeoutError:
            raise RequestTimeoutError(f"{message}: timed out after {self.timeout:g} s") from None
        except OSError as error:
            reason = error.strerror or str(error)
            raise RequestFailedError(f"{message}: {reason[:1].lower()}{reason[1:]}") from None

    def redact_api_key(self, text: str) -> str:
        """Return `text` without the API key, which a server may echo in its response."""
        for encoded in (self.api_key, json.dumps(self.api_key)[1:-1]) if self.api_key else ():
            text = text.replace(encoded, "<key>")
        return text


def create_probe_id() -> str:
    """Return a request id for which the server counts no repair and saves no incident."""
    return f"kpatch-probe-{uuid.uuid4().hex}"


def _read_lines(response: http.client.HTTPResponse, on_line: Callable[[bytes], None]) -> bytearray:
    data = bytearray()
    while len(data) < _MAX_RESPONSE_BYTES and (
        line := response.readline(_MAX_RESPONSE_BYTES - len(data))
    ):
        on_line(line)
        data += line
    return data


def has_timeout(text: str) -> bool:
    """Return whether `text` contains the message of a `RequestTimeoutError`."""
    return _TIMEOUT_MESSAGE.search(text) is not None


def has_request_failure(text: str) -> bool:
    """Return whether `text` contains the message of a `RequestFailedError`."""
    return _CONNECT_FAILED in text or _RESPONSE_INCOMPLETE in text


def create_endpoint(url: str, timeout: float) -> Endpoint:
    """Validate `--url` and `--timeout`, and read the API key from the environment."""
    if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise KpatchError(
            f"--timeout {timeout:g} is out of range.",
            hint=f"Pass more than 0 and at most {_MAX_TIMEOUT_SECONDS} seconds.",
        )
    address = url.strip()
    try:
        parts = urlsplit(address if "://" in address else f"http://{address}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    # The messages omit the URL, because it may contain a secret.
    if not is_valid:
        raise KpatchError("--url is not an http or https address.", hint=_URL_HINT)
    if "@" in parts.netloc or parts.query:
        raise KpatchError(
            "--url contains a user name, a password or a query.",
            hint=f"{_URL_HINT} Set the API key in {API_KEY_VARIABLES[0]}.",
        )
    path = re.sub(r"(/v1(/(models|chat/completions|responses|messages))?)?/*$", "", parts.path)
    return Endpoint(f"{parts.scheme}://{parts.netloc}{path}", timeout, _read_api_key())


def _read_api_key() -> str:
    for variable in API_KEY_VARIABLES:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise KpatchError(
                    f"{variable} contains a character that is not valid in an HTTP header.",
                    hint="Set it to only the key, on one line.",
                )
            return key
    return ""


@contextlib.contextmanager
def _enforce_timeout(timeout: float, connection: socket.socket) -> Iterator[None]:
    """Shut `connection` down after `timeout` seconds, and raise `TimeoutError`.

    A socket's timeout restarts with each received byte, so it does not limit a slow response.
    """
    timed_out = threading.Event()

    def shut_down_socket() -> None:
        timed_out.set()
        with contextlib.suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(timeout, shut_down_socket)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timed_out.is_set():
            raise TimeoutError
