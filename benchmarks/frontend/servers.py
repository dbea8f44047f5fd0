"""Start `vllm serve` with each front end, and read the CPU time of its HTTP process."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

from tests.harness.real_engine.server import RealEngine
from tests.support import ENVIRONMENTS, copy_release, get_vllm_python, run_kpatch

VERSION = ENVIRONMENTS[-1]
FRONTENDS = ("stock", "rust", "patched")
TOKENIZER_DIRECTORIES = {"k2": "kimi-model", "k3": "kimi-k3"}
DRAFT_COUNT = 3
_FLAGS = (
    "--max-model-len=1048576",
    "--max-num-batched-tokens=262144",
    "--num-gpu-blocks-override=140000",
)


class Frontend(RealEngine):
    """A real server with the scripted model, whose HTTP process is the front end `name`."""

    def __init__(self, name, family, root, tokenizer, flags=()):
        self.name, self.family = name, family
        (rust_binary,) = get_vllm_python(VERSION).parents[1].glob("lib/*/*/vllm/vllm-rs")
        rust_variables = {"VLLM_RUST_FRONTEND_PATH": str(rust_binary)} if name == "rust" else {}
        environment = {
            "VLLM_USE_RUST_FRONTEND": str(int(name == "rust")),
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
            **rust_variables,
        }
        super().__init__(
            VERSION,
            root,
            *_FLAGS,
            *flags,
            drafts=DRAFT_COUNT,
            tokenizer=tokenizer,
            k3=family == "k3",
            env=environment,
        )

    @property
    def http_pid(self):
        """The id of the process that serves HTTP. The Rust front end is a child of `vllm serve`."""
        pid = self.pids[0]
        if self.name != "rust":
            return pid
        (rust_pid,) = (
            int(path.parent.name)
            for path in Path("/proc").glob("[0-9]*/stat")
            if (fields := _read_stat_fields(path))[1:2] == ["(vllm-rs)"] and int(fields[3]) == pid
        )
        return rust_pid

    def create_cpu_clock(self):
        """Return a function that gives the CPU seconds of all threads of the HTTP process."""
        clock_id = ~self.http_pid << 3 | 2  # Linux's id for the CPU clock of a process
        return lambda: time.clock_gettime(clock_id)


def _read_stat_fields(path):
    try:
        return path.read_text().split()
    except OSError:  # the process has exited
        return []


def add_server_options(parser):
    """Add the command-line options whose values `start_frontends` takes."""
    parser.add_argument("--frontends", nargs="+", choices=FRONTENDS, default=FRONTENDS)
    parser.add_argument(
        "--reference",
        type=Path,
        default=os.environ.get("KPATCH_REFERENCE") or Path.home() / ".cache/kpatch-reference",
        help="the directory with Moonshot's tokenizers",
    )


@contextlib.contextmanager
def start_frontends(names, family, reference_directory, *flags):
    """Start a server for each of `names`, with Moonshot's tokenizer for `family`. Yield them."""
    tokenizer = reference_directory / TOKENIZER_DIRECTORIES[family]
    if not (tokenizer / "tiktoken.model").is_file():
        sys.exit(f"{tokenizer} has no tiktoken.model. See docs/contributing.md for its contents.")
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        frontends = []
        for name in names:
            root = copy_release(VERSION, Path(directory, name))
            if name == "patched":
                completed_process = run_kpatch("apply", "--path", root, "--skip=cache-kernels")
                if completed_process.returncode:
                    sys.exit(completed_process.stderr)
            frontends.append(stack.enter_context(Frontend(name, family, root, tokenizer, flags)))
        yield frontends
