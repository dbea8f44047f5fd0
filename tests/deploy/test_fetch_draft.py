"""Test deploy/fetch_draft.py with the real huggingface_hub and a fake server on loopback."""

import contextlib
import fnmatch
import hashlib
import http.server
import json
import re
import runpy
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest

from kpatch.testing import fetch_release
from tests.deploy.helpers import get_default_release, run_command
from tests.support import REPOSITORY, get_vllm_python

SCRIPT = REPOSITORY / "deploy/fetch_draft.py"
COMMIT = "0" * 40


@contextlib.contextmanager
def serve_repository(paths):
    """Serve a repository in which each file contains its own path, and yield the URL."""

    class HubHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            url_path = unquote(urlsplit(self.path).path)
            if "/resolve/" in url_path:
                body = url_path.partition(f"/resolve/{COMMIT}/")[2]
            elif "/tree/" in url_path:
                entries = [{"path": path, "size": len(path), "oid": COMMIT} for path in paths]
                body = json.dumps([entry | {"type": "file"} for entry in entries])
            else:
                siblings = [{"rfilename": path} for path in paths]
                body = json.dumps({"id": "team/draft", "sha": COMMIT, "siblings": siblings})
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD().encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{hub.server_port}"
        finally:
            hub.shutdown()


def fetch_draft(paths, models_directory):
    python = get_vllm_python(get_default_release())
    with serve_repository(paths) as url:
        env = {"HF_ENDPOINT": url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        command = python, SCRIPT, "team/draft", "main", models_directory
        return run_command(*command, env=env, check=False)


@pytest.mark.parametrize(
    ("required_paths", "unused_paths"),
    [
        (["model.safetensors", "mask_embedding.pt", "dflash.py"], ["pytorch_model.bin", "a.pt"]),
        (["model.safetensors.index.json", "tensors/1.safetensors"], ["pytorch_model.bin"]),
        (["pytorch_model.bin", "mask_embedding.pt"], ["training_args.bin", "a.pt", "a.onnx"]),
        (["model.pt"], ["training_args.bin", "optimizer.pt"]),
    ],
)
def test_downloads_what_vllm_reads(required_paths, unused_paths, tmp_path):
    expected = ["config.json", *required_paths]
    process = fetch_draft(expected + unused_paths, tmp_path)
    assert process.returncode == 0, process.stderr
    directory = tmp_path / "draft"
    files = [path for path in directory.rglob("*") if path.is_file()]
    contents = {str(path.relative_to(directory)): path.read_text() for path in files}
    assert contents == {path: path for path in expected}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["config.json", "mask_embedding.pt", "training_args.bin"], "has no weights"),
        (["model.safetensors"], "has no config.json"),
    ],
)
def test_rejects_incomplete_repository(paths, message, tmp_path):
    process = fetch_draft(paths, tmp_path)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_patterns_match_file_names_in_vllm():
    """Fail if a release of vLLM reads a new kind of file for a draft model."""
    root = fetch_release(get_default_release()) / "vllm"
    file_names = {
        name
        for path in root.rglob("*.py")
        if re.search("dflash|dspark|eagle|medusa|spec_decode|speculat", str(path.relative_to(root)))
        for name in re.findall(r'"([\w/-]+\.(?:pth?|bin|np[yz]|pkl|json|ya?ml))"', path.read_text())
    }
    assert "mask_embedding.pt" in file_names
    for pattern in runpy.run_path(str(SCRIPT))["FILE_PATTERNS"]:
        file_names -= set(fnmatch.filter(file_names, pattern))
    assert file_names == set()


@pytest.mark.parametrize("draft", ["none", ""])
def test_draft_is_optional(draft, tmp_path):
    run_command(sys.executable, SCRIPT, draft, "main", tmp_path)
    assert not list(tmp_path.iterdir())
