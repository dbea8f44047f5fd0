"""Tests for `kpatch add`, with diffs from files and from a loopback HTTP server."""

import http.server
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from kpatch.diffs.parser import MAX_MEGABYTES
from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.helpers import get_patch_states, run_cli, run_cli_json, snapshot_directory
from tests.kpatch.stacks.rebase_fixture import (
    COUNTER_PATH,
    apply_conflicting_edit,
    apply_distant_edit,
    apply_fix,
    apply_nearby_edit,
    make_git_diff,
    read_release_file,
    replace_once,
    write_file,
)
from tests.kpatch.stacks.test_rebase import MAIL_TEMPLATE, apply_dependent_edit
from tests.support import copy_release


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """An HTTP server. `pages` maps a path to a body, or to a function that sends the response."""
    pages, stop_event = {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path)
            with suppress(ConnectionError):
                if page is None:
                    self.send_error(404)
                elif callable(page):
                    page(self, stop_event)
                else:
                    self.send_body(page.encode(), **{"Content-Length": len(page.encode())})

        def log_message(self, *arguments):
            pass

        def send_body(self, body, status=200, **headers):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{http_server.server_port}"
        monkeypatch.setenv("KPATCH_PULL_REQUESTS", f"{url}/vllm/pull")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(url=url, pages=pages)
        stop_event.set()
        http_server.shutdown()


DIFF = make_git_diff(
    COUNTER_PATH, read_release_file(COUNTER_PATH), apply_fix(read_release_file(COUNTER_PATH))
)


def build_options(rebase_fixture):
    return ["--path", rebase_fixture.new, "--patches", rebase_fixture.patches, "--no-builtin"]


def run_add(rebase_fixture, text, *arguments, expect=0):
    write_file(rebase_fixture.root, "new.diff", text)
    return run_cli_json(
        "add",
        rebase_fixture.root / "new.diff",
        *build_options(rebase_fixture),
        *arguments,
        expect=expect,
    )["added"]


def run_failing_add(rebase_fixture, *arguments, expect=2):
    before = snapshot_directory(rebase_fixture.root)
    stderr_text = run_cli("add", *arguments, *build_options(rebase_fixture), expect=expect).stderr
    assert snapshot_directory(rebase_fixture.root) == before
    return stderr_text


