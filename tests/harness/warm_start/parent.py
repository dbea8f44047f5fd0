"""The fork server, which runs in vLLM's interpreter.

It imports vLLM's dependencies once, and then forks for each connection from relay.py.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import bootstrap  # noqa: F401  (its variables must be set before transformers reads them)
from bytecode_cache import install_bytecode_cache

# Do not add prometheus_client: on import, it reads an environment variable that vLLM sets.
DEPENDENCIES = (
    *("torch._dynamo", "torch._inductor.lowering", "torchvision", "xgrammar"),
    *("transformers.modeling_utils", "transformers.models.auto.processing_auto"),
    *("transformers.models.auto.modeling_auto", "mistral_common.tokens.tokenizers.mistral"),
    *("openai.resources", "openai.types.responses", "anthropic", "fastapi", "aiohttp"),
    *("torch._inductor.compile_fx", "torchaudio", "cutlass", "compressed_tensors", "setuptools"),
    "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
)


def accept_and_fork(listener):
    """Fork for each connection, and return the connection in the child process.

    The parent process never returns. It exits when its stdin is closed.
    """
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def adopt_client_context(connection):
    """Take the relay's streams, working directory and environment, and return its arguments."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target_fd, received_fd in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(received_fd, target_fd)
        os.close(received_fd)
    arguments, directory, variables = json.loads(connection.makefile().readline())
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # Read TMPDIR again.
    is_script = arguments[0] not in ("-m", "-c")
    first_import_path = os.path.dirname(os.path.abspath(arguments[0])) if is_script else directory
    sys.path[:2] = [first_import_path, *variables["PYTHONPATH"].split(os.pathsep)]
    del sys.modules["bootstrap"], sys.modules["patches"]

    def exit_on_disconnect():
        with contextlib.suppress(OSError):
            connection.recv(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=exit_on_disconnect, daemon=True).start()
    return arguments


def run_script(arguments):
    """Run a script, `-m MODULE` or `-c CODE` as Python would, and return the exit code."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        elif arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except BaseException as error:
        if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
            return int(error.code or 0)
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    for name in DEPENDENCIES:
        importlib.import_module(name)
    assert "vllm" not in sys.modules
    install_bytecode_cache(Path(sys.argv[2]))
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    connection = accept_and_fork(socket.socket(fileno=int(sys.argv[1])))
    exit_code = run_script(adopt_client_context(connection))
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    connection.sendall(bytes([exit_code % 256]))
    os._exit(0)
