"""Tests for `verify --url` with faulty servers, which each test starts on loopback."""

import contextlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.kpatch.helpers import run_cli

API_KEY = "sk-a-secret-of-ours"
MODELS = json.dumps({"data": [{"id": "kimi"}, {"id": "other"}]})
INFO = 'kpatch_info{fingerprint="%s",patches="a,b"} 1.0\n'
DRAFTS = 'vllm:spec_decode_num_%s_tokens_total{engine="%d"} %s\n'


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("KPATCH_API_KEY", API_KEY)


@contextlib.contextmanager
def run_server(build_response):
    """Serve on loopback. `build_response(path)` returns a status, body chunks and headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.path, self.headers["Authorization"], body))
            status, chunks, *headers = build_response(self.path)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(OSError):
                for chunk in [chunks] if isinstance(chunks, str) else chunks:
                    self.wfile.write(chunk.encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def add_models_route(build_response):
    return lambda path: (200, MODELS) if path.endswith("/v1/models") else build_response(path)


def get_usage_error(*arguments):
    result = run_cli("verify", "--json", *arguments, expect=2)
    assert result.stdout == ""
    assert API_KEY not in result.stderr
    return result.stderr


def run_url_checks(url, *options):
    result = run_cli("verify", "--url", url, "--json", *options, expect=1)
    assert API_KEY not in result.output
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def stream_slowly():
    for _ in range(100):
        time.sleep(0.05)
        yield " "


def test_reports_refused_connection():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        error = get_usage_error("--url", url.removeprefix("http://"))
        assert error.startswith(f"error: cannot connect to {url}: connection refused\n")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, "<!DOCTYPE html><title>Sign in</title>", "a gateway or a login page"),
        (502, "<html>Bad Gateway</html>", "HTTP 502: a web page"),
        (401, f"wrong key {API_KEY}", "refused the API key"),
        (500, f"{'x' * 290} {API_KEY}", "<key>"),
        (200, '{"data": []}', "did not list a model"),
        (200, "[" * 100_000, "did not list a model"),
        (200, stream_slowly, "no complete response from {url}/v1/models within 0.5 s"),
    ],
    ids=range(7),
)
def test_rejects_invalid_models_response(status, body, message):
    with run_server(lambda _: (status, body() if callable(body) else body)) as (url, _):
        assert message.format(url=url) in get_usage_error("--url", url, "--timeout=0.5")


def test_ignores_redirect_and_proxy(monkeypatch):
    with run_server(lambda _: (200, MODELS)) as (redirect_url, redirected_requests):
        monkeypatch.setenv("http_proxy", redirect_url)
        monkeypatch.setenv("no_proxy", "")
        with run_server(lambda path: (307, "", ("Location", redirect_url + path))) as (
            url,
            requests,
        ):
            assert "redirects" in get_usage_error("--url", url)
    assert requests == [("/v1/models", f"Bearer {API_KEY}", b"")]
    assert not redirected_requests


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--url", "ftp://127.0.0.1"], "not an http or https address"),
        (["--url", "http://127.0.0.1:port"], "not an http or https address"),
        (["--url", ""], "not an http or https address"),
        (["--url", f"http://me:{API_KEY}@127.0.0.1"], "a password"),
        (["--url", "ftp://127.0.0.1", "--timeout=nan"], "out of range"),
        (["--url", "ftp://127.0.0.1", "--only=a"], "--only is for an install"),
        (["--model", "kimi"], "needs --url"),
        (["--requests", "file"], "needs --url"),
        (["--url", "ftp://127.0.0.1", "--baseline=file"], "--requests, which is missing"),
        (["--url", "ftp://127.0.0.1", "--min-draft-acceptance=30"], "a share from 0 to 1"),
        (["--url", "ftp://127.0.0.1", "--min-draft-acceptance=nan"], "a share from 0 to 1"),
    ],
)
def test_rejects_invalid_options(arguments, message):
    assert message in get_usage_error(*arguments)


def test_rejects_invalid_key_without_printing_it(monkeypatch):
    monkeypatch.setenv("KPATCH_API_KEY", f"{API_KEY}\nmore")
    with run_server(lambda _: (200, MODELS)) as (url, _):
        assert "KPATCH_API_KEY contains a character" in get_usage_error("--url", url)


def test_selects_model_and_strips_v1_suffix():
    with run_server(add_models_route(lambda _: (404, ""))) as (url, requests):
        assert "Did you mean `other`?" in get_usage_error("--url", url, "--model=othr")
        run_url_checks(f"{url}/team/v1/", "--model=other")
    assert {json.loads(body)["model"] for _, _, body in requests if body} == {"other"}
    assert "/team/v1/messages" in {path for path, _, _ in requests}


@pytest.mark.parametrize(
    "body", ["{}", "[]", "null", "data: {", f"<p>{API_KEY}", f'{{"error": "{API_KEY}"}}']
)
def test_malformed_responses_fail_checks(body):
    with run_server(add_models_route(lambda _: (200, body))) as (url, _):
        assert "passed" not in {check["status"] for check in run_url_checks(url).values()}


def test_stops_requests_after_timeout():
    def build_response(path):
        return 200, INFO % "ab" if path == "/metrics" else stream_slowly()

    with run_server(add_models_route(build_response)) as (url, requests):
        checks = run_url_checks(url, "--timeout=0.5")
    assert "within 0.5 s" in checks["forced-call"]["detail"]
    assert checks["markers"]["status"] == "not run"
    assert sum(bool(body) for _, _, body in requests) == 1


def test_timeout_hint_suggests_longer_timeout():
    def build_response(path):
        return 200, INFO % "ab" if path == "/metrics" else stream_slowly()

    with run_server(add_models_route(build_response)) as (url, _):
        result = run_cli("verify", "--url", url, "--timeout=0.5", expect=1)
    assert "increase --timeout" in result.stderr


def test_reports_replica_mismatch_and_low_acceptance():
    fingerprints = iter(["ab", "cd"])
    counts = [("draft", 0, "1e+03"), ("draft", 1, "1000.0"), ("accepted", 0, "20.0")]
    drafts = "".join(DRAFTS % count for count in counts)

    def build_response(path):
        return (200, INFO % next(fingerprints) + drafts) if path == "/metrics" else (404, "")

    with run_server(add_models_route(build_response)) as (url, _):
        result = run_cli("verify", "--url", url, expect=1)
    output = " ".join(result.output.split())
    assert "the servers differ: ab, cd" in output
    assert "acceptance rate 1.0%" in output
    assert "fewer than 5.0% of the draft tokens are accepted" in output


def test_hint_depends_on_failed_check():
    info = 'kpatch_info{fingerprint="ab",inactive="c,d: pass --flag",patches="a,b"} 1.0\n'

    def build_response(path):
        return (200, info) if path == "/metrics" else (404, "")

    with run_server(add_models_route(build_response)) as (url, _):
        patched = run_cli("verify", "--url", url, expect=1)
        other = run_cli("verify", "--url", url, "--fingerprint=cd", expect=1)
    assert "not active: c,d: pass --flag" in patched.stdout
    assert "Not active there: c,d: pass --flag" in patched.stderr
    assert ("Restart it" in patched.stderr, "Restart it" in other.stderr) == (False, True)
