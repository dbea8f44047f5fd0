"""A real vLLM server in a subprocess, and the builders that tests use to script its output."""

import json
import subprocess
from pathlib import Path

from kpatch.patches.kimi.checks.harness.builders import (
    ALL_TOKENS,
    APIS,
    build_expected_response,
    build_user_message,
    expand_markers,
)
from tests.support import build_vllm_environment, get_warm_python_command

__all__ = ["ALL_TOKENS", "APIS", "build_expected_response", "build_user_message", "expand_markers"]

HARNESS_DIRECTORY = Path(__file__).parent
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("get_weather", "get_time", "write", "fs.read_file", "web-search")
]


class Server:
    """A proxy for worker.py, which serves the vLLM tree at `root` on a fake engine core."""

    def __init__(self, version, root):
        self.version = tuple(map(int, version.split(".")))
        self.root = root
        self._log = root / "server.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*get_warm_python_command(version), HARNESS_DIRECTORY / "worker.py"],
                env={**build_vllm_environment(root), "VLLM_ENABLE_RESPONSES_API_STORE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=root,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def call_worker(self, name, **arguments):
        """Call the `Worker` method `name` in the server's process, and return its result."""
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        response = json.loads(
            self._process.stdout.readline() or '{"error": "the server process exited"}'
        )
        assert "error" not in response, f"{response['error']}\n{self._log.read_text()[-3000:]}"
        return response["result"]

    def run_in_server(self, script, function, settings=None, **arguments):
        """Call `function` from the file `script` in the server's process, and return its result.

        The function receives the server's components, then `arguments` as keyword arguments.
        """
        options = {"script": str(script), "function": function, "arguments": arguments}
        return self.call_worker("run_function", settings=settings or {}, **options)

    def send_request(
        self, output, *, api="chat", step=None, finish="stop", settings=None, **request
    ):
        """Send `request`, which has chat fields, through `api`. The model generates `output`."""
        case = (
            output
            if isinstance(output, dict)
            else {"output": expand_markers(output), "finish": finish}
        )
        return self.call_worker(
            "send_request",
            settings=settings or {},
            api=api,
            case=case,
            body=build_request_body(request),
            step=step,
        )

    def get_response(self, output, *, steps=(1, 4, ALL_TOKENS), **options):
        """Return the first non-streaming choice, after asserting that each stream equals it."""
        choices = self.send_request(output, **options)["choices"]
        for step in steps:
            assert self.send_request(output, step=step, **options)["choices"] == choices, (
                f"step {step}"
            )
        return choices[0]


def build_request_body(request):
    """Return a chat request with default messages and tools. A None value removes its field."""
    request = {"messages": [build_user_message("Hi")], "tools": TOOLS, **request}
    return {key: value for key, value in request.items() if value is not None}
