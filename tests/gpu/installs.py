"""Run commands with a private copy of the interpreter's vLLM."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import REPOSITORY, build_vllm_environment, run_kpatch

TIMEOUT_SECONDS = 600
_PRINT_VLLM_PATH = "import importlib.util; print(importlib.util.find_spec('vllm').origin)"


class BackgroundProcess(NamedTuple):
    process: subprocess.Popen
    log_path: Path

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert self.process.poll() is None, f"the process exited:\n{self.read_log()[-8000:]}"
            assert time.monotonic() < deadline, f"timeout:\n{self.read_log()[-8000:]}"
            time.sleep(0.2)

    def wait_for_success(self):
        """Close stdin, wait for exit code 0, and return the output."""
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT_SECONDS) == 0, self.read_log()[-8000:]
        return self.read_log()


class Install(NamedTuple):
    python: Path
    directory: Path

    def copy_vllm(self):
        """Copy the interpreter's vLLM into `directory`, and revert any patches in the copy."""
        command = [self.python, "-c", _PRINT_VLLM_PATH]
        site_packages = Path(subprocess.check_output(command, text=True).strip()).parents[1]
        sources = [site_packages / "vllm", *site_packages.glob("vllm-*.dist-info")]
        subprocess.run(["cp", "-a", *sources, self.directory], check=True)
        self.run_kpatch("revert")

    def run_kpatch(self, *arguments):
        """Run a kpatch command on the copy, assert that it succeeds, and return its output."""
        result = run_kpatch(*arguments, "--path", self.directory, "--python", self.python)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @contextlib.contextmanager
    def start_module(self, log_name, *arguments, **variables):
        """Start `python -m ARGUMENTS`, and kill its process group when the context exits."""
        log_path = self.directory / f"{log_name}.log"
        environment = {
            **build_vllm_environment(self.directory),
            "VLLM_CACHE_ROOT": str(self.directory / "cache"),
            "HF_MODULES_CACHE": str(self.directory / f"{log_name}-modules"),
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            **variables,
        }
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [self.python, "-m", *arguments],
                cwd=REPOSITORY,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        with process:
            try:
                yield BackgroundProcess(process, log_path)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run_module(self, log_name, *arguments, **variables):
        """Run `python -m ARGUMENTS`, assert that it succeeds, and return its output."""
        with self.start_module(log_name, *arguments, **variables) as process:
            return process.wait_for_success()
