"""Start the server, send it HTTP requests on the loopback interface, and stop it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

from kpatch.patches.kimi.checks.harness import asgi_client, k3_builders
from kpatch.patches.kimi.checks.harness.api_conversion import REQUEST_CONVERTERS
from kpatch.patches.kimi.checks.harness.builders import build_user_message, expand_markers
from tests.support import build_vllm_environment, get_warm_python_command

PACKAGE_DIRECTORY = Path(__file__).parent
PARSERS = ("--tool-call-parser=kimi_k2", "--reasoning-parser=kimi_k2", "--enable-auto-tool-choice")
_TIMEOUT_SECONDS = 600
_ENTRY_POINTS = """
[vllm.platform_plugins]
scripted = scripted_entry:get_platform_class
[vllm.general_plugins]
scripted = scripted_entry:register_model
"""
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class HttpStatusError(AssertionError):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text[:600]}")
        self.status, self.text = status, text


class RealEngine:
    """Serves the vLLM tree at `root` as the model `kimi`, and passes `flags` to `vllm serve`.

    `slow` selects a Python tokenizer, which is the kind that Kimi has. `tokenizer` is a directory
    with Moonshot's tokenizer, which replaces the small test tokenizer. With `writes_cache`, the
    worker calls vLLM's MLA cache op on the scheduler's slots and compares the bytes, which needs
    `cache-kernels` built for `host`. `k3` serves Kimi-K3 instead of K2.
    """

    def __init__(
        self,
        version,
        root,
        *flags,
        drafts=0,
        slow=False,
        tokenizer=None,
        parsers=PARSERS,
        k3=False,
        api_key=None,
        writes_cache=False,
        env=None,
    ):
        self.version = tuple(map(int, version.split(".")))
        self._api_key = api_key
        self._state_directory = state_directory = Path(tempfile.mkdtemp(prefix="kpatch-engine-"))
        (state_directory / "scripts").mkdir()
        dist_info = state_directory / "scripted-0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 0\n")
        (dist_info / "entry_points.txt").write_text(_ENTRY_POINTS)
        with socket.create_server(("127.0.0.1", 0)) as free_socket:
            port = free_socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        if k3:
            parsers = [
                *(flag.replace("kimi_k2", "kimi_k3") for flag in parsers),
                *k3_builders.FLAGS,
            ]
        flags = [f"--port={port}", *parsers, *flags, *([f"--api-key={api_key}"] if api_key else [])]
        if drafts:  # only the count is used, because the worker generates the drafts
            method = {"method": "ngram_gpu", "prompt_lookup_max": 3}
            config = json.dumps({**method, "num_speculative_tokens": drafts})
            flags += ["--speculative-config", config]
        model_options = {
            "slow": slow,
            "k3": k3,
            "tokenizer": tokenizer and os.path.abspath(tokenizer),
        }
        environment = {
            **{k: v for k, v in build_vllm_environment(root).items() if k != "KPATCH_STRICT_TOOLS"},
            "PYTHONPATH": os.pathsep.join(
                map(
                    str,
                    (root, PACKAGE_DIRECTORY / "plugin", PACKAGE_DIRECTORY.parent, state_directory),
                )
            ),
            "SCRIPTED_STATE": str(state_directory),
            "SCRIPTED_WRITES_CACHE": "1" if writes_cache else "",
            "VLLM_CACHE_ROOT": f"{state_directory}/cache",
            "HF_MODULES_CACHE": f"{state_directory}/modules",
            "VLLM_LOGGING_LEVEL": "WARNING",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
            "GLOO_SOCKET_IFNAME": "lo",
            **(env or {}),
        }
        with (state_directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [
                    *get_warm_python_command(version),
                    PACKAGE_DIRECTORY / "plugin/scripted_serve.py",
                    json.dumps(model_options),
                    *flags,
                ],
                env=environment,
                cwd=state_directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        try:
            while not self.is_healthy:
                assert self._process.poll() is None, f"vllm serve exited:\n{self.log[-6000:]}"
                assert time.monotonic() < deadline, f"start-up timed out:\n{self.log[-6000:]}"
                time.sleep(0.3)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._state_directory, ignore_errors=True)

    @property
    def log(self):
        return (self._state_directory / "log").read_text(errors="replace")

    @property
    def is_healthy(self):
        try:
            with self.open_url("/health"):
                return True
        except (OSError, HttpStatusError):
            return False

    @property
    def pids(self):
        """The process ids of the API server and of the engine."""
        return int((self._state_directory / "api.pid").read_text()), int(
            (self._state_directory / "engine.pid").read_text()
        )

    @property
    def engine_cpu_seconds(self):
        """The CPU time of all threads in the engine process, which includes the worker."""
        pid = self.pids[1]
        return time.clock_gettime(~pid << 3 | 2)  # Linux's id for the CPU clock of a process

    def get_metric(self, name):
        """Return the sum of the metric `vllm:<name>` over all labels."""
        with self.open_url("/metrics") as response:
            lines = response.read().decode()
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", lines, re.MULTILINE)))

    def store_script(self, output, **script_options):
        """Store a script that generates `output`, and return the prompt text that selects it.

        For n > 1, `output` is a list. `script_options` has fields of `Script` in
        plugin/scripted_model.py.
        """
        texts = [expand_markers(text) for text in ([output] if isinstance(output, str) else output)]
        name = uuid.uuid4().hex[:12]
        (self._state_directory / "scripts" / name).write_text(
            json.dumps({"texts": texts, **script_options})
        )
        return f"script-{name}"

    @contextlib.contextmanager
    def inject_faults(self, **faults):
        """Set `faults`, which are fields of `Faults` in plugin/scripted_model.py."""
        path = self._state_directory / "faults.json"
        path.write_text(json.dumps(faults))
        try:
            yield
        finally:
            path.unlink()

    def open_url(self, path, body=None):
        """Send a POST, or a GET if there is no `body`, and return the open HTTP response."""
        headers = {"content-type": "application/json"}
        if self._api_key:
            headers["authorization"] = f"Bearer {self._api_key}"
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers
        )
        try:
            return _OPENER.open(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            with error:
                raise HttpStatusError(error.code, error.read().decode()) from None

    def start_request(
        self, output, *, api="chat", script_options=None, messages=(), api_fields=None, **request
    ):
        """Send a chat-format request through `api`, and return the open HTTP response.

        A user message that selects the script for `output` is appended to `messages`.
        `api_fields` has fields by API name, which are added after the conversion to that API.
        """
        messages = [
            *messages,
            build_user_message(self.store_script(output, **(script_options or {}))),
        ]
        body = REQUEST_CONVERTERS[api]({"messages": messages, "max_tokens": 300, **request})
        body |= (api_fields or {}).get(api, {})
        return self.open_url(asgi_client.PATHS[api], {"model": "kimi", **body})

    def send_request(self, output, *, api="chat", stream=False, **options):
        """Send a request, and return the complete response converted to the chat format."""
        with self.start_request(output, api=api, stream=stream, **options) as response:
            text = response.read().decode()
        body = (
            asgi_client.assemble_response(api, asgi_client.parse_events(text))
            if stream
            else json.loads(text)
        )
        return asgi_client.normalize_response(api, body)