@pytest.mark.parametrize(
    ("source", "name", "expected_path"),
    [
        ("123", "pr-123", "/vllm/pull/123"),
        ("#123", "pr-123", "/vllm/pull/123"),
        ("URL/vllm/pull/123/files#top", "pr-123", "/vllm/pull/123"),
        ("URL/vllm/pull/123.diff", "pr-123", "/vllm/pull/123.diff"),
        ("URL/raw/my fix.patch?token=secret", "my-fix", "/raw/my%20fix.patch"),
    ],
)
def test_adds_diff_from_url(rebase_fixture, server, source, name, expected_path):
    server.pages["/vllm/pull/123.diff"] = lambda handler, _: handler.send_body(
        b"", 302, Location="/there"
    )
    server.pages["/there"] = server.pages["/raw/my%20fix.patch?token=secret"] = DIFF
    rebase_fixture.patches.rmdir()
    stock = snapshot_directory(rebase_fixture.new)
    result = run_cli("add", source.replace("URL", server.url), *build_options(rebase_fixture))
    assert "secret" not in result.output
    assert rebase_fixture.read_diffs() == {
        f"{name}.patch": f"Source: {server.url}{expected_path}\n\n{DIFF}".encode()
    }
    assert (
        run_cli_json("explain", name, "--patches", rebase_fixture.patches)["upstream"]
        == server.url + expected_path
    )
    assert snapshot_directory(rebase_fixture.new) == stock
    assert rebase_fixture.apply_and_read() == apply_fix(rebase_fixture.counter_source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_added_mail_works_with_git_am(rebase_fixture, encoding):
    mail = MAIL_TEMPLATE.format(n=1, title="Fix", diff=DIFF).replace("\n", "\r\n")
    added = run_add(rebase_fixture, mail.encode(encoding), "--name", "mine.patch")
    assert (added["id"], added["status"]) == ("mine", "pending")
    assert (
        f"\nSource: {rebase_fixture.root}/new.diff\n".encode()
        in rebase_fixture.read_diffs()["mine.patch"]
    )
    for step in (["init"], ["add", "."], ["commit", "-m", "Stock"], ["am", added["path"]]):
        run_git(rebase_fixture.new, *step)
    assert (rebase_fixture.new / COUNTER_PATH).read_text() == apply_fix(
        rebase_fixture.counter_source
    )


def test_file_name_cannot_inject_header(rebase_fixture):
    write_file(rebase_fixture.root, "x\nRequires: kimi-parsers\n.diff", DIFF)
    run_cli(
        "add",
        rebase_fixture.root / "x\nRequires: kimi-parsers\n.diff",
        *build_options(rebase_fixture),
        "--name",
        "x",
    )
    assert run_cli_json("explain", "x", "--patches", rebase_fixture.patches)["requires"] == []


def send_slow_body(handler, stop_event):
    handler.send_body(b"")
    while not stop_event.wait(0.02):
        handler.wfile.write(b" ")


def send_endless_body(handler, stop_event):
    handler.send_body(b"")
    while not stop_event.is_set():
        handler.wfile.write(b" " * 65536)


INVALID_RESPONSES = {
    "missing": (None, "HTTP 404"),
    "empty": ("", "is empty"),
    "page": (f"<!DOCTYPE html>\n{DIFF}", "web page"),
    "page-by-type": (
        lambda handler, _: handler.send_body(DIFF.encode(), **{"Content-Type": "text/html"}),
        "web page",
    ),
    "prose": ("Not Found", "no unified diff"),
    "truncated": (
        lambda handler, _: handler.send_body(DIFF.encode(), **{"Content-Length": 9999}),
        "was truncated",
    ),
    "truncated-chunks": (
        lambda handler, _: handler.send_body(b"ff\r\nx", **{"Transfer-Encoding": "chunked"}),
        "Cannot",
    ),
    "large": (
        lambda handler, _: handler.send_body(b"", **{"Content-Length": MAX_MEGABYTES << 21}),
        "size limit",
    ),
    "endless": (send_endless_body, "size limit"),
    "slow": (send_slow_body, "timed out after 0.2 s"),
    "loop": (lambda handler, _: handler.send_body(b"", 302, Location=handler.path), "HTTP 302"),
    "ftp": (
        lambda handler, _: handler.send_body(
            b"", 302, Location=f"ftp://{handler.headers['Host']}/"
        ),
        "to ftp",
    ),
}


@pytest.mark.parametrize("kind", INVALID_RESPONSES)
def test_invalid_response_saves_nothing(rebase_fixture, server, kind):
    server.pages["/vllm/pull/7.diff"], expected_message = INVALID_RESPONSES[kind]
    assert expected_message in run_failing_add(
        rebase_fixture, "7", *(["--timeout", "0.2"] if kind == "slow" else [])
    )


def test_invalid_arguments_save_nothing(rebase_fixture, server):
    write_file(rebase_fixture.root, "new.diff", DIFF)
    file = rebase_fixture.root / "new.diff"
    assert "does not exist" in run_failing_add(rebase_fixture, rebase_fixture.root / "gone.diff")
    assert "not a regular file" in run_failing_add(rebase_fixture, rebase_fixture.old)
    assert "not an http" in run_failing_add(rebase_fixture, f"file://{file}")
    assert "hunter2" not in run_failing_add(
        rebase_fixture, server.url.replace("//", "//me:hunter2@")
    )
    assert "out of range" in run_failing_add(rebase_fixture, file, "--timeout", "nan")
    for name in ("../up", "_hidden", "", "x" * 300):
        assert "is not a valid patch name" in run_failing_add(rebase_fixture, file, "--name", name)
    write_file(rebase_fixture.root, "new.diff", DIFF + make_git_diff("setup.py", "a\n", "b\n"))
    assert "--allow-partial" in run_failing_add(rebase_fixture, file)
    write_file(rebase_fixture.root, "new.diff", f"Requires: no-such\n{DIFF}")
    assert "no patch `no-such`" in run_failing_add(rebase_fixture, file)


@pytest.mark.parametrize("existing_name", ["new.patch", "new.diff", "new.toml"])
def test_rejects_duplicate_name(rebase_fixture, existing_name):
    write_file(rebase_fixture.patches, existing_name, "Mine.")
    write_file(rebase_fixture.root, "new.diff", DIFF)
    assert "such as `new-2`" in run_failing_add(rebase_fixture, rebase_fixture.root / "new.diff")
    assert "already" in run_failing_add(
        rebase_fixture, rebase_fixture.root / "new.diff", "--name", "kimi-parsers"
    )


def test_plans_diff_in_stack_order(rebase_fixture):
    rebase_fixture.create_diff("m-fix", apply_fix)
    rebase_fixture.create_diff(
        "broken-before",
        lambda text: replace_once(text, "int(num)", "1"),
        base_edit=apply_conflicting_edit,
    )
    write_file(
        rebase_fixture.root,
        "new.diff",
        make_git_diff(
            COUNTER_PATH,
            rebase_fixture.counter_source,
            apply_nearby_edit(rebase_fixture.counter_source),
        ),
    )
    stderr_text = run_failing_add(
        rebase_fixture, rebase_fixture.root / "new.diff", "--name", "a", expect=1
    )
    assert "m-fix would drift" in stderr_text
    assert "broken-before" not in stderr_text
    dependent_diff = make_git_diff(
        COUNTER_PATH,
        apply_fix(rebase_fixture.counter_source),
        apply_dependent_edit(apply_fix(rebase_fixture.counter_source)),
    )
    assert run_add(rebase_fixture, dependent_diff)["status"] == "pending"


def test_rebases_only_added_diff(rebase_fixture):
    rebase_fixture.edit_upstream(apply_nearby_edit)
    other = rebase_fixture.create_diff(
        "a-far", apply_distant_edit, base_edit=apply_nearby_edit
    ).read_bytes()
    added = run_add(rebase_fixture, DIFF, "--base", rebase_fixture.old)
    assert (added["status"], added["reason"]) == ("pending", "rebased from 0.27.1")
    assert sorted(path.name for path in rebase_fixture.patches.iterdir()) == [
        "a-far.patch",
        "new.patch",
    ]
    assert rebase_fixture.read_diffs()["a-far.patch"] == other
    assert rebase_fixture.read_diffs()["new.patch"].startswith(b"Source: ")
    assert rebase_fixture.apply_and_read() == apply_fix(
        apply_distant_edit(apply_nearby_edit(rebase_fixture.counter_source))
    )


def test_merges_over_diff_that_changed_context(rebase_fixture):
    rebase_fixture.create_diff("a-near", apply_nearby_edit)
    assert run_add(rebase_fixture, DIFF)["reason"] == "rebased from 0.28.0"
    assert rebase_fixture.apply_and_read() == apply_fix(
        apply_nearby_edit(rebase_fixture.counter_source)
    )


def test_detects_already_applied_change(rebase_fixture):
    rebase_fixture.create_diff("a-same", apply_fix)
    assert "both make the same change" in run_add(rebase_fixture, DIFF, expect=1)["reason"]
    assert list(rebase_fixture.read_diffs()) == ["a-same.patch"]
    (rebase_fixture.patches / "a-same.patch").unlink()
    rebase_fixture.edit_upstream(lambda text: apply_fix(apply_nearby_edit(text)))
    assert run_add(rebase_fixture, DIFF, "--base", rebase_fixture.old)["status"] == "upstream"
    assert get_patch_states(*build_options(rebase_fixture)) == {"new": "upstream"}


def test_rejects_diff_without_matching_release(rebase_fixture):
    write_file(
        rebase_fixture.root,
        "new.diff",
        make_git_diff(
            COUNTER_PATH,
            apply_conflicting_edit(rebase_fixture.counter_source),
            apply_fix(rebase_fixture.counter_source),
        ),
    )
    assert "applies to none of" in run_failing_add(
        rebase_fixture, rebase_fixture.root / "new.diff", "--base", rebase_fixture.old, expect=1
    )


@pytest.mark.parametrize("final_option", ["--continue", "--abort"])
def test_conflicting_diff_is_unsaved_until_resolved(rebase_fixture, final_option):
    rebase_fixture.edit_upstream(apply_conflicting_edit)
    rebase_fixture.create_diff("a-far", apply_distant_edit)
    added = run_add(rebase_fixture, DIFF, "--base", rebase_fixture.old, expect=1)
    assert (added["status"], added["path"]) == ("drift", None)
    assert rebase_fixture.apply_and_read() == apply_distant_edit(
        apply_conflicting_edit(rebase_fixture.counter_source)
    )
    assert "in progress" in run_failing_add(rebase_fixture, rebase_fixture.root / "new.diff")
    resolution = replace_once(
        apply_distant_edit(apply_conflicting_edit(rebase_fixture.counter_source)),
        "int(num)",
        "abs(int(num))",
    )
    rebase_fixture.get_conflict_path("new").write_text(resolution)
    run_cli("rebase", final_option, "--patches", rebase_fixture.patches)
    assert not (rebase_fixture.patches / ".kpatch-rebase").exists()
    assert rebase_fixture.apply_and_read() == (
        resolution
        if final_option == "--continue"
        else apply_distant_edit(apply_conflicting_edit(rebase_fixture.counter_source))
    )


@pytest.mark.long
def test_finds_base_among_real_releases(tmp_path, server):
    path = "vllm/v1/core/sched/scheduler.py"
    old, new = read_release_file(path, "0.35.0"), read_release_file(path, "0.36.0")
    lines = old.splitlines(True)
    # Find a line that is unique in both releases, two lines above a line that upstream changed.
    line = next(
        line
        for line, next_line, changed in zip(lines, lines[1:], lines[2:], strict=False)
        if changed not in new
        and old.count(line) == new.count(line + next_line) == new.count(line) == 1
    )
    edited_line = f"{line[:-1]}  # Ours.\n"
    server.pages["/vllm/pull/9.diff"] = make_git_diff(
        path, old, replace_once(old, line, edited_line)
    )
    site = copy_release("0.36.0", tmp_path / "site")
    selection = ["--path", site, "--patches", tmp_path / "fixes", "--no-builtin"]
    added = run_cli_json("add", "9", *selection)["added"]
    assert added["reason"] == "rebased from 0.35.0"
    subprocess.run(["git", "apply", "--check", added["path"]], cwd=site, check=True)
    run_cli("apply", *selection)
    assert (site / path).read_text() == replace_once(new, line, edited_line)


def serve_rate_limit(server, retry_after, **headers):
    """Answer the first request for pull request 1 with 429, and later ones with the diff."""

    def send_response(handler, _):
        server.pages["/vllm/pull/1.diff"] = DIFF
        handler.send_response_only(429)
        for name, value in {"Retry-After": retry_after, **headers}.items():
            handler.send_header(name, value)
        handler.end_headers()

    server.pages["/vllm/pull/1.diff"] = send_response


@pytest.mark.parametrize(
    ("retry_after", "expected_delay"), [("7", 7), ("0", 1), ("Wed, 21 Oct 2015 07:28:09 GMT", 9)]
)
def test_obeys_retry_after(rebase_fixture, server, monkeypatch, retry_after, expected_delay):
    delays = []
    monkeypatch.setattr("kpatch.operations.add.download.time.sleep", delays.append)
    serve_rate_limit(server, retry_after, Date="Wed, 21 Oct 2015 07:28:00 GMT")
    assert run_cli_json("add", "1", *build_options(rebase_fixture))["added"]["status"] == "pending"
    assert delays == [expected_delay]


@pytest.mark.parametrize(
    ("retry_after", "expected_message"),
    [
        ("61", "retry in 61 s, after --timeout 60 expires"),
        ("Fri, 01 Jan 2100 00:00:00 GMT", "after --timeout 60 expires"),
        ("soon", "HTTP 429."),
    ],
)
def test_does_not_wait_beyond_timeout(rebase_fixture, server, retry_after, expected_message):
    serve_rate_limit(server, retry_after)
    assert expected_message in run_failing_add(rebase_fixture, "1")


def test_prints_one_failed_hunk_per_line(rebase_fixture):
    hunks = "".join(f"@@ -{n},2 +{n},2 @@\n a = {n}; b\n-c\n+d\n" for n in (1, 20, 40))
    write_file(
        rebase_fixture.root, "new.diff", f"--- a/{COUNTER_PATH}\n+++ b/{COUNTER_PATH}\n{hunks}"
    )
    arguments = [rebase_fixture.root / "new.diff", "--base", rebase_fixture.old]
    lines = run_failing_add(rebase_fixture, *arguments, expect=1).splitlines()
    assert [line.count("does not apply") for line in lines if "new.patch:" in line] == [1, 1, 1]
