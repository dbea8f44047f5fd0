"""Fixtures for planning diffs to csrc/ with no compiler and no real vLLM."""

import os
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.kpatch.native_planning.fixture import NativeFixture


@pytest.fixture
def indexed(tmp_path, monkeypatch):
    """A `NativeFixture` with an empty cache, whose sources come from a loopback index."""
    index_directory, requested_paths = tmp_path / "index", []

    class IndexHandler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=index_directory)

        def log_message(self, *arguments):
            requested_paths.append(self.path)

    with HTTPServer(("127.0.0.1", 0), IndexHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("KPATCH_CACHE", str(tmp_path / "cache"))
        for detector in ("_detect_amd_gpus", "_detect_nvidia_gpus"):
            monkeypatch.setattr(f"kpatch.environment.architectures.{detector}", list)
        fixture = NativeFixture(tmp_path, index_directory, requested_paths)
        monkeypatch.setattr("kpatch.native.build.build_library", fixture.build_library)
        yield fixture
        server.shutdown()


@pytest.fixture
def native(indexed, monkeypatch):
    """The same, but downloads read the index's files directly, because pip takes a second."""

    def read_sdist(name, version, directory):
        indexed.requested_paths.append(version)
        return indexed.root / f"index/vllm/{name}-{version}.tar.gz"

    monkeypatch.setattr("kpatch.native.sources.download_sdist", read_sdist)
    return indexed
